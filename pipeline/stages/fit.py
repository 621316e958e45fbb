"""Fit: encode the labelled pixels, and fit a head for each map."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from prestomap.models.heads import Head
from prestomap.pipeline.cluster import Cluster
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Tile, Zone
from prestomap.pipeline.labels.pixels import PIXEL
from prestomap.pipeline.progress import tally
from prestomap.pipeline.stages.cube import Built
from prestomap.pipeline.stages.outcome import cause_of
from prestomap.pipeline.stages.plan import Plan
from prestomap.pipeline.stages.series import CubeReader

if TYPE_CHECKING:
    from prestomap.models.weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    """A head, and what it was fitted with: `provenance["fingerprint"]` covers the labels and their pixels too."""

    head: Head
    provenance: dict[str, Any]
    refitted: bool

    def summary(self) -> dict[str, Any]:
        return {"refitted": self.refitted, "classes": self.head.classes, **self.provenance}


def by_tile(pixels: pd.DataFrame, size: int) -> Iterator[tuple[Tile, pd.DataFrame]]:
    for (epsg, column, row), own in pixels.groupby([pixels["epsg"], pixels["east"] // size, pixels["north"] // size]):
        yield Tile(Zone(int(epsg)), int(column), int(row), size), own


def labelled_tiles(plan: Plan) -> set[Tile]:
    return {tile for labels in plan.labels.values() for tile, _ in by_tile(labels.pixels, plan.grid.size)}


def model_inputs(plan: Plan, weights: "Weights") -> dict[str, Any]:
    """What a head or an embedding is tied to, and never used without."""
    job = plan.job
    return {
        "start": str(job.period.start),
        "months": job.period.months,
        "sources": list(job.sources.active()),
        "encoder": weights.fingerprint(),
        "precision": job.inference.precision,
    }


def fit_heads(plan: Plan, built: Built, cluster: Cluster) -> dict[str, Fitted]:
    """Every map's head. A saved one is used only if it was fitted with just what the job has now."""
    if not plan.labels or plan.weights is None:
        return {}
    tiles = labelled_tiles(plan)
    if missing := tiles & built.outcome.failed_tiles:
        raise UnfinishedError(f"No head was fitted, as the labels in tile {min(missing)} have no pixels yet.")
    pixels = {
        patch.tile: plan.units.pixels_fingerprint(patch, units)
        for block in plan.grid.blocks_holding(tiles)
        for patch, units in plan.units.of_block(block, tiles)
    }
    inputs = model_inputs(plan, plan.weights)
    heads, wanted = {}, {}
    for name, labels in plan.labels.items():
        under = [pixels[tile] for tile, _ in by_tile(labels.pixels, plan.grid.size)]
        provenance = inputs | {"fingerprint": fingerprint(inputs, labels.fingerprint(), under)}
        saved = plan.output.read(_file(plan, name))
        head, held = Head.from_bytes(saved, plan.output.url(_file(plan, name))) if saved else (None, {})
        if head and held["fingerprint"] == provenance["fingerprint"]:
            heads[name] = Fitted(head, held, refitted=False)
        else:
            wanted[name] = provenance
    heads |= _fit(plan, CubeReader.of(plan, built.frames), cluster, wanted) if wanted else {}

    for name, fitted in heads.items():
        used, labelled = fitted.provenance["pixels"], len(plan.labels[name].pixels)
        log.info("fit: %s, on %d labelled pixels%s", name, used, "" if fitted.refitted else ", already done")
        if used < labelled:
            log.warning("%s: no satellite observed %d labelled pixels, which are left out.", name, labelled - used)
        if lost := sorted(set(plan.labels[name].classes) - set(fitted.head.classes)):
            log.warning("%s: that leaves no example of %s, so the map will not have it.", name, ", ".join(lost))
    return {name: heads[name] for name in plan.labels}


def _fit(plan: Plan, reader: CubeReader, cluster: Cluster, wanted: dict[str, dict[str, Any]]) -> dict[str, Fitted]:
    from prestomap.pipeline.stages import training

    pixels = pd.concat([plan.labels[name].pixels[PIXEL] for name in wanted]).drop_duplicates()
    with tally("fit", len(pixels), "labelled pixels") as done:
        results = cluster.gather(
            training.encode_labelled,
            by_tile(pixels, plan.grid.size),
            reader,
            cluster.share(plan.weights),
            plan.job.inference.precision,
            then=[partial(training.fit_map, name, plan.labels[name]) for name in wanted],
            done=lambda item: done.add(made=len(item[1])),
        )
    heads = {}
    for (name, provenance), result in zip(wanted.items(), results, strict=True):
        if isinstance(result, BaseException):
            raise UnfinishedError(f"Fitting {name} failed: {cause_of(result)}. Run the job again.")
        head, used = result
        heads[name] = Fitted(head, provenance | {"pixels": used}, refitted=True)
        plan.output.write(_file(plan, name), head.to_bytes(heads[name].provenance))
    return heads


def _file(plan: Plan, name: str) -> str:
    return f"heads/{plan.job.period}/{name}.safetensors"
