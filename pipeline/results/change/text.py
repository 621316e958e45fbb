"""What `change` found, for people."""

import numpy as np
import pandas as pd

from prestomap.pipeline.results.assessment.text import hectares_style
from prestomap.pipeline.results.change.pair import in_words
from prestomap.pipeline.results.change.summary import Change, Coverage, Differences, Transitions

_MOST_CLASSES_IN_A_MATRIX = 10
_LARGEST_TRANSITIONS = 15


def describe(change: Change) -> str:
    coverage = change.coverage
    lines = [f"{change.map}: {in_words(change.after.period)}, against {in_words(change.before.period)}."]
    lines += _coverage_lines(coverage)
    if change.transitions:
        lines += [
            "",
            *_transition_lines(change.transitions, coverage),
            "",
            *_matrix_lines(change.transitions, coverage),
        ]
    if change.differences:
        lines += ["", *_difference_lines(change.differences, coverage)]
    return "\n".join([*lines, "", f"The files are in {change.folder}"])


def _hectares(area: float, coverage: Coverage) -> str:
    return f"{area:{hectares_style(coverage.compared_ha)}} ha"


def _figure(title: str, area: float, coverage: Coverage, meaning: str) -> str:
    return f"{title:<17}{_hectares(area, coverage):>14} {area / coverage.compared_ha:>6.1%}  {meaning}"


def _coverage_lines(coverage: Coverage) -> list[str]:
    lines = [f"Compared: {_hectares(coverage.compared_ha, coverage)}."]
    if coverage.not_compared_ha:
        lines.append(f"Not compared: {_hectares(coverage.not_compared_ha, coverage)}, unmapped in either period.")
    if coverage.lone_classes:
        area = _hectares(coverage.not_comparable_ha, coverage)
        lines.append(f"Not comparable: {area}, of classes that only one map has.")
    for lone in coverage.lone_classes:
        lines.append(f"  {lone.name}: {_hectares(lone.hectares, coverage)}, only in {lone.period}")
    return lines


def _transition_lines(transitions: Transitions, coverage: Coverage) -> list[str]:
    figures = [
        ("Maps disagree", transitions.disagreement_ha, "Change, and the errors of both maps."),
        ("Estimated change", transitions.estimated_change_ha, "From the maps' probabilities, not from field checks."),
        ("Confident change", transitions.confident_change_ha, f"At least {transitions.confidence:.0%} likely."),
        ("Uncertain", transitions.uncertain_ha, "Neither confidently changed nor confidently unchanged."),
    ]
    return [_figure(title, area, coverage, meaning) for title, area, meaning in figures]


def _matrix_lines(transitions: Transitions, coverage: Coverage) -> list[str]:
    classes = transitions.classes
    estimated = np.array(transitions.estimated)
    if len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        style = hectares_style(coverage.compared_ha)
        table = pd.DataFrame(estimated, classes, classes).to_string(float_format=lambda area: f"{area:{style}}")
        return ["Estimated hectares, from each row's class to each column's:", table]
    np.fill_diagonal(estimated, -1)
    largest = estimated.argsort(axis=None)[::-1][:_LARGEST_TRANSITIONS]
    lines = ["The largest transitions, as estimated:"]
    for before, after in zip(*np.unravel_index(largest, estimated.shape), strict=True):
        lines.append(f"{_hectares(estimated[before, after], coverage):>14}  {classes[before]} -> {classes[after]}")
    return lines


def _difference_lines(differences: Differences, coverage: Coverage) -> list[str]:
    return [
        _figure("Up", differences.up_ha, coverage, _on_average(differences.mean_up)).rstrip(),
        _figure("Down", differences.down_ha, coverage, _on_average(differences.mean_down)).rstrip(),
        _figure("No clear change", differences.no_clear_change_ha, coverage, "The two 90% intervals meet."),
        f"The mean difference is {differences.mean_difference:+.4g}. It includes any bias of either map.",
    ]


def _on_average(difference: float | None) -> str:
    return "" if difference is None else f"By {abs(difference):.4g} on average."
