"""Fit: read the labelled pixels, and fit a head for each map."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from prestomap.pipeline.cluster.session import Cluster
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Tile
from prestomap.pipeline.labels.periods import remember_periods
from prestomap.pipeline.labels.pixels import PIXEL, by_tile
from prestomap.pipeline.progress import tally
from prestomap.pipeline.stages.cube import Built, CubeRecords
from prestomap.pipeline.stages.labelled import Fitting, Wanted, read_labelled
from prestomap.pipeline.stages.outcome import cause_of
from prestomap.pipeline.stages.plan import Plan, check_head_fits, model_inputs
from prestomap.stac.months import Month

if TYPE_CHECKING:
    from prestomap.models.heads.head import Head

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fitted:
    """A head. Its `about["fingerprint"]` covers its labels, their pixels and the model."""

    head: "Head"
    refitted: bool

    def summary(self) -> dict[str, Any]:
        about = {
            key: value
            for key, value in self.head.about.items()
            if key not in ("ndvi", "calendar", "encoder", "channels", "label_type")
        }
        return {"refitted": self.refitted, "classes": self.head.classes, **about}


def head_file(period: object, name: str) -> str:
    return f"heads/{period}/{name}.safetensors"


def adapted_file(period: object, name: str) -> str:
    return f"heads/{period}/{name}.meteor.safetensors"


def labelled_tiles(plan: Plan) -> set[Tile]:
    return {tile for labels in plan.labels.values() for tile, _ in by_tile(labels.pixels, plan.grid)}


def fit_heads(plan: Plan, built: Built, cluster: Cluster) -> dict[str, Fitted]:
    """Every Presto map's head. A saved one is used only if it was fitted with just what the job has now."""
    if plan.weights is None:
        return {}
    from prestomap.models.heads.head import Head

    job, output, heads = plan.job, plan.output, {}
    for name, head in plan.heads.items():
        check_head_fits(name, head, job, plan.weights)
        heads[name] = Fitted(head, refitted=False)
        output.write(head_file(job.period, name), head.to_bytes())
    labelled = {name: labels for name, labels in plan.labels.items() if job.maps[name].method == "presto"}
    if missing := labelled_tiles(plan) & built.outcome.failed_tiles:
        raise UnfinishedError(f"No head was fitted, as the labels in tile {min(missing)} have no pixels yet.")
    remember_periods(plan.labels, job, output)

    under: dict[tuple[Tile, str], str] = {}
    for work, starts in _wanted(plan, built):
        for start in starts:
            months = Month.parse(start).onwards(job.period.months)
            under[work.patch.tile, start] = plan.units.pixels_fingerprint(work.patch, list(work.units), months)
    inputs, stale = model_inputs(job, plan.weights), {}
    for name, labels in labelled.items():
        spec = job.maps[name]
        pixels = [
            under[tile, start] for tile, own in by_tile(labels.pixels, plan.grid) for start in sorted(set(own["start"]))
        ]
        made_from = fingerprint(inputs, job.inference.precision, spec.head, spec.features, labels.fingerprint(), pixels)
        saved = output.read(file := head_file(job.period, name))
        if saved and (head := Head.from_bytes(saved, output.url(file))).about["fingerprint"] == made_from:
            heads[name] = Fitted(head, refitted=False)
        else:
            about = {"inputs": inputs, "fingerprint": made_from, "label_starts": sorted(set(labels.pixels["start"]))}
            stale[name] = Fitting(name, spec, labels, built.reader, plan.weights, job.inference.precision, about)

    for name, result in _fit(plan, built, cluster, stale) if stale else ():
        output.write(file := head_file(job.period, name), result)
        heads[name] = Fitted(Head.from_bytes(result, file), refitted=True)
    for name in labelled:
        _report(name, heads[name], plan)
    return {name: heads[name] for name in job.maps if name in heads}


def _wanted(plan: Plan, built: Built) -> Iterator[tuple[Wanted, list[str]]]:
    """Each labelled tile's work, for all the maps together, and the first months of its labels' series."""
    tables = [
        labels.pixels[[*PIXEL, "start"]]
        for name, labels in plan.labels.items()
        if plan.job.maps[name].method == "presto"
    ]
    tiles = dict(by_tile(pd.concat(tables), plan.grid)) if tables else {}

    def months_of(starts: Any) -> tuple[Month, ...]:
        return tuple(
            sorted({month for start in set(starts) for month in Month.parse(start).onwards(plan.job.period.months)})
        )

    for block in plan.grid.blocks_holding(tiles):
        records = CubeRecords(plan, block)
        for patch, units in plan.units.of_block(block, tiles, plan.units.all_months):
            months = months_of((own := tiles[patch.tile])["start"])
            units = [unit for unit in units if unit.month in (None, *months)]
            in_cube = [bool(built.reader.cube) and records.expect(unit).current for unit in units]
            pixels = own[PIXEL].drop_duplicates().sort_values(PIXEL)
            yield Wanted(patch, pixels, months, units, in_cube), sorted(set(own["start"]))


def _fit(plan: Plan, built: Built, cluster: Cluster, stale: dict[str, Fitting]) -> Iterator[tuple[str, bytes]]:
    gpu = any(each.spec.head == "finetune" for each in stale.values()) and cluster.gpu
    log.info("fit: learning %s", ", ".join(stale))
    with tally("fit", len(labelled_tiles(plan)), "labelled tiles") as done:
        work = (work for work, _ in _wanted(plan, built))
        results = cluster.gather(
            read_labelled, work, built.reader, then=stale.values(), done=lambda _: done.add(made=1), gpu=gpu
        )
    outcomes = dict(zip(stale, results, strict=True))
    yield from ((name, result) for name, result in outcomes.items() if not isinstance(result, BaseException))
    for name, result in outcomes.items():
        if isinstance(result, BaseException):
            raise UnfinishedError(f"Fitting {name} failed: {cause_of(result)}. Run the job again.")


def _report(name: str, fitted: Fitted, plan: Plan) -> None:
    about, labels = fitted.head.about, plan.labels[name]
    log.info(
        "fit: %s is %s on %s, from %d labelled pixels%s",
        name,
        about["head"],
        {"both": "embedding and series"}.get(about["features"], "the embedding"),
        about["pixels"],
        "" if fitted.refitted else ", already done",
    )
    if "statement" in (accuracy := about["accuracy"]):
        log.warning("%s has no accuracy or uncertainty. %s", name, accuracy["statement"])
    else:
        metric = "rmse" if fitted.head.task == "regression" else "macro_f1"
        log.info(
            "fit: %s has %s %.3f in blocked cross-validation; a forest on raw bands has %.3f",
            name,
            metric,
            accuracy["scores"][metric],
            accuracy["raw_band_forest"][metric],
        )
    if lost := len(labels.pixels) - about["pixels"]:
        log.warning("%s: no satellite observed %d labelled pixels, which are left out.", name, lost)
    if absent := sorted(set(labels.classes) - set(fitted.head.classes)):
        log.warning("%s: that leaves no example of %s, so the map will not have it.", name, ", ".join(absent))
