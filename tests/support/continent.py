"""A rehearsal of a continent: generated searches, and no pixel work. Planning, Ray, records and publishing are real.

`python -m tests.support.continent FIGURES ARGUMENTS...` is the command line with these stand-ins, in the driver and in
every worker. It leaves the driver's own use of processor and memory in the file FIGURES.
"""

import json
import math
import resource
import sys
import time
from datetime import timedelta
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
import yaml

from prestomap.pipeline.cube import ingest
from prestomap.pipeline.cube.composite import Made
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.mapping.overviews import OverviewTask
from prestomap.pipeline.mapping.predict import Mapper, MapTask
from prestomap.pipeline.results.assessment import census
from prestomap.stac import inventory
from prestomap.stac.months import Month
from prestomap.stac.scene import Asset, Inventory, Scene

# Rough outlines, of 30 million km² together.
_MAINLAND = [
    (-5.9, 35.8), (-9.8, 31), (-17, 21), (-17.4, 14.7), (-13, 8), (-7.5, 4.4), (4, 6.3), (9.5, 3.8), (8.8, -1),
    (13.5, -11), (11.8, -17.5), (18.4, -34.2), (26, -34), (32.5, -28.5), (35.5, -24), (34.8, -20), (40.7, -15),
    (39, -5.5), (48, 4.5), (51.2, 11.8), (43.3, 11.5), (37.5, 19), (32.3, 31.2), (21.5, 32.9), (19, 30.3), (10.2, 34),
    (11, 37), (1, 36.5),
]  # fmt: skip
_MADAGASCAR = [(49.3, -12), (44, -16.5), (43.5, -23.5), (45, -25.5), (47.2, -24.8), (50.4, -15.5)]
AFRICA = shapely.MultiPolygon([shapely.Polygon(_MAINLAND), shapely.Polygon(_MADAGASCAR)])
# By sensor: the degrees from one scene to the next, their overlap, and the passes in a month.
_ORBITS = {"s2": (1, 0.05, 6), "s1": (2, 0.15, 3), "dem": (1, 0, 1)}
_LABELS = 1000


def write_job(folder, region, start, **settings):
    """A monthly schedule: labels of 2023, and a cube that keeps the period."""
    (folder / "region.geojson").write_text(shapely.to_geojson(region))
    rng = np.random.default_rng(0)
    west, south, east, north = region.bounds
    points = pd.DataFrame({"lon": rng.uniform(west, east, 4 * _LABELS), "lat": rng.uniform(south, north, 4 * _LABELS)})
    points = points[shapely.contains_xy(region, points["lon"], points["lat"])].head(_LABELS)
    points.assign(cover=rng.choice(["crop", "forest"], len(points))).to_csv(folder / "points.csv", index=False)
    cover = {"task": "classification", "labels": "points.csv", "column": "cover", "features": "series"}
    job = {
        "region": {"file": "region.geojson"},
        "period": {"start": start, "months": 12},
        "sources": {"weather": None},
        "cube": {"keep": "period"},
        "maps": {"cover": cover | {"head": "linear", "label_period": {"start": "2023-01", "months": 12}}},
        "output": "out",
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job | settings))
    return folder / "job.yaml"


def _search(source, region, months, network):
    """A place's scenes have one of two outlines, as a tile of Sentinel-2 has from its two orbits."""
    step, overlap, passes = _ORBITS[source.kind]
    west, south, east, north = [math.floor(edge / step) for edge in region.buffer(overlap + 0.01).bounds]
    assets = _assets(tuple(source.variables))
    times = [Month(2021, 4).start] if source.sensor.is_timeless else _times(months, passes)
    scenes = []
    for column, row in product(range(west, east + 1), range(south, north + 1)):
        square = shapely.box(column * step, row * step, (column + 1) * step, (row + 1) * step)
        outlines = [square.buffer(overlap * share, join_style="mitre") for share in (1, 0.5)]
        if not outlines[0].intersects(region):
            continue
        texts = [outline.wkt for outline in outlines]
        for moment in times:
            orbit = moment.day % 2
            scene = Scene(
                id=f"{source.kind}_{moment.date()}_{column}_{row}",
                time=moment,
                outline=texts[orbit],
                assets=assets,
                direction=("ascending", "descending")[orbit] if source.sensor.has_directions else "",
            )
            scenes.append(scene)
    return Inventory(kind=source.kind, origin="generated", scenes=tuple(scenes))


def _times(months, passes):
    return [month.start + timedelta(days=5 * number) for month in months for number in range(passes)]


@cache
def _assets(variables):
    return {name: Asset(href=f"https://imagery.example/{name}.tif") for name in variables}


def _stored(reader, zone, east, north, months, sensor=None):
    """Noise, for the labels and the survey of gaps."""
    rng = np.random.default_rng(int(east[0]))
    packed = {}
    for layer in reader.inputs:
        if sensor in (None, layer.product):
            shape = (len(months), len(east)) if layer.is_monthly else len(east)
            packed[layer.name] = rng.integers(1, 1000, shape).astype(layer.dtype)
    return packed


def _only_the_record(task, *_):
    with task.recorded.writing(task.recorded.stale().keys()):
        pass


def _sums(task, shared):
    _, layers = shared
    return {(layer.name, ""): census._Sums(1, 0.01) for layer in layers}


def stand_in():
    nothing = Made({}, {})
    inventory.search = _search
    ingest.make_in_strips = lambda composites, *_: {composite.tile: nothing for composite in composites}
    ingest.CompositeTask._write_shard = lambda *_: None
    CubeReader.stored = _stored
    Mapper.__init__ = MapTask.read = MapTask.compute = lambda *_: None
    MapTask.write = OverviewTask.run = _only_the_record
    census._SumTask.run = _sums


def main(figures, *arguments):
    from prestomap.pipeline.cli.main import main as command_line
    from prestomap.pipeline.runtime import embedded

    embedded.prepare_import()
    import ray

    init = ray.init
    hook = {"worker_process_setup_hook": "tests.support.continent.stand_in"}
    ray.init = lambda runtime_env, **options: init(runtime_env=runtime_env | hook, **options)
    stand_in()
    sys.argv = ["prestomap", *arguments]
    try:
        command_line()
    finally:
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        Path(figures).write_text(json.dumps({"cpu_seconds": round(time.process_time(), 1), "megabytes": megabytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
