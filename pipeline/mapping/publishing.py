"""Which version of the maps a run writes to, and making it the one that readers find."""

import logging
from typing import Any

from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.job.layer_names import EMBEDDING
from prestomap.pipeline.mapping.plan import MapPlan
from prestomap.pipeline.mapping.review import PatchVerdict, Target, reviews_of
from prestomap.pipeline.runtime.summarising import planning, summarise
from prestomap.pipeline.runtime.upkeep import delete_discarded
from prestomap.pipeline.storage import metadata, names
from prestomap.pipeline.storage.manifest import Manifest, MapEntry, ModelFile
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions

log = logging.getLogger(__name__)


def wanted_manifest(plan: MapPlan) -> Manifest:
    """Of the arrays alone. It is passed through JSON, so that it compares equal to a saved one."""
    period = str(plan.cube.run.job.period)
    manifest = Manifest(
        kind="maps",
        layouts=tuple(plan.layouts.values()),
        products=tuple(plan.products.values()),
        period=period,
        attributes={"period": period},
    )
    return Manifest.model_validate_json(manifest.model_dump_json())


def why_not_current(plan: MapPlan, published: Store | None) -> str | None:
    """None if the published version has every shard that the plan wants. It may have other maps too."""
    if published is None:
        return f"There are no maps of {plan.cube.run.job.period}"
    wanted = wanted_manifest(plan)
    if published.manifest.layouts != wanted.layouts:
        return "The maps: `region` changed"
    stored = {product.name: product for product in published.manifest.products}
    for product in wanted.products:
        if product.name not in stored:
            return f"The map {product.layers[0].product}: it has not been made as the job now asks"
        if product != stored[product.name]:
            return f"The map {product.layers[0].product}: its model or its settings changed"
    run = plan.cube.run

    def stop_a_check(verdict: PatchVerdict) -> None:
        if verdict.reason:
            run.must_make("map", verdict.reason)

    target = Target(plan.provenances, published.zones)
    for patches in plan.patches:
        for verdict in summarise(run, planning("map"), reviews_of(plan, published, patches), target, stop_a_check):
            if verdict.reason:
                return verdict.reason
    return None


def can_change_in_place(plan: MapPlan, published: Store) -> bool:
    """In an object store, where a new version would copy every shard, tiles of the same models replace their own."""
    wanted = wanted_manifest(plan)
    is_alike = (published.manifest.layouts, published.manifest.products) == (wanted.layouts, wanted.products)
    return is_alike and not published.output.is_local


def publish(plan: MapPlan, versions: Versions, store: Store) -> Store:
    """The store must be whole."""
    run = plan.cube.run
    latest = versions.published()
    before = versions.published(store.manifest.period)
    entries = {name: _entry(plan, store, name) for name in plan.maps}
    encoders = [fitted.origin.encoder for fitted in plan.maps.values() if fitted.origin.encoder]
    described = store.manifest.changed(entries=entries, encoder=next(iter(encoders), None))
    store.change(
        complete=True,
        entries=entries,
        encoder=described.encoder,
        attributes=_attributes(plan, described),
        zone_attributes=_embedding_attributes(plan) or store.manifest.zone_attributes,
    )
    store.save()

    has = {layer.product for layer in store.manifest.layers}
    dropped = sorted({layer.product for layer in before.manifest.layers} - has) if before else []
    store = versions.publish(store, "retired" if dropped else "replaced")
    if before and dropped:
        where = run.output.url(versions.all[before.version].store)
        log.warning("%s is no longer in the job, so the maps that have it stay in %s.", ", ".join(dropped), where)
    if latest is None or latest.manifest.attributes.get("content") != store.manifest.attributes["content"]:
        _replace_report(store)
    delete_discarded(run, versions)
    return store


def _entry(plan: MapPlan, store: Store, name: str) -> MapEntry:
    """The version keeps its own copy of the model, as the file in `heads/` is replaced by the next fit."""
    origin = plan.maps[name].origin
    model = None
    if origin.model and origin.model.file:
        copy = names.version_model(store.version, name)
        # On a disk it is only another name for the same file, which costs nothing.
        if store.output.is_local or store.output.size(copy) != store.output.size(origin.model.file):
            store.output.duplicate(origin.model.file, copy)
        model = ModelFile(fingerprint=origin.model.fingerprint, file=copy)
    return MapEntry(
        version=plan.version(name),
        model=model,
        uses_encoder=origin.encoder is not None,
        smoothing=origin.smoothing,
        is_borrowed=origin.is_borrowed,
    )


def _attributes(plan: MapPlan, manifest: Manifest) -> dict[str, Any]:
    """For people who open the store themselves."""
    job = plan.cube.run.job
    layers = [layer for product in plan.products.values() for layer in product.layers]
    model = {"start month": job.period.start.month, "months": job.period.months, "sources": list(job.sources.active())}
    return {
        "period": manifest.period,
        "content": fingerprint({name: entry.version for name, entry in manifest.entries.items()}),
        "maps": manifest.maps,
        "layers": [layer.name for layer in layers],
        "model": model | ({"encoder": manifest.encoder.fingerprint} if manifest.encoder else {}),
    }


def _embedding_attributes(plan: MapPlan) -> dict[str, Any]:
    encoder = plan.maps[EMBEDDING].origin.encoder if EMBEDDING in plan.maps else None
    if encoder is None:
        return {}
    sources = [findings.origin for findings in plan.cube.scenes.searches.findings.values()]
    model = encoder.url or f"urn:sha256:{encoder.fingerprint}"
    return metadata.embedding_attributes(encoder.width, model, sources, plan.cube.run.grid.metres)


def _replace_report(store: Store) -> None:
    """A report of other maps must not pass for theirs. Each stays under the name of its own version."""
    output = store.output
    period = store.manifest.period
    written = names.version_report(period, store.manifest.attributes["content"])
    for name in (names.REPORT, names.period_report(period)):
        if output.exists(written):
            output.duplicate(written, name)
        else:
            output.remove_file(name)
