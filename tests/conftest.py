import os
import signal
import tempfile

import pytest

from sb3buf.io.scratch import is_in_memory

pytest.register_assert_rewrite("notebook_readers")

# A shell's background job ignores Ctrl-C, and so would the processes that tests start and then interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Whether a test meets a kernel that has to be compiled depends on the tests before it.
os.environ["SB3BUF_QUIET"] = "1"

# The tests of frames on disk need a disk, and on some systems /tmp is memory.
if is_in_memory(tempfile.gettempdir()):
    os.environ["TMPDIR"] = tempfile.tempdir = "/var/tmp"


def pytest_collection_modifyitems(items):
    # The longest test starts early, or one worker would still be at it when the other has run out.
    items.sort(key=lambda item: item.path.name != "test_simulation.py")
