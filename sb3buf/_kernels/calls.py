"""Kernels that call other kernels by address, so that one compiled read serves every codec and transform.

Each callee is compiled on its own, and only once a pipeline needs it.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from sb3buf._kernels.jit import Address, Function, Table, compiled_address

_BYTES = types.uint8[::1]
_ROWS = types.int64[:, ::1]

# The columns of a table of stages. SETTINGS is the first of three.
STAGE_ADDRESS, STAGE_BYTES, STAGE_SETTINGS = range(3)


class Decoding(NamedTuple):
    """A codec's ``kernel(plan, blocks, out, scratch, settings)`` for one type of frame.

    It carries out every step of the plan, and says whether each record was whole.
    """

    kernel: Function
    settings: Table
    scratch_bytes: int
    pixel_settings: Table | None = None  # any with which it gives a frame's channels side by side, and not as planes

    @property
    def address(self) -> Address:
        return compiled_address(self.kernel, (_ROWS, _ROWS, _BYTES, _BYTES, types.int64[::1]))


class Stage(NamedTuple):
    """A ``kernel(source, out, *settings)`` that undoes one of the steps before a codec, for any number of frames."""

    kernel: Function
    settings: tuple[int, int, int]
    growth: int = 1  # the bytes that it writes for each that it reads


class Program(NamedTuple):
    """All that a read needs to know of a pipeline, which is worked out once."""

    stack: int
    newest_first: bool
    frame_bytes: int  # as the codec decodes a frame
    decode: Address  # of the codec's kernel, or 0 if Python has to call the codec
    settings: Table  # that kernel's
    scratch_bytes: int
    stages: Table
    parts: int  # of an item, which each go through the stages alone
    spare_bytes: int  # for what passes from one stage to the next


def stage_table(stages: list[Stage], size: int) -> Table:
    """A row for each of some stages, of which the first is given ``size`` bytes."""
    rows = []
    for stage in stages:
        size *= stage.growth
        address = compiled_address(stage.kernel, (_BYTES, _BYTES, types.int64, types.int64, types.int64))
        rows.append((address, size, *stage.settings))
    return np.array(rows, np.int64).reshape(-1, STAGE_SETTINGS + 3)


def _caller(result: types.Type) -> Function:
    """The operation that calls a kernel which gives this type, given its address and then its arguments."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, packed: list) -> ir.Value:
        convention = context.call_conv
        kinds = signature.args[0][1:]
        address, *arguments = cgutils.unpack_tuple(builder, packed[0])
        function = builder.inttoptr(address, convention.get_function_type(result, kinds).as_pointer())
        status, value = convention.call_function(builder, function, result, kinds, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return value

    return intrinsic(lambda _context, *kinds: (result(types.StarArgTuple.from_types(kinds)), generate))


call_decoding = _caller(types.boolean)
call_stage = _caller(types.none)
