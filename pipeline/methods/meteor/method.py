"""`method: meteor`: a meta-trained network, adapted to a few chips."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, partial

import pandas as pd

from prestomap.models.card import METEOR_ARCHITECTURE, Adaptation, LabelNotes, ModelCard
from prestomap.models.meteor.adapt import Adapted
from prestomap.models.meteor.weights import MeteorWeights
from prestomap.pipeline.cube.chips import centred
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.errors import JobError, UnfinishedError
from prestomap.pipeline.grid import PIXEL
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.meteor import examples
from prestomap.pipeline.methods.meteor.adapting import LEARNT, AdaptTask
from prestomap.pipeline.methods.meteor.maps import ChipMap
from prestomap.pipeline.methods.protocols import FittedMap, Method
from prestomap.pipeline.runtime.run_tasks import Step, gather, gpu_for_fitting
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import read_file
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import SOLE, Records, TaskResults
from prestomap.pipeline.training.chip_sources import image_bands
from prestomap.pipeline.training.metatrain import metatrain
from prestomap.stac.privacy import public_url

log = logging.getLogger(__name__)

MOST_CLASSES = 20


class MeteorMethod(Method):
    def __init__(self, job: Job, labels: Mapping[str, Labels]) -> None:
        self._job = job
        self._labels = labels
        for name, map_labels in labels.items():
            if len(map_labels.classes) > MOST_CLASSES:
                raise JobError(
                    f"maps.{name} has {len(map_labels.classes)} classes, and METEOR's limit is {MOST_CLASSES}. "
                    "Merge some with `classes`, or use Presto."
                )
        self._weights = {
            name: self._with_its_bands(name, _load_weights(job, name))
            for name, spec in job.meteor_maps.items()
            if spec.weights != "metatrain"
        }

    @property
    def labels(self) -> Mapping[str, Labels]:
        return self._labels

    def fit(self, cube: Cube) -> Sequence[FittedMap]:
        cube.build()
        if cube.failed_tiles:
            raise UnfinishedError("METEOR was not adapted, as the cube is not complete.")
        metatrained = cache(partial(metatrain, cube))
        return [
            self._fit(cube, name, self._weights.get(name) or self._with_its_bands(name, metatrained()))
            for name in self._job.meteor_maps
        ]

    def _with_its_bands(self, name: str, weights: MeteorWeights) -> MeteorWeights:
        """With only the filters of the bands that the map names, or else of those that the cube has."""
        available = image_bands(self._job)
        kept = weights.keeping(self._job.maps[name].bands or [band for band in weights.bands if band in available])
        absent = [band for band in kept.bands if band not in available]
        if absent:
            raise JobError(f"maps.{name}: the cube has no {absent[0]}. Use `bands` from {', '.join(available)}.")
        if weights.algorithm == "none":
            log.warning("maps.%s: the weights are untrained. For real maps, use meta-trained ones.", name)
        return kept

    def _fit(self, cube: Cube, name: str, weights: MeteorWeights) -> ChipMap:
        run = cube.run
        job = self._job
        spec = job.maps[name]
        labels = self._labels.get(name)
        chosen = examples.some_of_each_class(labels.pixels, spec.task == "change") if labels else None
        records = Records(run.output, names.MODEL_RECORDS)
        results = records.expect(f"{job.period}/networks/{name}", self._provenance(cube, name, weights, chosen))
        file = names.adapted_network(job.period, name)
        if run.is_due("fit", f"The network of {name}", results):
            self._adapt(cube, name, weights, chosen, results)
        network = records.load(results.key, file, partial(Adapted.from_bytes, name=file))
        run.result.stages.setdefault("fit", {})[name] = network.card.summary()
        _tell(name, network)
        return ChipMap(name, spec, network, file, job.period.each_month)

    def _provenance(self, cube: Cube, name: str, weights: MeteorWeights, chosen: pd.DataFrame | None) -> Provenance:
        spec = self._job.maps[name]
        labels = self._labels.get(name)
        pixels: str | list[str] = cube.fingerprints.of_region()
        if chosen is not None:
            pixels = [
                cube.fingerprints.of_box(cube.run.grid.zone(epsg), centred(east, north, 2 * spec.side))
                for epsg, east, north in chosen[PIXEL].to_numpy().tolist()
            ]
        inputs = {
            "its `weights` or `bands`": weights.fingerprint(),
            f"`maps.{name}`": spec.model_dump(
                mode="json", include={"task", "month", "before", "after", "steps", "step_size"}
            ),
            "its `chip`": spec.side,
            "`inference.precision`": self._job.inference.precision,
            "the labels": labels and labels.read_fingerprint,
            "the pixels of its examples": pixels,
        }
        return Provenance.of(inputs, redone=cube.run.redo.mark("fit"))

    def _adapt(
        self, cube: Cube, name: str, weights: MeteorWeights, chosen: pd.DataFrame | None, results: TaskResults
    ) -> None:
        run = cube.run
        spec = self._job.maps[name]
        labels = self._labels.get(name)
        source = examples.ChipSource(cube.reader, spec, weights.bands)
        if chosen is None:
            chosen = examples.strongest_changes(cube, source)
        card = ModelCard(
            task=spec.task,
            classes=labels.classes if labels and spec.task != "change" else examples.STATES,
            architecture=METEOR_ARCHITECTURE,
            dense=spec.task in ("segmentation", "change"),
            adaptation=Adaptation(bands=weights.bands, chip=spec.side),
            label_notes=LabelNotes.from_json(labels.notes) if labels else None,
            fingerprint=results.wanted[SOLE].fingerprint,
        )
        reads = [
            examples.ExampleTask(order, run.grid.zone(row.epsg), row.east, row.north, row.value)
            for order, row in enumerate(chosen.itertuples())
        ]
        labelled = labels.pixels if labels else chosen
        file = names.adapted_network(self._job.period, name)
        gpu = gpu_for_fitting(run)
        precision = self._job.inference.precision
        adapt = AdaptTask(name, spec, weights, precision, labelled, card, file, gpu, results=results)
        gather(
            run,
            Step("adapt", len(reads), "examples"),
            reads,
            source,
            Step("adapt", 1, "networks", quiet=True),
            [adapt],
            gpu=gpu is not None,
        )


def _load_weights(job: Job, name: str) -> MeteorWeights:
    written = job.maps[name].weights
    if not written:
        raise JobError(
            f"maps.{name}: METEOR needs meta-trained `weights`. Name a file that `prestomap metatrain` made, or the "
            "authors' checkpoint (model.pth, linked from github.com/MarcCoru/meteor); or set `weights: metatrain` to "
            "train on this job's land cover."
        )
    location = job.locate(written)
    if "://" in location:
        return MeteorWeights.from_bytes(read_file(location), public_url(location))
    return MeteorWeights.load(location)


def _tell(name: str, network: Adapted) -> None:
    adaptation = network.card.adaptation
    if adaptation is None:
        return
    log.info("fit: %s is METEOR, adapted to %d examples", name, sum(adaptation.examples.values()))
    if adaptation.recall is not None and adaptation.recall < LEARNT:
        log.warning("%s: of one class, METEOR knows only %.0f%% of its own examples.", name, 100 * adaptation.recall)
    if adaptation.unusable:
        log.warning("%s: %d examples are too cloudy, and are left out.", name, adaptation.unusable)
    if not network.copies:
        log.warning("%s: no lasting change stands out, so the map shows none. Label one to look for its kind.", name)
