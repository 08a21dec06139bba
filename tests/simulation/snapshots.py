"""The snapshots of a buffer under simulation, each with what it must hold."""

import shutil
from contextlib import nullcontext
from unittest.mock import patch

from oracle import is_same

import sb3buf

NAMES = "first", "second", "third"


def linking(allowed):
    return nullcontext() if allowed else patch("os.link", side_effect=OSError("the file system has no links"))


class Snapshots:
    def __init__(self, folder, view):
        self.folder, self.view = folder, view
        self.held = {}  # by name
        self.pending = None  # the name and the buffer of a save that has not been seen to end

    def save(self, buffer, name, links):
        self.pending = name, buffer
        with linking(links):
            sb3buf.save(buffer, self.folder / name, incremental=True)
        self.held[name] = self.read(name)
        self.pending = None
        return self.held[name]

    def delete(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        self.held.pop(name, None)

    def read(self, name):
        return self.view(sb3buf.load(self.folder / name)) if (self.folder / name).exists() else None

    def check_pending(self):
        """What a save leaves when it is stopped now is the old snapshot or the new one."""
        name, buffer = self.pending
        found, old = self.read(name), self.held.get(name)
        assert found is old or is_same(found, old) or is_same(found, self.view(buffer)), "a snapshot is half written"
        return found

    def settle(self):
        if self.pending:
            self.held[self.pending[0]], self.pending = self.check_pending(), None

    def check(self):
        for name, held in self.held.items():
            assert is_same(self.read(name), held), f"the {name} snapshot has changed"
