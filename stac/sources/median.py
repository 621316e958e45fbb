"""The median over passes: in integers where it can be, at the scenes' own resolution, by a sorting network."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.raster import Lookup, Mask, PixelGrid, Pixels, RawWindow, pick
from prestomap.stac.scene import Scene
from prestomap.stac.sources.passes import Readers

# Reflectance is sorted as (value / _STEP + _BIAS), which is how ESA stores it from baseline 04.00 on.
_STEP = 1e-4
_BIAS = 1000
_NO_NUMBER = np.uint16(65535)
# File pixels of all scenes and bands that may be requested ahead of their use.
_PIXELS_AHEAD = 70_000_000


class SortableWindow(NamedTuple):
    """A scene's window with the rim that its `Lookup` expects. What is missing sorts last.

    `values` is float32 with infinity for missing; or uint16, in steps of 0.0001 from -0.1, with 65535.
    """

    values: NDArray[Any]
    lookup: Lookup

    @classmethod
    def of(cls, values: Pixels, lookup: Lookup) -> "SortableWindow":
        return cls(np.pad(np.fmin(values, np.inf), 1, constant_values=np.inf), lookup)

    @classmethod
    def of_reflectance(cls, raw: RawWindow, lookup: Lookup) -> "SortableWindow":
        """In integers if the file is packed as ESA's are, with or without the offset."""
        shift = round(raw.offset / _STEP) + _BIAS
        is_esa_packing = (
            raw.stored.dtype == np.uint16
            and math.isclose(raw.scale, _STEP)
            and shift in (0, _BIAS)
            and math.isclose(raw.offset, (shift - _BIAS) * _STEP)
        )
        if not is_esa_packing:
            return cls.of(raw.physical(), lookup)
        steps = np.pad(raw.stored, 1, constant_values=_NO_NUMBER)
        inner = steps[1:-1, 1:-1]
        if inner.max(initial=0) >= _NO_NUMBER - shift:
            np.minimum(inner, _NO_NUMBER - shift - 1, out=inner)
        if shift:
            inner += shift
        if not raw.valid.all():
            inner[~raw.valid] = _NO_NUMBER
        return cls(steps, lookup)

    @property
    def is_integer(self) -> bool:
        return bool(self.values.dtype == np.uint16)

    def as_floats(self) -> "SortableWindow":
        if not self.is_integer:
            return self
        values = np.where(self.values == _NO_NUMBER, np.float32(np.inf), _reflectance(self.values))
        return SortableWindow(values, self.lookup)


# Reads one variable of a scene, or gives None if the scene lacks it.
WindowReader = Callable[[Scene, str], SortableWindow | None]


def _reflectance(steps: NDArray[Any]) -> Pixels:
    return (steps.astype(np.float32, copy=False) - np.float32(_BIAS)) * np.float32(_STEP)


class _Changes(NamedTuple):
    """For each of a grid's rows and columns but the first, whether it may differ from the one before."""

    rows: Mask
    columns: Mask

    @classmethod
    def of_masks(cls, masks: Iterable[Mask], shape: tuple[int, int]) -> "_Changes":
        height, width = shape
        rows = np.zeros(height - 1, bool)
        columns = np.zeros(width - 1, bool)
        for mask in masks:
            rows |= (mask[1:] != mask[:-1]).any(1)
            columns |= (mask[:, 1:] != mask[:, :-1]).any(0)
        return cls(rows, columns)

    def with_windows(self, windows: Iterable[SortableWindow]) -> "_Changes":
        """Also wherever a window moves on to another of its file's rows or columns."""
        rows = self.rows.copy()
        columns = self.columns.copy()
        for window in windows:
            if not window.lookup.is_aligned:
                return _Changes(np.ones_like(rows), np.ones_like(columns))
            rows |= np.diff(window.lookup.rows[:, 0]) != 0
            columns |= np.diff(window.lookup.columns[0]) != 0
        return _Changes(rows, columns)


