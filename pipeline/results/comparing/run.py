"""Fit each kept head again on shared folds, and hold the latest against the earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.encoder import Precision
from prestomap.models.heads.blocks import FEWEST_BLOCKS, FOLDS
from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head
from prestomap.models.heads.refit import fold_heads
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.located import LocatedSeries
from prestomap.pipeline.labels.values import SEVERAL, class_order, same_class
from prestomap.pipeline.methods.pixel.examples import targets_of
from prestomap.pipeline.methods.pixel.held_out import outputs_for
from prestomap.pipeline.methods.pixel.radar import with_known_radar
from prestomap.pipeline.results.comparing.comparison import ComparedFit, Comparison, ScoredOn
from prestomap.pipeline.results.comparing.contenders import Contender, shared_folds
from prestomap.pipeline.results.comparing.verdicts import Contrast, Predictions, Samples, Score, overall
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.fits import FitFiles, KeptFit, kept_fits, read_kept
from prestomap.pipeline.storage.output import Output


@dataclass(frozen=True)
class _ScoreTask(Task[tuple[Output, Precision], tuple[Predictions, Predictions | None]]):
    """`folds` are those of the fit's own examples, and `scored_folds` those of the series that are `scored`."""

    contender: Contender
    folds: NDArray[np.intp]
    scored: LocatedSeries
    scored_folds: NDArray[np.intp]
    test: LocatedSeries | None
    classes: tuple[str, ...]

    def describe(self, result: str) -> str:
        return f"Scoring the fit of {self.contender.fit.time[:19]}"

    def run(self, shared: tuple[Output, Precision]) -> tuple[Predictions, Predictions | None]:
        output, precision = shared
        contender = self.contender
        files = FitFiles.of(contender.fit)
        head = Head.from_bytes(read_kept(output, files.head), files.head)
        encoder = contender.encoder.on(precision, "cpu")
        examples = contender.examples
        targets = targets_of(examples.with_series()["value"], head.task, head.classes)
        left_out = [self.folds == fold for fold in range(FOLDS)]
        seed = contender.fit.settings["seed"]
        heads = fold_heads(head, encoder, examples.series.series, targets, left_out, seed, contender.estimator)
        scored = with_known_radar(self.scored, head.card.radar_directions)
        in_folds = self._in_shared_classes(heads.outputs(scored, self.scored_folds, encoder), head)
        if self.test is None:
            return in_folds, None
        if head.is_given:  # Its file cannot predict.
            nothing = [np.zeros(len(targets), bool)]
            [head] = fold_heads(
                head, encoder, examples.series.series, targets, nothing, seed, contender.estimator
            ).heads
        return in_folds, self._in_shared_classes(outputs_for(head, encoder, self.test), head)

    def _in_shared_classes(self, outputs: Features, head: Head) -> Predictions:
        if not head.classes:
            return Predictions(outputs, None)
        placing = np.zeros((len(head.classes), len(self.classes)), np.float32)
        for position, name in enumerate(head.classes):
            placing[position, self.classes.index(same_class(name, self.classes))] = 1
        return Predictions(outputs @ placing, head.decide(outputs) @ placing > 0)


class _Trial(NamedTuple):
    """The fits' scores on some samples, and each earlier one's contrast with the latest."""

    scored_on: ScoredOn
    scores: list[Score]
    contrasts: list[Contrast | None]


def compare_fits(run: Run, name: str, last: int) -> Comparison:
    every_fit = kept_fits(run.output, name)
    if not every_fit:
        raise JobError(f"No fit of {name} is kept in {run.output.root}. Run the job, or `prestomap fit`.")
    fits = every_fit[::-1][:last]
    contenders, why_not, is_scored = _contenders(run, fits)
    latest = contenders[0]
    classes = _shared_classes(contenders)
    folds, blocks = shared_folds(contenders)
    if len(np.unique(blocks[is_scored])) < FEWEST_BLOCKS:
        raise JobError(f"The labels of {name} lie in too few places to compare fits. Spread more over the region.")
    is_tested = _tested(contenders)

    tasks = []
    for contender, own_folds in zip(contenders, folds, strict=True):
        scored, _ = contender.series_for(latest.examples, contender.examples, latest)
        test = contender.series_for(latest.test, contender.test, latest)[0] if latest.test else None
        test = test[is_tested] if test and is_tested.any() else None
        tasks.append(_ScoreTask(contender, own_folds, scored[is_scored], folds[0][is_scored], test, classes))
    by_fit: dict[str, tuple[Predictions, Predictions | None]] = {}

    def keep(task: _ScoreTask, predictions: tuple[Predictions, Predictions | None]) -> None:
        by_fit[task.contender.fit.fingerprint] = predictions

    shared = run.output, run.job.inference.precision
    run_tasks(run, Step("compare", len(tasks), "fits"), tasks, shared, collect=keep)
    in_folds, on_test = zip(*(by_fit[contender.fit.fingerprint] for contender in contenders), strict=True)

    task = latest.card.task
    pixels = latest.examples.with_series()
    trial = _trial(task, classes, pixels[is_scored], blocks[is_scored], in_folds, len(pixels))
    test_trial = None
    if latest.test and is_tested.any():
        pixels = latest.test.with_series()
        test_trial = _trial(task, classes, pixels[is_tested], pixels["group"][is_tested], on_test, len(pixels))
    compared = [_compared(fit, every_fit, contenders, why_not, trial, test_trial) for fit in fits]
    verdicts = [fit.verdict for fit in compared if fit.verdict]
    scored_on_test = test_trial.scored_on if test_trial else None
    return Comparison(name, next(iter(verdicts), None), len(every_fit), trial.scored_on, scored_on_test, compared)


