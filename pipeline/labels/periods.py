"""Which months describe each label.

A head takes the calendar months of the job's period. Its labels take those same months, in the year when they were
true.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import pixel_hash
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output

_PLACES_KEPT = 128


def with_periods(name: str, labels: Labels, job: Job, output: Output | None) -> Labels:
    """The labels with a column `start`: the first month of each one's series."""
    return labels.with_starts(starts_of(labels.pixels["date"], name, labels, job, output))


def starts_of(dates: pd.Series, name: str, labels: Labels, job: Job, output: Output | None) -> NDArray[np.str_]:
    """For some dates of these labels."""
    period = job.period
    middle = dates.to_numpy() - (period.start.year * 12 + period.start.month - 1)
    is_undated = np.isnan(middle)
    if is_undated.any():
        middle[is_undated] = _middle(_period_of_undated(name, labels, job, output), period)
    moments, index = np.unique(middle, return_inverse=True)
    return np.array([str(period.nearest(moment).start) for moment in moments], str)[index]


def remember_periods(labels: Mapping[str, Labels], job: Job, output: Output) -> None:
    """Note the period that undated labels were taken for, so that a later one cannot silently take them too."""
    known = output.read_irreplaceable_json(names.LABEL_PERIODS) or {}
    uses = dict(known)
    from_scenes = [(name, file) for name in labels for file in labels[name].files if not file.ready_made]
    for name, map_labels in from_scenes:
        spec = map_labels.spec
        period = spec.label_period or job.label_period or _earlier_period(name, map_labels, job, output) or job.period
        places = _places(map_labels)[:_PLACES_KEPT].tolist()
        use = {"start": str(period.start), "months": period.months, "file": spec.labels, "places": places}
        if use != known.get(map_labels.read_fingerprint):
            uses.pop(map_labels.read_fingerprint, None)  # The latest comes last.
            uses[map_labels.read_fingerprint] = use
    if uses != known:
        output.write_json(names.LABEL_PERIODS, uses)


def _places(labels: Labels) -> NDArray[np.uint64]:
    """A number for each labelled pixel, in an order that makes the first few a fair sample."""
    return np.unique(pixel_hash(labels.pixels["east"].to_numpy(), labels.pixels["north"].to_numpy()))


def _earlier_period(name: str, labels: Labels, job: Job, output: Output) -> Period | None:
    """Of these very labels; or else the latest of those in the same file, or at mostly the same places."""
    uses = output.read_irreplaceable_json(names.LABEL_PERIODS) or {}
    if labels.read_fingerprint in uses:
        return _period_of(uses[labels.read_fingerprint])
    places = _places(labels)

    def is_alike(use: dict[str, Any]) -> bool:
        if "places" not in use:  # Then all that can be told is that a map of this name was fitted for that period.
            return output.exists(names.head(_period_of(use), name))
        kept = np.array(use["places"], np.uint64)
        comparable = places[places <= kept[-1]] if len(kept) == _PLACES_KEPT else places
        shared = np.isin(comparable, kept).sum()
        return bool(use["file"] == labels.spec.labels or shared > min(len(comparable), len(kept)) / 2)

    alike = list(filter(is_alike, uses.values()))
    return _period_of(alike[-1]) if alike else None


def _period_of(use: dict[str, Any]) -> Period:
    return Period(start=use["start"], months=use["months"])


def _middle(of_labels: Period, period: Period) -> float:
    """In months after the period's start."""
    return of_labels.start - period.start + of_labels.months / 2


def _period_of_undated(name: str, labels: Labels, job: Job, output: Output | None) -> Period:
    if name in job.meteor_maps:  # Its months are stated, and within the period.
        return job.period
    stated = labels.spec.label_period or job.label_period
    if stated and stated.last:
        raise JobError("`label_period` must be fixed, as the labels are. Give its `start` and `months`.")
    if stated:
        return stated
    remedy = "Say when they were true, as in `label_period: {{start: {}, months: {}}}`, or give a `date_column`."
    if job.period.last:
        raise JobError(
            f"maps.{name}: the period moves with the date, and the labels have none. " + remedy.format("2021-01", 12)
        )
    earlier = _earlier_period(name, labels, job, output) if output else None
    if earlier and job.period.nearest(_middle(earlier, job.period)).start != job.period.start:
        raise JobError(
            f"maps.{name}: these labels, or an earlier version of them, were used for {earlier}, and the period is now "
            f"{job.period}. " + remedy.format(earlier.start, earlier.months)
        )
    return job.period
