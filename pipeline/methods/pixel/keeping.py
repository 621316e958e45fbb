"""Keep a fit, so that its labels can be reviewed and later fits compared with it."""

from datetime import UTC, datetime
from typing import Any

from prestomap.models.encoder import Encoder
from prestomap.models.heads.given import fingerprint_of
from prestomap.models.heads.head import Head
from prestomap.pipeline.job.public import public_job
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.located import LocatedSeries
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.pixel.doubts import judged_fields, most_doubtful
from prestomap.pipeline.methods.pixel.examples import Examples
from prestomap.pipeline.methods.pixel.held_out import held_out_score
from prestomap.pipeline.storage.fits import FitFiles, KeptFit

_KEYS_OF_A_FIT = {
    "task", "labels", "series", "column", "classes", "date_column", "group_column", "label_period", "head", "features",
    "seed", "priors",
}  # fmt: skip


def settings_of(job: Job, name: str, encoder: str | None) -> dict[str, Any]:
    """Without any secret, as they are kept with a fit."""
    public = public_job(job)
    keys = {key: value for key, value in public["maps"][name].items() if key in _KEYS_OF_A_FIT}
    if job.maps[name].has_given_head:
        keys["estimator"] = fingerprint_of(job.maps[name].head)
    return keys | {"sources": list(job.sources.active()), "encoder": encoder}


def files_of_fit(
    files: FitFiles,
    settings: dict[str, Any],
    head: Head,
    encoder: Encoder,
    examples: Examples,
    test: tuple[Labels, LocatedSeries] | None,
) -> dict[str, bytes]:
    """By name. The summary comes last, as a fit is known by it."""
    contents = {files.head: head.to_bytes(), files.labels: examples.to_bytes()}
    fit = KeptFit(
        name=files.name,
        period=files.period,
        fingerprint=files.fingerprint,
        time=datetime.now(UTC).isoformat(timespec="microseconds"),
        settings=settings,
    )
    if test:
        test_labels, test_series = test
        test_examples = Examples.of(test_labels.pixels, test_series)
        contents[files.test] = test_examples.to_bytes()
        fit = fit.model_copy(update={"test": held_out_score(head, encoder, test_labels, test_examples)})
    if examples.out_of_fold.size:
        verdicts = judged_fields(examples, head.task, head.classes, head.thresholds)
        doubts = {
            "judged": len(verdicts),
            "mismatches": int(verdicts["mismatch"].sum()),
            "doubtful": tuple(most_doubtful(examples, verdicts)),
        }
        fit = fit.model_copy(update=doubts)
    return contents | {files.summary: fit.model_dump_json(indent=1).encode()}
