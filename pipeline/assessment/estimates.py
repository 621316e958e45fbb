"""Areas and accuracy, with intervals, from a reference whose design is known."""

import logging
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import pdtrc

from prestomap.pipeline.assessment import estimators
from prestomap.pipeline.assessment.design import Design, Stratum
from prestomap.pipeline.assessment.reference import Reference
from prestomap.pipeline.assessment.subject import Subject
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels.rasters import RASTER_SUFFIXES
from prestomap.stac.months import Month

log = logging.getLogger(__name__)

# How a user says that a sample was drawn. `relabelled` is one of ours, labelled again for another period.
Stated = Literal["simple", "stratified", "relabelled"]

_FEWEST_POINTS = 10
# A sample is refused if it was not drawn from this much of the map.
_LEAST_COVERED = 0.95
# More or fewer training pixels in a sample than chance would give this seldom are not taken for chance.
_SELDOM = 0.001


def estimates(reference: Reference, subject: Subject, stated: Stated | None) -> dict[str, Any]:
    if reference.design:
        _check_drawn(reference, reference.design, subject, stated)
        table = reference.table
        strata = list(reference.design.strata)
    else:
        table, strata = _as_stated(reference, subject, stated)
    unmapped = int(table["mapped"].isna().sum())
    if reference.design is None:
        table = table[table["mapped"].notna()]
    if table["mapped"].count() < 2:
        raise JobError(
            f"{reference.path} has {table['mapped'].count()} labelled points on the map. "
            "Draw a sample with `prestomap assess`, and label that."
        )
    result = {
        "design": stated if reference.design is None else "drawn",
        "points": int(table["mapped"].count()),
        "left_out": {"not mapped": unmapped} | reference.left_out,
    }

    expected = len(subject.training_pixels) * _chance_of_a_training_pixel(table, strata)
    trained = int(table["trained"].sum())
    independent = not trained or pdtrc(trained - 1, expected) > _SELDOM
    if not independent:
        result["statement"] = (
            f"{trained} points of {reference.path.name} taught the map, so they cannot tell its accuracy. "
            "Take them out of the labels, or draw a new sample."
        )
        log.warning("%s", result["statement"])
    avoided = reference.design is None and not trained and _avoids_training(table, strata, subject, stated)
    if avoided:
        result["statement"] = f"{reference.path.name} avoids the training pixels, so it describes only the other land."
        log.warning("%s", result["statement"])
    if not subject.legend.classes:
        return result | _of_values(table[table["mapped"].notna()], subject, independent)
    if avoided:
        strata = _training_pixels_apart(strata, subject, stated)
    return result | _of_classes(table, strata, subject, independent)


def _check_drawn(reference: Reference, design: Design, subject: Subject, stated: Stated | None) -> None:
    path = reference.path
    if stated in ("simple", "stratified"):
        log.warning("%s was drawn by `assess`, so its own design is used in place of --design.", path.name)
    if stated != "relabelled" and not _same_season(design.period, subject.maps.period):
        raise JobError(
            f"{path} was drawn for {design.period}, and its answers say nothing of {subject.maps.period}. Draw a new "
            "sample. If you have labelled these points again for this period, give --design relabelled."
        )
    covered = sum(stratum.hectares for stratum in design.strata) / subject.summary["hectares"]
    if covered < _LEAST_COVERED:
        raise JobError(f"{path} stands for only {covered:.0%} of the land that is now mapped. Draw a new sample.")


def _same_season(one: str, other: str) -> bool:
    """Whether two periods share more than half of the shorter one's months."""
    months = []
    for period in (one, other):
        first, last = map(Month.parse, period.split("_"))
        months.append(set(first.onwards(last - first + 1)))
    return len(months[0] & months[1]) > min(map(len, months)) / 2


def _as_stated(reference: Reference, subject: Subject, stated: Stated | None) -> tuple[pd.DataFrame, list[Stratum]]:
    """A polygon is one point, as its other pixels say nothing new."""
    summary = subject.summary
    if stated == "relabelled":
        raise JobError(f"{reference.path} is no sample that `assess` drew. Use --design simple or stratified.")
    if reference.path.suffix.lower() in RASTER_SUFFIXES:
        raise JobError(
            f"{reference.path} is a raster, and so no random sample. Leave out --design to score against it."
        )
    table = reference.table.groupby("field").head(1)
    if stated == "simple":
        return table.assign(stratum=0), [Stratum(name=None, hectares=summary["hectares"], pixels=summary["pixels"])]
    if not subject.legend.classes:
        raise JobError(f"{subject.name} has values, and so no classes to stratify by. Use --design simple.")
    strata = [Stratum(name=name, **sizes) for name, sizes in summary["classes"].items()]
    numbers = {stratum.name: number for number, stratum in enumerate(strata)}
    return table.assign(stratum=table["mapped"].map(numbers).fillna(-1).astype(int)), strata


