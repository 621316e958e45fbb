"""Accuracy and area from a stratified random sample (Olofsson et al., 2014), with 95% intervals as half-widths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Z = 1.96


def _figure(estimate: float, half_width: float) -> dict[str, float] | None:
    return {"estimate": float(estimate), "ci95": float(half_width)} if np.isfinite(estimate) else None


def class_estimates(counts: NDArray[Any], hectares: NDArray[Any], names: Sequence[str]) -> dict[str, Any]:
    """From (map class, reference class) counts, and each class's mapped hectares.

    A mapped class without a point is taken as it is mapped, and all its area is added to every interval. One with a
    single point has the largest variance that a share can have. Where no error was seen the formulas give an interval
    of nothing, so none is narrower than a single error would make it.
    """
    sizes, total = counts.sum(1, keepdims=True), hectares.sum()
    weights, unsampled = hectares / total, hectares[sizes[:, 0] == 0].sum() / total
    shares = np.where(sizes > 0, counts / np.maximum(sizes, 1), np.eye(len(names)))
    variances = np.where(sizes == 1, 0.25, shares * (1 - shares) / np.maximum(sizes - 1, 1))
    cells, spreads = weights[:, None] * shares, weights[:, None] ** 2 * variances
    areas, own = cells.sum(0), spreads.diagonal()
    least = np.where(sizes[:, 0], 1 / np.maximum(sizes[:, 0], 1), 0)
    one_error = (weights * least).max()
    with np.errstate(invalid="ignore", divide="ignore"):
        producers = cells.diagonal() / areas
        producers_error = np.sqrt((1 - producers) ** 2 * own + producers**2 * (spreads.sum(0) - own)) / areas
        producers_margin = np.minimum(
            1, Z * np.maximum(producers_error, one_error / (areas + one_error)) + unsampled / areas
        )

    def by_class(estimates: NDArray[Any], margins: NDArray[Any]) -> dict[str, Any]:
        return {name: _figure(*pair) for name, *pair in zip(names, estimates, margins, strict=True)}

    return {
        "overall_accuracy": _figure(cells.trace(), Z * max(own.sum() ** 0.5, one_error) + unsampled),
        "area_ha": by_class(total * areas, total * (Z * np.maximum(spreads.sum(0) ** 0.5, one_error) + unsampled)),
        "mapped_ha": dict(zip(names, hectares.tolist(), strict=True)),
        "users_accuracy": by_class(
            np.where(sizes[:, 0], shares.diagonal(), np.nan), Z * np.maximum(variances.diagonal() ** 0.5, least)
        ),
        "producers_accuracy": by_class(np.where(counts.sum(0), producers, np.nan), producers_margin),
        "counts": counts.tolist(),
    }


def value_estimates(mapped: NDArray[Any], truth: NDArray[Any], mean: float, hectares: float) -> dict[str, Any]:
    """From a simple random sample. The region's mean is the map's own, less the sample's bias."""
    errors = mapped.astype(float) - truth

    def margin(values: NDArray[Any]) -> float:
        return float(Z * values.std(ddof=1) / len(values) ** 0.5)

    rmse = float((errors**2).mean() ** 0.5)
    return {
        "rmse": _figure(rmse, margin(errors**2) / (2 * rmse or 1)),
        "mae": _figure(abs(errors).mean(), margin(abs(errors))),
        "bias": _figure(errors.mean(), margin(errors)),
        "mean": _figure(mean - errors.mean(), margin(errors)),
        "mean_times_ha": _figure((mean - errors.mean()) * hectares, margin(errors) * hectares),
    }


def allocate(size: int, pixels: NDArray[Any]) -> NDArray[np.int64]:
    """Points for each stratum: half of them shared equally but at most 100 each, and the rest by area."""
    least = np.minimum(np.clip(size // (2 * max(1, int(np.count_nonzero(pixels)))), 2, 100), pixels)
    room = pixels - least
    shares = np.rint(room.cumsum() / max(room.sum(), 1) * np.clip(size - least.sum(), 0, room.sum()))
    return np.asarray(least + np.diff(shares, prepend=0), np.int64)
