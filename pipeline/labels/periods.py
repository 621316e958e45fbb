"""Which months describe each label.

A head takes the calendar months of the job's period. Its labels take those same months, in the year when they were
true.
"""

import numpy as np

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.stores.output import Output

_FIRST_USE = "labels/periods.json"


def with_periods(name: str, labels: Labels, job: Job, output: Output | None) -> Labels:
    """The labels with a column `start`: the first month of each one's series."""
    pixels, period = labels.pixels, job.period
    middle = pixels["date"].to_numpy() - (period.start.year * 12 + period.start.month - 1)
    if (undated := np.isnan(middle)).any():
        middle[undated] = _middle(_own_period(name, labels, job, output), period)
    moments, index = np.unique(middle, return_inverse=True)
    starts = np.array([str(period.nearest(moment).start) for moment in moments])[index]
    return labels.with_starts(starts)


def remember_periods(labels: dict[str, Labels], job: Job, output: Output) -> None:
    """Note the period that undated labels were first taken for, so that a later one cannot silently take them too."""
    known = output.read_json(_FIRST_USE) or {}
    own = {"start": str(job.period.start), "months": job.period.months}
    unstated = [each for name, each in labels.items() if not (job.maps[name].label_period or job.label_period)]
    if new := {each.identity: own for each in unstated if each.identity not in known}:
        output.write_json(_FIRST_USE, known | new)


def _middle(own: Period, period: Period) -> float:
    return own.start - period.start + own.months / 2


def _own_period(name: str, labels: Labels, job: Job, output: Output | None) -> Period:
    if name in job.meteor_maps:  # Its months are stated, and within the period.
        return job.period
    if stated := job.maps[name].label_period or job.label_period:
        if stated.last:
            raise JobError("`label_period` must be fixed, as the labels are. Give its `start` and `months`.")
        return stated
    remedy = "Say when they were true, as in `label_period: {{start: {}, months: {}}}`, or give a `date_column`."
    if job.period.last:
        raise JobError(
            f"maps.{name}: the period moves with the date, and the labels have none. " + remedy.format("2021-01", 12)
        )
    if output and (saved := (output.read_json(_FIRST_USE) or {}).get(labels.identity)):
        first = Period(**saved)
        if job.period.nearest(_middle(first, job.period)).start != job.period.start:
            raise JobError(
                f"maps.{name}: these labels were used for {first}, and the period is now {job.period}. "
                + remedy.format(first.start, first.months)
            )
    return job.period
