"""The types in which matrices are multiplied, and each CPU's instruction for them.

A word has 32 bits, and holds one, two or four numbers. One instruction multiplies the numbers of two words, and adds
the products to a sum, in every lane.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from prestomap.models.simd.code import Code
from prestomap.models.simd.cpus import Cpu
from prestomap.models.simd.maths import ROUNDER, sum_of_squares
from prestomap.models.simd.values import BYTE, FLOAT, HALF_WORD, WORD, Array, Value

Matrix = NDArray[np.float64]
_TINY = 1e-20


class PackedMatrix(NamedTuple):
    """
    Attributes:
        words: (row, word).
        units: (row,), what 1 stands for.
        starts: (row, run), the word that each run's sum starts from.
    """

    words: NDArray[np.int32]
    units: NDArray[np.float32]
    starts: NDArray[np.int32]


@dataclass(frozen=True)
class Numbers(ABC):
    """The defaults are those of a floating-point type."""

    cpu: Cpu

    name = ""
    per_word = 1
    is_integer = False

    @property
    def element(self) -> ir.Type:
        return ir.IntType(32 // self.per_word)

    @abstractmethod
    def encode(self, floats: Value) -> Value:
        """Words with one number each, in their low bits."""

    @abstractmethod
    def multiply_add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """All are vectors of words."""

    @abstractmethod
    def pack_matrix(self, weights: Matrix) -> PackedMatrix: ...

    def pack(self, floats: Sequence[Value]) -> Value:
        """`per_word` vectors as one."""
        bits = 32 // self.per_word
        words = self.encode(floats[-1])
        for vector in reversed(floats[:-1]):
            words = (words << bits) | (self.encode(vector) & (2**bits - 1))
        return words

    def rounded(self, floats: Value) -> Value:
        """As `encode` rounds them, where that is by more than a small share."""
        return floats + ROUNDER - ROUNDER if self.is_integer else floats

    def input_scale(self, code: Code, inputs: Array, length: int) -> Value:
        """What a column of floats is multiplied by before it is packed, so that no sum overflows."""
        return code.constant(code.floats, 1)

    def run_words(self, words: int) -> int:
        """Of a row, how many can be summed before the sum must be widened."""
        return words

    def add_run(self, total: Value, sums: Value) -> Value:
        return total + sums if self.is_integer else sums

    def as_floats(self, total: Value) -> Value:
        return total.to(FLOAT) if self.is_integer else total.bits_as(FLOAT)


class Float32(Numbers):
    name = "float32"

    def encode(self, floats: Value) -> Value:
        return floats.bits_as(WORD)

    def multiply_add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return weights.bits_as(FLOAT).times_plus(inputs.bits_as(FLOAT), sums.bits_as(FLOAT)).bits_as(WORD)

    def pack_matrix(self, weights: Matrix) -> PackedMatrix:
        return _packed(weights.astype(np.float32), np.ones(len(weights)))


class Bfloat16(Numbers):
    """The upper half of a float32. It needs AVX-512 BF16."""

    name = "bfloat16"
    per_word = 2

    def encode(self, floats: Value) -> Value:
        return (floats.bits_as(WORD) + 2**15) >> 16

    def multiply_add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return sums.bits_as(FLOAT).call("llvm.x86.avx512bf16.dpbf16ps.512", inputs, weights).bits_as(WORD)

    def pack_matrix(self, weights: Matrix) -> PackedMatrix:
        halves = (weights.astype(np.float32).view(np.uint32) + 2**15) >> 16
        return _packed(halves.astype(np.uint16), np.ones(len(weights)))


class Int16(Numbers):
    """For x86. Rows and columns are scaled to a length under 2**15, so their product fits in 32 bits."""

    name = "int16"
    per_word = 2
    is_integer = True
    LENGTH = 32_000

    def encode(self, floats: Value) -> Value:
        return (floats + ROUNDER).bits_as(WORD)

    def multiply_add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        if self.cpu.has("avx512vnni", "avxvnni"):
            return sums.call(f"llvm.x86.avx512.vpdpwssd.{32 * self.cpu.lanes}", inputs, weights)
        return sums + _pair_products(inputs.bits_as(HALF_WORD), weights.bits_as(HALF_WORD))

    def pack_matrix(self, weights: Matrix) -> PackedMatrix:
        units = np.linalg.norm(weights, axis=1) / self.LENGTH + _TINY
        return _packed(np.rint(weights / units[:, None]).astype(np.int16), units)

    def input_scale(self, code: Code, inputs: Array, length: int) -> Value:
        return (sum_of_squares(code, inputs, length).root() + _TINY).inverse() * self.LENGTH


class Int8(Numbers):
    """For x86, and NEON with dot products. Every CPU rounds to the same numbers, and gets the same sums.

    Without VNNI, x86 is fastest if it sums in 16 bits: a word's first two products go to one half of the sum, and its
    last two to the other. Such a sum may wrap around on the way, and is still right if it ends within 16 bits. So in a
    run of 16 words, the inputs and the weights of each half are held to lengths whose product is under 2**15.
    """

    name = "int8"
    per_word = 4
    is_integer = True
    RUN_WORDS = 16
    # Rounding can add 2.9 to each.
    WEIGHT_LENGTH = 170
    INPUT_LENGTH = 186
    LARGEST = 127

    @property
    def _offset(self) -> int:
        """x86 takes the inputs unsigned. Each sum starts from a value that makes up for this."""
        return 128 if self.cpu.architecture == "x86_64" else 0

    @property
    def _sums_in_halves(self) -> bool:
        return not self.cpu.has("avx512vnni", "avxvnni", "dotprod")

    def encode(self, floats: Value) -> Value:
        return (floats + (ROUNDER + self._offset)).bits_as(WORD)

    def multiply_add(self, sums: Value, weights: Value, inputs: Value) -> Value:
        if self.cpu.has("dotprod"):
            return sums.call("llvm.aarch64.neon.sdot.v4i32.v16i8", inputs.bits_as(BYTE), weights.bits_as(BYTE))
        if not self._sums_in_halves:
            return sums.call(f"llvm.x86.avx512.vpdpbusd.{32 * self.cpu.lanes}", inputs, weights)
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.cpu.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        products = inputs.bits_as(BYTE).call(name, weights.bits_as(BYTE), element=HALF_WORD)
        return (sums.bits_as(HALF_WORD) + products).bits_as(WORD)

    def run_words(self, words: int) -> int:
        return math.gcd(words, self.RUN_WORDS) if self._sums_in_halves else words

    def add_run(self, total: Value, sums: Value) -> Value:
        if not self._sums_in_halves:
            return total + sums
        halves = sums.bits_as(HALF_WORD)
        return total + _pair_products(halves, halves.like(1))

    def pack_matrix(self, weights: Matrix) -> PackedMatrix:
        run_words = math.gcd(weights.shape[1] // 4, self.RUN_WORDS)
        pairs = weights.reshape(len(weights), -1, run_words, 2, 2)  # (row, run, word, half, number)
        longest = np.sqrt((pairs**2).sum((2, 4))).max((1, 2))
        # A pair's products with inputs of 255 must fit in 16 bits too.
        largest = np.abs(pairs).sum(4).max((1, 2, 3))
        units = np.maximum(longest / self.WEIGHT_LENGTH, largest / self.LARGEST) + _TINY
        numbers = np.rint(weights / units[:, None]).astype(np.int8)

        excess = self._offset * numbers.reshape(pairs.shape).sum((2, 4), dtype=np.int32)
        if self._sums_in_halves:
            return _packed(numbers, units, (-excess).astype(np.int16).view(np.int32)[..., 0])
        return _packed(numbers, units, -excess.sum((1, 2), dtype=np.int32)[:, None])

    def input_scale(self, code: Code, inputs: Array, length: int) -> Value:
        zeros = code.constant(code.floats, 0)
        run_length = 4 * math.gcd(length // 4, self.RUN_WORDS)
        longest_squared = code.variable(zeros)
        largest = code.variable(zeros + _TINY)
        for run in code.loop(length, step=run_length):
            squares = [code.variable(zeros) for _ in range(4)]
            for first in code.loop(run + run_length, run, step=4):
                numbers = [inputs[first + place] for place in range(4)]
                for square, number in zip(squares, numbers, strict=True):
                    square.value = number.times_plus(number, square.value)
                largest.value = _largest([abs(number) for number in numbers]).at_least(largest.value)
            halves = [squares[0].value + squares[1].value, squares[2].value + squares[3].value]
            longest_squared.value = _largest([longest_squared.value, *halves])
        units = [longest_squared.value.root() / self.INPUT_LENGTH, largest.value / self.LARGEST]
        return _largest(units).inverse()


def _largest(values: Sequence[Value]) -> Value:
    return values[0] if len(values) == 1 else _largest(values[::2]).at_least(_largest(values[1::2]))


def _pair_products(left: Value, right: Value) -> Value:
    name = "llvm.x86.avx512.pmaddw.d.512" if left.lanes == 32 else "llvm.x86.avx2.pmadd.wd"
    return left.call(name, right, element=WORD)


def _packed(numbers: NDArray[Any], units: Matrix, starts: NDArray[np.int32] | None = None) -> PackedMatrix:
    if starts is None:
        starts = np.zeros((len(numbers), 1), np.int32)
    return PackedMatrix(np.ascontiguousarray(numbers).view(np.int32), units.astype(np.float32), starts)
