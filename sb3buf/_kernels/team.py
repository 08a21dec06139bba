"""One call of a decoding kernel, shared among the threads of an OpenMP team. None of them needs the GIL."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sb3buf._kernels.emit import I32, Array, Value, gives_nothing, gives_word
from sb3buf._kernels.jit import Address, Bytes, Function, Table, helper, kernel
from sb3buf._kernels.words import CACHE_LINE, address_of

# The cells of a team's table. Three are counters: of the threads that have come, of the pieces that they have taken,
# and of the pieces that have yet to succeed. The bounds of the pieces fill the rest.
_START, _SEATED, _TAKEN, _LEFT, _BOUNDS = range(5)


class Team(NamedTuple):
    """The threads that carry out a plan, and the pieces in which they take it."""

    bounds: Sequence[int]  # the first step of each piece, and then the number of steps
    start: Address = 0  # that of GOMP_parallel, or 0 to work alone
    seats: int = 1  # how many threads may work

    def table(self) -> Table:
        """What a kernel is given of the team. The kernel counts in it, so it serves for one call."""
        return np.array((self.start, 0, 0, len(self.bounds) - 1, *self.bounds), np.int64)

    def scratch(self, size: int) -> Bytes:
        """A row of memory for each seat, with room to start on a cache line of its own."""
        return np.empty((self.seats, size + CACHE_LINE), np.uint8)


def team_kernel(decode: Function) -> Function:
    """Make a kernel of ``decode(plan, blocks, out, scratch, settings)``, which says whether it has succeeded.

    The kernel takes ``(plan, blocks, out, team.table(), team.scratch(size), settings)``. Each thread calls ``decode``
    on piece after piece of the plan, with scratch memory of its own. The kernel says whether all of them succeeded.
    """
    decode_piece = helper(decode)

    def take_pieces(plan: Table, blocks: Table, out: Bytes, team: Table, scratch: Bytes, settings: object) -> bool:
        start = team[_START]
        if start:
            team[_START] = 0  # so that the calls which this one makes go on to the work below
            _call_again_in_each_thread(start)
            return team[_LEFT] == 0

        seat = _count(team, _SEATED, 1)
        while seat < len(scratch):
            bound = _BOUNDS + _count(team, _TAKEN, 1)
            if bound + 1 >= len(team):
                break
            piece = plan[team[bound] : team[bound + 1]]
            memory = scratch[seat]
            if decode_piece(piece, blocks, out, memory[-address_of(memory) % CACHE_LINE :], settings):
                _count(team, _LEFT, -1)
        return team[_LEFT] == 0

    # The compiled code and its files are named after the function, and no two kernels may share a name.
    for attribute in ("__module__", "__name__", "__qualname__"):
        setattr(take_pieces, attribute, getattr(decode, attribute))
    return kernel(take_pieces)


@gives_word
def _count(table: Array, cell: Value, change: Value) -> Value:
    """Add to a cell that other threads add to as well, and return what it held before."""
    return cell.code.emit("atomic_rmw", "add", table.pointer(cell, 1), change, "monotonic")


@gives_nothing
def _call_again_in_each_thread(start: Value) -> None:
    """Have every thread of the team call the running kernel with the same arguments, and wait for them all.

    This is what C's ``omp parallel`` becomes. ``start`` hands each thread one pointer, here to a copy of the arguments.
    """
    builder = start.code.builder
    running = builder.function
    # In numba's calling convention, the first two arguments say where the result and an error go.
    outputs = running.args[:2]
    inputs = running.args[2:]
    packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, inputs))

    # Each thread runs this function. It ignores an error, which only leaves a piece unfinished.
    entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [packed.type]), running.name + ".thread")
    entry.linkage = "internal"
    thread = ir.IRBuilder(entry.append_basic_block())
    arguments = [thread.alloca(output.type.pointee) for output in outputs]
    arguments += cgutils.unpack_tuple(thread, thread.load(entry.args[0]))
    thread.call(running, arguments, attrs=["noinline"])
    thread.ret_void()

    # A size of 0 asks for the team as it is. Another would start or end threads.
    parallel = ir.FunctionType(ir.VoidType(), [entry.type, packed.type, I32, I32])
    builder.call(builder.inttoptr(start.raw, parallel.as_pointer()), [entry, packed, I32(0), I32(0)])
