"""One call of a kernel, shared among the threads of an OpenMP team. None of them needs the GIL."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sb3buf._kernels.words import _BYTES, _I32, _I64

# A team's table. Its counters are of the threads that have come, the pieces taken, and the pieces yet to succeed.
_START, _SEATED, _TAKEN, _LEFT, _BOUNDS = range(5)
_LINE = 64


class Team(NamedTuple):
    bounds: Sequence[int]  # of the pieces of a plan
    start: int = 0  # the address of GOMP_parallel, or 0 to work alone
    seats: int = 1  # how many threads may work

    def table(self) -> np.ndarray:
        """What a kernel is given of it, for one call."""
        return np.array((self.start, 0, 0, len(self.bounds) - 1, *self.bounds), np.int64)

    def scratch(self, size: int) -> np.ndarray:
        """Memory for each seat, with room to start on a cache line of its own."""
        return np.empty((self.seats, size + _LINE), np.uint8)


_intrinsic: Any = intrinsic  # its annotations count the typing context as an argument


@_intrinsic
def share(typing: Any, decode: Any, plan: Any, blocks: Any, out: Any, team: Any, scratch: Any, settings: Any) -> Any:
    """Whether the helper ``decode(steps, blocks, out, own_scratch, settings)`` returns True for each piece of a plan.

    This is what C's ``omp parallel`` becomes. It is written as instructions because numba would compile all of
    ``decode`` again for each function that lay between it and the kernel.
    """
    call = decode.get_call_type(typing, (plan, blocks, out, _BYTES, settings), {})
    packed = types.Tuple((plan, blocks, out, team, scratch, settings))
    pointer = types.CPointer(packed)

    def take_pieces(context: Any, build: Any, values: list[Any]) -> None:
        """A thread that finds a seat takes pieces until none is left."""
        steps, counts, memory = (context.make_array(packed[n])(context, build, values[n]) for n in (0, 3, 4))

        def cell(column: Any) -> Any:
            return build.gep(counts.data, [column])

        def count(column: int, change: Any) -> Any:
            return build.atomic_rmw("add", cell(_I64(column)), change, "monotonic")

        def part(kind: Any, whole: Any, data: Any, *shape: Any) -> Any:
            array, strides = context.make_array(kind)(context, build), cgutils.unpack_tuple(build, whole.strides)
            layout = {"shape": shape, "strides": strides[-len(shape) :], "itemsize": whole.itemsize}
            context.populate_array(array, data=data, **layout, meminfo=None)
            return array._getvalue()

        (seats, size), (_, columns) = (cgutils.unpack_tuple(build, it.shape) for it in (memory, steps))
        seat = count(_SEATED, _I64(1))
        row = build.gep(memory.data, [build.mul(seat, size)])
        aligned = build.gep(row, [build.and_(build.neg(build.ptrtoint(row, _I64)), _I64(_LINE - 1))])
        own = part(_BYTES, memory, aligned, build.sub(size, _I64(_LINE)))
        following, work, done = (build.append_basic_block(it) for it in ("following", "work", "done"))
        build.cbranch(build.icmp_signed("<", seat, seats), following, done)

        build.position_at_end(following)
        bound = build.add(count(_TAKEN, _I64(1)), _I64(_BOUNDS + 1))
        build.cbranch(build.icmp_signed("<", bound, counts.nitems), work, done)

        build.position_at_end(work)
        first, end = build.load(cell(build.sub(bound, _I64(1)))), build.load(cell(bound))
        piece = part(plan, steps, build.gep(steps.data, [build.mul(first, columns)]), build.sub(end, first), columns)
        succeeded = context.get_function(decode, call)(build, [piece, *values[1:3], own, values[5]])
        count(_LEFT, build.sext(succeeded, _I64))
        build.branch(following)
        build.position_at_end(done)

    def codegen(context: Any, build: Any, _signature: Any, values: Any) -> Any:
        module, convention = build.module, context.call_conv
        arguments = cgutils.alloca_once_value(build, context.make_tuple(build, packed, values[1:]))

        def define(kind: Any) -> tuple[Any, Any]:
            function = ir.Function(module, kind, module.get_unique_name("take_pieces"))
            function.linkage = "internal"
            return function, ir.IRBuilder(function.append_basic_block())

        # In numba's calling convention, which passes on the error of a bounds check.
        work, inner = define(convention.get_function_type(types.none, [pointer]))
        work.attributes.add("noinline")
        take_pieces(context, inner, cgutils.unpack_tuple(inner, inner.load(convention.get_arguments(work)[0])))
        convention.return_native_none(inner)

        # In C's, where an error only leaves its piece unfinished.
        entry, inner = define(ir.FunctionType(ir.VoidType(), [arguments.type]))
        convention.call_function(inner, work, types.none, [pointer], entry.args)
        inner.ret_void()

        counts = context.make_array(team)(context, build, values[4]).data
        start = build.load(build.gep(counts, [_I64(_START)]))
        with build.if_else(cgutils.is_null(build, start)) as (alone, together):
            with alone:
                status, _ = convention.call_function(build, work, types.none, [pointer], [arguments])
                with build.if_then(status.is_error, likely=False):
                    convention.return_status_propagate(build, status)
            with together:  # 0 asks for the team as it is; another size would start or end threads
                parallel = ir.FunctionType(ir.VoidType(), [entry.type, arguments.type, _I32, _I32])
                build.call(build.inttoptr(start, parallel.as_pointer()), [entry, arguments, _I32(0), _I32(0)])
        return cgutils.is_null(build, build.load(build.gep(counts, [_I64(_LEFT)])))

    return types.boolean(decode, plan, blocks, out, team, scratch, settings), codegen
