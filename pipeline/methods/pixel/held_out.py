"""A head's score on labels that did not teach it."""

import numpy as np

from prestomap.models.encoder import Encoder
from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head
from prestomap.models.heads.portions import Batch
from prestomap.models.heads.scores import intervals, scores
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels import merging
from prestomap.pipeline.labels.located import LocatedSeries
from prestomap.pipeline.labels.of_map import IN_TRAINING
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.pixel.examples import Examples, targets_of
from prestomap.pipeline.methods.pixel.radar import with_known_radar
from prestomap.pipeline.storage.fits import HeldOutScore


def outputs_for(head: Head, encoder: Encoder, located: LocatedSeries) -> Features:
    """As the map would have them."""
    return Batch(with_known_radar(located, head.card.radar_directions)).outputs(head, encoder)


def held_out_score(head: Head, encoder: Encoder, test: Labels, examples: Examples) -> HeldOutScore:
    """A class that the head has not learnt counts as its error."""
    outputs = outputs_for(head, encoder, examples.series)
    is_predicted = ~np.isnan(outputs[:, 0])
    if not is_predicted.any():
        raise JobError(f"{test.notes['file']}: no satellite observed these labels. Mend them, or remove `test`.")
    pixels = examples.with_series()[is_predicted]
    outputs = outputs[is_predicted]
    unlearnt = tuple(name for name in test.classes if name not in head.classes)
    classes = head.classes + unlearnt
    targets = targets_of(pixels["value"], head.task, classes)
    weights = pixels["area"].to_numpy()
    field = merging.fields(pixels)

    decisions = None if head.task == "regression" else np.pad(head.decide(outputs), ((0, 0), (0, len(unlearnt))))
    outputs = np.pad(outputs, ((0, 0), (0, len(unlearnt))))
    figures = scores(head.task, outputs, targets, classes, weights, decisions)
    if decisions is not None:
        tested = {name: of_class for name, of_class in figures.classes.items() if of_class.support}
        macro_f1 = np.mean([of_class.f1 or 0 for of_class in tested.values()]) if tested else None
        figures = figures.replace(classes=tested, macro_f1=macro_f1, confusion=None)
    predicted = outputs if decisions is None else decisions
    return HeldOutScore(
        files=test.notes["file"],
        labels=test.fingerprint(),
        fields=field.nunique(),
        pixels=len(pixels),
        also_taught=test.notes[IN_TRAINING],
        scores=figures,
        intervals=intervals(head.task, predicted, targets, weights, pixels["group"].to_numpy(), field.nunique()),
    )
