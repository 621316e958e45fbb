"""The encoder that a job maps with."""

from dataclasses import dataclass

from prestomap.models.card import JobInputs
from prestomap.models.encoder import Encoder, NoEncoder
from prestomap.models.presto.config import INPUTS
from prestomap.models.presto.embed import PrestoEncoder
from prestomap.models.presto.weights import PUBLISHED, Weights
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.manifest import EncoderFile
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.training.weights import load_weights


@dataclass(frozen=True)
class JobEncoder:
    """`file` says what it is and where it can be had. It is None for no encoder."""

    encoder: Encoder
    file: EncoderFile | None = None

    @classmethod
    def named_by(cls, job: Job) -> "JobEncoder | None":
        """None if the job has first to pre-train it."""
        given = job.model.encoder
        if given:
            return cls(
                given, EncoderFile(fingerprint=given.fingerprint(), name=type(given).__name__, width=given.width)
            )
        if job.model.weights == "pretrain":
            return None
        return cls.of_presto(load_weights(job, job.model.weights), is_published=job.model.weights == "presto")

    @classmethod
    def of_presto(cls, weights: Weights, is_published: bool = False) -> "JobEncoder":
        encoder = PrestoEncoder(weights)
        fingerprint = encoder.fingerprint()
        file = EncoderFile(
            fingerprint=fingerprint,
            file=None if is_published else names.encoder(fingerprint),
            url=PUBLISHED.url if is_published else None,
            name="Presto",
            width=encoder.width,
            inputs=tuple(INPUTS),
        )
        return cls(encoder, file)

    def keep_in(self, output: Output) -> None:
        """So that maps can be exported with their encoder, whatever the job names by then."""
        if self.file and self.file.file and isinstance(self.encoder, PrestoEncoder):
            content = self.encoder.weights.to_bytes()
            if output.size(self.file.file) != len(content):
                output.write(self.file.file, content)

    def inputs(self, job: Job) -> JobInputs:
        """What a head is tied to, and never used without."""
        return JobInputs(
            start_month=job.period.start.month,
            months=job.period.months,
            sources=tuple(job.sources.active()),
            encoder=self.file.fingerprint if self.file else None,
        )


NO_ENCODER = JobEncoder(NoEncoder())


def saved_encoder(fingerprint: str | None, job: Job, output: Output) -> Encoder | None:
    """The one that a head was fitted on, whichever the job names now. None if it cannot be had."""
    if fingerprint is None:
        return NoEncoder()
    if job.model.encoder and job.model.encoder.fingerprint() == fingerprint:
        return job.model.encoder
    file = names.encoder(fingerprint)
    content = output.read(file)
    encoder = PrestoEncoder(Weights.from_bytes(content, output.url(file)) if content else "presto")
    return encoder if encoder.fingerprint() == fingerprint else None
