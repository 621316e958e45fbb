"""The kernel's attention. Queries lie across the lanes, so a softmax runs down them and needs no shuffling."""

import math

import numpy as np
from llvmlite import ir

from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.kernel.arithmetic import Arithmetic
from prestomap.models.presto.kernel.folding import WEIGHT_BITS, FoldedBlock
from prestomap.models.simd.code import Code
from prestomap.models.simd.maths import power_of_two
from prestomap.models.simd.products import tile_product, zero_tile
from prestomap.models.simd.values import WORD, Array, Value

_NEVER = -1e30


class Attention:
    """One block's, for one pixel at a time. `room` is the most vectors of tokens that a pixel can have."""

    def __init__(
        self, code: Code, arithmetic: Arithmetic, config: EncoderConfig, block: FoldedBlock, room: int
    ) -> None:
        self._code = code
        self._numbers = arithmetic.attention
        self._degree = arithmetic.softmax_degree
        self._config = config
        self._head_width = config.width // config.heads
        self._score_units = code.table(block.score_units.astype(np.float32))
        self._value_units = code.table(block.value_units.astype(np.float32))

        lanes = code.cpu.lanes
        words = config.width // self._numbers.per_word
        self._most_tokens = room * lanes
        self._queries = code.scratch(code.words, room, words)
        self._keys = code.scratch(code.words, words, room)
        self._values = code.scratch(ir.VectorType(self._numbers.element, lanes), config.width, room)
        self._scores = code.scratch(code.floats, self._most_tokens + 1, code.cpu.tile_vectors)
        self._weights = code.scratch(code.words, self._most_tokens, code.cpu.tile_vectors)

    def keep(self, vector: Value, qkv: Array) -> None:
        """Pack the (3 x width,) queries, keys and values of one of the pixel's vectors of tokens."""
        numbers = self._numbers
        width = self._config.width
        for word in self._code.loop(width // numbers.per_word):
            channels = [word * numbers.per_word + place for place in range(numbers.per_word)]
            self._queries[vector, word] = numbers.pack([qkv[channel] for channel in channels])
            self._keys[word, vector] = numbers.pack([qkv[channel + width] for channel in channels])
            for channel in channels:
                self._values[channel, vector] = numbers.encode(qkv[channel + 2 * width]).to(numbers.element)

    def attend(self, first: Value, vectors: int, count: Value, attended: Array) -> None:
        """For a strip of the pixel's `count` tokens, once all have been kept. `attended` is (vector, channel)."""
        for head in self._code.loop(self._config.heads):
            highest = self._write_scores(head, self._queries.starting(first), vectors, count)
            totals = self._write_weights(head, highest, count)
            self._write_means(head, totals, count, attended)

    def _write_scores(self, head: Value, queries: Array, vectors: int, count: Value) -> list[Value]:
        """Returns each query's highest. Any keys beyond the last are copies of it."""
        code = self._code
        rows = code.cpu.tile_rows
        words = self._head_width // self._numbers.per_word
        keys = self._keys.view(WORD, 0, self._most_tokens).starting(head * words)
        highest = [code.variable(code.constant(code.floats, _NEVER)) for _ in range(vectors)]
        for first in code.loop(count, step=rows):
            sums = tile_product(
                code,
                self._numbers,
                zero_tile(code, rows, vectors),
                words,
                left=lambda row, word, first=first: keys[word, first + row],  # type: ignore[misc]
                right=lambda vector, word: queries[vector, head * words + word],
            )
            for row in range(rows):
                for vector in range(vectors):
                    score = self._numbers.as_floats(sums[row][vector])
                    self._scores[first + row, vector] = score
                    highest[vector].value = score.at_least(highest[vector].value)
        # The last word of weights may have room for one more key.
        for vector in range(vectors):
            self._scores[count, vector] = code.constant(code.floats, _NEVER)
        return [score.value for score in highest]

    def _write_weights(self, head: Value, highest: list[Value], count: Value) -> list[Value]:
        """The softmax's numerators. Returns their totals."""
        code = self._code
        per_word = self._numbers.per_word
        unit = self._score_units[head]
        shifts = [score.like(WEIGHT_BITS) - score * unit for score in highest]
        totals = [code.variable(code.constant(code.floats, 0)) for _ in highest]
        for word in code.loop(self._words_of(count)):
            for vector, total in enumerate(totals):
                scores = [self._scores[word * per_word + place, vector] for place in range(per_word)]
                weights = [power_of_two(score.times_plus(unit, shifts[vector]), self._degree) for score in scores]
                self._weights[word, vector] = self._numbers.pack(weights)
                for weight in weights:
                    total.value += self._numbers.rounded(weight)
        return [total.value for total in totals]

    def _write_means(self, head: Value, totals: list[Value], count: Value, attended: Array) -> None:
        code = self._code
        rows = math.gcd(code.cpu.tile_rows, self._head_width)
        values = self._values.view(WORD, 0, self._most_tokens // self._numbers.per_word)
        units = [total.inverse() * self._value_units[head] for total in totals]
        for first in code.loop((head + 1) * self._head_width, head * self._head_width, step=rows):
            sums = tile_product(
                code,
                self._numbers,
                zero_tile(code, rows, len(totals)),
                self._words_of(count),
                left=lambda row, word, first=first: values[first + row, word],  # type: ignore[misc]
                right=lambda vector, word: self._weights[word, vector],
            )
            for row in range(rows):
                for vector, unit in enumerate(units):
                    attended[vector, first + row] = self._numbers.as_floats(sums[row][vector]) * unit

    def _words_of(self, count: Value) -> Value:
        return (count + self._numbers.per_word - 1) // self._numbers.per_word
