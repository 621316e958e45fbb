"""Map: a pool of actors encodes every pixel once, and writes every map from that."""

from collections.abc import Iterator

from prestomap.pipeline.cluster import Cluster
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.progress import Tally, tally
from prestomap.pipeline.stages.cube import Built
from prestomap.pipeline.stages.fit import Fitted, model_inputs
from prestomap.pipeline.stages.outcome import Outcome, cause_of
from prestomap.pipeline.stages.plan import Plan
from prestomap.pipeline.stages.series import CubeReader
from prestomap.pipeline.stores import maps
from prestomap.pipeline.stores.records import Records


def make_maps(plan: Plan, built: Built, heads: dict[str, Fitted], cluster: Cluster) -> Outcome:
    """Bring `maps.zarr` up to date, but for the tiles that the cube lacks."""
    from prestomap.pipeline.stages.inference import Mapper, MapWork

    assert plan.weights is not None
    inputs = model_inputs(plan, plan.weights)
    products = [
        maps.map_product(name, each.provenance["fingerprint"], each.head.classes) for name, each in heads.items()
    ]
    products += [maps.embedding_product(fingerprint(inputs), plan.weights.config.width)] if plan.job.embeddings else []
    products += [maps.coverage_product()]
    store = maps.Maps(plan.output, str(plan.job.period))
    frames = {zone: store.prepare(extent, products) for zone, extent in plan.grid.extents.items()}
    store.describe(**{f"model_{key}": value for key, value in inputs.items()})
    outcome = Outcome()

    def stale(done: Tally) -> Iterator[MapWork]:
        for block in plan.grid.blocks:
            records = {
                each.name: Records(plan.output, f"maps/{store.period}/{each.name}/{block.name}") for each in products
            }
            for patch, units in plan.units.of_block(block):
                pixels = plan.units.pixels_fingerprint(patch, units)
                expected = {
                    each.name: records[each.name].expect(patch.tile.name, fingerprint(each.recipe, pixels))
                    for each in products
                }
                if not (due := {name: record for name, record in expected.items() if not record.current}):
                    done.add(kept=1)
                    continue
                if store.root.attrs["complete"]:
                    store.describe(complete=False)
                if patch.tile in built.outcome.failed_tiles:
                    done.add(failed=1)
                else:
                    yield MapWork(patch, frames[patch.tile.zone], due)

    reader = CubeReader.of(plan, built.frames)
    arguments = (
        plan.output,
        reader,
        plan.weights,
        plan.job.inference.precision,
        products,
        {name: each.head for name, each in heads.items()},
    )
    with tally("map", len(plan.grid), "tiles") as done:
        for work, result in cluster.actors(Mapper, stale(done), *arguments, most=len(plan.grid)):
            if isinstance(result, BaseException):
                outcome.note_failure(f"{work.patch.tile} map", cause := cause_of(result), work.patch.tile)
                for record in work.records.values():
                    record.fail(plan.output, cause)
                done.add(failed=1)
            else:
                done.add(made=1)
    outcome.count(done)
    store.describe(complete=not outcome.failed)
    return outcome
