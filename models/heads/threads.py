"""Fitting several estimators at once."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4


def side_by_side(fit: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Each fit has one thread, so its result does not depend on how many cores there are."""
    import joblib
    import sklearn.linear_model  # noqa: F401  (its thread pools must be loaded before they can be limited)
    from sklearn.exceptions import ConvergenceWarning

    # Python's warning filters are shared by all threads, so they are set, and restored, round the pool.
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.filterwarnings("ignore", category=ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        with ThreadPoolExecutor(min(_MOST_THREADS, joblib.cpu_count())) as pool:
            return list(pool.map(fit, items))
