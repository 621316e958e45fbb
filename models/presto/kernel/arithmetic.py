"""The precisions in which the kernel can work."""

import math
from dataclasses import dataclass

import numpy as np

from prestomap.models.simd.cpus import Cpu
from prestomap.models.simd.maths import fitted, polynomial
from prestomap.models.simd.numbers import Bfloat16, Float32, Int8, Int16, Matrix, Numbers
from prestomap.models.simd.values import Value


@dataclass(frozen=True)
class Arithmetic:
    """The types of the layers' products and of attention's. Tokens, norms and sums are always float32."""

    layers: Numbers
    attention: Numbers

    def __str__(self) -> str:
        return self.layers.name

    @property
    def cpu(self) -> Cpu:
        return self.layers.cpu

    @property
    def is_full(self) -> bool:
        """Whether it is as precise as the torch model."""
        return isinstance(self.layers, Float32)

    @property
    def softmax_degree(self) -> int:
        return 5 if self.is_full else 2

    def gelu(self, inputs: Value) -> Value:
        """The input's positive part, less a bump that dies out. The error is under 1e-5 in full precision, or 3e-3."""
        reach, degree = (2.75, 13) if self.is_full else (1.75, 5)
        from_middle = (abs(inputs) - reach).at_most(reach)
        return inputs.at_least(0) - polynomial(from_middle, fitted(lambda place: _bump(place + reach), reach, degree))


def _bump(sizes: Matrix) -> Matrix:
    return np.array([size * math.erfc(size / math.sqrt(2)) / 2 for size in sizes])


def full_precision(cpu: Cpu) -> Arithmetic:
    return Arithmetic(Float32(cpu), Float32(cpu))


def arithmetics(cpu: Cpu, precision: str) -> list[Arithmetic]:
    """Those that this CPU has for a precision, the fastest first."""
    if precision == "bfloat16":
        return [Arithmetic(Bfloat16(cpu), Bfloat16(cpu))] if cpu.has("avx512bf16") else []
    integers = []
    if precision == "auto" and cpu.architecture == "x86_64":
        integers = [Arithmetic(Int8(cpu), Int16(cpu)), Arithmetic(Int16(cpu), Int16(cpu))]
    if precision == "auto" and cpu.has("dotprod"):
        integers = [Arithmetic(Int8(cpu), Float32(cpu))]
    return [*integers, full_precision(cpu)]
