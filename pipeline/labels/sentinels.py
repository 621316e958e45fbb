"""Numbers such as -9999, which stand for no value."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from prestomap.models.heads.targets import TOO_LARGE
from prestomap.pipeline.errors import JobError

log = logging.getLogger(__name__)

_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99_999, 999_999, 9_999_999, 99_999_999)
_ENDS_OF_INTEGER_TYPES = (255, 32_767, -32_767, -32_768, 65_535, 2**31 - 1, -(2**31) + 1, -(2**31), 2**32 - 1)
_USUAL = np.array([*_NINES, *(-nines for nines in _NINES), -99, -99.9, -99.99, -8888, *_ENDS_OF_INTEGER_TYPES])
# A number this little beyond the measurements, as a share of their span, is one of them.
_MARGIN = 0.1

# Surveys and satellite products count down from a sentinel for other kinds of missing value, as in 999, 998 and 997.
_NEIGHBOURS = 9
_COUNTED_DOWN = [int(usual - np.sign(usual) * step) for usual in _USUAL for step in range(1, _NEIGHBOURS + 1)]
_REPEATED_DIGITS = (-66, -77, -88, -666, -777, -888, -6666, -7777, 777, 888, 7777, 8888)
_RARER = (*_COUNTED_DOWN, *_REPEATED_DIGITS)
# Without a usual sentinel beside it, a rarer one must be this far out.
_MARGIN_OF_RARER = 1


def refuse_among_measurements(numbers: pd.Series, cells: pd.Series, path: Path) -> None:
    """Messages quote the `cells` that the numbers came from."""
    stands_apart = _stand_apart(numbers[numbers.abs() < TOO_LARGE])
    if stands_apart.any():
        row = stands_apart.idxmax()
        cell = cells[row]
        sentinels = cells[stands_apart.index[stands_apart]].unique()
        ignored = ", ".join(f"'{sentinel}': null" for sentinel in sentinels)
        kept = ", ".join(f"'{sentinel}': '{sentinel}'" for sentinel in sentinels)
        raise JobError(
            f"{path}, {cells.index.name} {row}: `{cells.name}` is {cell}, which is far from the other values and "
            f"often stands for none. Ignore it with `classes: {{{ignored}}}`, or keep it with `classes: {{{kept}}}`."
        )


def refuse_too_large(numbers: pd.Series, cells: pd.Series, path: Path) -> None:
    """Such as the fill values 1e20 and -3.4e38."""
    is_too_large = numbers.abs() >= TOO_LARGE
    if is_too_large.any():
        row = is_too_large.idxmax()
        raise JobError(
            f"{path}, {cells.index.name} {row}: `{cells.name}` is {cells[row]}, which is too large to learn. If it "
            f"stands for no value, ignore it with `classes: {{'{cells[row]}': null}}`. Else use a larger unit."
        )


def warn_of_classes(names: pd.Series, path: Path) -> None:
    """Only of negative ones, as 255 and 999 are also the codes of real classes."""
    distinct = names.drop_duplicates()
    codes = pd.to_numeric(distinct, errors="coerce").astype(float)
    is_sentinel = (_are_usual(codes) & (codes < 0)) | (codes <= -TOO_LARGE)
    for name in distinct[is_sentinel]:
        log.warning(
            "%s: %s is taken to be a class. If it means no value, write `classes: {%s: null}`.", path.name, name, name
        )


def _are_usual(numbers: pd.Series) -> pd.Series:
    """To the precision of 32 bits."""
    is_usual = np.isclose(numbers.to_numpy()[:, None], _USUAL, rtol=1e-7, atol=0).any(axis=1)
    return pd.Series(is_usual, numbers.index)


def _stand_apart(numbers: pd.Series) -> pd.Series:
    """The sentinels that are well beyond the measurements, or alone below zero."""
    is_usual = _are_usual(numbers)
    is_rarer = numbers.isin(_RARER) & ~is_usual
    ordinary = numbers[~is_usual & ~is_rarer]
    if ordinary.nunique() < 2:
        return is_usual & _are_beyond(numbers, numbers[~is_usual], _MARGIN)

    # A rarer one is no measurement if it is well apart, so that -9998 does not hide -9999.
    is_rarer_apart = is_rarer & _are_beyond(numbers, ordinary, _MARGIN, _NEIGHBOURS)
    is_usual_apart = is_usual & _are_beyond(numbers, numbers[~is_usual & ~is_rarer_apart], _MARGIN)
    if is_usual_apart.any():
        return is_usual_apart | is_rarer_apart
    return is_rarer & _are_beyond(numbers, ordinary, _MARGIN_OF_RARER, _NEIGHBOURS)


def _are_beyond(numbers: pd.Series, measurements: pd.Series, share_of_span: float, least: float = 0) -> pd.Series:
    """By more than that share of the measurements' span, and than `least`; or alone below zero."""
    lowest = measurements.min()
    highest = measurements.max()
    margin = max(share_of_span * (highest - lowest), least)
    is_beyond = (numbers < lowest - margin) | (numbers > highest + margin)
    is_alone_below_zero = (numbers < 0) & (lowest >= 0)
    return is_beyond | is_alone_below_zero
