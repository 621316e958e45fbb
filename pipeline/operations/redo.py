"""What `run --redo` asks for."""

from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from prestomap.pipeline.cube.dropped import DroppedScenes
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.period import MonthField
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.arrays import STATIC
from prestomap.pipeline.storage.redo import Redo
from prestomap.pipeline.storage.summaries import Summaries
from prestomap.stac.months import Month


@dataclass(frozen=True)
class RedoRequest:
    stage: str
    month: Month | None = None

    @classmethod
    def of(cls, job: Job, stage: str | None, month: str | None) -> "RedoRequest | None":
        stage = stage.strip().lower() if stage else None
        if month and stage != "cube":
            raise JobError("--month goes with --redo cube.")
        if stage is None:
            return None
        stages = _stages_of(job)
        if stage not in stages:
            raise JobError(f"--redo is {stage}. This job's stages are: {', '.join(stages)}.")
        return cls(stage, _month_in_period(job, month) if month else None)

    def applied(self, run: Run) -> Redo:
        """A run writes its report anew in any case."""
        if self.stage == "plan":
            run.output.remove_file(names.SEARCH)
            run.output.remove_file(names.SEARCH_UNDER_WAY)
            Summaries(run.output, names.PLANS).remove_all()
        if self.stage != "cube":
            return run.redo.asking(run.output, self.stage, [None])
        dropped = DroppedScenes(run.output)
        dropped.forget(dropped.of_months([self.month] if self.month else run.job.period.each_month))
        return run.redo.asking(run.output, "cube", [self.month] if self.month else [*run.job.period.each_month, STATIC])


def _stages_of(job: Job) -> list[str]:
    pretrains = job.model.weights == "pretrain"
    has_stage = {
        "plan": True,
        "mask": job.mask is not None,
        "cube": True,
        "samples": pretrains or "samples" in job.model_fields_set,
        "pretrain": pretrains,
        "metatrain": "metatrain" in job.model_fields_set
        or any(spec.weights == "metatrain" for spec in job.maps.values()),
        "fit": bool(job.maps),
        "map": job.makes_maps,
        "report": job.makes_maps,
    }
    return [stage for stage, is_there in has_stage.items() if is_there]


def _month_in_period(job: Job, written: str) -> Month:
    try:
        month: Month = TypeAdapter(MonthField).validate_python(written)
    except ValidationError as error:
        raise JobError(f"--month is {written}: {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
    if month not in job.period.each_month:
        raise JobError(f"--month is {month}, and the job's period is {job.period}. Give a month of that.")
    return month
