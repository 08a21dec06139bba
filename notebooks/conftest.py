"""Settings for `pytest --nbval`, which compares the notebooks' outputs with the stored ones."""

import os
import secrets
from pathlib import Path

import pytest

PATIENCE = 1200  # seconds; a limit for a hang, and no measure of speed


def pytest_configure(config):
    options = config.option
    if getattr(options, "nbval", False) or getattr(options, "nbval_lax", False):
        rules = str(Path(__file__).with_name("nbval.cfg"))
        options.nbval_sanitize_with = options.nbval_sanitize_with or rules
        options.nbval_current_env = not options.nbval_kernel_name
        options.nbval_kernel_startup_timeout = PATIENCE
        # Without a token, Ray's first start writes one to the home folder, and says so.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
        os.environ["SB3BUF_QUIET"] = "1"  # no stored output says that kernels are compiling


def pytest_itemcollected(item):
    item.output_timeout = PATIENCE  # nbval's five seconds are too few on a busy machine
    if item.config.pluginmanager.hasplugin("xdist"):
        # A notebook's cells share a kernel, so they must all go to one worker.
        item.add_marker(pytest.mark.xdist_group(item.path.stem))
