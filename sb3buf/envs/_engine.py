"""The ViZDoom engine process, kept out of the working folder and stopped with its owner."""

import os
import shutil
import tempfile
import weakref
from typing import Any


class Engine:
    def __init__(self, game: Any) -> None:
        folder = tempfile.mkdtemp(prefix="sb3buf-doom-")
        self.close = weakref.finalize(self, _stop, game, folder)
        here = os.getcwd()
        os.chdir(folder)
        try:
            game.init()
        finally:
            os.chdir(here)


def _stop(game: Any, folder: str) -> None:
    game.close()
    shutil.rmtree(folder, ignore_errors=True)
