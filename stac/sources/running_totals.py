"""Telling rain that adds up through the day, as in ERA5-Land, from the amounts of single steps, as in ERA5.

The two have the same name, units and attributes, and the mean of one is about twelve times that of the other. So the
values must tell: an amount falls whenever the rain eases, and a running total only when a new day begins.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.sources.weather_array import Times

_WET_METRES = 1e-5
# Packing moves a value by less than this.
_NOISE_METRES = 1e-6
# A fall leaves less than this share of a value.
_FALL = 0.9
# Rain eases in about half of all wet steps. A share below this is a flaw in a few cells.
_FALLING_SHARE = 0.05
# Forecasts start again once or twice a day.
_MOST_RESTARTS_IN_A_DAY = 2
_FEWEST_KEEPING_STEPS = 12
_FEWEST_GROWING_STEPS = 3
_DAYS_THAT_SETTLE = 3


class Pattern(Enum):
    AMOUNTS = auto()
    DAILY_TOTALS = auto()
    """They start again after 00:00 UTC."""
    OTHER_TOTALS = auto()
    """They start again at another time, or never."""
    NO_SIGN_OF_TOTALS = auto()
    """Dry or steady values, or a few showers that end."""
    UNCLEAR = auto()
    """So little rain, and so late in the day, that it could be either."""


class Changes(NamedTuple):
    """For each step, how many cells changed in each way since the step before.

    Attributes:
        minute: Of the day, in UTC.
        starts_day: Whether it is the first step after 00:00.
        fell: Wet cells that now have clearly less.
        kept: Wet cells that have at least as much.
        grew: Wet cells that have more.
        rose: Cells that have more, whether they were wet or dry.
    """

    minute: NDArray[np.int64]
    starts_day: NDArray[np.bool_]
    fell: NDArray[np.int64]
    kept: NDArray[np.int64]
    grew: NDArray[np.int64]
    rose: NDArray[np.int64]


class Verdict(NamedTuple):
    """It is settled if more values would add nothing."""

    pattern: Pattern
    is_settled: bool = False


def day_of(times: Times) -> Times:
    """The day that each total belongs to. 00:00 holds the whole of the day before."""
    return (times - np.timedelta64(1, "s")).astype("datetime64[D]")


def changes_in(metres: NDArray[Any], times: Times, step_days: float) -> Changes:
    """From depths as (time, y, x) at ascending times. Steps that follow a gap are left out."""
    before = metres[:-1]
    after = metres[1:]
    was_wet = before > _WET_METRES
    rose = (after > _WET_METRES) & (after > before + _NOISE_METRES)
    follows = np.isclose(np.diff(times) / np.timedelta64(1, "D"), step_days)

    def count(condition: NDArray[np.bool_]) -> NDArray[np.int64]:
        return np.asarray(condition.sum((1, 2))[follows])

    minute = (times - times.astype("datetime64[D]")) // np.timedelta64(1, "m")
    return Changes(
        minute=minute[1:][follows],
        starts_day=(minute[:-1] == 0)[follows],
        fell=count(was_wet & (after < _FALL * before)),
        kept=count(was_wet & (after >= before - _NOISE_METRES)),
        grew=count(was_wet & rose),
        rose=count(rose),
    )


def judge(samples: Sequence[Changes]) -> Verdict:
    if not samples:
        return Verdict(Pattern.NO_SIGN_OF_TOTALS)
    changes = Changes(*(np.concatenate(column) for column in zip(*samples, strict=True)))
    cells_fell = np.bincount(changes.minute, changes.fell)
    cells_kept = np.bincount(changes.minute, changes.kept)
    falling_minutes = np.flatnonzero(cells_fell > _FALLING_SHARE * (cells_fell + cells_kept))
    if len(falling_minutes) > _MOST_RESTARTS_IN_A_DAY:
        return Verdict(Pattern.AMOUNTS, is_settled=True)

    at_falling_time = np.isin(changes.minute, falling_minutes)
    keeps_rain = np.count_nonzero(changes.kept[~at_falling_time]) >= _FEWEST_KEEPING_STEPS
    falls_within_days = (at_falling_time & ~changes.starts_day).any()
    restarts = changes.fell[changes.starts_day]
    # A day's first step may bring more than all of the day before, but only now and then.
    carried = changes.kept[changes.starts_day]
    outlasts_days = carried.sum() > restarts.sum() and np.count_nonzero(carried) >= _DAYS_THAT_SETTLE
    could_be_daily = not (falls_within_days or outlasts_days)

    if could_be_daily and keeps_rain and restarts.any() and changes.rose[~changes.starts_day].any():
        return Verdict(Pattern.DAILY_TOTALS, is_settled=bool(np.count_nonzero(restarts) >= _DAYS_THAT_SETTLE))
    if could_be_daily and (restarts.any() or changes.rose.any()):
        return Verdict(Pattern.UNCLEAR)
    if keeps_rain and np.count_nonzero(changes.grew[~at_falling_time]) >= _FEWEST_GROWING_STEPS:
        return Verdict(Pattern.OTHER_TOTALS)
    return Verdict(Pattern.NO_SIGN_OF_TOTALS)
