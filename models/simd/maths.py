"""Functions of vectors, from additions and multiplications alone, so that every CPU gives the same bits."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from prestomap.models.simd.code import Code
from prestomap.models.simd.values import FLOAT, WORD, Array, Value

# Added to a float32 of less than 2**22, this rounds it, and leaves the integer in its low bits.
ROUNDER = 1.5 * 2**23
_FRACTION_BITS = 23
_LEAST_EXPONENT = -60


def fitted(function: Callable[[NDArray[np.float64]], NDArray[np.float64]], reach: float, degree: int) -> list[float]:
    """The coefficients, the lowest first, of a polynomial that is close to the function from -reach to reach."""
    series = Chebyshev.interpolate(function, degree, domain=[-reach, reach])
    return [round(float(np.float32(coefficient)), 12) for coefficient in series.convert(kind=Polynomial).coef]


def polynomial(variable: Value, coefficients: Sequence[float]) -> Value:
    result = variable.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(variable, coefficient)
    return result


def power_of_two(exponent: Value, degree: int) -> Value:
    """For exponents of up to 127. The degree sets the error: 0.2% for 2, and 3e-7 for 5."""
    exponent = exponent.at_least(_LEAST_EXPONENT)
    whole = exponent + ROUNDER
    power_of_rest = polynomial(exponent - (whole - ROUNDER), fitted(np.exp2, 0.5, degree))
    return (power_of_rest.bits_as(WORD) + (whole.bits_as(WORD) << _FRACTION_BITS)).bits_as(FLOAT)


def sum_of_squares(code: Code, vectors: Array, length: int) -> Value:
    """Lane by lane. Four sums are kept, so that none waits for its last addition."""
    sums = [code.variable(code.constant(code.floats, 0)) for _ in range(4)]
    for first in code.loop(length, step=4):
        for place, partial in enumerate(sums):
            vector = vectors[first + place]
            partial.value = vector.times_plus(vector, partial.value)
    return (sums[0].value + sums[1].value) + (sums[2].value + sums[3].value)


def transposed(square: Sequence[Value]) -> list[Value]:
    """Of as many vectors as they have lanes. Blocks change places across the diagonal, the largest first."""
    rows = list(square)
    lanes = len(rows)
    size = lanes // 2
    while size:
        upper_lanes = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        lower_lanes = [lanes + lane if lane & size else lane + size for lane in range(lanes)]
        for row in range(lanes):
            if not row & size:
                upper = rows[row]
                lower = rows[row + size]
                rows[row] = upper.shuffled(lower, upper_lanes)
                rows[row + size] = upper.shuffled(lower, lower_lanes)
        size //= 2
    return rows
