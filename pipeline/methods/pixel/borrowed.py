"""A head that was fitted by another job, or in Python, is used only on what it learnt from."""

from collections.abc import Collection
from hashlib import sha256

import numpy as np

from prestomap.models import gaps
from prestomap.models.card import JobInputs
from prestomap.models.heads.given import NEVER_STORED
from prestomap.models.heads.head import Head
from prestomap.models.heads.portions import unlearnt
from prestomap.pipeline import wording
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.read import MOST_CLASSES
from prestomap.pipeline.methods.pixel.survey import Survey
from prestomap.pipeline.storage.output import read_file
from prestomap.stac.privacy import public_url

# The head is refused if more of the map has long gaps that it has not learnt. Less is marked as not applicable.
_MOST_UNLEARNT = 0.05
# Against one that does not know its gaps, only a gap that most of the map has can count.
_MOST_UNKNOWN = 0.5


def read_head(name: str, location: str, job: Job) -> Head:
    content = read_file(location)
    head = Head.from_bytes(content, public_url(location))
    if head.is_given:
        raise JobError(f"maps.{name}: {public_url(location)} only describes its head. {NEVER_STORED}")
    if len(head.classes) > MOST_CLASSES:
        raise JobError(f"maps.{name}: the head has {len(head.classes)} classes, and the limit is {MOST_CLASSES}.")
    if head.card.extra_variables != job.sources.extra_variables:
        raise JobError(
            f"maps.{name}: the head was fitted with the extra variables {list(head.card.extra_variables)}, and this "
            f"job has {list(job.sources.extra_variables)}. Make them the same."
        )
    if head.card.inputs:
        return head
    return head.with_card(inputs=_inputs_in_python(name, head, job), fingerprint=sha256(content).hexdigest()[:20])


def _inputs_in_python(name: str, head: Head, job: Job) -> JobInputs:
    """What a job must have to use a head that was fitted on series. It may have more sources than those had."""
    calendar = head.card.calendar
    if head.view is None or not calendar or (np.diff(calendar) % 12 != 1).any():
        raise JobError(
            f"maps.{name}: the head was not fitted on series that all have the same months, one after another. "
            "Fit it on those of the job's period, as `extract` gives them."
        )
    if head.card.pixels_of_a_sample > 1:
        raise JobError(f"maps.{name}: the head was fitted on images, and a map is made pixel by pixel.")
    sources = tuple(job.sources.active())
    return JobInputs(start_month=calendar[0] + 1, months=len(calendar), sources=sources, encoder=head.card.encoder)


def check_inputs(name: str, head: Head, job: Job, inputs: JobInputs) -> None:
    """Its encoder is checked only if `inputs` has one."""
    spec = job.maps[name]
    fitted = {"task": head.task, **(head.card.inputs.to_json() if head.card.inputs else {})}
    given = inputs.to_json() | ({"task": spec.task} if "task" in spec.model_fields_set else {})
    for key, value in given.items():
        if value and fitted.get(key, value) != value:
            raise JobError(
                f"maps.{name}: the head was fitted with {key} {fitted[key]}, and this job has {value}. "
                "Make the job match, or give `labels` and `label_period` so that it is fitted anew."
            )


def check_directions(name: str, head: Head, directions: Collection[str]) -> None:
    learnt = head.card.radar_directions
    others = set(directions) - set(learnt)
    if learnt and others:
        raise JobError(
            f"maps.{name}: the head was fitted with {learnt[0]} radar, and this job has {min(others)}. "
            f"Set `direction: {learnt[0]}` for `sources.s1`, or give `labels`."
        )


def check_gaps(name: str, head: Head, survey: Survey, job: Job) -> None:
    cells = survey.for_directions(head.card.radar_directions)
    lacking = unlearnt(head, gaps.only_observed(cells))
    share = lacking.any((0, 1)).mean() if lacking.size else 0
    if share > (_MOST_UNLEARNT if head.view else _MOST_UNKNOWN):
        by_cell = lacking.mean(-1)
        steps = [str(month) for month in job.period.each_month]
        months = gaps.describe(by_cell > by_cell.max() / 2, steps, head.card.extra_variables)
        raise JobError(
            f"maps.{name}: the head was fitted with {wording.by_source(months)}, which {share:.0%} of this job's "
            "pixels lack. Give `labels` and `label_period`, so that a head is fitted with the same gaps."
        )