class _Lattice:
    """The grid without its repeated rows and columns.

    A 20 m band on a 10 m grid has every row and column twice, and so has the cloud mask. The median of such a band is
    taken on one of each pair, a quarter of the pixels, and `expand` repeats it. Where nothing repeats, the lattice is
    the whole grid.

    Attributes:
        rows: The grid's rows that are kept, and likewise `columns`.
        usable: Each scene's mask on the lattice.
        observed: (pass, row, column): whether the pass has had a value there, in any variable so far.
    """

    def __init__(self, changes: _Changes, usable: Mapping[str, Mask], pass_count: int) -> None:
        self.rows = np.flatnonzero(np.append(True, changes.rows))
        self.columns = np.flatnonzero(np.append(True, changes.columns))
        self._row_of_grid_row = np.append(0, changes.rows.cumsum())
        self._column_of_grid_column = np.append(0, changes.columns.cumsum())
        self.usable = {
            scene_id: pick(mask, self.rows[:, None], self.columns[None]) for scene_id, mask in usable.items()
        }
        self.observed = np.zeros((pass_count, len(self.rows), len(self.columns)), bool)

    def sample(self, window: SortableWindow) -> NDArray[Any]:
        return pick(window.values, window.lookup.rows[self.rows], window.lookup.columns[:, self.columns])

    def expand(self, values: NDArray[Any]) -> NDArray[Any]:
        return pick(values, self._row_of_grid_row[:, None], self._column_of_grid_column[None])

    def median(self, passes: list[list[Scene]], windows: Mapping[str, SortableWindow]) -> Pixels:
        """One variable's median on the lattice, from its window of each scene. It adds to `observed`."""
        in_integers = all(window.is_integer for window in windows.values())
        if not in_integers:
            windows = {scene_id: window.as_floats() for scene_id, window in windows.items()}
        missing = _NO_NUMBER if in_integers else np.float32(np.inf)

        mosaics = np.full(self.observed.shape, missing)
        count = np.zeros(self.observed.shape[1:], np.uint16)
        for mosaic, observed, scenes in zip(mosaics, self.observed, passes, strict=True):
            scene_ids = [scene.id for scene in scenes if scene.id in windows]
            for position, scene_id in enumerate(scene_ids):
                to_fill = self.usable[scene_id]
                if position > 0:
                    to_fill = to_fill & (mosaic == missing)
                np.copyto(mosaic, self.sample(windows[scene_id]), where=to_fill)
            has_value = mosaic != missing
            observed |= has_value
            count += has_value
        median = _median(mosaics, count)
        return _reflectance(median) if in_integers else median


def median_of_passes(
    passes: list[list[Scene]],
    variables: Sequence[str],
    read: WindowReader,
    usable: Mapping[str, Mask],
    grid: PixelGrid,
    pool: Readers,
) -> tuple[dict[str, Pixels], Pixels]:
    """Each variable's median over passes, and how many passes gave each pixel any value.

    `usable` has each scene's pixels that count. Where a pass's scenes overlap, the first with a value counts.
    """
    scenes = [scene for scenes_of_pass in passes for scene in scenes_of_pass]
    usable = {scene.id: usable[scene.id] for scene in scenes}
    mask_changes = _Changes.of_masks(usable.values(), grid.shape)

    lattices: dict[bytes, _Lattice] = {}
    medians = {variable: np.full(grid.shape, np.nan, np.float32) for variable in variables}
    variables_ahead = _PIXELS_AHEAD // max(1, len(scenes) * math.prod(grid.finest.shape))
    for variable, windows in _read_ahead(scenes, variables, read, pool, variables_ahead):
        if not windows:
            continue
        changes = mask_changes.with_windows(windows.values())
        key = np.concatenate(changes).tobytes()
        if key not in lattices:
            lattices[key] = _Lattice(changes, usable, len(passes))
        medians[variable] = lattices[key].expand(lattices[key].median(passes, windows))

    pass_count = np.zeros(grid.shape, np.float32)
    if lattices:
        for index in range(len(passes)):
            observed = [lattice.expand(lattice.observed[index]) for lattice in lattices.values()]
            pass_count += np.logical_or.reduce(observed)
    return medians, pass_count


def _read_ahead(
    scenes: Sequence[Scene], variables: Sequence[str], read: WindowReader, pool: Readers, variables_ahead: int
) -> Iterator[tuple[str, dict[str, SortableWindow]]]:
    """Each variable with its windows by scene id, while the next few variables are being read."""
    requests = ((name, {scene.id: pool.submit(read, scene, name) for scene in scenes}) for name in variables)
    pending = deque(islice(requests, max(1, variables_ahead)))
    while pending:
        variable, futures = pending.popleft()
        windows = {scene_id: future.result() for scene_id, future in futures.items()}
        yield variable, {scene_id: window for scene_id, window in windows.items() if window is not None}
        pending.extend(islice(requests, 1))


def _median(stack: NDArray[Any], count: NDArray[np.uint16]) -> Pixels:
    """The median of the `count` lowest values along the first axis, and NaN where that is 0."""
    layers = list(stack)
    spare = np.empty_like(stack[0])
    for first, second in _comparisons(len(layers)):
        smaller = np.minimum(layers[first], layers[second], out=spare)
        np.maximum(layers[first], layers[second], out=layers[second])
        spare = layers[first]
        layers[first] = smaller
    # The two middle values, which are one and the same where the count is odd.
    low = layers[0]
    high = layers[0].copy()
    for rank in range(1, len(layers) // 2 + 1):
        np.copyto(high, layers[rank], where=count >= 2 * rank)
        np.copyto(low, layers[rank], where=count > 2 * rank)
    middle: Pixels = np.add(low, high, dtype=np.float32) / 2
    np.copyto(middle, np.nan, where=count == 0)
    return middle


def _comparisons(size: int) -> Iterator[tuple[int, int]]:
    """The pairs to put in order, one after the other, that sort any `size` values: Batcher's odd-even merge sort."""
    for run in (1 << power for power in range((size - 1).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            for start in range(gap % run, size - gap, 2 * gap):
                for first in range(start, min(start + gap, size - gap)):
                    if first // (2 * run) == (first + gap) // (2 * run):
                        yield first, first + gap