def _chance_of_a_training_pixel(table: pd.DataFrame, strata: list[Stratum]) -> float:
    """That of being drawn, as the training pixels which were drawn show it."""
    pixels = np.array([stratum.pixels for stratum in strata])[table["stratum"]]
    stand_for = pixels / table.groupby("stratum")["stratum"].transform("size")
    return float(1 / stand_for[table["trained"]].mean()) if table["trained"].any() else 0.0


def _training_shares(strata: list[Stratum], subject: Subject, stated: Stated | None) -> NDArray[np.float64]:
    """Of each stratum's pixels."""
    mapped = subject.mapped_at_training_pixels
    counts = [(mapped == stratum.name).sum() if stated == "stratified" else len(mapped) for stratum in strata]
    return np.asarray(np.array(counts) / np.maximum([stratum.pixels for stratum in strata], 1))


def _avoids_training(table: pd.DataFrame, strata: list[Stratum], subject: Subject, stated: Stated | None) -> bool:
    """Whether it is more than chance that the sample has no training pixel."""
    expected = _training_shares(strata, subject, stated)[table["stratum"]].sum()
    return bool(np.exp(-expected) < _SELDOM)


def _training_pixels_apart(strata: list[Stratum], subject: Subject, stated: Stated | None) -> list[Stratum]:
    """As strata without a point, one for each mapped class."""
    shares = _training_shares(strata, subject, stated)
    by_class = subject.mapped_at_training_pixels.value_counts()
    pixel_hectares = subject.summary["hectares"] / subject.summary["pixels"]
    rest = [
        Stratum(name=stratum.name, hectares=stratum.hectares * (1 - share), pixels=stratum.pixels * (1 - share))
        for stratum, share in zip(strata, shares, strict=True)
    ]
    return rest + [
        Stratum(name=name, hectares=count * pixel_hectares, pixels=count) for name, count in by_class.items()
    ]


def _of_classes(table: pd.DataFrame, strata: list[Stratum], subject: Subject, independent: bool) -> dict[str, Any]:
    """A stratum without a point is taken as it was mapped. That land, and any that is new, widens every interval."""
    summary = subject.summary
    names = [*subject.legend.classes, *sorted(set(table["value"]) - set(subject.legend.classes))]
    visited, of_point = np.unique(table["stratum"], return_inverse=True)
    hectares = np.array([stratum.hectares for stratum in strata])
    pixels = np.array([stratum.pixels for stratum in strata], float)
    sample = estimators.Sample(of_point, hectares[visited], pixels[visited])
    unvisited = [stratum for number, stratum in enumerate(strata) if number not in visited]
    unknown_hectares = sum(stratum.hectares for stratum in unvisited) + max(0, summary["hectares"] - hectares.sum())

    mapped = pd.Index(names).get_indexer(table["mapped"])
    truth = np.where(mapped >= 0, pd.Index(names).get_indexer(table["value"]), -1)
    areas = estimators.area_estimates(sample, truth, names, unknown_hectares)
    for stratum in unvisited:
        if stratum.name in areas:
            areas[stratum.name]["estimate"] += stratum.hectares
    mapped_ha = {name: float(summary["classes"].get(name, {}).get("hectares", 0)) for name in names}
    thin = [name for name in names if mapped_ha[name] and (table["mapped"] == name).sum() < _FEWEST_POINTS]
    if thin:
        log.warning(
            "Fewer than %d points are mapped as %s, so the intervals are rough.", _FEWEST_POINTS, ", ".join(thin)
        )
    result = {"area_ha": areas, "mapped_ha": mapped_ha, "thinly_sampled": thin}
    if independent:
        return result | estimators.accuracy_estimates(sample, mapped, truth, names, unknown_hectares)
    return result


def _of_values(table: pd.DataFrame, subject: Subject, independent: bool) -> dict[str, Any]:
    truth = table["value"].to_numpy(float)
    if independent:
        result = estimators.value_estimates(table["mapped"].to_numpy(), truth, subject.summary["mean"])
    else:
        result = {"mean": estimators.mean_estimate(truth)}
    hectares = subject.summary["hectares"]
    return result | {"mean_times_ha": {key: figure * hectares for key, figure in result["mean"].items()}}
