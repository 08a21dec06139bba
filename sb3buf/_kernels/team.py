"""One call of a kernel, shared among the threads of an OpenMP team. None of them needs the GIL."""

from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

from sb3buf._kernels.emit import I32, I64, Array, Value, code, emit, gives_nothing, gives_word
from sb3buf._kernels.jit import Address

Team: TypeAlias = tuple[Address, Address]  # of GOMP_parallel, and of omp_get_thread_num
NO_TEAM = 0, 0


@gives_word
def add_shared(table: Array, cell: Value, change: Value) -> Value:
    """Add to a cell that other threads add to as well, and return what it held before."""
    return emit("atomic_rmw", "add", table.pointer(cell, 1), change, "monotonic")


@gives_word
def call_for_number(address: Value) -> Value:
    """Call a C function that takes nothing, and gives an int."""
    function = emit("inttoptr", address, ir.FunctionType(I32, []).as_pointer())
    return emit("call", function, []).astype(I64)


@gives_nothing
def call_again_in_each_thread(start: Value) -> None:
    """Have every thread of the team call the running kernel with the same arguments, and wait for them all.

    This is what C's ``omp parallel`` becomes. ``start`` hands each thread one pointer, here to a copy of the arguments.
    """
    builder = code.builder
    running = builder.function
    # In numba's calling convention, the first two arguments say where the result and an error go.
    outputs = running.args[:2]
    inputs = running.args[2:]
    packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, inputs))

    # Each thread runs this function. It ignores an error, which only leaves some work undone.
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
