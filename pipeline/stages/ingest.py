"""What a worker does for the cube."""

from collections.abc import Mapping
from typing import NamedTuple

from prestomap.pipeline.grid import Zone
from prestomap.pipeline.stages.units import Unit, WeatherUnit
from prestomap.pipeline.stores.cube import CUBE, WEATHER_LEVEL
from prestomap.pipeline.stores.output import Output
from prestomap.pipeline.stores.records import Record
from prestomap.pipeline.stores.store import Frame, open_array, write_tile
from prestomap.stac.scene import Axes
from prestomap.stac.settings import Network
from prestomap.stac.sources import weather


class Work(NamedTuple):
    unit: Unit
    record: Record
    frame: Frame


class WeatherWork(NamedTuple):
    unit: WeatherUnit
    record: Record


def write_unit(work: Work, output: Output, network: Network) -> None:
    unit = work.unit
    with work.record.writing(output) as details:
        for name, numbers in unit.compute(network).items():
            write_tile(output.url(CUBE), work.frame, unit.patch.tile, name, numbers, unit.month)
        details["scenes"] = [scene.id for scene in unit.scenes]


def write_weather(
    work: WeatherWork, output: Output, frames: Mapping[Zone, Frame], cells: Mapping[Zone, Axes], network: Network
) -> None:
    month = work.unit.month
    with work.record.writing(output) as details:
        reduced = weather.composite(work.unit.scenes, month, list(cells.values()), network)
        for zone, fields in zip(cells, reduced.areas, strict=True):
            for name, values in fields.items():
                open_array(output.url(CUBE), zone, name, WEATHER_LEVEL)[frames[zone].step(month)] = values
        details |= {"scenes": sorted({scene.id for scene in work.unit.scenes}), "notes": reduced.notes}