def _contenders(run: Run, fits: Sequence[KeptFit]) -> tuple[list[Contender], dict[str, str], NDArray[np.bool_]]:
    """The latest first; why each other fit is left out; and which of the latest's labels suit them all."""
    try:
        latest = Contender.of(fits[0], run, None)
    except JobError as error:
        raise JobError(f"The latest fit cannot be made again: {error}. Fit the job as it is now first.") from None
    pixels = latest.examples.with_series()
    is_scored = np.ones(len(pixels), bool)
    contenders = [latest]
    why_not = {}
    for fit in fits[1:]:
        try:
            contender = Contender.of(fit, run, latest)
        except JobError as error:
            why_not[fit.fingerprint] = str(error)
            continue
        _, has_series = contender.series_for(latest.examples, contender.examples, latest)
        remaining = is_scored & has_series & contender.agrees_with(pixels)
        if pixels["group"][remaining].nunique() < FEWEST_BLOCKS:
            why_not[fit.fingerprint] = "too few of the latest fit's labels are also right for it"
            continue
        contenders.append(contender)
        is_scored = remaining
    return contenders, why_not, is_scored


def _tested(contenders: Sequence[Contender]) -> NDArray[np.bool_]:
    """Of the latest fit's test labels, those that every fit can be given, and that taught none."""
    latest = contenders[0]
    if latest.test is None:
        return np.zeros(0, bool)
    pixels = latest.test.with_series()
    is_tested = np.ones(len(pixels), bool)
    for contender in contenders:
        is_tested &= contender.series_for(latest.test, contender.test, latest)[1] & ~contender.has_learnt(pixels)
    return is_tested


def _shared_classes(contenders: Sequence[Contender]) -> tuple[str, ...]:
    """Each has the latest fit's spelling."""
    latest = contenders[0]
    if not latest.card.classes:
        return ()
    names = [name for contender in contenders for name in contender.card.classes]
    if latest.test:
        values = latest.test.pixels["value"].unique()
        names += [
            name for value in values for name in (value.split(SEVERAL) if latest.card.task == "multilabel" else [value])
        ]
    return tuple(sorted({same_class(name, names) for name in names if name}, key=class_order))


def _trial(
    task: str,
    classes: tuple[str, ...],
    pixels: pd.DataFrame,
    blocks: pd.Series,
    by_fit: Sequence[Predictions],
    total: int,
) -> _Trial:
    """On the pixels that every fit has predicted, of a `total` that there are."""
    is_predicted = ~np.isnan(np.hstack([predictions.outputs for predictions in by_fit])).any(1)
    if not is_predicted.any():
        raise JobError("No label was observed in the months of every fit. Compare fewer with --last.")
    pixels = pixels[is_predicted]
    blocks = np.asarray(blocks)[is_predicted]
    fields = merging.fields(pixels).nunique()
    samples = Samples(
        task, classes, targets_of(pixels["value"], task, classes), pixels["area"].to_numpy(), blocks, fields
    )
    latest, *earlier = [predictions.take(is_predicted) for predictions in by_fit]
    return _Trial(
        ScoredOn(len(pixels), fields, len(np.unique(blocks)), total - len(pixels)),
        [samples.score(predictions) for predictions in (latest, *earlier)],
        [None, *(samples.contrast(latest, predictions) for predictions in earlier)],
    )


def _compared(
    fit: KeptFit,
    every_fit: Sequence[KeptFit],
    contenders: Sequence[Contender],
    why_not: dict[str, str],
    trial: _Trial,
    test_trial: _Trial | None,
) -> ComparedFit:
    compared = ComparedFit(every_fit.index(fit) + 1, fit.fingerprint, fit.time, fit.period, fit.settings)
    if fit.fingerprint in why_not:
        return replace(compared, why_not_scored=why_not[fit.fingerprint])
    position = [contender.fit for contender in contenders].index(fit)
    contender = contenders[position]
    contrast = trial.contrasts[position]
    test_contrast = test_trial.contrasts[position] if test_trial else None
    return replace(
        compared,
        head=contender.card.architecture,
        features=contender.card.features,
        labelled_pixels=len(contender.examples.pixels),
        candidates=[candidate.to_json() for candidate in contender.card.candidates],
        score=trial.scores[position],
        test_score=test_trial.scores[position] if test_trial else None,
        contrast=contrast,
        test_contrast=test_contrast,
        verdict=overall([contrast, test_contrast] if test_contrast else [contrast]) if contrast else None,
    )
