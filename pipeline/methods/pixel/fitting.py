"""What a worker does to fit a head, once the labelled pixels have been read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models import gaps
from prestomap.models.card import GapPart, Gaps, JobInputs, LabelNotes
from prestomap.models.encoder import Encoder, Precision
from prestomap.models.errors import ModelError
from prestomap.models.gap_plan import GapPlan
from prestomap.models.heads.fit import fit_head
from prestomap.models.heads.head import Head
from prestomap.models.series import RADAR, Series
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import PIXEL
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.located import LocatedSeries
from prestomap.pipeline.labels.pixels import pixel_centres
from prestomap.pipeline.labels.placing import bounds_text
from prestomap.pipeline.labels.priors import priors_for
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.pixel.examples import Examples
from prestomap.pipeline.methods.pixel.keeping import files_of_fit
from prestomap.pipeline.methods.pixel.label_summary import summary_of
from prestomap.pipeline.methods.pixel.radar import directions_learnt
from prestomap.pipeline.methods.pixel.survey import Survey
from prestomap.pipeline.runtime.devices import Gpu, device_of
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.fits import FitFiles
from prestomap.pipeline.storage.label_places import write_places


def unobserved(name: str, labels: Labels, metres: int) -> JobError:
    centres = pixel_centres(labels.pixels, metres)[["lon", "lat"]]
    return JobError(
        f"maps.{name}: there is no label that a satellite observed. They span "
        f"{bounds_text([*centres.min(), *centres.max()])}. Check their `crs`, that lon and lat are not swapped, and "
        "that `sources` cover that place and their period."
    )


class Fitted(NamedTuple):
    """Whether it is another head than the saved one; and the head itself, if its file cannot hold it."""

    is_new: bool
    given_head: Head | None


@dataclass(frozen=True)
class FitTask(Task[Sequence[LocatedSeries], Fitted]):
    """One map's head, from every labelled tile's series.

    `labels_fingerprint` covers all that goes into the head but the gaps of the map. `settings` are kept with the fit.
    """

    name: str
    spec: Map
    labels: Labels
    reader: CubeReader
    encoder: Encoder
    precision: Precision
    inputs: JobInputs
    labels_fingerprint: str
    survey: Survey
    metres: int
    period: str
    settings: dict[str, Any]
    gpu: Gpu | None = None

    @property
    def file(self) -> str:
        return names.head(self.period, self.name)

    def describe(self, result: str) -> str:
        return f"Fitting {self.name}"

    def run(self, shared: Sequence[LocatedSeries]) -> Fitted:
        ready_made = [self.labels.ready_made] if self.labels.ready_made else []
        every_series = LocatedSeries.concatenate([*ready_made, *shared])
        # In the labels' own order, so that the fit is the same for any tiling.
        located = every_series.at(self.labels.pixels)
        series = located.series
        self._seen_labels(self.reader.observed_months(series) > 0)
        cells = gaps.observed(series)
        directions = directions_learnt(located)
        plan = self._plan(cells, self.survey.for_directions(directions))
        files = FitFiles(self.name, self.period, fingerprint(self.labels_fingerprint, plan.to_json()))

        visible = plan.parts[0].visible
        is_seen = gaps.has_any(cells, gaps.telling(visible))
        labels = self._seen_labels(is_seen)

        # If only the survey or the test has changed, and the gaps are the same, the saved head stays.
        is_new = files.head not in self.recorded.record.files
        head, examples = (None, None) if is_new or self.spec.has_given_head else self._saved(files)
        if head is None or examples is None:
            sees_radar = visible[gaps.is_among(RADAR, cells)].any()
            head = self._fit(labels, series[is_seen], plan).with_card(
                inputs=self.inputs.replace(radar_directions=directions) if sees_radar else self.inputs,
                labels=summary_of(labels, series[is_seen], self.metres),
                label_notes=LabelNotes.from_json(labels.notes),
                gaps=self._described(plan, cells, series.extra_variables),
                labels_fingerprint=self.labels_fingerprint,
                fingerprint=files.fingerprint,
            )
            examples = Examples.of(labels.pixels, located[is_seen], head.out_of_fold)
        if self.recorded.stale():
            self._write(files, head, examples, every_series)
        return Fitted(is_new, replace(head, out_of_fold=None) if head.is_given else None)

    def _saved(self, files: FitFiles) -> tuple[Head | None, Examples | None]:
        output = self.reader.output
        try:
            return Head.from_bytes(output.read(files.head) or b"", files.head), Examples.read(output, files.labels)
        except (JobError, ModelError):
            return None, None

    def _write(self, files: FitFiles, head: Head, examples: Examples, every_series: LocatedSeries) -> None:
        test = self.labels.test
        tested = (test, every_series.at(test.pixels)) if test else None
        kept = files_of_fit(files, self.settings, head, self.encoder.on(self.precision, "cpu"), examples, tested)
        with self.recorded.writing() as writer:
            write_places(writer, files.fingerprint, {"pixels": examples.pixels[PIXEL].to_numpy(np.int64)})
            for file, content in kept.items():
                writer.write(file, content)
            writer.write(self.file, head.with_card(survey_fingerprint=self.survey.fingerprint()).to_bytes())

    def _seen_labels(self, is_seen: NDArray[np.bool_]) -> Labels:
        labels = replace(self.labels, pixels=self.labels.pixels[is_seen])
        if not is_seen.any():
            raise unobserved(self.name, self.labels, self.metres)
        labels.check_learnable(f"maps.{self.name}", "label that a satellite observed")
        return labels

    def _plan(self, labelled: gaps.Cells, mapped: gaps.Cells) -> GapPlan:
        classes = pd.factorize(self.labels.pixels["value"])[0] if self.labels.task == "classification" else None
        try:
            return GapPlan.of(labelled, mapped, classes)
        except ModelError as error:
            raise JobError(f"maps.{self.name}: {error}") from None

    def _fit(self, labels: Labels, series: Series, plan: GapPlan) -> Head:
        device = device_of(self.gpu)
        priors = priors_for(self.spec, self.labels.classes)
        if not isinstance(priors, str):  # A class may have lost all of its labels to cloud.
            priors = {name: share for name, share in priors.items() if name in labels.classes}
        task: Any = labels.task
        head = fit_head(
            self.encoder.on(self.precision, device),
            series,
            labels.targets(),
            task,
            head=self.spec.head,
            features=self.spec.features,
            groups=labels.pixels["group"].to_numpy(),
            classes=labels.classes,
            priors=priors,
            areas=labels.pixels["area"].to_numpy(),
            like=plan,
            seed=self.spec.seed,
            by_month=True,
        )
        return head.with_card(priors_from=priors if isinstance(priors, str) else "the job") if labels.classes else head

    def _described(self, plan: GapPlan, labelled: gaps.Cells, extra_variables: Sequence[str]) -> Gaps:
        """By source, the calendar months that the head does without, and why."""
        months = [month.start.strftime("%B") for month in self.reader.months]
        visible = plan.parts[0].visible
        surplus_of_labels = labelled.mean(-1) - self.survey.cells.mean(-1)
        return Gaps(
            map_lacks=gaps.describe(~visible & (surplus_of_labels > 0), months, extra_variables),
            labels_lack=gaps.describe(~visible & (surplus_of_labels < 0), months, extra_variables),
            parts=tuple(
                GapPart(share=part.share, lacks=gaps.describe(visible & ~part.visible, months, extra_variables))
                for part in plan.parts[1:]
            ),
        )
