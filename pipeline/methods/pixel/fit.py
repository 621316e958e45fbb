"""Read the labelled pixels, and fit each head that is not current."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from prestomap.models.card import Accuracy, ModelCard
from prestomap.models.heads.given import fingerprint_of
from prestomap.models.heads.head import Head
from prestomap.pipeline import wording
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.places import Places
from prestomap.pipeline.labels.periods import remember_periods
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.pixel.encoders import JobEncoder
from prestomap.pipeline.methods.pixel.fitting import FitTask, Fitted
from prestomap.pipeline.methods.pixel.keeping import settings_of
from prestomap.pipeline.methods.pixel.survey import Survey
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, gather, gpu_for_fitting
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.fits import FitFiles, HeldOutScore
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records

log = logging.getLogger(__name__)

# Raised when heads of an earlier release must be fitted again.
_VERSION = 2


def fit_heads(
    cube: Cube, places: Places, labels: Mapping[str, Labels], encoders: Mapping[str, JobEncoder], survey: Survey
) -> dict[str, Head]:
    run = cube.run
    job = run.job
    if not labels:
        return {}
    remember_periods(labels, job, run.output)
    records = Records(run.output, names.MODEL_RECORDS)
    tasks = []
    for name, map_labels in labels.items():
        encoder = encoders[name]
        made_from = _made_from(run, name, map_labels, encoder, places)
        results = records.expect(f"{job.period}/heads/{name}", _of_record(made_from, survey, map_labels.test, places))
        # A scikit-learn estimator is not stored, so every run fits it.
        if run.is_due("fit", f"The head of {name}", results) or (job.maps[name].has_given_head and not run.only_checks):
            task = FitTask(
                name=name,
                spec=job.maps[name],
                labels=replace(map_labels, files=()),
                reader=cube.reader,
                encoder=encoder.encoder,
                precision=job.inference.precision,
                inputs=encoder.inputs(job),
                labels_fingerprint=made_from.fingerprint,
                survey=survey,
                metres=run.grid.metres,
                period=str(job.period),
                settings=settings_of(job, name, encoder.inputs(job).encoder),
                gpu=gpu_for_fitting(run) if job.maps[name].head == "finetune" else None,
                results=results,
            )
            tasks.append(task)

    fitted = _run(cube, places, tasks) if tasks else {}
    heads = {}
    for name in labels:
        file = names.head(job.period, name)
        saved = records.load(f"{job.period}/heads/{name}", file, partial(Head.from_bytes, name=file))
        is_new, given_head = fitted.get(name, Fitted(is_new=False, given_head=None))
        heads[name] = given_head or saved
        summary = {"refitted": is_new, **saved.card.summary()}
        _tell(name, saved.card, labels[name], is_new, job.period.months)
        kept = FitFiles(name, str(job.period), saved.card.fingerprint).read(run.output)
        if kept and kept.test:
            summary["test"] = kept.test.model_dump(mode="json", exclude_none=True, exclude={"labels"})
            _tell_test(name, kept.test)
        run.result.stages.setdefault("fit", {})[name] = summary
    return heads


def _made_from(run: Run, name: str, labels: Labels, encoder: JobEncoder, places: Places) -> Provenance:
    """Of all that goes into a head but the gaps of the map."""
    spec = run.job.maps[name]
    tied_to = encoder.inputs(run.job)
    inputs = {
        "the encoder": tied_to.encoder,
        "`sources` or `period`": tied_to.replace(encoder=None).to_json(),
        "`inference.precision`": run.job.inference.precision,
        f"`maps.{name}`": [fingerprint_of(spec.head) if spec.has_given_head else spec.head, spec.features, spec.priors],
        "the labels": [labels.fingerprint(), labels.areas()],
        "the pixels under the labels": places.fingerprints(labels.to_read),
    }
    optional = {
        f"`maps.{name}.seed`": spec.seed or None,
        "the series": labels.ready_made.fingerprint() if labels.ready_made else None,
    }
    return Provenance.of(inputs, _VERSION, run.redo.mark("fit"), optional)


def _of_record(made_from: Provenance, survey: Survey, test: Labels | None, places: Places) -> Provenance:
    """The gaps may call for another head. The test never does, but its score is kept with the head."""
    inputs = {"all else": made_from.fingerprint, "the gaps of the period": survey.fingerprint()}
    tested = [test.fingerprint(), test.areas(), places.fingerprints(test.pixels)] if test else None
    whole = Provenance.of(inputs, optional={"the `test` labels": tested})
    parts = {name: part for name, part in whole.parts.items() if name != "all else"}
    return Provenance(whole.fingerprint, {**made_from.parts, **parts})


def _run(cube: Cube, places: Places, tasks: list[FitTask]) -> dict[str, Fitted]:
    run = cube.run
    log.info("fit: learning %s", ", ".join(task.name for task in tasks))
    fitted = {}

    def note(task: FitTask, result: Fitted) -> None:
        fitted[task.name] = result

    gpu = any(task.gpu for task in tasks)
    reading = Step("labels", len(places), "tiles")
    gather(run, reading, places.tasks(), cube.reader, Step("fit", len(tasks), "heads"), tasks, note, gpu)
    return fitted


def _tell_test(name: str, test: HeldOutScore) -> None:
    metric = "accuracy" if test.scores.rmse is None else "rmse"
    log.info(
        "fit: %s has %s %.3f (%.3f to %.3f) on the %d fields or points of %s",
        name,
        metric,
        getattr(test.scores, metric),
        *getattr(test.intervals, metric),
        test.fields,
        test.files,
    )


def _tell(name: str, card: ModelCard, labels: Labels, is_refitted: bool, months: int) -> None:
    if card.labels is None or card.gaps is None:
        return
    log.info(
        "fit: %s is %s on %s, from %d labelled pixels in %s%s",
        name,
        card.architecture,
        "embedding and series" if card.features == "both" else f"the {card.features}",
        card.labels.pixels,
        f"{card.labels.fields:,} {card.labels.fields_are}",
        "" if is_refitted else ", already done",
    )
    for sentence in wording.gap_sentences(card.gaps):
        log.info("fit: %s: %s", name, sentence)
    if card.candidates and is_refitted:
        tried = [f"{each.architecture} on {each.features} {each.error:.3g}" for each in card.candidates]
        log.info("fit: %s was chosen by its error in held-out blocks, from: %s", name, "; ".join(tried))
    if card.accuracy:
        _tell_scores(name, card.accuracy, wording.label_periods(card.labels.starts, months))
    else:
        log.warning("%s has no accuracy or uncertainty. %s", name, card.why_no_accuracy)
    unseen = len(labels.pixels) - card.labels.pixels
    if unseen:
        log.warning(
            "%s: %d labelled pixels have no observation that the map could use, and are left out.", name, unseen
        )
    absent = sorted(set(labels.classes) - set(card.classes))
    if absent:
        log.warning("%s: that leaves no example of %s, so the map will not have it.", name, ", ".join(absent))


def _tell_scores(name: str, accuracy: Accuracy, labels: str) -> None:
    metric = "macro_f1" if accuracy.scores.rmse is None else "rmse"
    if getattr(accuracy.scores, metric) is not None:
        log.info(
            "fit: %s has %s %.3f (%.3f to %.3f) in blocked cross-validation on %s; a forest on raw bands has %.3f",
            name,
            metric,
            getattr(accuracy.scores, metric),
            *getattr(accuracy.intervals, metric),
            labels,
            getattr(accuracy.raw_band_forest, metric),
        )
    if accuracy.not_validated:
        log.warning(
            "%s: %s cannot be validated, and no score counts it. Label each class in several places.",
            name,
            ", ".join(accuracy.not_validated),
        )
