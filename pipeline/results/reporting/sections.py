"""What the report says of one map. The templates know it as `map`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prestomap.models.card import ModelCard
from prestomap.pipeline import wording
from prestomap.pipeline.results.assessment.saved import latest_result
from prestomap.pipeline.results.change.saved import latest_change
from prestomap.pipeline.results.change.summary import Change
from prestomap.pipeline.results.colours import class_colours
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.results.reporting.area_chart import AreaChart, area_chart
from prestomap.pipeline.results.reporting.headlines import Headline, gaps_of, share_unlike_any_label
from prestomap.pipeline.results.reporting.meteor import MeteorSection, meteor_section
from prestomap.pipeline.storage.fits import DoubtfulLabel, FitFiles, KeptFit

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Profile:
    """A class's NDVI as SVG points in a box of 200 by 100: the outline of its middle half, and its median."""

    band: Points
    line: Points


@dataclass(frozen=True)
class MapSection:
    """
    Attributes:
        area: The map's summary in the census.
        colours: By class, in the map's order.
        assessment, test: The latest results of `assess`, from a random sample and from held-out labels.
        audit: How well a fast map agrees with the exact one.
        labels: What the model learnt from, in words.
        unlike_any_label: A share of the map.
        smoothing: In metres.
        fit: What was kept of the job's own fit, and `doubts` its most doubtful labels, each with its line of NDVI.
    """

    name: str
    card: ModelCard
    headline: Headline
    area: Mapping[str, Any]
    chart: AreaChart | None
    colours: dict[str, str]
    assessment: Mapping[str, Any] | None
    test: Mapping[str, Any] | None
    audit: Mapping[str, Any] | None
    labels: str
    gaps: list[str]
    unlike_any_label: float
    smoothing: float
    profiles: dict[str, Profile]
    meteor: MeteorSection | None
    change: Change | None
    fit: KeptFit | None
    doubts: list[tuple[DoubtfulLabel, Points]]


def map_section(name: str, maps: PublishedMaps, areas: Mapping[str, Any], headline: Headline) -> MapSection:
    """`areas` is the census."""
    card = maps.card(name)
    classes = list(areas[name].get("classes", ()))
    assessment = latest_result(maps, name, "estimate")
    ndvi = card.labels.ndvi if card.labels else {}
    fit = FitFiles(name, maps.period, card.fingerprint).read(maps.output)
    return MapSection(
        name=name,
        card=card,
        headline=headline,
        area=areas[name],
        chart=area_chart(areas[name], assessment),
        colours=dict(zip(classes, class_colours(classes), strict=True)),
        assessment=assessment,
        test=latest_result(maps, name, "test"),
        audit=maps.layer(name).attributes.get("audit"),
        labels=_labels_in_words(card),
        gaps=gaps_of(name, card, maps),
        unlike_any_label=share_unlike_any_label(name, maps, areas),
        smoothing=maps.store.manifest.entries[name].smoothing,
        profiles={label: _profile(ndvi[label]) for label in classes if label in ndvi},
        meteor=meteor_section(name, card.adaptation, maps) if card.adaptation else None,
        change=latest_change(maps, name),
        fit=fit,
        doubts=[(label, _line(label.ndvi)) for label in fit.doubtful] if fit else [],
    )


def _labels_in_words(card: ModelCard) -> str:
    if card.labels and card.inputs:
        return wording.label_periods(card.labels.starts, card.inputs.months)
    return "labels"


def _profile(quartiles: Sequence[Sequence[float | None]]) -> Profile:
    low, middle, high = map(_line, quartiles)
    return Profile(band=low + high[::-1], line=middle)


def _line(ndvi: Sequence[float | None]) -> Points:
    """For NDVI from -0.2 to 1. Months without a clear image are left out."""
    heights = 100 * (1 - np.array(ndvi, float).clip(-0.2, 1)) / 1.2
    across = (np.arange(len(heights)) + 0.5) * 200 / len(heights)
    pairs = zip(across.tolist(), heights.tolist(), strict=True)
    return [(round(x, 1), round(y, 1)) for x, y in pairs if not math.isnan(y)]
