"""What kernels do with flat arrays of bytes, a word or a vector at a time.

Offsets are in bytes and need no alignment. LLVM turns the vectors into whatever the processor has.
"""

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features

from sb3buf._kernels.emit import (
    I1,
    I8,
    I16,
    I32,
    I64,
    Array,
    Value,
    call,
    code,
    emit,
    gives_nothing,
    gives_word,
    operation,
    stack,
    where,
)
from sb3buf._kernels.jit import Bytes, Function, helper

CACHE_LINE = 64
_BYTES = types.uint8[::1]


def _word_access(element: ir.IntType) -> tuple[Function, Function]:
    """The operations that read and write an unsigned integer of one width."""

    def load(array: Array, at: Value) -> Value:
        return array.load(at, element.width // 8, element).astype(I64)

    def store(array: Array, at: Value, word: Value) -> None:
        array.store(at, word.astype(element))

    return gives_word(load), gives_nothing(store)


load8, store8 = _word_access(I8)
load16, store16 = _word_access(I16)
load32, store32 = _word_access(I32)
load64, store64 = _word_access(I64)


@gives_word
def get(array: Array, index: Value) -> Value:
    """``array[index]`` for signed integers of any width, without the time that numba spends on a negative index."""
    element = emit("load", array.pointer(index, 1))
    return emit("sext", element, I64)


@gives_word
def address_of(array: Array) -> Value:
    return emit("ptrtoint", array.data, I64)


@operation(_BYTES)
def view(address: Value, size: Value) -> Value:
    """The ``size`` bytes at ``address``, which the caller keeps alive."""
    array = code.context.make_array(_BYTES)(code.context, code.builder)
    data = code.builder.inttoptr(address.raw, I8.as_pointer())
    code.context.populate_array(array, data=data, shape=[size.raw], strides=[I64(1)], itemsize=1, meminfo=None)
    return Value(array._getvalue())  # noqa: SLF001


@gives_word
def kilobyte_on_stack() -> Value:
    """The address of 1,024 bytes that last until the kernel returns."""
    memory = cgutils.alloca_once(code.builder, I8, 1024)
    return emit("ptrtoint", memory, I64)


@gives_nothing
def prefetch(address: Value) -> None:
    """Start fetching a line of data, to be read and kept in every cache. Any address is safe."""
    pointer = code.builder.inttoptr(address.raw, I8.as_pointer())
    call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@gives_nothing
def fill(target: Array, to: Value, byte: Value, size: Value) -> None:
    """C's memset. A constant size becomes plain vector stores."""
    cgutils.memset(code.builder, target.pointer(to, size), size.raw, byte.astype(I8).raw)


@gives_nothing
def move(target: Array, to: Value, source: Array, start: Value, size: Value) -> None:
    """C's memmove. A constant size becomes plain vector loads and stores."""
    cgutils.raw_memmove(code.builder, target.pointer(to, size), source.pointer(start, size), size.raw, 1)


@gives_nothing
def _copy128(target: Array, to: Value, source: Array, start: Value) -> None:
    target.store(to, source.load(start, 128))


@helper
def copy(target: Bytes, to: int, source: Bytes, start: int, size: int) -> None:
    """Copy between ranges that do not overlap. At some alignments, libc is ten times slower on AMD processors."""
    if size < 128:
        move(target, to, source, start, size)
        return
    # The first and the last block overlap the others, so that those can start on a cache line.
    _copy128(target, to, source, start)
    misalignment = (address_of(target) + to) & (CACHE_LINE - 1)
    for done in range(128 - misalignment, size - 128, 128):
        _copy128(target, to + done, source, start + done)
    _copy128(target, to + size - 128, source, start + size - 128)


@gives_word
def differences(first: Array, i: Value, second: Array, j: Value) -> Value:
    """Compare 32 bytes: bit n of the result is set where byte n differs."""
    return first.load(i, 32).differs(second.load(j, 32)).view(I32).astype(I64)


@gives_word
def differences64(first: Array, i: Value, second: Array, j: Value) -> Value:
    """Compare 64 bytes, as :func:`differences` compares 32."""
    return first.load(i, 64).differs(second.load(j, 64)).view(I64)


@gives_word
def trailing_zeros(word: Value) -> Value:
    """The number of the lowest bit that is set, or 64 if none is."""
    return emit("cttz", word, I1(0))


@helper
def equal(first: Bytes, i: int, second: Bytes, j: int, size: int) -> bool:
    """Whether ``size`` bytes are the same."""
    if size < 64:
        unequal = 0
        for done in range(size):
            unequal |= load8(first, i + done) ^ load8(second, j + done)
        return unequal == 0
    last = size - 64
    for done in range(0, last, 64):
        if differences64(first, i + done, second, j + done):
            return False
    return differences64(first, i + last, second, j + last) == 0


# numba tells LLVM that signed sums and products never overflow, and LLVM drops bits on that promise. These two may.
wrapping_add = gives_word(operator.add)
wrapping_multiply = gives_word(operator.mul)


@gives_word
def opaque(word: Value) -> Value:
    """The same number, of which LLVM knows nothing. As a short loop's step, it keeps that from being unrolled."""
    return emit("asm", ir.FunctionType(I64, [I64]), "", "=r,0", [word.raw], False)


# A branch that the processor cannot foresee costs more than a dozen instructions. So some kernels decide by a *mask*,
# which is all ones for yes and 0 for no.


@gives_word
def mask_if(condition: Value) -> Value:
    return -condition


@gives_word
def choose(mask: Value, chosen: Value, otherwise: Value) -> Value:
    """``chosen if mask else otherwise``, in a form that the compiler does not turn into a branch."""
    return otherwise + ((chosen - otherwise) & mask)


@gives_nothing
def transpose_words(target: Array, to: Value, step: Value, source: Array, *starts: Value) -> None:
    """Read four rows of four 32-bit words at ``starts``; write their columns from ``to``, ``step`` apart."""
    rows = [source.load(start, 16, I32) for start in starts]
    for two_columns in ([0, 4, 1, 5], [2, 6, 3, 7]):
        upper = rows[0].take(two_columns, rows[1])
        lower = rows[2].take(two_columns, rows[3])
        for column in ([0, 1, 4, 5], [2, 3, 6, 7]):
            target.store(to, upper.take(column, lower))
            to += step


MOST_CHANNELS = 8


@gives_nothing
def separate32(planes: Array, to: Value, apart: Value, pixels: Array, start: Value, channels: Value) -> None:
    """Turn 32 pixels of two to eight bytes into planes that lie ``apart``."""
    for count in range(2, MOST_CHANNELS + 1):  # each has shuffles of its own
        with channels.equals(count).then():
            block = pixels.load(start, 32 * count)
            for channel in range(count):
                planes.store(to + apart * channel, block.take(range(channel, block.count, count)))


@gives_nothing
def interleave32(pixels: Array, to: Value, planes: Array, start: Value, apart: Value, channels: Value) -> None:
    """Undo :func:`separate32`."""
    for count in range(2, MOST_CHANNELS + 1):
        with channels.equals(count).then():
            # A shuffle takes two vectors of one length. So the planes are repeated to make eight, and paired up.
            rows = [planes.load(start + apart * (channel % count), 32) for channel in range(8)]
            while len(rows) > 2:
                rows = [
                    left.take(range(2 * left.count), right) for left, right in zip(rows[::2], rows[1::2], strict=True)
                ]
            order = [byte % count * 32 + byte // count for byte in range(32 * count)]
            pixels.store(to, rows[0].take(order, rows[1]))


@helper
def separate_channels(planes: Bytes, to: int, apart: int, pixels: Bytes, start: int, channels: int, area: int) -> None:
    """Turn 32 or more pixels of one to eight bytes into planes that lie ``apart``."""
    if channels == 1:
        copy(planes, to, pixels, start, area)
        return
    for first in range(0, area, 32):
        at = min(first, area - 32)  # the last block overlaps the one before
        separate32(planes, to + at, apart, pixels, start + channels * at, channels)


@helper
def interleave_channels(
    pixels: Bytes, to: int, planes: Bytes, start: int, apart: int, channels: int, area: int
) -> None:
    """Undo :func:`separate_channels`."""
    if channels == 1:
        copy(pixels, to, planes, start, area)
        return
    for first in range(0, area, 32):
        at = min(first, area - 32)
        interleave32(pixels, to + channels * at, planes, start + at, apart, channels)


@gives_nothing
def look_up_planes(numbers: Array, table: Array, planes: Array, count: Value, at: Value) -> None:
    """Look 32 of a frame's numbers up in a table of 4-byte pixels, and write them to its ``count`` planes."""
    pixels = []
    for first in range(0, 32, 8):
        word = numbers.load(at + first, 8, I64)
        for shift in range(0, 64, 8):
            pixels.append(table.load((word >> shift & 255) * 4, 4, I32))
    block = stack(pixels).view(I8)
    for plane in range(4):
        with (count.like(plane) < count).then():
            planes.store(at + numbers.size * plane, block.take(range(plane, 128, 4)))


# SHUFFLE is how many bytes one shuffle can pick from. LLVM would pick one at a time from a wider vector.
# In a table of more than MOST_SHUFFLED entries, look_up_planes is faster than several shuffles.
_features = getattr(config, "CPU_FEATURES", None)
if _features is None:
    _features = get_host_cpu_features()
SHUFFLE = 64 if "+avx512vbmi" in _features.split(",") else 32
MOST_SHUFFLED = 256 if SHUFFLE == 64 else 96


def _look_up_by_shuffles(entries: int) -> Function:
    """The operation that looks SHUFFLE numbers up in a table of so many bytes."""

    def look_up(numbers: Array, table: Array, values: Array, at: Value) -> None:
        wanted = numbers.load(at, SHUFFLE)
        found = wanted.like(0)
        for lowest in range(0, entries, SHUFFLE):
            part = table.load(at.like(lowest), SHUFFLE)
            found = where(wanted < lowest, found, part.permute(wanted))
        values.store(at, found)

    return gives_nothing(look_up)


look_up_in_one = _look_up_by_shuffles(SHUFFLE)
look_up_in_several = _look_up_by_shuffles(MOST_SHUFFLED)
