"""The kernel: `Encoder.forward` up to its last layer, for one pixel after another.

A pixel's tokens lie across the lanes of vectors, and an array of tokens is (vector, channel). A block takes them a
strip at a time, through attention, its layers and the next block's `qkv`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prestomap.models.presto.config import INPUTS
from prestomap.models.presto.kernel.arithmetic import Arithmetic
from prestomap.models.presto.kernel.attention import Attention
from prestomap.models.presto.kernel.folding import FoldedEncoder, Layer
from prestomap.models.presto.kernel.tokeniser import Pixel, Tokeniser
from prestomap.models.simd.code import Code
from prestomap.models.simd.maths import sum_of_squares, transposed
from prestomap.models.simd.products import Linear, Output
from prestomap.models.simd.values import BYTE, FLOAT, INDEX, WORD, Array, Value


def write_kernel(encoder: FoldedEncoder, arithmetic: Arithmetic) -> Code:
    """Its arguments are (pixels, steps, slots), `Inputs.present()`, the four `Inputs`, and the result.

    That is (pixel, width + hidden width): the mean token before the last `fc2`, then the mean of that layer's inputs.
    """
    code = Code(arithmetic.cpu)
    sizes = code.argument(INDEX, 3)
    steps = sizes[1]
    slots = sizes[2]
    batch = Pixel(
        present=code.argument(BYTE, 0, slots),
        values=code.argument(FLOAT, 0, steps, len(INPUTS)),
        landcover=code.argument(INDEX, 0, steps),
        months=code.argument(INDEX, 0, steps),
        location=code.argument(FLOAT, 0, 3),
    )
    program = _Program(code, encoder, arithmetic)
    means = code.argument(code.floats, 0, program.pooled_width // code.cpu.lanes)
    for pixel in code.loop(sizes[0]):
        program.encode(Pixel(*(array.at(pixel) for array in batch)), slots, means.at(pixel))
    return code


class _Strip(NamedTuple):
    """So many `vectors` of a pixel's `tokens`, from the `first` on."""

    first: Value
    vectors: int
    tokens: Array


