"""The report's table of the sources that went into the maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from prestomap.pipeline import wording
from prestomap.pipeline.cube.findings import Findings
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.results.reporting.meteor import MeteorSection
from prestomap.pipeline.runtime.progress import counted
from prestomap.stac.months import Month
from prestomap.stac.sensor import Sensor


@dataclass(frozen=True)
class SourceRow:
    name: str
    origin: str
    used: str
    lacks: str
    credit: str


def reads_whole_series(job: Job) -> bool:
    """Whether anything is made from every source and month. METEOR reads only some."""
    return bool(job.pixel_maps) or job.embeddings


def source_rows(job: Job, findings: Mapping[str, Findings], meteors: Sequence[MeteorSection]) -> list[SourceRow]:
    rows = []
    for name, source in job.sources.active().items():
        sensor = source.sensor
        if reads_whole_series(job):
            used = counted(findings[name].scenes, "month" if sensor.has_own_grid else "scene")
            rows.append(_row(sensor, findings[name], used))
            continue
        readers = [meteor for meteor in meteors if name in [read.name for read in meteor.sensors]]
        months = sorted({month for meteor in readers for month in meteor.months})
        if months:
            rows.append(_row(sensor, _within(findings[name], months), _in_words(months)))
    return rows


def _row(sensor: Sensor, findings: Findings, used: str) -> SourceRow:
    title = sensor.title[0].upper() + sensor.title[1:]
    return SourceRow(title, without_folders(findings.origin), used, findings.lacks, sensor.credit)


def _within(findings: Findings, months: Sequence[Month]) -> Findings:
    """Without the gaps of other months."""
    kept = {str(month) for month in months}
    empty_months = [month for month in findings.empty_months if month in kept]
    holes = {month: share for month, share in findings.holes.items() if month in kept}
    return findings.model_copy(update={"empty_months": empty_months, "holes": holes})


def _in_words(months: Sequence[Month]) -> str:
    if months[-1] - months[0] + 1 == len(months):
        return wording.period(months[0], len(months))
    return ", ".join(wording.period(month, 1) for month in months)


def without_folders(text: str) -> str:
    """A report is handed on, and the layout of its maker's disk is nobody's business."""
    return " ".join(word.rpartition("/")[2] if word.startswith("/") else word for word in text.split(" "))
