"""Numbers, vectors and arrays of a function that is being written. Using one adds an instruction to that function."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

FLOAT = ir.FloatType()
BYTE = ir.IntType(8)
HALF_WORD = ir.IntType(16)
WORD = ir.IntType(32)
INDEX = ir.IntType(64)


@dataclass(frozen=True)
class Value:
    """A number or a vector. Beside a vector, a number counts for each of its lanes."""

    builder: ir.IRBuilder
    raw: Any

    @property
    def element(self) -> ir.Type:
        return getattr(self.raw.type, "element", self.raw.type)

    @property
    def lanes(self) -> int:
        return int(getattr(self.raw.type, "count", 1))

    def like(self, other: "Operand") -> "Value":
        """The other, with this one's type."""
        if not isinstance(other, Value):
            return self._of(ir.Constant(self.raw.type, other))
        return other if other.lanes == self.lanes else other.spread(self.lanes)

    def spread(self, lanes: int) -> "Value":
        """A vector with this number in every lane."""
        blank = ir.Constant(ir.VectorType(self.raw.type, lanes), ir.Undefined)
        first_lane = self._of(self.builder.insert_element(blank, self.raw, WORD(0)))
        return first_lane.shuffled(first_lane, [0] * lanes)

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """The named lanes of this vector followed by the other."""
        choice = ir.Constant(ir.VectorType(WORD, len(lanes)), list(lanes))
        return self._of(self.builder.shuffle_vector(self.raw, other.raw, choice))

    def __add__(self, other: "Operand") -> "Value":
        return self._arithmetic(self.builder.fadd, self.builder.add, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._arithmetic(self.builder.fsub, self.builder.sub, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._arithmetic(self.builder.fmul, self.builder.mul, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._with(self.builder.fdiv, other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._with(self.builder.udiv, other)

    def __and__(self, other: "Operand") -> "Value":
        return self._with(self.builder.and_, other)

    def __or__(self, other: "Operand") -> "Value":
        return self._with(self.builder.or_, other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._with(self.builder.shl, other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._with(self.builder.lshr, other)

    def __lt__(self, other: "Operand") -> "Value":
        compare = self.builder.fcmp_ordered if self.element == FLOAT else self.builder.icmp_signed
        return self._of(compare("<", self.raw, self.like(other).raw))

    def __abs__(self) -> "Value":
        return self._standard("fabs")

    def root(self) -> "Value":
        return self._standard("sqrt")

    def inverse(self) -> "Value":
        return self.like(1) / self

    def times_plus(self, factor: "Operand", addend: "Operand") -> "Value":
        """With one rounding."""
        return self._standard("fma", self.like(factor), self.like(addend))

    def choose(self, if_true: "Value", if_false: "Operand") -> "Value":
        return self._of(self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def at_least(self, other: "Operand") -> "Value":
        return (self.like(other) < self).choose(self, other)

    def at_most(self, other: "Operand") -> "Value":
        return (self < other).choose(self, other)

    def to(self, element: ir.Type) -> "Value":
        """Integers as floats, or as integers of another size."""
        wanted = ir.VectorType(element, self.lanes) if self.lanes > 1 else element
        if element == FLOAT:
            return self._of(self.builder.sitofp(self.raw, wanted))
        convert = self.builder.trunc if element.width < self.element.width else self.builder.sext
        return self._of(convert(self.raw, wanted))

    def bits_as(self, element: ir.Type) -> "Value":
        """The same vector of bits, cut into other elements."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return self._of(self.builder.bitcast(self.raw, ir.VectorType(element, lanes)))

    def call(self, intrinsic: str, *others: "Value", element: ir.Type | None = None) -> "Value":
        """One of LLVM's intrinsics. It gives a vector of as many bits as this one, of the same `element` by default."""
        result = self.bits_as(element or self.element).raw.type
        arguments = [value.raw for value in (self, *others)]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.builder.module.declare_intrinsic(intrinsic, fnty=signature)
        return self._of(self.builder.call(function, arguments))

    def _standard(self, name: str, *others: "Value") -> "Value":
        return self.call(f"llvm.{name}.v{self.lanes}f32", *others)

    def _arithmetic(self, of_floats: Callable[..., Any], of_integers: Callable[..., Any], other: "Operand") -> "Value":
        return self._with(of_floats if self.element == FLOAT else of_integers, other)

    def _with(self, instruction: Callable[..., Any], other: "Operand") -> "Value":
        return self._of(instruction(self.raw, self.like(other).raw))

    def _of(self, raw: Any) -> "Value":
        return Value(self.builder, raw)


Operand = Value | float
Index = Value | int


@dataclass(frozen=True)
class Array:
    """Numbers or vectors in memory, in C order. No index is checked. The first length may be unknown, and is then 0."""

    builder: ir.IRBuilder
    pointer: Any
    element: ir.Type
    shape: tuple[Index, ...]

    def at(self, *indices: Index) -> "Array":
        """The part with these first indices."""
        offset = Value(self.builder, INDEX(0))
        for axis, length in enumerate(self.shape):
            offset = offset * length + (indices[axis] if axis < len(indices) else 0)
        pointer = self.builder.gep(self.pointer, [offset.raw], source_etype=self.element)
        return replace(self, pointer=pointer, shape=self.shape[len(indices) :])

    def starting(self, first: Index) -> "Array":
        """As `array[first:]` in NumPy."""
        return replace(self, pointer=self.at(first).pointer)

    def view(self, element: ir.Type, *shape: Index) -> "Array":
        return replace(self, element=element, shape=shape)

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Value:
        return Value(self.builder, self.builder.load(self._address(indices), typ=self.element, align=1))

    def __setitem__(self, indices: Index | tuple[Index, ...], value: Value) -> None:
        self.builder.store(value.raw, self._address(indices), align=1)

    def _address(self, indices: Index | tuple[Index, ...]) -> Any:
        return self.at(*indices if isinstance(indices, tuple) else [indices]).pointer


def byte_size(element: ir.Type, shape: Sequence[int]) -> int:
    return _bits(element) // 8 * math.prod(shape)


def _bits(kind: ir.Type) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count) * _bits(kind.element)
    return 32 if kind == FLOAT else int(kind.width)
