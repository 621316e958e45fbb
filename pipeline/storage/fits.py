"""Every fit of a map is kept: its settings, its head, and the labels that it learnt from and was tested on."""

from dataclasses import dataclass
from typing import Any

from prestomap.models.card import Intervals, Scores, read_card
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import FORMAT_VERSION, Output, check_format
from prestomap.stac.scene import Frozen


class HeldOutScore(Frozen):
    """On the map's `test` labels. A field counts by its area.

    Attributes:
        labels: Their fingerprint.
        also_taught: The fields that were left out, as they teach the head too.
    """

    files: str
    labels: str
    fields: int
    pixels: int
    also_taught: int
    scores: Scores
    intervals: Intervals


class DoubtfulLabel(Frozen):
    """`doubt` runs from 0 to 1. `ndvi` is the label's median in each month."""

    lon: float
    lat: float
    label: str
    predicted: str
    doubt: float
    ndvi: tuple[float | None, ...]


class KeptFit(Frozen):
    """
    Attributes:
        fingerprint: Its head's.
        time: When the job last came to it.
        settings: The map's keys, and those of the job that a head depends on.
        mismatches: How many of the `judged` labels a head that never saw them disputes. `doubtful` are the worst.
    """

    format_version: int = FORMAT_VERSION
    name: str
    period: str
    fingerprint: str
    time: str
    settings: dict[str, Any]
    test: HeldOutScore | None = None
    judged: int = 0
    mismatches: int = 0
    doubtful: tuple[DoubtfulLabel, ...] = ()


@dataclass(frozen=True)
class FitFiles:
    """The names of one fit's files."""

    name: str
    period: str
    fingerprint: str

    @classmethod
    def of(cls, fit: KeptFit) -> "FitFiles":
        return cls(fit.name, fit.period, fit.fingerprint)

    def _file(self, suffix: str) -> str:
        return f"{names.FITS}/{self.name}/{self.period}/{self.fingerprint}.{suffix}"

    @property
    def summary(self) -> str:
        return self._file("json")

    @property
    def head(self) -> str:
        return self._file("head.safetensors")

    @property
    def labels(self) -> str:
        return self._file("labels.safetensors")

    @property
    def test(self) -> str:
        return self._file("test.safetensors")

    def read(self, output: Output) -> KeptFit | None:
        fit = output.load(self.summary, KeptFit.model_validate_json)
        if fit:
            check_format(fit.format_version, output.url(self.summary))
        return fit


def kept_fits(output: Output, name: str) -> list[KeptFit]:
    """From the oldest. A head that several periods came to is listed once."""
    places = [file.removesuffix(".json").split("/") for file in output.files(f"{names.FITS}/{name}") if ".json" in file]
    fits = [FitFiles(name, *place).read(output) for place in places if len(place) == 2]
    in_order = sorted(filter(None, fits), key=lambda fit: fit.time)
    latest = {fit.fingerprint: fit for fit in in_order}
    return [fit for fit in in_order if latest[fit.fingerprint] is fit]


def present_fit(output: Output, period: str, name: str) -> FitFiles:
    """That of a map's head, which must be there."""
    file = names.head(period, name)
    return FitFiles(name, period, read_card(read_kept(output, file), file).fingerprint)


def read_kept(output: Output, file: str) -> bytes:
    content = output.read(file)
    if not content:
        raise JobError(f"{output.url(file)} is lost. If it is of the present fit, run the job with --redo fit.")
    return content
