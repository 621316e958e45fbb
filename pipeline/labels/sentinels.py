"""Numbers such as -9999, which stand for no value."""

import numpy as np
import pandas as pd

_NINES = (999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99_999, 999_999, 9_999_999, 99_999_999)
_ENDS_OF_INTEGER_TYPES = (255, 32_767, -32_767, -32_768, 65_535, 2**31 - 1, -(2**31) + 1, -(2**31), 2**32 - 1)
_USUAL = np.array([*_NINES, *(-nines for nines in _NINES), -99, -99.9, -99.99, -8888, *_ENDS_OF_INTEGER_TYPES])


def are_usual_sentinels(numbers: pd.Series) -> pd.Series:
    """To the precision of 32 bits."""
    is_usual = np.isclose(numbers.to_numpy()[:, None], _USUAL, rtol=1e-7, atol=0).any(axis=1)
    return pd.Series(is_usual, numbers.index)


def are_sentinels(numbers: pd.Series) -> pd.Series:
    """The usual ones that stand apart from the measurements: further off than those span, or alone below zero."""
    is_usual = are_usual_sentinels(numbers)
    measurements = numbers[~is_usual]
    lowest = measurements.min()
    highest = measurements.max()
    span = highest - lowest
    is_far_off = (numbers < lowest - span) | (numbers > highest + span)
    is_alone_below_zero = (numbers < 0) & (lowest >= 0)
    return is_usual & (is_far_off | is_alone_below_zero)
