"""Things that go wrong during one call: Ctrl-C, a lack of memory, a failing disk, a signal, or another thread."""

import dis
import errno
import functools
import inspect
import io
import os
import re
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import sb3_contrib
import stable_baselines3
from numba.core.compiler_lock import global_compiler_lock

import sb3buf
from sb3buf.codecs.transforms import TableFull
from sb3buf.io import paths
from sb3buf.storage import housekeeping, store, writer
from sb3buf.storage.atomic import atomically
from sb3buf.storage.budget import Budget
from sb3buf.storage.journal import write_or_undo

FOLDERS = tuple(str(Path(it.__file__).parent) for it in (sb3buf, stable_baselines3, sb3_contrib))
# Each place of these is struck in each call.
SERVE_MANY_CALLS = "field.py", "fields.py", "adoption.py", "array.py", "atomic.py", "journal.py", "common.py"
# The places of these are struck both before and after the buffer has wrapped round.
DEPEND_ON_FILLING = "buffers.py", "priorities.py", "window_priorities.py", "dataset.py", "samplers.py", "ring.py"
# A signal in these files, in a codec or on entering a function finds a buffer as one at the next place does.
CHANGE_NO_STATE = re.compile(
    r"(decoder|indexing|inputs|plan|casting|spaces|nests|names|offsets|options|registry|contract|"
    r"libraries|rle|team|_threads|_torch_threads|preprocessing|budget|protocols|views|conversion)\.py"
)
USERS_OF_CODECS = store.__name__, writer.__name__, housekeeping.__name__
LONG_CALLS = "save", "copy", "snapshot", "reload", "compress"  # too long to be taken to their end by one fault
HARMLESS = "LOAD", "STORE_FAST", "POP", "BUILD", "UNPACK", "BINARY_SUBSCR", "COMPARE", "IS_OP", "RESUME", "PUSH_NULL"
UNTRACED = "<module>", "_release", "_close", "_lock_of", "locked"  # Python drops an error from a finalizer
FILE_CHANGES = "os.link", "os.rename", "os.remove", "os.mkdir", "os.rmdir"
NO_FAULT = TableFull, type(None)
VISITS = 2  # to a place in one call; the second time round a loop is where half a change has been made


class Fault(NamedTuple):
    kind: str
    number: int  # it strikes at this opportunity, if there is one, and before that at any place not yet struck
    places: tuple[str | None, ...] = ()  # where it struck in each attempt at a call, and strikes when it is replayed


class Striker:
    """Decides at which of a call's opportunities a fault strikes. After a new place, the call is attempted again."""

    def __init__(self, fault, call, struck):
        self.fault, self.call, self.struck = fault, call, struck
        self.places, self.again = [], True

    def begin_attempt(self, wrapped):
        self.places.append(None)
        self._wrapped = wrapped
        self._visits, self._left, self.again = {}, self.fault.number, False
        self._spent = set()  # the places at which nothing new can be found in this attempt

    @property
    def place(self):
        return self.places[-1]

    def strikes(self, where, purpose=None):
        self._visits[where] = visits = self._visits.get(where, 0) + 1
        self._left -= 1
        if self.places[-1] or (self._left and (where, purpose) in self._spent):
            return False
        if replayed := self.fault.places:
            due = replayed[len(self.places) - 1] == f"{where} #{visits}"
            self.again = due and len(self.places) < len(replayed)
        else:
            call = self.call if self.fault.kind == "thread" or where.startswith(SERVE_MANY_CALLS) else None
            if where.startswith(DEPEND_ON_FILLING):
                # Another thread harms a read there only if its call moves the very steps that are read.
                call = self.call, self._wrapped, self.fault.kind == "thread" and self.fault.number
            if self.fault.kind == "signal":  # its purpose tells as much, in far fewer attempts
                call = None
            key = self.fault.kind, call, purpose, where, min(visits, VISITS)
            self.again = key not in self.struck
            due = self.again or (self._left == 0 and (len(self.places) == 1 or self.call.endswith(LONG_CALLS)))
            self.struck.add(key)
            if visits >= VISITS:
                self._spent.add((where, purpose))
        if due:
            self.places[-1] = f"{where} #{visits}"
        return due

    def passes(self, where, purpose):
        """Whether a fault strikes here that does not end the attempt. Its place is then no longer new."""
        visits = self._visits.get(where, 0) + 1
        key = self.fault.kind, None, purpose, where, min(visits, VISITS)
        if key in self.struck or self.place or f"{where} #{visits}" in self.fault.places:
            return False
        self._visits[where] = visits
        self.struck.add(key)
        return True


@functools.cache
def _places(code):
    """By event and offset, where CPython may run a signal's handler or another thread.

    That is on entering a function and after any call. The start of a line stands for both, in case that changes.
    A line is left out where nothing but local variables can have changed since the place before it.
    """
    if not code.co_filename.startswith(FOLDERS) or code.co_name in UNTRACED:
        return None
    name, bytecode = Path(code.co_filename).name, dis.Bytecode(code)
    found = {event: {} for event in ("call", "line", "opcode", "return", "exception")}
    steps = [it for it in bytecode if it.opname != "EXTENDED_ARG"]

    def handler(step):
        return next((it.target for it in bytecode.exception_entries if it.start <= step.offset < it.end), None)

    changed = True  # whether anything may have changed, since the last place that is struck for certain
    for at, step in enumerate(steps):
        line, following = step.positions.lineno, [it for it in steps[at : at + 4] if it.opname != "SWAP"][:3]
        leaves_with = all(it.opname == "LOAD_CONST" and it.argval is None for it in following)
        before, same_handler = steps[at - 1], handler(step) == handler(steps[at - 1])
        changed |= step.is_jump_target or not same_handler or not before.opname.startswith(HARMLESS)
        if before.opname.startswith("CALL") and "INTRINSIC" not in before.opname and same_handler:
            found["opcode"][step.offset], changed = f"{name}:{line} after the call at {step.offset}", False
        if changed and step.opname not in ("NOP", "PUSH_EXC_INFO", "RERAISE") and not leaves_with:
            found["line"][step.offset] = f"{name}:{line}"
            changed = line == before.positions.lineno
        if step.opname == "RESUME" and not code.co_flags & inspect.CO_GENERATOR:  # which is entered to be closed, too
            found["call"][step.offset] = f"{name}:{line} entering {code.co_name}"
    if sys.version_info[:2] == (3, 12):  # there, what a tracer raises at the turn of a loop can pass every handler
        for step in steps:
            if step.opname == "JUMP_BACKWARD":
                found["line"].pop(step.argval, None)
    return found


