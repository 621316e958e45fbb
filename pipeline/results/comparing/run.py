"""Fit each kept head again on shared folds, and hold the latest against each earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from prestomap.pipeline.labels.values import SEVERAL, same_class
from prestomap.pipeline.methods.pixel.examples import targets_of
from prestomap.pipeline.methods.pixel.held_out import outputs_for
from prestomap.pipeline.methods.pixel.radar import with_known_radar
from prestomap.pipeline.results.comparing.comparison import ComparedFit, Comparison, Trial
from prestomap.pipeline.results.comparing.contenders import Contender, shared_folds
from prestomap.pipeline.results.comparing.verdicts import Predictions, Samples, overall
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.fits import FitFiles, KeptFit, kept_fits, read_kept
from prestomap.pipeline.storage.output import Output

_TOO_FEW = "too few of the latest fit's labels are also right for it"


class _Predicted(NamedTuple):
    """For the latest fit's labels and for its test's. Outputs are NaN where a fit can say nothing."""

    in_folds: Predictions
    on_test: Predictions | None


@dataclass(frozen=True)
class _ScoreTask(Task[tuple[Output, Precision], _Predicted]):
    """`folds` are those of the fit's own examples, and `scored_folds` those of the series that are `scored`."""

    contender: Contender
    folds: NDArray[np.intp]
    scored: LocatedSeries
    scored_folds: NDArray[np.intp]
    test: LocatedSeries | None
    classes: tuple[str, ...]

    def describe(self, result: str) -> str:
        return f"Scoring the fit of {self.contender.fit.time[:19]}"

    def run(self, shared: tuple[Output, Precision]) -> _Predicted:
        output, precision = shared
        contender = self.contender
        file = FitFiles.of(contender.fit).head
        head = Head.from_bytes(read_kept(output, file), file)
        encoder = contender.encoder.on(precision, "cpu")
        series = contender.examples.series.series
        targets = targets_of(contender.examples.with_series()["value"], head.task, head.classes)
        left_out = [self.folds == fold for fold in range(FOLDS)]
        if head.is_given and self.test:  # Its file cannot predict, so one more head learns from all.
            left_out.append(np.zeros(len(targets), bool))
        seed = contender.fit.settings["seed"]
        heads = fold_heads(head, encoder, series, targets, left_out, seed, contender.estimator)
        scored = with_known_radar(self.scored, head.card.radar_directions)
        in_folds = self._in_shared_classes(heads.outputs(scored, self.scored_folds, encoder), head)
        if self.test is None:
            return _Predicted(in_folds, None)
        whole = heads.heads[-1] if head.is_given else head
        return _Predicted(in_folds, self._in_shared_classes(outputs_for(whole, encoder, self.test), head))

    def _in_shared_classes(self, outputs: Features, head: Head) -> Predictions:
        """A class that the latest fit has given up is not one that an earlier head may choose."""
        if not head.classes:
            return Predictions(outputs, None)
        placing = np.zeros((len(head.classes), len(self.classes)), np.float32)
        for position, name in enumerate(head.classes):
            successor = same_class(self.contender.successors.get(name, name), self.classes)
            if successor in self.classes:
                placing[position, self.classes.index(successor)] = 1
        if head.task == "multilabel":
            return Predictions((outputs @ placing).clip(max=1), head.decide(outputs) @ placing > 0)
        outputs = (outputs + 1e-9) * placing.any(1)
        outputs /= np.maximum(outputs.sum(1, keepdims=True), 1e-30)
        return Predictions(outputs @ placing, head.decide(outputs) @ placing > 0)


@dataclass(frozen=True)
class _Labelled:
    """The latest fit's labels, or its test's."""

    task: str
    classes: tuple[str, ...]
    pixels: pd.DataFrame
    blocks: NDArray[Any]
    latest: Predictions

    def trial(self, predictions: Predictions, is_fair: NDArray[np.bool_], fewest_blocks: int) -> Trial | None:
        """On the pixels that are fair to a fit, and that both it and the latest have predicted."""
        is_scored = is_fair & ~np.isnan(np.hstack([predictions.outputs, self.latest.outputs])).any(1)
        blocks = self.blocks[is_scored]
        if len(np.unique(blocks)) < fewest_blocks:
            return None
        pixels = self.pixels[is_scored]
        fields = merging.fields(pixels).nunique()
        targets = targets_of(pixels["value"], self.task, self.classes)
        samples = Samples(self.task, self.classes, targets, pixels["area"].to_numpy(), blocks, fields)
        own = predictions.take(is_scored)
        latest = self.latest.take(is_scored)
        contrast = None if predictions is self.latest else samples.contrast(latest, own)
        return Trial(len(pixels), fields, samples.score(own), samples.score(latest), contrast)


