"""Each map's accuracy in a few lines, with what it was measured on. The report opens with it, and commands print it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prestomap.models.card import ModelCard
from prestomap.pipeline import wording
from prestomap.pipeline.results.assessment.census import census
from prestomap.pipeline.results.assessment.saved import latest_result
from prestomap.pipeline.results.assessment.text import with_margin, with_range
from prestomap.pipeline.results.published import PublishedMaps

# A score's key, format and name.
_ACCURACY = ("accuracy", ".1%", "accuracy")
_ERROR = ("rmse", ".3g", "typical error (RMSE)")
# The share of a map that must lie near labels for the headline to say so.
_MUCH = 0.2
# A smaller share would be written as 0.0%.
_NEGLIGIBLE = 0.0005


@dataclass(frozen=True)
class Headline:
    """`figure` is the number with its 95% interval, and `limits` are the reasons why the map may differ from it."""

    figure: str
    measured: str
    limits: list[str]

    def __str__(self) -> str:
        return "\n  ".join([f"{self.figure} {self.measured}.", *self.limits])


def headlines(maps: PublishedMaps) -> dict[str, Headline]:
    areas = census(maps) if maps.names else {}
    return {name: _headline(name, maps, areas) for name in maps.names}


def _headline(name: str, maps: PublishedMaps, areas: dict[str, Any]) -> Headline:
    """An estimate from a random sample comes before cross-validation. `areas` is the census."""
    card = maps.card(name)
    accuracy = card.accuracy
    estimate = latest_result(maps, name, "estimate") or {}
    other_labels = _other_labels(name, card, maps)
    learnt_from = [f"The map was learnt from {other_labels}."] if other_labels else []
    share_unlike = share_unlike_any_label(name, maps, areas)
    unlike = [f"{share_unlike:.1%} of the map is unlike any label."] if share_unlike else []

    if "overall_accuracy" in estimate or "rmse" in estimate:
        if "rmse" in estimate:
            figure = with_margin(estimate["rmse"], ".3g", "±")
            measure = "typical error (RMSE)"
        else:
            figure = with_range(estimate["overall_accuracy"])
            measure = "accuracy"
        measured = f"{measure} of {name}, from a random sample of {estimate['points']:,} points"
        caveat = [estimate["statement"]] if "statement" in estimate else []
        return Headline(figure, measured, [*caveat, *learnt_from, *unlike])
    if accuracy is None:
        why = [card.why_no_accuracy] if card.why_no_accuracy else []
        return Headline("Not measured:", f"the accuracy of {name}", [*why, *learnt_from])

    key, style, measure = _ACCURACY if accuracy.scores.rmse is None else _ERROR
    figure = f"{getattr(accuracy.scores, key):{style}}"
    interval = getattr(accuracy.intervals, key)
    if interval:
        low, high = interval
        figure += f" ({low:{style}} to {high:{style}})"
    gaps = gaps_of(name, card, maps)
    measured = f"{measure} of {name}, cross-validated on {other_labels or 'its labels'}"
    if other_labels:
        scope = "This map itself was not measured. Another season or place may do better or worse."
    elif card.labels and card.labels.hectares_near > _MUCH * areas[name]["hectares"]:
        scope = "That is for land away from any label. Much of this map lies close to one, and is probably better."
    else:
        scope = "That is for land like the labels. The map may differ if they are not representative."
    return Headline(figure, measured, [scope, *gaps, *unlike, *_not_counted(name, card, maps)])


def gaps_of(name: str, card: ModelCard, maps: PublishedMaps) -> list[str]:
    """Another job's head describes the gaps of that job, which are not this map's."""
    return wording.gap_sentences(card.gaps) if card.gaps and not maps.store.manifest.entries[name].is_borrowed else []


def _other_labels(name: str, card: ModelCard, maps: PublishedMaps) -> str:
    """The labels in words, if they are not simply this job's and of its period."""
    if card.labels is None and card.adaptation is None:
        return "labels outside this job"
    if card.labels is None or card.inputs is None:
        return ""
    starts = list(card.labels.starts)
    periods = wording.label_periods(starts, card.inputs.months)
    if maps.store.manifest.entries[name].is_borrowed:
        return f"another job's {periods}"
    return "" if starts == [maps.period.partition("_")[0]] else periods


def share_unlike_any_label(name: str, maps: PublishedMaps, areas: Mapping[str, Any]) -> float:
    """Of the map, outside its area of applicability. It is 0 if it is not known, or negligible."""
    layer = maps.store.layer(name, "applicable")
    if layer is None or not areas[layer.name]["hectares"]:
        return 0
    area = areas[layer.name]
    share: float = area["classes"]["outside"]["hectares"] / area["hectares"]
    return share if share >= _NEGLIGIBLE else 0


def _not_counted(name: str, card: ModelCard, maps: PublishedMaps) -> list[str]:
    limits = []
    unvalidated = card.accuracy.not_validated if card.accuracy else ()
    if unvalidated:
        limits.append(f"The figure leaves out {wording.some(unvalidated)}, which cannot be validated.")
    if maps.layer(name).extra_dim:
        limits.append("A pixel counts as right only if all of its classes are.")
    if card.priors_from != "labels":
        limits.append("Classes count by the job's `priors`, not by their labels.")
    if maps.store.manifest.entries[name].smoothing:
        limits.append("The figure is of the map before smoothing.")
    return limits
