"""Word-wide and vector access to flat uint8 arrays, for kernels.

Offsets are in bytes and need no alignment. LLVM lowers the vectors to whatever the processor has.
Under ``NUMBA_BOUNDSCHECK=1`` every access is checked, like ordinary indexing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from sb3buf._kernels.jit import helper

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = types.Array(types.uint8, 1, "C")

# How many bytes one shuffle can pick from. LLVM would pick one at a time from a wider vector.
_FEATURES = getattr(config, "CPU_FEATURES", None)
SHUFFLE = 64 if "+avx512vbmi" in (get_host_cpu_features() if _FEATURES is None else _FEATURES).split(",") else 32


class _Code:
    """Emits the instructions of one operation."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def pointer(self, array: Any, offset: Any, size: Any) -> Any:
        build = self.builder
        if self.context.enable_boundscheck:
            past = build.icmp_signed(">", build.add(offset, size), array.nitems)
            negative = build.icmp_signed("<", build.or_(offset, size), _I64(0))
            with build.if_then(build.or_(past, negative), likely=False):
                self.context.call_conv.return_user_exc(build, IndexError, ("access is out of bounds",))
        return build.gep(array.data, [offset])

    def load(self, array: Any, offset: Any, kind: Any) -> Any:
        return self.builder.load(self._typed(array, offset, kind), align=1)

    def store(self, array: Any, offset: Any, value: Any) -> None:
        self.builder.store(value, self._typed(array, offset, value.type), align=1)

    def shuffle(self, first: Any, second: Any, picks: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(picks)), picks))

    def _typed(self, array: Any, offset: Any, kind: Any) -> Any:
        bits = kind.count * kind.element.width if isinstance(kind, ir.VectorType) else kind.width
        return self.builder.bitcast(self.pointer(array, offset, _I64(bits // 8)), kind.as_pointer())


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(code, *arrays_and_int64s)`` into something that a kernel can call."""

    def declare(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments = [
                context.make_array(kind)(context, builder, value)
                if isinstance(kind, types.Array)
                else value
                if isinstance(value.type, ir.VectorType)
                else context.cast(builder, value, kind, types.int64)
                for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True)
            ]
            value = emit(_Code(context, builder), *arguments)
            return context.get_dummy_value() if value is None else value

        def typer(_context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), codegen

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return declare


def _word(bits: int) -> tuple[Any, Any]:
    kind = ir.IntType(bits)

    def load(code: _Code, array: Any, offset: Any) -> Any:
        return code.builder.zext(code.load(array, offset, kind), _I64)

    def store(code: _Code, array: Any, offset: Any, value: Any) -> None:
        code.store(array, offset, code.builder.trunc(value, kind))

    return _operation(types.int64)(load), _operation(types.none)(store)


load8, store8 = _word(8)
load16, store16 = _word(16)
load32, store32 = _word(32)
load64, store64 = _word(64)


@_operation(_BYTES)
def view(code: _Code, address: Any, size: Any) -> Any:
    """The ``size`` bytes at ``address``, which the caller keeps alive."""
    array = code.context.make_array(_BYTES)(code.context, code.builder)
    data = code.builder.inttoptr(address, _I8.as_pointer())
    code.context.populate_array(array, data=data, shape=[size], strides=[_I64(1)], itemsize=_I64(1), meminfo=None)
    return array._getvalue()


@_operation(types.none)
def prefetch(code: _Code, address: Any) -> None:
    """Start fetching a cache line. Any address is safe."""
    pointer = code.builder.inttoptr(address, _I8.as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(code.builder.module, kind, "llvm.prefetch.p0")
    code.builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])


@_operation(types.none)
def move(code: _Code, target: Any, to: Any, source: Any, start: Any, size: Any) -> None:
    pointers = code.pointer(target, to, size), code.pointer(source, start, size)
    cgutils.raw_memmove(code.builder, *pointers, size, 1)


@_operation(types.none)
def _copy128(code: _Code, target: Any, to: Any, source: Any, start: Any) -> None:
    code.store(target, to, code.load(source, start, ir.VectorType(_I8, 128)))


@helper
def copy(target: Any, to: int, source: Any, start: int, size: int) -> None:
    """Copy between ranges that do not overlap. At some alignments, libc's is ten times slower on AMD processors."""
    if size < 128:
        move(target, to, source, start, size)
        return
    _copy128(target, to, source, start)
    for done in range(128 - (np.int64(target.ctypes.data) + to & 63), size - 128, 128):
        _copy128(target, to + done, source, start + done)
    _copy128(target, to + size - 128, source, start + size - 128)


@_operation(types.none)
def fill(code: _Code, target: Any, to: Any, byte: Any, size: Any) -> None:
    """memset. A constant size becomes plain vector stores."""
    cgutils.memset(code.builder, code.pointer(target, to, size), size, code.builder.trunc(byte, _I8))


@_operation(types.int64)
def differences(code: _Code, first: Any, i: Any, second: Any, j: Any) -> Any:
    """Compare 32 bytes: bit n of the result is set where byte n differs."""
    kind = ir.VectorType(_I8, 32)
    unequal = code.builder.icmp_unsigned("!=", code.load(first, i, kind), code.load(second, j, kind))
    return code.builder.zext(code.builder.bitcast(unequal, _I32), _I64)


@_operation(types.int64)
def lowest_bit(code: _Code, word: Any) -> Any:
    return code.builder.cttz(word, ir.IntType(1)(0))


@_operation(types.int64)
def bit_length(code: _Code, word: Any) -> Any:
    return code.builder.sub(_I64(64), code.builder.ctlz(word, ir.IntType(1)(0)))


@_operation(types.none)
def transpose_words(code: _Code, target: Any, to: Any, step: Any, source: Any, *starts: Any) -> None:
    """Read four rows of four 32-bit words at ``starts``; write their columns from ``to``, ``step`` apart."""
    a, b, c, d = (code.load(source, start, ir.VectorType(_I32, 4)) for start in starts)
    for half in ([0, 4, 1, 5], [2, 6, 3, 7]):
        upper, lower = code.shuffle(a, b, half), code.shuffle(c, d, half)
        for picks in ([0, 1, 4, 5], [2, 3, 6, 7]):
            code.store(target, to, code.shuffle(upper, lower, picks))
            to = code.builder.add(to, step)


def _channels(count: int) -> tuple[Any, Any]:
    """Move 32 pixels of ``count`` bytes to, or from, planes that lie ``area`` apart."""

    def separate(code: _Code, planes: Any, to: Any, area: Any, pixels: Any, start: Any) -> None:
        block = code.load(pixels, start, ir.VectorType(_I8, 32 * count))
        for channel in range(count):
            code.store(planes, to, code.shuffle(block, block, list(range(channel, 32 * count, count))))
            to = code.builder.add(to, area)

    def interleave(code: _Code, pixels: Any, to: Any, planes: Any, start: Any, area: Any) -> None:
        starts = (code.builder.add(start, code.builder.mul(area, _I64(n % count))) for n in range(4))
        a, b, c, d = (code.load(planes, at, ir.VectorType(_I8, 32)) for at in starts)
        halves = code.shuffle(a, b, list(range(64))), code.shuffle(c, d, list(range(64)))
        code.store(pixels, to, code.shuffle(*halves, [32 * n + i for i in range(32) for n in range(count)]))

    return _operation(types.none)(separate), _operation(types.none)(interleave)


separate2, interleave2 = _channels(2)
separate3, interleave3 = _channels(3)
separate4, interleave4 = _channels(4)


@_operation(types.none)
def look_up_planes(code: _Code, planes: Any, to: Any, area: Any, count: Any, table: Any, numbers: Any, at: Any) -> None:
    """Look 32 numbers up in a table of 4-byte pixels, and write ``count`` planes that lie ``area`` apart."""
    build, pixels = code.builder, ir.Constant(ir.VectorType(_I32, 32), None)
    words = [code.load(numbers, build.add(at, _I64(n)), _I64) for n in range(0, 32, 8)]
    for n in range(32):
        number = build.and_(build.lshr(words[n // 8], _I64(n % 8 * 8)), _I64(255))
        pixels = build.insert_element(pixels, code.load(table, build.mul(number, _I64(4)), _I32), _I32(n))
    block = build.bitcast(pixels, ir.VectorType(_I8, 128))
    for plane in range(4):
        with build.if_then(build.icmp_signed("<", _I64(plane), count)):
            code.store(planes, to, code.shuffle(block, block, list(range(plane, 128, 4))))
        to = build.add(to, area)


def _shuffles(count: int) -> Any:
    """Look SHUFFLE numbers up in the ``count`` × SHUFFLE bytes from ``first`` of some tables."""

    def look_up(code: _Code, target: Any, to: Any, tables: Any, first: Any, numbers: Any, at: Any) -> None:
        build, kind = code.builder, ir.VectorType(_I8, SHUFFLE)
        wanted, result = code.load(numbers, at, kind), ir.Constant(kind, None)
        within = build.and_(wanted, ir.Constant(kind, [SHUFFLE - 1] * SHUFFLE))
        for lowest in range(0, count * SHUFFLE, SHUFFLE):
            part, found = code.load(tables, build.add(first, _I64(lowest)), kind), ir.Constant(kind, None)
            for n in map(_I32, range(SHUFFLE)):  # LLVM makes a byte shuffle of this
                found = build.insert_element(found, build.extract_element(part, build.extract_element(within, n)), n)
            result = build.select(
                build.icmp_unsigned("<", wanted, ir.Constant(kind, [lowest] * SHUFFLE)), result, found
            )
        code.store(target, to, result)

    return _operation(types.none)(look_up)


MOST_SHUFFLED = 256 if SHUFFLE == 64 else 96  # in a longer table, look_up_planes is faster
look_up_in_one, look_up_in_several = _shuffles(1), _shuffles(MOST_SHUFFLED // SHUFFLE)


@helper
def equal(first: Any, i: int, second: Any, j: int, size: int) -> bool:
    """Whether ``size`` bytes are the same."""
    if size < 64:
        unequal = 0
        for n in range(size):
            unequal |= load8(first, i + n) ^ load8(second, j + n)
        return unequal == 0
    for n in range(0, size - 64, 64):
        if differences(first, i + n, second, j + n) | differences(first, i + n + 32, second, j + n + 32):
            return False
    i, j = i + size - 64, j + size - 64
    return (differences(first, i, second, j) | differences(first, i + 32, second, j + 32)) == 0
