"""Cube: workers read windows of scenes, and write each tile's monthly composites."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prestomap.pipeline.cluster import Cluster
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.grid import Tile, Zone
from prestomap.pipeline.progress import Tally, tally
from prestomap.pipeline.stages import ingest
from prestomap.pipeline.stages.outcome import Outcome, cause_of
from prestomap.pipeline.stages.plan import DIRECTIONS, Plan, radar_identity, remember_grid
from prestomap.pipeline.stores.cube import Cube
from prestomap.pipeline.stores.records import Records
from prestomap.pipeline.stores.store import Frame
from prestomap.stac.inventory import WEATHER_ALTERNATIVES

log = logging.getLogger(__name__)


class Built(NamedTuple):
    frames: dict[Zone, Frame]
    outcome: Outcome


def build_cube(plan: Plan, cluster: Cluster, only: Collection[Tile] | None = None) -> Built:
    """Bring the cube up to date, or `only` some of its tiles. A tile that fails does not stop the others."""
    remember_grid(plan)
    cube, units = Cube(plan.output), plan.units
    frames = {zone: cube.prepare(extent, units.months, units.kinds) for zone, extent in plan.grid.extents.items()}
    for zone, cells in units.weather_cells.items():
        cube.prepare_weather(frames[zone], cells)
    cube.describe()

    stage = _Stage(plan, cluster, cube, frames, Outcome())
    try:
        stage.weather()
        stage.tiles(only)
    except Exception:
        units.searches.mark_built(whole=False)
        raise
    whole = not stage.outcome.failed
    if only is None or not whole:
        units.searches.mark_built(whole)
    if only is None:
        cube.describe(complete=whole)
    return Built(frames, stage.outcome)


@dataclass
class _Stage:
    plan: Plan
    cluster: Cluster
    cube: Cube
    frames: dict[Zone, Frame]
    outcome: Outcome

    def weather(self) -> None:
        """Every tile needs every month of it, so a failure here ends the stage."""
        plan, output = self.plan, self.plan.output
        if not plan.units.weather:
            return
        records = Records(output, "cube/weather")
        work = [
            ingest.WeatherWork(unit, records.expect(str(unit.month), unit.fingerprint)) for unit in plan.units.weather
        ]
        if stale := [each for each in work if not each.record.current]:
            self._about_to_write()
        arguments = output, self.frames, plan.units.weather_cells, plan.job.network
        with tally("weather", len(work), "months") as done:
            done.add(kept=len(work) - len(stale))
            for each, result in self.cluster.tasks(ingest.write_weather, stale, *arguments):
                if isinstance(result, BaseException):
                    each.record.fail(output, cause := cause_of(result))
                    raise UnfinishedError(f"The {each.unit} failed: {cause}. Run the job again. {WEATHER_ALTERNATIVES}")
                done.add(made=1)
        self.outcome.count(done)
        for each in work:
            for note in output.read_json(f"{each.record.stem}.{each.record.fingerprint}.json")["notes"]:
                log.warning("weather: %s.", note)

    def tiles(self, only: Collection[Tile] | None) -> None:
        plan = self.plan
        total = (len(plan.grid) if only is None else len(only)) * plan.units.per_tile
        with tally("cube", total, "composites") as done:
            for work, result in self.cluster.tasks(
                ingest.write_unit, self._stale(only, done), plan.output, plan.job.network
            ):
                if isinstance(result, BaseException):
                    work.record.fail(plan.output, cause := cause_of(result))
                    self.outcome.note_failure(str(work.unit), cause, work.unit.patch.tile)
                    done.add(failed=1)
                else:
                    done.add(made=1)
        self.outcome.count(done)

    def _stale(self, only: Collection[Tile] | None, done: Tally) -> Iterator[ingest.Work]:
        plan = self.plan
        for block in plan.grid.blocks if only is None else plan.grid.blocks_holding(only):
            records = {kind: Records(plan.output, f"cube/{kind}/{block.name}") for kind in plan.units.kinds}
            for patch, units in plan.units.of_block(block, only):
                for unit in units:
                    record = records[unit.kind].expect(f"{unit.month or 'static'}/{patch.tile.name}", unit.fingerprint)
                    if record.current:
                        done.add(kept=1)
                    else:
                        self._about_to_write()
                        yield ingest.Work(unit, record, self.frames[patch.tile.zone])

    def _about_to_write(self) -> None:
        """Before any data changes, the cube says that it is incomplete and which radar directions it holds."""
        wanted: dict[str, object] = {"complete": False}
        if self.plan.job.sources.s1:
            wanted[DIRECTIONS] = {"source": radar_identity(self.plan.job), "squares": dict(self.plan.units.directions)}
        if any(self.cube.root.attrs.get(key) != value for key, value in wanted.items()):
            self.cube.describe(**wanted)
