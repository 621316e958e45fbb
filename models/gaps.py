"""Which months of which channels a head sees, so that it learns from what it will be given.

Arrays of cells here are (channel, step) or (channel, step, sample). The channels are `INPUTS`, and then the
samples' `extra_variables`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from prestomap.models.series import CHANNELS, NO_LANDCOVER, OPTICAL, RADAR, TERRAIN, WEATHER, Images, Series, series_of

Cells = NDArray[np.bool_]
SamplesT = TypeVar("SamplesT", bound=Series | Images)

INPUTS = (*CHANNELS, "landcover")
SOURCES = {"s1": RADAR, "s2": OPTICAL, "weather": WEATHER, "dem": TERRAIN, "landcover": ("landcover",)}
_LANDCOVER_ROW = INPUTS.index("landcover")

# A head has not learnt a long gap that fewer of its examples had.
SELDOM = 0.05
# Shorter gaps are bridged from the months on either side.
_LONG_STEPS = 3
# Lacking what a head has learnt to expect is worse than having something hidden.
_COST_OF_A_GAP = 3


def is_among(names: Sequence[str], cells: Cells) -> Cells:
    """(channel,): which of the cells' channels are these of `INPUTS`."""
    return np.pad(np.isin(INPUTS, names), (0, len(cells) - len(INPUTS)))


def channels_by_source(extra_variables: Sequence[str]) -> dict[str, list[int]]:
    """Each extra variable counts as a source of its own."""
    built_in = {source: [INPUTS.index(name) for name in names] for source, names in SOURCES.items()}
    return built_in | {name: [channel] for channel, name in enumerate(extra_variables, len(INPUTS))}


def observed(samples: Series | Images) -> Cells:
    """The cells that each sample has. An image has those that any of its pixels has."""
    series = series_of(samples)
    cells = np.empty((len(INPUTS) + len(series.extra), *series.landcover.T.shape), bool)
    np.isfinite(series.values.T, out=cells[: len(CHANNELS)])
    cells[_LANDCOVER_ROW] = series.landcover.T != NO_LANDCOVER
    for channel, name in enumerate(series.extra_variables, len(INPUTS)):
        cells[channel] = np.isfinite(series.extra[name].T)
    is_terrain = is_among(TERRAIN, cells)
    cells[is_terrain] = cells[is_terrain, :1]
    if isinstance(samples, Images):
        return np.asarray(cells.reshape(*cells.shape[:2], len(samples), samples.pixels).any(-1))
    return cells


def keep_only(samples: SamplesT, kept: Cells) -> SamplesT:
    """The samples without their other cells. `kept` has a last axis of one, or of every sample.

    Steps beyond those of `kept` are cut off. Extra variables lose nothing else, unless `kept` has their channels.
    """
    if isinstance(samples, Images):
        by_pixel = kept if kept.shape[-1] == 1 else kept.repeat(samples.pixels, -1)
        return cast(SamplesT, Images(keep_only(samples.series, by_pixel), samples.pixels))
    steps = kept.shape[1]
    values = np.where(kept[: len(CHANNELS)], samples.values.T[:, :steps], np.float32(np.nan))
    landcover = np.where(kept[_LANDCOVER_ROW], samples.landcover.T[:steps], NO_LANDCOVER)
    extra = {name: variable[:, :steps] for name, variable in samples.extra.items()}
    for name, is_kept in zip(samples.extra_variables, kept[len(INPUTS) :], strict=False):
        extra[name] = np.where(is_kept.T, extra[name], np.float32(np.nan))
    return cast(SamplesT, Series(values.T, landcover.T, samples.months[:, :steps], samples.latlon, extra))


def telling(visible: Cells) -> Cells:
    """The visible cells of which a sample needs one. Without radar and optical bands, any other will do."""
    from_satellites = visible & is_among(RADAR + OPTICAL, visible)[:, None]
    return from_satellites if from_satellites.any() else visible


def anywhere(cells: Cells) -> Cells:
    """(channel, step): those that any sample has."""
    return np.asarray(cells.any(-1))


def has_any(cells: Cells, wanted: Cells) -> Cells:
    """(sample,): whether it has one of the wanted (channel, step) cells."""
    return np.asarray(cells[wanted].any(0))


def only_observed(cells: Cells) -> Cells:
    """Without the samples that no satellite saw."""
    return cells.compress(has_any(cells, telling(anywhere(cells))), axis=-1)


