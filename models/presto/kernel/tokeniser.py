"""The kernel's first part: a pixel's tokens, with their queries, keys and values for the first block."""

from typing import NamedTuple

import numpy as np

from prestomap.models.presto.config import INPUTS, LANDCOVER_GROUP, LOCATION_GROUP
from prestomap.models.presto.kernel.folding import FoldedEncoder
from prestomap.models.simd.code import Code
from prestomap.models.simd.maths import transposed
from prestomap.models.simd.numbers import Matrix
from prestomap.models.simd.values import INDEX, Array, Value

# Of a row, so many vectors at most are summed in registers.
_VECTORS_AT_ONCE = 4


class Pixel(NamedTuple):
    """One pixel of the `Inputs`, and (slot,) which tokens are `present`."""

    present: Array
    values: Array
    landcover: Array
    months: Array
    location: Array


class Tokeniser:
    def __init__(self, code: Code, encoder: FoldedEncoder) -> None:
        tables = encoder.tokens
        self._code = code
        self._width = encoder.config.width
        self._vectors = 4 * self._width // code.cpu.lanes
        self._inputs = self._table_of_vectors(tables.inputs)
        self._kinds = self._table_of_vectors(tables.kinds)
        self._months = self._table_of_vectors(tables.months)
        self._positions = self._table_of_vectors(tables.positions)
        self._slot_groups = code.table(tables.slot_groups)
        self._slot_steps = code.table(tables.slot_steps)
        self._is_timed = code.table(tables.is_timed)
        self._first_inputs = code.table(tables.first_inputs)
        self._slots = code.scratch(INDEX, len(tables.slot_groups) + 1)
        self._rows = code.scratch(code.floats, code.cpu.lanes, self._vectors)

    def _table_of_vectors(self, rows: Matrix) -> Array:
        return self._code.table(rows.astype(np.float32)).view(self._code.floats, len(rows), self._vectors)

    def count_tokens(self, pixel: Pixel, slots: Value) -> Value:
        """It also notes their slots, for `write`."""
        count = self._code.variable(self._code.constant(INDEX, 0))
        for slot in self._code.loop(slots):
            self._slots[count.value] = slot
            count.value += pixel.present[slot].to(INDEX)
        return count.value

    def write(self, pixel: Pixel, first: Value, count: Value, tokens: Array, qkv: Array) -> None:
        """A vector of tokens from the `first` on, as (channel,). Lanes beyond the last token repeat it."""
        code = self._code
        lanes = code.cpu.lanes
        for lane in code.loop(lanes):
            self._write_row(pixel, self._slots[(first + lane).at_most(count - 1)], self._rows.at(lane))
        token_vectors = self._width // lanes
        for target, start, stop in ((tokens, 0, token_vectors), (qkv, token_vectors, self._vectors)):
            for vector in code.loop(stop, start):
                channels = transposed([self._rows[lane, vector] for lane in range(lanes)])
                for place, channel in enumerate(channels):
                    target[(vector - start) * lanes + place] = channel

    def _write_row(self, pixel: Pixel, slot: Value, row: Array) -> None:
        code = self._code
        group = self._slot_groups[slot]
        step = self._slot_steps[slot]
        kind_if_late = (group < LOCATION_GROUP).choose(pixel.landcover[step] + LOCATION_GROUP + 1, group)
        kind = self._kinds.at((group < LANDCOVER_GROUP).choose(group, kind_if_late))
        month = self._months.at(pixel.months[step])
        position = self._positions.at(step)
        is_timed = self._is_timed[group]
        first_input = self._first_inputs[group]
        end_of_inputs = self._first_inputs[group + 1]

        for first in code.loop(self._vectors, step=_VECTORS_AT_ONCE):
            vectors = [first + place for place in range(_VECTORS_AT_ONCE)]
            sums = [code.variable((month[at] + position[at]).times_plus(is_timed, kind[at])) for at in vectors]
            for channel in code.loop(end_of_inputs, first_input):
                value = self._input(pixel, step, channel)
                for vector, partial in zip(vectors, sums, strict=True):
                    partial.value = self._inputs[channel, vector].times_plus(value, partial.value)
            for vector, partial in zip(vectors, sums, strict=True):
                row[vector] = partial.value

    def _input(self, pixel: Pixel, step: Value, channel: Value) -> Value:
        """The coordinates of the location follow the channels."""
        value = pixel.values[step, channel.at_most(len(INPUTS) - 1)]
        coordinate = pixel.location[(channel - len(INPUTS)).at_least(0)]
        return (channel < len(INPUTS)).choose(value, coordinate)
