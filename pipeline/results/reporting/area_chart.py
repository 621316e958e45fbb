"""The bar chart of a map's hectares by class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MOST_BARS = 12


@dataclass(frozen=True)
class Bar:
    """`margin` is half the width of an estimate's 95% interval. A sum of pixels has none."""

    name: str
    hectares: float
    margin: float | None = None


@dataclass(frozen=True)
class AreaChart:
    """`bars` has the largest classes, in falling order, and `left_out` counts the others."""

    bars: list[Bar]
    left_out: int


def area_chart(area: Mapping[str, Any], assessment: Mapping[str, Any] | None) -> AreaChart | None:
    """Estimates from a random sample come before the census's sums of pixels. A map of values has no chart."""
    if "classes" not in area:
        return None
    if assessment:
        bars = [Bar(name, figure["estimate"], figure["ci95"]) for name, figure in assessment["area_ha"].items()]
    else:
        bars = [Bar(name, size["hectares"]) for name, size in area["classes"].items()]
    bars.sort(key=lambda bar: bar.hectares, reverse=True)
    return AreaChart(bars[:_MOST_BARS], len(bars[_MOST_BARS:]))
