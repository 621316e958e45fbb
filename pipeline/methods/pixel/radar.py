"""A head is shown radar only of the pass directions that it learnt from."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from prestomap.models import gaps
from prestomap.models.gaps import Cells, is_among
from prestomap.models.series import RADAR, Series
from prestomap.pipeline.labels.located import DIRECTIONS, UNKNOWN_DIRECTION, LocatedSeries


def directions_learnt(examples: LocatedSeries) -> list[str]:
    """None at all if that of some radar is not known: the head is then tied to none."""
    cells = gaps.observed(examples.series)
    codes = np.unique(examples.directions[cells[is_among(RADAR, cells)].any((0, 1))])
    return [] if UNKNOWN_DIRECTION in codes else [DIRECTIONS[code] for code in codes]


def with_known_radar(located: LocatedSeries, directions: Collection[str]) -> Series:
    """Without the radar of other directions than these, if any are given."""
    cells = gaps.observed(located.series)
    is_descending = located.directions == DIRECTIONS.index("descending")
    kept = radar_kept(cells, is_descending, directions or DIRECTIONS) | (located.directions == UNKNOWN_DIRECTION)
    return located.series if kept.all() else gaps.keep_only(located.series, np.broadcast_to(kept, cells.shape))


def radar_kept(cells: Cells, descending: NDArray[np.bool_], directions: Collection[str]) -> Cells:
    """(channel, 1, pixel): of the cells' channels, all but radar of another direction."""
    is_known = np.where(descending, "descending" in directions, "ascending" in directions)
    return np.asarray(~is_among(RADAR, cells)[:, None, None] | is_known)
