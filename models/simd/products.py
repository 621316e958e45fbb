"""Matrix products, a tile at a time.

Each lane is a column of its own, and never meets another. A strip is a few vectors side by side, as (vector, row).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prestomap.models.simd.code import Code
from prestomap.models.simd.numbers import Matrix, Numbers
from prestomap.models.simd.values import Array, Index, Value

# [row][vector].
Tile = list[list[Value]]
_WORDS_IN_A_TURN = 2


def tile_product(
    code: Code,
    numbers: Numbers,
    starts: Tile,
    words: Index,
    left: Callable[[int, Value], Value],
    right: Callable[[int, Value], Value],
) -> Tile:
    """Add to `starts` the products of the words `left(row, word)` and the vectors of words `right(vector, word)`."""
    sums = [[code.variable(start) for start in row] for row in starts]
    unrolled = math.gcd(words, _WORDS_IN_A_TURN) if isinstance(words, int) else 1
    for first in code.loop(words, step=unrolled):
        for word in (first + ahead for ahead in range(unrolled)):
            inputs = [right(vector, word) for vector in range(len(sums[0]))]
            for row, row_sums in enumerate(sums):
                weights = left(row, word).spread(code.cpu.lanes)
                for partial, vector in zip(row_sums, inputs, strict=True):
                    partial.value = numbers.multiply_add(partial.value, weights, vector)
    return [[partial.value for partial in row] for row in sums]


def zero_tile(code: Code, rows: int, vectors: int) -> Tile:
    return [[code.constant(code.words, 0)] * vectors] * rows


class Output(NamedTuple):
    vector: int
    row: Value
    value: Value


class Linear:
    """A layer whose (output, input) weights are tables of the function."""

    def __init__(self, code: Code, numbers: Numbers, weights: Matrix, bias: Matrix, packed_inputs: Array) -> None:
        """`packed_inputs` is scratch, which layers may share."""
        self._code = code
        self._numbers = numbers
        self._outputs, self._inputs = weights.shape
        self._rows = code.cpu.tile_rows
        matrix = numbers.pack_matrix(weights)
        self._run_words = numbers.run_words(matrix.words.shape[1])
        self._runs = matrix.words.shape[1] // self._run_words
        # In the order in which they are read: (tile, run, word, row).
        by_tile = matrix.words.reshape(-1, self._rows, self._runs, self._run_words)
        self._weights = code.table(by_tile.transpose(0, 2, 3, 1))
        self._starts = code.table(matrix.starts)
        self._units = code.table(matrix.units)
        self._bias = code.table(bias.astype(np.float32))
        self._packed_inputs = packed_inputs

    def __call__(self, strip: Array, factors: Sequence[Value]) -> Iterator[Output]:
        """The layer's outputs for the strip's vectors, each of which counts as multiplied by its factor."""
        code = self._code
        packed = self._packed_inputs.view(code.words, 0, len(factors))
        units = [factor / self._pack(strip.at(vector), packed, vector) for vector, factor in enumerate(factors)]
        for tile in code.loop(self._outputs // self._rows):
            for place, row_totals in enumerate(self._totals(tile, packed, len(factors))):
                row = tile * self._rows + place
                for vector, total in enumerate(row_totals):
                    unit = units[vector] * self._units[row]
                    yield Output(vector, row, self._numbers.as_floats(total).times_plus(unit, self._bias[row]))

    def _pack(self, inputs: Array, packed: Array, vector: int) -> Value:
        """Returns what the inputs were multiplied by."""
        per_word = self._numbers.per_word
        scale = self._numbers.input_scale(self._code, inputs, self._inputs)
        for word in self._code.loop(self._inputs // per_word):
            scaled = [inputs[word * per_word + place] * scale for place in range(per_word)]
            packed[word, vector] = self._numbers.pack(scaled)
        return scale

    def _totals(self, tile: Value, packed: Array, vectors: int) -> Tile:
        code = self._code
        totals = [[code.variable(zero) for zero in row] for row in zero_tile(code, self._rows, vectors)]
        for run in code.loop(self._runs):
            sums = self._sums_of_run(tile, run, packed.starting(run * self._run_words), vectors)
            for row_totals, row_sums in zip(totals, sums, strict=True):
                for total, partial in zip(row_totals, row_sums, strict=True):
                    total.value = self._numbers.add_run(total.value, partial)
        return [[total.value for total in row] for row in totals]

    def _sums_of_run(self, tile: Value, run: Value, inputs: Array, vectors: int) -> Tile:
        lanes = self._code.cpu.lanes
        weights = self._weights.at(tile, run)
        starts = [[self._starts[tile * self._rows + row, run].spread(lanes)] * vectors for row in range(self._rows)]
        return tile_product(
            self._code,
            self._numbers,
            starts,
            self._run_words,
            left=lambda row, word: weights[word, row],
            right=lambda vector, word: inputs[word, vector],
        )
