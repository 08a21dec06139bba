"""Vectors of 64 bytes, or *lanes*, that a kernel holds in variables.

A *group* is 8 lanes, and a *quarter* is 16. One integer can hold a bit for each lane, which makes it a *mask*, or else
a byte for each group. LLVM splits the vectors into whatever registers the processor has.
"""

import operator

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from sb3buf._kernels.emit import (
    I1,
    I8,
    I16,
    I32,
    I64,
    Array,
    Value,
    call,
    emit,
    gives_nothing,
    gives_word,
    operation,
    stack,
    where,
)

LANES = 64
EACH_BYTE = 0x0101010101010101

# Three tables, which have a word for each of the 256 masks of one group. Byte n of the word tells…
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
WIDENED = (255 * _BITS).view(np.int64).ravel()  # …whether bit n is set, as 255 or 0
RANKS = (_BITS.cumsum(axis=1, dtype=np.uint8) - _BITS).view(np.int64).ravel()  # …how many bits below n are set
SET_BITS = np.argsort(1 - _BITS, kind="stable").astype(np.uint8).view(np.int64).ravel()  # …which is the nth set bit


class _LanesType(types.Type):
    """What numba calls a vector."""


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    """What LLVM calls it."""

    def __init__(self, manager: object, kind: _LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(I8, LANES))


gives_lanes = operation(_LanesType("lanes"))
add = gives_lanes(operator.add)
subtract = gives_lanes(operator.sub)
either = gives_lanes(operator.or_)


@gives_lanes
def repeat(word: Value) -> Value:
    """Make every group the bytes of a word."""
    return stack([word] * 8).view(I8)


@gives_lanes
def load(array: Array, at: Value) -> Value:
    return array.load(at, LANES)


store = gives_nothing(Array.store)