def compare_fits(run: Run, name: str, last: int) -> Comparison:
    every_fit = kept_fits(run.output, name)
    if not every_fit:
        raise JobError(f"No fit of {name} is kept in {run.output.root}. Run the job with --redo fit.")
    fits = every_fit[::-1][:last]
    contenders, why_not = _contenders(run, fits)
    latest = contenders[0]
    classes = _classes_of(latest)
    folds, blocks = shared_folds(contenders)
    predicted = _predict(run, contenders, folds, classes)

    of_latest = predicted[latest.fit.fingerprint]
    labelled = _Labelled(latest.card.task, classes, latest.examples.with_series(), blocks, of_latest.in_folds)
    tested = None
    if latest.test and of_latest.on_test:
        pixels = latest.test.with_series()
        tested = replace(labelled, pixels=pixels, blocks=pixels["group"].to_numpy(), latest=of_latest.on_test)

    by_fingerprint = {contender.fit.fingerprint: contender for contender in contenders}
    compared = []
    for fit in fits:
        row = ComparedFit(every_fit.index(fit) + 1, FitFiles.of(fit).head, fit.time, fit.period, fit.settings)
        if fit.fingerprint in why_not:
            compared.append(replace(row, why_not_scored=why_not[fit.fingerprint]))
        else:
            contender = by_fingerprint[fit.fingerprint]
            compared.append(_scored(row, contender, latest, predicted[fit.fingerprint], labelled, tested))
    if compared[0].folds is None:
        raise JobError(f"The labels of {name} lie in too few places to compare fits. Spread more over the region.")
    verdict = compared[1].verdict if len(compared) > 1 else None
    return Comparison(name, verdict, len(every_fit), compared)


def _contenders(run: Run, fits: Sequence[KeptFit]) -> tuple[list[Contender], dict[str, str]]:
    """The latest first; and by its fingerprint, why each other fit cannot be one."""
    try:
        contenders = [Contender.of(fits[0], run, None)]
    except JobError as error:
        raise JobError(f"The latest fit cannot be made again: {str(error).rstrip('.')}.") from None
    why_not = {}
    for fit in fits[1:]:
        try:
            contenders.append(Contender.of(fit, run, contenders[0]))
        except JobError as error:
            why_not[fit.fingerprint] = str(error).rstrip(".")
    return contenders, why_not


def _classes_of(latest: Contender) -> tuple[str, ...]:
    """Its own, and any more that its test has."""
    names = list(latest.card.classes)
    if names and latest.test:
        for value in latest.test.pixels["value"].unique():
            names += value.split(SEVERAL) if latest.card.task == "multilabel" else [value]
    return tuple(dict.fromkeys(name for name in names if name))


def _predict(
    run: Run, contenders: Sequence[Contender], folds: Sequence[NDArray[np.intp]], classes: tuple[str, ...]
) -> dict[str, _Predicted]:
    latest = contenders[0]
    tasks = []
    for contender, own_folds in zip(contenders, folds, strict=True):
        scored = contender.series_for(latest.examples, contender.examples, latest)
        test = contender.series_for(latest.test, contender.test, latest) if latest.test else None
        tasks.append(_ScoreTask(contender, own_folds, scored, folds[0], test, classes))
    by_fingerprint = {}

    def keep(task: _ScoreTask, predicted: _Predicted) -> None:
        by_fingerprint[task.contender.fit.fingerprint] = predicted

    shared = run.output, run.job.inference.precision
    run_tasks(run, Step("compare", len(tasks), "fits"), tasks, shared, collect=keep)
    return by_fingerprint


def _scored(
    row: ComparedFit,
    contender: Contender,
    latest: Contender,
    predicted: _Predicted,
    labelled: _Labelled,
    tested: _Labelled | None,
) -> ComparedFit:
    folds = labelled.trial(predicted.in_folds, contender.agrees_with(labelled.pixels), FEWEST_BLOCKS)
    if folds is None:
        return replace(row, why_not_scored=_TOO_FEW)
    test = None
    if tested and predicted.on_test:
        means_another_thing = tested.pixels["value"].isin(contender.disputed_classes(latest.examples.pixels))
        is_fair = ~contender.has_learnt(tested.pixels) & ~means_another_thing.to_numpy()
        test = tested.trial(predicted.on_test, is_fair, fewest_blocks=2)
    contrasts = [trial.contrast for trial in (folds, test) if trial and trial.contrast]
    return replace(
        row,
        head=contender.card.architecture,
        features=contender.card.features,
        labelled_pixels=len(contender.examples.pixels),
        candidates=[candidate.to_json() for candidate in contender.card.candidates],
        folds=folds,
        test=test,
        verdict=overall(contrasts) if contrasts else None,
    )