class _Program:
    def __init__(self, code: Code, encoder: FoldedEncoder, arithmetic: Arithmetic) -> None:
        self._code = code
        self._encoder = encoder
        self._arithmetic = arithmetic
        self._width = encoder.config.width
        hidden_width = encoder.config.mlp_ratio * self._width
        self.pooled_width = self._width + hidden_width

        room = math.ceil(len(encoder.tokens.slot_groups) / code.cpu.lanes)
        self._tokeniser = Tokeniser(code, encoder)
        self._attentions = [Attention(code, arithmetic, encoder.config, block, room) for block in encoder.blocks]
        self._tokens = code.scratch(code.floats, room, self._width)
        # Each step of a strip leaves its outputs here for the next: means of values, hidden units, or qkv.
        self._between = code.scratch(code.floats, code.cpu.tile_vectors, max(hidden_width, 3 * self._width))
        self._packed = code.scratch(code.words, hidden_width, code.cpu.tile_vectors)
        self._sums = code.scratch(code.floats, self.pooled_width)

    def encode(self, pixel: Pixel, slots: Value, means: Array) -> None:
        lanes = self._code.cpu.lanes
        count = self._tokeniser.count_tokens(pixel, slots)
        vectors = (count + lanes - 1) // lanes
        self._tokenise(pixel, count, vectors)
        for channel in self._code.loop(self.pooled_width):
            self._sums[channel] = self._code.constant(self._code.floats, 0)
        for number in range(len(self._encoder.blocks) - 1):
            self._inner_block(number, count, vectors)
        self._last_block(count, vectors)
        self._write_means(count, means)

    def _tokenise(self, pixel: Pixel, count: Value, vectors: Value) -> None:
        code = self._code
        bias = code.table(self._encoder.blocks[0].qkv.bias.astype(np.float32))
        qkv = self._between.at(0)
        for vector in code.loop(vectors):
            self._tokeniser.write(pixel, vector * code.cpu.lanes, count, self._tokens.at(vector), qkv)
            norm = self._norm(self._tokens.at(vector))
            for channel in code.loop(3 * self._width):
                qkv[channel] = qkv[channel].times_plus(norm, bias[channel])
            self._attentions[0].keep(vector, qkv)

    def _inner_block(self, number: int, count: Value, vectors: Value) -> None:
        block = self._encoder.blocks[number]
        proj = self._linear(block.proj)
        fc1 = self._linear(block.fc1)
        fc2 = self._linear(block.fc2)
        next_qkv = self._linear(self._encoder.blocks[number + 1].qkv)
        for strip in self._strips(vectors):
            self._attentions[number].attend(strip.first, strip.vectors, count, self._between)
            self._add_to_tokens(strip, proj)
            for vector, channel, hidden in self._of_normalised(strip, fc1):
                self._between[vector, channel] = self._arithmetic.gelu(hidden)
            self._add_to_tokens(strip, fc2)
            for vector, channel, value in self._of_normalised(strip, next_qkv):
                self._between[vector, channel] = value
            for vector in range(strip.vectors):
                self._attentions[number + 1].keep(strip.first + vector, self._between.at(vector))

    def _last_block(self, count: Value, vectors: Value) -> None:
        block = self._encoder.blocks[-1]
        proj = self._linear(block.proj)
        fc1 = self._linear(block.fc1)
        for strip in self._strips(vectors):
            self._attentions[-1].attend(strip.first, strip.vectors, count, self._between)
            self._add_to_tokens(strip, proj)
            is_real = [self._is_real(strip.first + vector, count) for vector in range(strip.vectors)]
            for channel in self._code.loop(self._width):
                for vector in range(strip.vectors):
                    self._pool(channel, strip.tokens[vector, channel], is_real[vector])
            for vector, channel, hidden in self._of_normalised(strip, fc1):
                self._pool(channel + self._width, self._arithmetic.gelu(hidden), is_real[vector])

    def _strips(self, vectors: Value) -> Iterator[_Strip]:
        """As wide as a tile while there are enough vectors, and then single ones."""
        widest = self._code.cpu.tile_vectors
        in_wide_strips = vectors // widest * widest
        for first in self._code.loop(in_wide_strips, step=widest):
            yield _Strip(first, widest, self._tokens.starting(first))
        for first in self._code.loop(vectors, in_wide_strips):
            yield _Strip(first, 1, self._tokens.starting(first))

    def _linear(self, layer: Layer) -> Linear:
        return Linear(self._code, self._arithmetic.layers, layer.weights, layer.bias, self._packed)

    def _add_to_tokens(self, strip: _Strip, layer: Linear) -> None:
        """The layer's outputs for what the last step left."""
        ones = [self._code.constant(self._code.floats, 1)] * strip.vectors
        for vector, channel, value in layer(self._between, ones):
            strip.tokens[vector, channel] += value

    def _of_normalised(self, strip: _Strip, layer: Linear) -> Iterator[Output]:
        return layer(strip.tokens, [self._norm(strip.tokens.at(vector)) for vector in range(strip.vectors)])

    def _norm(self, tokens: Array) -> Value:
        """What a norm multiplies each of these tokens by."""
        variance = sum_of_squares(self._code, tokens, self._width) / self._width
        return (variance + self._encoder.epsilon).root().inverse()

    def _is_real(self, vector: Value, count: Value) -> Value:
        """1 in the lanes that have a token of their own, and 0 in the rest."""
        code = self._code
        lanes = code.constant(code.words, list(range(code.cpu.lanes)))
        return (lanes < (count - vector * code.cpu.lanes).to(WORD)).choose(code.constant(code.floats, 1), 0)

    def _pool(self, channel: Value, values: Value, is_real: Value) -> None:
        self._sums[channel] = values.times_plus(is_real, self._sums[channel])

    def _write_means(self, count: Value, means: Array) -> None:
        lanes = self._code.cpu.lanes
        for vector in self._code.loop(self.pooled_width // lanes):
            by_lane = transposed([self._sums[vector * lanes + place] for place in range(lanes)])
            means[vector] = sum(by_lane[1:], by_lane[0]) / count.to(FLOAT)
