"""How to write an *operation*: something that a kernel can call, and that becomes a few machine instructions.

An operation is a Python function that runs while its kernel is compiled. Its arguments are not numbers but stand for
them, and each thing that it does with them emits one of LLVM's instructions. words.py has examples.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from sb3buf._kernels.jit import Function

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))

Operand: TypeAlias = "Value | int | list[int]"  # a number stands for itself in every lane


class _Code:
    """The function that is being compiled. There is only one, since numba compiles under a lock."""

    context: BaseContext
    builder: ir.IRBuilder


code = _Code()


def emit(instruction: str, *operands: object) -> "Value":
    """Append an instruction, which is named as in ``llvmlite.ir.IRBuilder``."""
    unwrapped = [getattr(operand, "raw", operand) for operand in operands]
    return Value(getattr(code.builder, instruction)(*unwrapped))


def call(name: str, result: ir.Type, *arguments: ir.Value) -> "Value":
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return emit("call", cgutils.get_or_insert_function(code.builder.module, kind, name), arguments)


def _operator(*instruction: str) -> Callable[["Value", Operand], "Value"]:
    return lambda first, second: emit(*instruction, first, first.like(second))


def _type_of(count: int, element: ir.IntType) -> ir.Type:
    if count == 1:
        return element
    return ir.VectorType(element, count)


class Value:
    """An unsigned integer, or a vector of ``count`` *lanes* that each hold one. It behaves as NumPy's arrays do."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        self.count = getattr(raw.type, "count", 1)
        self.element = getattr(raw.type, "element", raw.type)

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp_unsigned", "<")
    equals = _operator("icmp_unsigned", "==")
    differs = _operator("icmp_unsigned", "!=")

    def __neg__(self) -> "Value":
        return self.like(0) - self

    def __getitem__(self, lane: int) -> "Value":
        return emit("extract_element", self, I32(lane))

    def like(self, operand: Operand) -> "Value":
        """Give a constant the type of this value."""
        if isinstance(operand, Value):
            return operand
        return Value(self.raw.type(operand))

    def then(self) -> AbstractContextManager:
        """A block whose instructions run only if this truth value holds."""
        return code.builder.if_then(self.raw)

    def view(self, element: ir.IntType) -> "Value":
        """Divide the same bits into lanes of another width."""
        count = self.count * self.element.width // element.width
        return emit("bitcast", self, _type_of(count, element))

    def astype(self, element: ir.IntType) -> "Value":
        """Widen or narrow each lane."""
        instruction = "zext" if element.width > self.element.width else "trunc"
        return emit(instruction, self, _type_of(self.count, element))

    def take(self, lanes: Sequence[int], following: Operand = 0) -> "Value":
        """Pick lanes that are known beforehand. The numbers go on into a ``following`` vector."""
        picks = ir.VectorType(I32, len(lanes))(list(lanes))
        return emit("shuffle_vector", self, self.like(following), picks)

    def permute(self, lanes: "Value") -> "Value":
        """Pick the lanes that another vector names, modulo their number.

        LLVM makes one shuffle of this only if the two vectors come from memory, the result goes there, and none of
        the three is constant in a loop.
        """
        lanes &= self.count - 1
        return stack([emit("extract_element", self, lanes[number]) for number in range(self.count)])


def stack(values: list[Value]) -> Value:
    """Make a vector of single values."""
    vector = ir.VectorType(values[0].element, len(values))(None)
    for lane, value in enumerate(values):
        vector = emit("insert_element", vector, value, I32(lane))
    return vector


def where(condition: Value, chosen: Value, otherwise: Operand) -> Value:
    return emit("select", condition, chosen, chosen.like(otherwise))


class Array:
    """A flat array. Under ``NUMBA_BOUNDSCHECK=1`` every access is checked, as ordinary indexing is."""

    def __init__(self, kind: types.Array, raw: ir.Value) -> None:
        fields = code.context.make_array(kind)(code.context, code.builder, raw)
        self.data = fields.data
        self.size = Value(fields.nitems)

    def pointer(self, start: Value, count: Operand) -> ir.Value:
        """Point at ``count`` elements."""
        if code.context.enable_boundscheck:
            # Compared without a sign, a negative start or count is too large.
            outside = (self.size < start) | (self.size - start < count)
            with outside.then():
                code.context.call_conv.return_user_exc(code.builder, IndexError, ("access is out of bounds",))
        return code.builder.gep(self.data, [start.raw])

    def load(self, start: Value, size: int, element: ir.IntType = I8) -> Value:
        """Read ``size`` bytes, at any alignment, as lanes of ``element``."""
        kind = _type_of(8 * size // element.width, element)
        pointer = emit("bitcast", self.pointer(start, size), kind.as_pointer())
        return emit("load", pointer, "", 1)

    def store(self, start: Value, value: Value) -> None:
        size = value.count * value.element.width // 8
        pointer = emit("bitcast", self.pointer(start, size), value.raw.type.as_pointer())
        code.builder.store(value.raw, pointer.raw, align=1)


def operation(result: types.Type) -> Callable[[Function], Function]:
    """A decorator for operations that give this type. They are handed arrays, vectors, and integers of 64 bits."""

    def declare(function: Function) -> Function:
        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, packed: list) -> ir.Value:
            code.context = context
            code.builder = builder
            arguments = map(_wrap, signature.args[0], cgutils.unpack_tuple(builder, packed[0]))
            value = function(*arguments)
            return value.raw if value else context.get_dummy_value()

        return intrinsic(lambda _context, *kinds: (result(types.StarArgTuple.from_types(kinds)), generate))

    return declare


def _wrap(kind: types.Type, raw: ir.Value) -> Array | Value:
    """What stands for an argument of numba's type ``kind``."""
    if isinstance(kind, types.Array):
        return Array(kind, raw)
    if isinstance(raw.type, ir.VectorType):
        return Value(raw)
    return Value(code.context.cast(code.builder, raw, kind, types.int64))


gives_word = operation(types.int64)
gives_nothing = operation(types.none)