def _truths(mask: Value) -> Value:
    """A mask as lanes of one bit. LLVM takes a plain cast apart bit by bit, unless the processor has mask registers."""
    repeated = stack([mask] * 8).view(I8)
    # Each lane takes its group's byte of the mask, from within its own quarter, and tests its own bit of that.
    own_byte = repeated.take([lane // 16 * 16 + lane // 8 for lane in range(LANES)])
    return (own_byte & [1 << lane % 8 for lane in range(LANES)]).differs(0)


@gives_lanes
def choose(mask: Value, chosen: Value, otherwise: Value) -> Value:
    return where(_truths(mask), chosen, otherwise)


@gives_word
def merge(mask: Value, chosen: Value, otherwise: Value) -> Value:
    """Take the bits of one word where the mask is set, and those of another elsewhere."""
    return otherwise ^ (otherwise ^ chosen) & mask


@gives_word
def nonzero(lanes: Value) -> Value:
    """The mask of the lanes that are not 0."""
    return lanes.differs(0).view(I64)


@gives_lanes
def changes(lanes: Value) -> Value:
    """Nonzero where a lane differs from the one before it in its group."""
    groups = lanes.view(I64)
    return (groups ^ groups << 8).view(I8)


@gives_lanes
def zigzag(lanes: Value) -> Value:
    """Turn 0, −1, 1, −2… into 0, 1, 2, 3…"""
    return (lanes + lanes) ^ -(lanes >> 7)


@gives_lanes
def unzigzag(lanes: Value) -> Value:
    return lanes >> 1 ^ -(lanes & 1)


def _minimum(first: Value, second: Value | int) -> Value:
    return where(first < second, first, second)


@gives_lanes
def distance(first: Value, second: Value) -> Value:
    """Roughly the bits that a difference takes: 0 between equal lanes, and from 3 to 7 between others."""
    apart = _minimum(first - second, second - first)
    return _minimum(apart, 5) + _minimum(apart, 1) * 2


@gives_word
def total(lanes: Value) -> Value:
    return call("llvm.vector.reduce.add.v64i32", I32, lanes.astype(I32).raw).astype(I64)


@gives_word
def count_bits(word: Value) -> Value:
    return emit("ctpop", word)


def _count_below(mask: Value, lane: int) -> Value:
    """How many lanes of a mask lie before this one."""
    return emit("ctpop", mask & ((1 << lane) - 1))


@gives_word
def permute_word(word: Value, order: Value) -> Value:
    """Byte n of the result is that byte of ``word`` which byte n of ``order`` names."""
    shifts = order.view(I8).astype(I64) * 8
    return (stack([word] * 8) >> shifts).astype(I8).view(I64)


@gives_nothing
def plan_spread(order: Array, mask: Value) -> None:
    """Write the ``order`` for :func:`spread`: for each lane, the rank in its quarter of the mask's latest so far."""
    # Three shifts give the running sums within each group.
    sums = _truths(mask).astype(I8).view(I64)
    for shift in (8, 16, 32):
        sums += sums << shift
    sums = sums.view(I8)
    # A quarter's second group adds the last sum of its first. The first adds zeros, from beyond the vector.
    carried = sums.take([lane // 16 * 16 + 7 if lane & 8 else LANES + lane for lane in range(LANES)])
    order.store(mask.like(0), sums + carried - 1)


@gives_nothing
def spread(target: Array, to: Value, source: Array, start: Value, mask: Value, order: Array) -> None:
    """Move consecutive bytes to the lanes of the mask, and repeat each up to the next. It may read 64 bytes."""
    for lane in range(0, LANES, 16):
        quarter = source.load(start + _count_below(mask, lane), 16)
        target.store(to + lane, quarter.permute(order.load(to.like(lane), 16)))


@gives_nothing
def plan_gather(order: Array, mask: Value, set_bits: Array) -> None:
    """Write the ``order`` for :func:`gather`, which has each group's lanes of the mask first. It takes SET_BITS."""
    groups = [emit("load", set_bits.pointer(mask >> lane & 255, 1)) for lane in range(0, LANES, 8)]
    within_quarter = stack(groups).view(I8) + [lane & 8 for lane in range(LANES)]
    order.store(mask.like(0), within_quarter)


@gives_nothing
def gather(target: Array, to: Value, source: Array, start: Value, mask: Value, order: Array) -> None:
    """Move the lanes of the mask to consecutive bytes. It may spoil the 8 bytes after them."""
    for lane in range(0, LANES, 16):
        quarter = source.load(start + lane, 16)
        groups = quarter.permute(order.load(to.like(lane), 16)).view(I64)
        target.store(to + _count_below(mask, lane), groups[0])
        target.store(to + _count_below(mask, lane + 8), groups[1])


@gives_word
def group_widths(lanes: Value) -> Value:
    """A byte for each group: how many bits its largest lane has."""
    groups = lanes.view(I64)
    for shift in (32, 16, 8):
        groups |= groups >> shift
    merged = groups.astype(I8)
    leading_zeros = call("llvm.ctlz.v8i8", merged.raw.type, merged.raw, I1(0))
    return (merged.like(8) - leading_zeros).view(I64)


@gives_word
def group_counts(mask: Value) -> Value:
    """A byte for each group: how many of its lanes the mask has."""
    groups = mask.view(I8).raw
    return call("llvm.ctpop.v8i8", groups.type, groups).view(I64)


def _products(first: Value, second: Value) -> Value:
    return first.view(I8).astype(I16) * second.view(I8).astype(I16)


@gives_word
def groups_below(a: Value, b: Value, c: Value, d: Value) -> Value:
    """Of words with a byte for each group: a bit for each group in which a × b < c × d."""
    return (_products(a, b) < _products(c, d)).view(I8).astype(I64)


@gives_word
def sum_products(a: Value, b: Value) -> Value:
    """The sum of a × b over the groups, which must fit in 16 bits."""
    return call("llvm.vector.reduce.add.v8i16", I16, _products(a, b).raw).astype(I64)


def _transpose_bits(groups: Value) -> Value:
    """In each group, bit i of byte j changes places with bit j of byte i. See Hacker's Delight, section 7-3."""
    for shift, moved in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)):
        swap = (groups ^ groups >> shift) & moved
        groups = groups ^ swap ^ swap << shift
    return groups


@gives_word
def store_bit_planes(array: Array, at: Value, lanes: Value, widths: Value) -> Value:
    """Write as many bit planes of each group as its byte of ``widths`` says. Return their end; 8 more are spoilt."""
    groups = _transpose_bits(lanes.view(I64))
    for group in range(8):
        array.store(at, groups[group])
        at += widths >> 8 * group & 255
    return at


@gives_lanes
def load_bit_planes(array: Array, at: Value, widths: Value) -> Value:
    """Undo :func:`store_bit_planes`, for widths of at most 8. It reads up to 8 bytes past their end."""
    starts = widths * (EACH_BYTE - 1)  # each byte becomes the sum of those below it
    groups = stack([array.load(at + (starts >> 8 * group & 255), 8, I64) for group in range(8)])
    # Clear what was read of the following groups. The shift comes in halves, since one by 64 would be undefined.
    half = widths.view(I8).astype(I64) * 4
    following = groups.like(-1) << half << half
    return _transpose_bits(groups & (following ^ -1)).view(I8)
