"""Vectors of 64 bytes that a kernel holds in variables. Bit n of a *mask* stands for lane n; a *group* is 8 lanes.

LLVM splits them into whatever registers the processor has.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from sb3buf._kernels.words import _I8, _I32, _I64, _Code, _operation

_BYTES, _GROUPS, _QUARTER = ir.VectorType(_I8, 64), ir.VectorType(_I64, 8), ir.VectorType(_I8, 16)
LANES, EACH_BYTE = 64, 0x0101010101010101

# For each mask of one group: its bits as bytes, how many bits lie below each, and where the set ones are.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
WIDENED = (_BITS * np.uint8(255)).reshape(-1)
RANKS = (_BITS.cumsum(axis=1) - _BITS).astype(np.uint8).reshape(-1)
PLACES = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint8).reshape(-1)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _BYTES)


_gives_lanes, _gives_word, _gives_nothing = map(_operation, (_Lanes("lanes"), types.int64, types.none))


def _all(kind: Any, value: int) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _vector(code: _Code, values: list[Any]) -> Any:
    vector = ir.Constant(ir.VectorType(values[0].type, len(values)), None)
    for n, value in enumerate(values):
        vector = code.builder.insert_element(vector, value, _I32(n))
    return vector


def _call(code: _Code, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [it.type for it in arguments])
    return code.builder.call(cgutils.get_or_insert_function(code.builder.module, kind, name), arguments)


def _field(code: _Code, word: Any, start: int, bits: int) -> Any:
    return code.builder.and_(code.builder.lshr(word, _I64(start)), _I64((1 << bits) - 1))


def _count(code: _Code, mask: Any, start: int, bits: int) -> Any:
    return code.builder.ctpop(_field(code, mask, start, bits))


def _row(code: _Code, table: Any, mask: Any, group: int) -> Any:
    return code.load(table, code.builder.mul(_field(code, mask, 8 * group, 8), _I64(8)), _I64)


def _permute(code: _Code, source: Any, order: Any) -> Any:
    """LLVM makes one byte shuffle of this only if all three vectors are in memory, and none is constant in a loop."""
    build = code.builder
    within = build.and_(order, _all(_QUARTER, 15))
    return _vector(code, [build.extract_element(source, build.extract_element(within, _I32(n))) for n in range(16)])


def _truths(code: _Code, mask: Any) -> Any:
    """A mask as lanes. LLVM takes a plain cast apart bit by bit, unless the processor has mask registers."""
    build = code.builder
    words = build.bitcast(_vector(code, [mask] * 8), _BYTES)
    spread = code.shuffle(words, words, [n // 16 * 16 + n // 8 for n in range(64)])
    bits = ir.Constant(_BYTES, [1 << n % 8 for n in range(64)])
    return build.icmp_unsigned("==", build.and_(spread, bits), bits)


def _smaller(code: _Code, first: Any, second: Any) -> Any:
    return code.builder.select(code.builder.icmp_unsigned("<", first, second), first, second)


@_gives_word
def count_bits(code: _Code, word: Any) -> Any:
    return code.builder.ctpop(word)


@_gives_lanes
def zeros(code: _Code) -> Any:
    return _all(_BYTES, 0)


@_gives_lanes
def load(code: _Code, array: Any, offset: Any) -> Any:
    return code.load(array, offset, _BYTES)


@_gives_nothing
def store(code: _Code, array: Any, offset: Any, lanes: Any) -> None:
    code.store(array, offset, lanes)


@_gives_lanes
def add(code: _Code, first: Any, second: Any) -> Any:
    return code.builder.add(first, second)


@_gives_lanes
def subtract(code: _Code, first: Any, second: Any) -> Any:
    return code.builder.sub(first, second)


@_gives_lanes
def either(code: _Code, first: Any, second: Any) -> Any:
    return code.builder.or_(first, second)


@_gives_lanes
def changes(code: _Code, lanes: Any) -> Any:
    """Nonzero where a lane differs from the one before it in its group."""
    groups = code.builder.bitcast(lanes, _GROUPS)
    return code.builder.bitcast(code.builder.xor(groups, code.builder.shl(groups, _all(_GROUPS, 8))), _BYTES)


@_gives_lanes
def choose(code: _Code, mask: Any, where_set: Any, elsewhere: Any) -> Any:
    return code.builder.select(_truths(code, mask), where_set, elsewhere)


@_gives_word
def nonzero(code: _Code, lanes: Any) -> Any:
    return code.builder.bitcast(code.builder.icmp_unsigned("!=", lanes, _all(_BYTES, 0)), _I64)


@_gives_lanes
def zigzag(code: _Code, lanes: Any) -> Any:
    """0, −1, 1, −2… become 0, 1, 2, 3…"""
    return code.builder.xor(code.builder.add(lanes, lanes), code.builder.ashr(lanes, _all(_BYTES, 7)))


@_gives_lanes
def unzigzag(code: _Code, lanes: Any) -> Any:
    build, ones = code.builder, _all(_BYTES, 1)
    return build.xor(build.lshr(lanes, ones), build.sub(_all(_BYTES, 0), build.and_(lanes, ones)))


@_gives_lanes
def distance(code: _Code, first: Any, second: Any) -> Any:
    """Roughly the bits that a difference takes: 0 between equal lanes, and from 3 to 7 between others."""
    build = code.builder
    apart = _smaller(code, build.sub(first, second), build.sub(second, first))
    some = _smaller(code, apart, _all(_BYTES, 1))
    return build.add(_smaller(code, apart, _all(_BYTES, 5)), build.add(some, some))


@_gives_word
def total(code: _Code, lanes: Any) -> Any:
    wide = code.builder.zext(lanes, ir.VectorType(_I32, 64))
    return code.builder.zext(_call(code, "llvm.vector.reduce.add.v64i32", _I32, wide), _I64)


@_gives_word
def permute_word(code: _Code, word: Any, order: Any) -> Any:
    """Byte n of the result is that byte of ``word`` which byte n of ``order`` names."""
    build, kind = code.builder, ir.VectorType(_I8, 8)
    shifts = build.shl(build.zext(build.bitcast(order, kind), _GROUPS), _all(_GROUPS, 3))
    return build.bitcast(build.trunc(build.lshr(_vector(code, [word] * 8), shifts), kind), _I64)


@_gives_lanes
def spreading(code: _Code, mask: Any) -> Any:
    """The order for `spread`: for each lane, the rank in its quarter of the mask's latest lane so far."""
    build = code.builder
    sums = build.bitcast(build.zext(_truths(code, mask), _BYTES), _GROUPS)
    for shift in (8, 16, 32):
        sums = build.add(sums, build.shl(sums, _all(_GROUPS, shift)))
    sums = build.bitcast(sums, _BYTES)
    carried = code.shuffle(sums, _all(_BYTES, 0), [n // 16 * 16 + 7 if n & 8 else 64 + n for n in range(64)])
    return build.sub(build.add(sums, carried), _all(_BYTES, 1))


@_gives_nothing
def spread(code: _Code, target: Any, to: Any, source: Any, start: Any, mask: Any, orders: Any, order: Any) -> None:
    """Consecutive bytes go to the lanes of the mask, and repeat in the rest of a group. It may read 64 bytes."""
    build = code.builder
    for n in range(0, 64, 16):
        quarter = code.load(source, build.add(start, _count(code, mask, 0, n)), _QUARTER)
        picked = _permute(code, quarter, code.load(orders, build.add(order, _I64(n)), _QUARTER))
        code.store(target, build.add(to, _I64(n)), picked)


@_gives_lanes
def gathering(code: _Code, mask: Any, places: Any) -> Any:
    """The order for `gather`: each group's lanes of the mask first."""
    rows = _vector(code, [_row(code, places, mask, group) for group in range(8)])
    return code.builder.add(code.builder.bitcast(rows, _BYTES), ir.Constant(_BYTES, [n & 8 for n in range(64)]))


@_gives_nothing
def gather(code: _Code, array: Any, offset: Any, lanes: Any, at: Any, mask: Any, orders: Any, order: Any) -> None:
    """The lanes of the mask go to consecutive bytes. It may spoil the 8 bytes after them."""
    build = code.builder
    for n in range(0, 64, 16):
        quarter = code.load(lanes, build.add(at, _I64(n)), _QUARTER)
        picked = _permute(code, quarter, code.load(orders, build.add(order, _I64(n)), _QUARTER))
        for half in (0, 1):
            group = build.extract_element(build.bitcast(picked, ir.VectorType(_I64, 2)), _I32(half))
            code.store(array, build.add(offset, _count(code, mask, 0, n + 8 * half)), group)


@_gives_word
def group_widths(code: _Code, lanes: Any) -> Any:
    """A byte for each group: how many bits its largest lane has."""
    build, kind = code.builder, ir.VectorType(_I8, 8)
    groups = build.bitcast(lanes, _GROUPS)
    for shift in (32, 16, 8):
        groups = build.or_(groups, build.lshr(groups, _all(_GROUPS, shift)))
    leading = _call(code, "llvm.ctlz.v8i8", kind, build.trunc(groups, kind), ir.IntType(1)(0))
    return build.bitcast(build.sub(_all(kind, 8), leading), _I64)


@_gives_word
def group_counts(code: _Code, mask: Any) -> Any:
    """A byte for each group: how many of its lanes the mask has."""
    kind = ir.VectorType(_I8, 8)
    return code.builder.bitcast(_call(code, "llvm.ctpop.v8i8", kind, code.builder.bitcast(mask, kind)), _I64)


def _products(code: _Code, *words: Any) -> Any:
    narrow, wide = ir.VectorType(_I8, 8), ir.VectorType(ir.IntType(16), 8)
    return code.builder.mul(*(code.builder.zext(code.builder.bitcast(it, narrow), wide) for it in words))


@_gives_word
def groups_below(code: _Code, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Of words with a byte for each group: a bit for each group in which a × b < c × d."""
    below = code.builder.icmp_unsigned("<", _products(code, a, b), _products(code, c, d))
    return code.builder.zext(code.builder.bitcast(below, _I8), _I64)


@_gives_word
def sum_products(code: _Code, a: Any, b: Any) -> Any:
    """The sum of a × b over the groups, which must fit in 16 bits."""
    return code.builder.zext(_call(code, "llvm.vector.reduce.add.v8i16", ir.IntType(16), _products(code, a, b)), _I64)


def _transpose_bits(code: _Code, groups: Any) -> Any:
    """In each group, bit i of byte j changes places with bit j of byte i."""
    build = code.builder
    for shift, moved in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)):
        swap = build.and_(build.xor(groups, build.lshr(groups, _all(_GROUPS, shift))), _all(_GROUPS, moved))
        groups = build.xor(build.xor(groups, swap), build.shl(swap, _all(_GROUPS, shift)))
    return groups


@_gives_word
def store_bit_planes(code: _Code, array: Any, offset: Any, lanes: Any, widths: Any) -> Any:
    """Write as many bit planes of each group as its byte of ``widths`` says. Returns their end; 8 more are spoilt."""
    groups = _transpose_bits(code, code.builder.bitcast(lanes, _GROUPS))
    for n in range(8):
        code.store(array, offset, code.builder.extract_element(groups, _I32(n)))
        offset = code.builder.add(offset, _field(code, widths, 8 * n, 8))
    return offset


@_gives_lanes
def load_bit_planes(code: _Code, array: Any, offset: Any, widths: Any) -> Any:
    """The reverse, for widths of at most 8. It reads up to 8 bytes past their end."""
    build = code.builder
    starts = build.mul(widths, _I64(EACH_BYTE - 1))
    groups = _vector(
        code, [code.load(array, build.add(offset, _field(code, starts, 8 * n, 8)), _I64) for n in range(8)]
    )
    half = build.shl(build.zext(build.bitcast(widths, ir.VectorType(_I8, 8)), _GROUPS), _all(_GROUPS, 2))
    foreign = build.shl(build.shl(_all(_GROUPS, -1), half), half)  # a shift by 64 would be undefined
    return build.bitcast(_transpose_bits(code, build.and_(groups, build.xor(foreign, _all(_GROUPS, -1)))), _BYTES)