def _purpose(frame):
    """What a codec is working for. A table that is torn in a trial is thrown away, and one that is in use is not."""
    if frame.f_globals["__name__"].startswith("sb3buf.codecs"):
        while frame := frame.f_back:
            if frame.f_globals["__name__"] in USERS_OF_CODECS:
                return frame.f_code.co_name
    return None


def traced(work, visit):
    """Do some work, and call ``visit`` at each place that it passes."""

    def enter(frame, event, _):
        if (found := _places(frame.f_code)) is None or global_compiler_lock.is_locked():
            return None
        frame.f_trace_opcodes, purpose = True, _purpose(frame)

        def trace(frame, event, argument):
            if event == "exception" and argument[0] is GeneratorExit:  # Python drops an error from its closing
                frame.f_trace = None
                return None
            # Nothing is promised for a second fault that strikes while the first is being handled.
            if (where := found[event].get(frame.f_lasti)) and isinstance(sys.exception(), NO_FAULT):
                visit(where, purpose)
            return trace

        return trace(frame, event, None)

    earlier = sys.gettrace()
    sys.settrace(enter)
    try:
        return work()
    finally:
        sys.settrace(earlier)


def interrupted(work, striker):
    def visit(where, purpose):
        if striker.strikes(where, purpose):
            raise KeyboardInterrupt("injected")

    return traced(work, visit)


def intruded(work, striker, intrude, locks):
    """Wherever no lock is held, another thread might make a whole call."""

    def visit(where, _):
        if "after the call" not in where and not any(it._is_owned() for it in locks) and striker.strikes(where):
            intrude()
            sys.settrace(None)  # tracing is slow, and has done its work

    return traced(work, visit)


def signalled(work, striker, handler):
    """A signal's handler runs on top of the call, and so gets every lock that the call holds.

    A save that finishes a change, or writes files, could hide the harm of one before it, so it is the last of its
    attempt. Any other leaves all as it was, and one attempt takes many of those.
    """

    def visit(where, purpose):
        if purpose or "entering" in where or CHANGE_NO_STATE.match(where):
            return
        unfinished = [
            frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is atomically.__code__
        ]
        if where.startswith(SERVE_MANY_CALLS + DEPEND_ON_FILLING):
            purpose = tuple((frame.f_back.f_code, frame.f_back.f_lasti) for frame in unfinished)
        # A write of many rows is undone, and its journal is then put back.
        only_looks = all(frame.f_back.f_code is write_or_undo.__code__ for frame in unfinished)
        only_looks &= not any(frame.f_back.f_locals.get("written") for frame in unfinished)
        if only_looks and not striker.call.endswith(LONG_CALLS) and striker.passes(where, purpose):
            handler(is_last=False)
        elif striker.strikes(where, purpose):
            sys.settrace(None)
            handler(is_last=True)

    return traced(work, visit)


class Claims:
    """Stands in for ``Budget.claim`` throughout a run, since stores keep that method."""

    def __init__(self):
        self.striker, real = None, Budget.claim

        def claim(budget, size):
            caller = sys._getframe(1)
            if self.striker and self.striker.strikes(f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"):
                raise (MemoryError if self.striker.fault.kind == "memory" else sb3buf.MemoryLimitError)("injected")
            real(budget, size)

        self.patch = patch.object(Budget, "claim", claim)

    def refused(self, work, striker):
        self.striker = striker
        try:
            return work()
        finally:
            self.striker = None


def on_a_failing_disk(work, striker):
    """One write fails, takes only a part, or fills the disk, after which every write fails."""
    kind = striker.fault.kind

    class File(io.FileIO):
        def write(self, data):
            if striker.place and kind == "full disk":
                raise OSError(errno.ENOSPC, "injected")
            if not striker.strikes("write"):
                return super().write(data)
            if kind == "failed write":
                raise OSError(errno.EIO, "injected")
            return super().write(memoryview(data)[: (len(data) + 1) // 2])

    def faulty_open(path, mode, **options):
        writes = mode in ("xb", "r+b")
        return io.BufferedWriter(File(path, mode, **options), 64) if writes else open(path, mode, **options)

    with patch.object(paths, "open", faulty_open, create=True):
        return work()


_at_file_operation = []


def _audit(event, arguments):
    if _at_file_operation and (event in FILE_CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        inspect_files = _at_file_operation.pop()
        inspect_files()
        _at_file_operation.append(inspect_files)


sys.addaudithook(_audit)


def stopping_at_files(work, inspect_files):
    """Before each operation on a file, the files are as a kill would leave them."""
    _at_file_operation.append(inspect_files)
    try:
        return work()
    finally:
        _at_file_operation.clear()


def is_injected(error):
    return error is not None and ("injected" in error.args or is_injected(error.__context__))
