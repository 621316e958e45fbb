"""`method: presto`: a head on each pixel's embedding and series."""

from collections.abc import Mapping, Sequence

import pandas as pd

from prestomap.models.heads.given import check_estimator
from prestomap.models.heads.head import Head
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.places import Places
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.located import KEY
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.pixel import borrowed
from prestomap.pipeline.methods.pixel.distil import in_fast_mode
from prestomap.pipeline.methods.pixel.encoders import NO_ENCODER, JobEncoder
from prestomap.pipeline.methods.pixel.fit import fit_heads
from prestomap.pipeline.methods.pixel.fitting import unobserved
from prestomap.pipeline.methods.pixel.maps import EmbeddingMap, ExactMap, HeadMap
from prestomap.pipeline.methods.pixel.survey import survey_of
from prestomap.pipeline.methods.protocols import FittedMap, Method, Origin
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.manifest import ModelFile


class PixelMethod(Method):
    def __init__(self, job: Job, labels: Mapping[str, Labels]) -> None:
        self._job = job
        self._labels = labels
        self._places_in: tuple[Cube, Places] | None = None
        for spec in job.pixel_maps.values():
            if spec.has_given_head:
                check_estimator(spec.head, spec.task)
        self._borrowed = {
            name: borrowed.read_head(name, job.locate(spec.fitted), job)
            for name, spec in job.pixel_maps.items()
            if spec.fitted
        }
        needs_encoder = job.embeddings or any(map(self._needs_encoder, job.pixel_maps))
        self.encoder = JobEncoder.named_by(job) if needs_encoder else NO_ENCODER
        self._check_borrowed(self.encoder or NO_ENCODER)

    @property
    def labels(self) -> Mapping[str, Labels]:
        return self._labels

    def check_scenes(self, cube: Cube) -> None:
        places = self._places(cube)
        places.search()
        for name, labels in self._labels.items():
            if not (labels.ready_made or places.may_be_observed(labels.pixels)):
                raise unobserved(name, labels, cube.run.grid.metres)
        for name, head in self._borrowed.items():
            in_use = {direction for choice in cube.scenes.directions.values() for direction in choice.in_use}
            borrowed.check_directions(name, head, in_use)

    def fit(self, cube: Cube) -> Sequence[FittedMap]:
        run = cube.run
        encoder = self.encoder or _pretrained(cube)
        encoder.keep_in(run.output)
        run.encoder = encoder.file.fingerprint if encoder.file else None
        encoders = {name: encoder if self._needs_encoder(name) else NO_ENCODER for name in self._job.pixel_maps}

        heads = self._heads(cube, encoder, encoders) if encoders else {}
        maps: list[FittedMap] = [self._head_map(name, heads[name], encoders[name]) for name in encoders]
        if self._job.embeddings:
            recipe = fingerprint(encoder.inputs(self._job).to_json(), self._job.inference.precision)
            maps.append(EmbeddingMap(recipe, encoder.encoder, Origin(encoder=encoder.file)))
        return maps

    def for_mapping(self, cube: Cube, maps: Sequence[FittedMap]) -> Sequence[FittedMap]:
        if self._job.inference.mode == "exact":
            return maps
        return in_fast_mode(cube, [fitted for fitted in maps if isinstance(fitted, ExactMap)])

    def _places(self, cube: Cube) -> Places:
        """Of all maps together."""
        if self._places_in is None or self._places_in[0] is not cube:
            tables = [labels.with_test[KEY] for labels in self._labels.values()]
            pixels = pd.concat(tables) if tables else pd.DataFrame(columns=KEY)
            self._places_in = cube, Places(cube, pixels, names.LABELS_OUTSIDE)
        return self._places_in[1]

    def _needs_encoder(self, name: str) -> bool:
        if name in self._borrowed:
            return self._borrowed[name].needs_encoder
        return self._job.maps[name].features != "series"

    def _check_borrowed(self, encoder: JobEncoder) -> None:
        for name, head in self._borrowed.items():
            borrowed.check_inputs(
                name, head, self._job, (encoder if head.needs_encoder else NO_ENCODER).inputs(self._job)
            )

    def _heads(self, cube: Cube, encoder: JobEncoder, encoders: Mapping[str, JobEncoder]) -> dict[str, Head]:
        run = cube.run
        places = self._places(cube)
        places.build(whole_tiles=True)
        survey = survey_of(cube)

        self._check_borrowed(encoder)
        for name, head in self._borrowed.items():
            borrowed.check_gaps(name, head, survey, self._job)
            run.output.write(names.head(self._job.period, name), head.to_bytes())
            run.result.stages.setdefault("fit", {})[name] = {"refitted": False, **head.card.summary()}
        return self._borrowed | fit_heads(cube, places, self._labels, encoders, survey)

    def _head_map(self, name: str, head: Head, encoder: JobEncoder) -> HeadMap:
        model = ModelFile(fingerprint=head.card.fingerprint, file=names.head(self._job.period, name))
        smoothing = self._job.maps[name].smooth if head.classes else 0
        return HeadMap(name, head, encoder.encoder, Origin(model, encoder.file, smoothing, name in self._borrowed))


def _pretrained(cube: Cube) -> JobEncoder:
    from prestomap.pipeline.training.pretrain import pretrain

    return JobEncoder.of_presto(pretrain(cube))