def long_gaps(cells: Cells, visible: Cells) -> Cells:
    """The visible cells that a sample lacks for too long to bridge.

    That is three steps in a row, half of the visible ones, or the last two. A step that is not visible neither
    lengthens a gap nor ends it.
    """
    missing = ~cells & visible[..., None]
    goes_on = ~cells | ~visible[..., None]
    # How many missing steps a cell's gap has up to the cell, and from it on.
    behind = missing.astype(np.uint8)
    ahead = missing.astype(np.uint8)
    for step in range(1, cells.shape[1]):
        behind[:, step] += behind[:, step - 1] * goes_on[:, step]
        ahead[:, -1 - step] += ahead[:, -step] * goes_on[:, -1 - step]
    length = behind + ahead - missing
    longest_bridged = np.minimum(_LONG_STEPS, (visible.sum(1) + 1) // 2) - 1
    steps_left = visible[:, ::-1].cumsum(1)[:, ::-1]
    reaches_the_end = ahead == steps_left.astype(np.uint8)[..., None]
    too_long = length > longest_bridged.astype(np.int8)[:, None, None]
    return np.asarray(missing & (too_long | (reaches_the_end & (length > 1))))


def mismatch(cells: Cells, gaps: Cells, all_visible: Cells, visible: Cells) -> NDArray[Any]:
    """(sample,): how badly a view with only the `visible` cells suits samples that have these long `gaps`."""
    return np.asarray(_COST_OF_A_GAP * gaps[visible].sum(0) + cells[all_visible & ~visible].sum(0))


def nearest(cells: Cells, visibles: Sequence[Cells]) -> NDArray[np.intp]:
    """(sample,): the view that suits each best. The first shows all that any other does."""
    if len(visibles) == 1:
        return np.zeros(cells.shape[-1], np.intp)
    gaps = long_gaps(cells, visibles[0])
    return np.asarray(np.argmin([mismatch(cells, gaps, visibles[0], visible) for visible in visibles], axis=0))


def describe(cells: Cells, names_of_steps: Sequence[str], extra_variables: Sequence[str] = ()) -> dict[str, list[str]]:
    """For each source that has any, the steps at which its channels are among some (channel, step) cells.

    A channel that is among them at steps where the rest of its source is not is named by itself.
    """
    by_source = {}
    parts = {}
    for source, channels in channels_by_source(extra_variables).items():
        of_whole_source = cells[channels].all(0)
        parts[source] = of_whole_source
        parts |= {INPUTS[channel]: cells[channel] & ~of_whole_source for channel in channels if len(channels) > 1}
    for source, is_among_cells in parts.items():
        steps = np.flatnonzero(is_among_cells)
        if len(steps):
            by_source[source] = [names_of_steps[step] for step in steps.tolist()]
    return by_source


@dataclass(frozen=True)
class View:
    """What a head is shown, in fitting and in predicting alike.

    Attributes:
        visible: (channel, step). Any other cell is hidden from it.
        gap_shares: (channel, step): the share of its examples in which the cell lay in a long gap.
    """

    visible: Cells
    gap_shares: NDArray[np.float32]

    @classmethod
    def of_examples(cls, cells: Cells, visible: Cells) -> "View":
        return cls(visible, long_gaps(cells, visible).mean(-1, dtype=np.float32))

    @classmethod
    def of_channels(cls, channels: Sequence[int], steps: int) -> "View":
        """Of examples that always had these channels, and may or may not have had land cover."""
        visible = np.zeros((len(INPUTS), steps), bool)
        visible[list(channels)] = True
        visible[_LANDCOVER_ROW] = True
        gap_shares = np.zeros(visible.shape, np.float32)
        gap_shares[_LANDCOVER_ROW] = 1
        return cls(visible, gap_shares)

    @property
    def steps(self) -> int:
        """Later steps are cut off, so that a season that has not ended is the same as a shorter one."""
        timed = np.flatnonzero(self.visible[~is_among(TERRAIN, self.visible)].any(0))
        return int(timed[-1]) + 1 if len(timed) else self.visible.shape[1]

    def show(self, samples: SamplesT) -> SamplesT:
        return keep_only(samples, self.visible[:, : self.steps, None])

    def unlearnt(self, cells: Cells, share: float = SELDOM) -> Cells:
        """The cells of each sample's long gaps that at most this share of the examples had too."""
        new = long_gaps(cells, self.visible) & (self.gap_shares <= share)[..., None]
        return long_gaps(~new, self.visible)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"visible": self.visible, "gap_shares": self.gap_shares}
