"""Random edits, growths, lost files and kills on one output, held against fresh runs. The scenes are synthetic."""

import os
import random
import shutil
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.grid import tiles
from prestomap.pipeline.runtime import run
from prestomap.stac.raster import transformer
from tests.support.inline import after, killed_at, without_ray
from tests.support.jobs import Farm
from tests.support.large import as_if_large

SIDE = 64
# The region can only grow, so after so many steps a new output begins.
STEPS_OF_AN_OUTPUT = 20


class Operator:
    def __init__(self, farm, folder, rng):
        self.farm = farm
        self.folder = folder
        self.rng = rng
        self.output = folder / "out"
        first = rng.randrange(12, 22)
        # Rows and columns of the landscape: top, left, bottom, right.
        self.window = [first, first, first + rng.randrange(24, 36), first + rng.randrange(24, 36)]
        self.start = 6
        self.months = 2
        self.cloud_buffer = 0
        self.smooth = 0
        self.has_second_map = False
        self.embeddings = False
        self.is_masked = False
        self.keep = "all"
        self.labels = pd.read_csv(farm.folder / "points.csv")
        self.clock = 0
        folder.mkdir()
        self.edit_labels()

    def job(self, output="out"):
        land = self.farm.land
        top, left, bottom, right = self.window
        box = shapely.box(*land.transform * (left, bottom), *land.transform * (right, top))
        region = shapely.transform(box, transformer(land.epsg, 4326).transform, interleaved=False)
        (self.folder / "region.geojson").write_text(shapely.to_geojson(region))
        sources = self.farm.sources("s2", "s1", "weather")
        sources["s2"]["cloud_buffer"] = self.cloud_buffer
        maps = {"cover": self.farm.map(labels="labels.csv", smooth=self.smooth)}
        if self.has_second_map:
            maps["biomass"] = self.farm.map("biomass", features="series")
        path = self.farm.job(
            self.folder,
            region={"file": "region.geojson"},
            period={"start": f"2023-{self.start:02d}", "months": self.months},
            label_period={"start": "2023-04", "months": 5},
            sources=sources,
            maps=maps,
            embeddings=self.embeddings,
            mask={"raster": str(self.farm.folder / "mask.tif")} if self.is_masked else None,
            cube={"keep": self.keep},
            grid={"tile": 16},
            output=output,
        )
        return pipeline.load_job(path)

    def edit_labels(self):
        self.labels.sample(frac=0.9, random_state=self.rng.randrange(1000)).to_csv(self.folder / "labels.csv")

    def edit_a_setting(self):
        name, choices = self.rng.choice(
            [
                ("cloud_buffer", [0, 30]),
                ("smooth", [0, 15]),
                ("has_second_map", [False, True]),
                ("embeddings", [False, True]),
                ("is_masked", [False, True]),
                ("keep", ["all", "period"]),
            ]
        )
        setattr(self, name, self.rng.choice([choice for choice in choices if choice != getattr(self, name)]))

    def move_the_period(self):
        self.months = self.rng.choice([1, 2])
        self.start = self.rng.randrange(4, 10 - self.months)

    def grow_the_region(self):
        side = self.rng.randrange(4)
        change = self.rng.randrange(3, 18) * (-1 if side < 2 else 1)
        self.window[side] = min(SIDE, max(0, self.window[side] + change))

    def mend_a_scene(self):
        month = self.start + self.rng.randrange(self.months)
        path = self.rng.choice(sorted(self.farm.folder.glob(f"catalog/*/S?_2023{month:02d}*/[VB][V0][.8]*tif")))
        stamp = path.stat().st_mtime
        with rasterio.open(path) as scene:
            values = scene.read()
            profile = scene.profile
        with rasterio.open(path, "w", **profile) as scene:
            scene.write(np.roll(values, 3, axis=2))
        os.utime(path, (stamp + 10, stamp + 10))

    def lose_files(self):
        """Any but the one that says which period the labels taught, which nothing can make again."""
        files = sorted(path for path in self.output.rglob("*") if path.is_file() and path.name != "periods.json")
        kinds = {}
        for path in files:
            parts = path.relative_to(self.output).parts
            kinds.setdefault((parts[0], "c" in parts, path.suffix), []).append(path)
        shards = [kind for kind in kinds if kind[1]]
        for kind in self.rng.sample(sorted(kinds), 2) + self.rng.sample(shards, min(1, len(shards))):
            path = self.rng.choice(kinds[kind])
            if path.exists():
                self.rng.choice([os.unlink, os.unlink, empty, truncate])(path)

    def lose_a_folder(self):
        folders = sorted(path for path in self.output.rglob("*") if path.is_dir() and path.name != "labels")
        depth = self.rng.choice(sorted({len(path.parts) for path in folders}))
        shutil.rmtree(self.rng.choice([path for path in folders if len(path.parts) == depth]))


def empty(path):
    path.write_bytes(b"")


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


EDITS = ["edit_labels", "edit_a_setting", "edit_a_setting", "move_the_period", "grow_the_region", "mend_a_scene"]
LOSSES = ["lose_files", "lose_files", "lose_a_folder"]


def plain_maps(output):
    tree = xr.open_datatree(output / "maps.zarr", engine="zarr")
    assert tree.attrs["complete"]
    return {level: tree[f"utm31n/{level}"].to_dataset().load() for level in "01"}


def are_same_maps(found, wanted):
    """A map that was taken out of the job may still be there."""
    return all(
        set(wanted[level]) <= set(found[level]) and found[level][list(wanted[level])].equals(wanted[level])
        for level in wanted
    )


def assert_same_cube(job, fresh_job, is_masked):
    cube = pipeline.open_cube(job).load()
    fresh = pipeline.open_cube(fresh_job).load()
    # Beyond a mask a fresh cube has nothing, and an older one what it had.
    xr.testing.assert_equal(
        cube.where(fresh.s2_count.notnull()) if is_masked else cube,
        fresh.where(fresh.s2_count.notnull()) if is_masked else fresh,
    )
    stored = xr.open_datatree(job.locate("out/cube.zarr"), engine="zarr")
    plain = stored["utm31n/0"].to_dataset().sel(x=cube.x, y=cube.y, time=cube.time)
    np.testing.assert_allclose(plain.VV, cube.VV, atol=1e-5)
    weather = xr.open_datatree(job.locate("fresh/cube.zarr"), engine="zarr")["utm31n/weather"].to_dataset()
    xr.testing.assert_equal(stored["utm31n/weather"].to_dataset().sel(time=cube.time), weather)


def in_publishing(count):
    is_due = after(count)

    def is_fatal(operation, url):
        is_publishing = operation in ("rename", "exchange") or url.endswith(("maps.json", "cube.json"))
        return is_publishing and is_due(operation, url)

    return is_fatal


def take_a_step(operator, actions, counts):
    """Some changes, perhaps a run that is killed, and then one to the end."""
    rng = operator.rng
    old_job = operator.job()
    before = plain_maps(operator.output)
    opened = pipeline.open_maps(old_job)
    opened_values = opened.compute()
    for action in actions:
        if action != "kill":
            getattr(operator, action)()
    has_losses = any(action in LOSSES for action in actions)

    shutil.rmtree(operator.folder / "fresh", ignore_errors=True)
    fresh_job = operator.job("fresh")
    with killed_at(lambda *_: False) as changes:
        pipeline.run(fresh_job)
    fresh = plain_maps(operator.folder / "fresh")
    job = operator.job()

    must_verify = has_losses and run.SMALL_TILES == 0
    if pipeline.status(job).complete and not must_verify:
        assert np.array_equal(pipeline.open_maps(job).cover, pipeline.open_maps(fresh_job).cover, equal_nan=True)
        counts["needed no run"] += 1
    if "kill" in actions:
        # Publishing is a small part of a run, and deserves more than its share.
        is_in_publishing = rng.random() < 0.3
        moment = in_publishing(rng.randrange(5)) if is_in_publishing else after(int(len(changes) * rng.random() ** 2))
        with killed_at(moment) as changes:
            pipeline.run(job)
        counts["killed"] += changes[-1][0] == "killed"
        if not has_losses:
            found = plain_maps(operator.output)
            assert are_same_maps(found, before) or are_same_maps(found, fresh)

    pipeline.run(job, verify=must_verify)
    assert are_same_maps(plain_maps(operator.output), fresh)
    assert_same_cube(job, fresh_job, operator.is_masked)
    assert pipeline.status(job).complete
    if not has_losses:
        xr.testing.assert_equal(opened.compute(), opened_values)


def play(folder, seed, steps):
    rng = random.Random(seed)
    land = Landscape((SIDE, SIDE), left=499_840, top=5_404_160)
    farm = Farm.write(folder, land, labels=400)
    mask = np.ones((SIDE, SIDE), np.uint8)
    mask[:, 30:52] = 0
    profile = {
        "width": SIDE,
        "height": SIDE,
        "count": 1,
        "dtype": "uint8",
        "crs": land.epsg,
        "transform": land.transform,
    }
    with rasterio.open(folder / "mask.tif", "w", **profile) as file:
        file.write(mask, 1)

    counts = Counter()
    for number, actions in enumerate(steps(rng)):
        if number % STEPS_OF_AN_OUTPUT == 0:
            operator = Operator(farm, folder / f"from{number}", rng)
            pipeline.run(operator.job())
        print(number, actions, flush=True)
        take_a_step(operator, actions, counts)
        counts.update(actions)
    print(dict(counts))
    return counts


@pytest.fixture(autouse=True)
def _small_sheets_and_no_ray(monkeypatch):
    """Sheets of two tiles across, so that some of these small cubes have shards that several tiles share."""
    monkeypatch.setattr(tiles, "_MOST_TILES_ACROSS_SHEET", 2)
    with without_ray():
        yield


def test_after_edits_growth_losses_and_kills_the_stores_equal_a_fresh_runs(tmp_path):
    def one_of_each(rng):
        return [["grow_the_region", "move_the_period", "kill"], ["lose_files", "mend_a_scene", "edit_labels"]]

    assert play(tmp_path, 1, one_of_each)["killed"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [nullcontext, as_if_large], ids=["small", "large"])
def test_so_they_do_after_each_of_many_random_steps(tmp_path, size):
    def at_random(rng):
        for _ in range(int(os.environ.get("PRESTOMAP_STEPS", 40))):
            actions = rng.sample(EDITS, rng.randrange(3))
            if not actions or rng.random() < 0.3:
                actions.append(rng.choice(LOSSES))
            yield actions + ["kill"] * (rng.random() < 0.5)

    with size():
        assert play(tmp_path, int(os.environ.get("PRESTOMAP_SEED", 0)), at_random)["killed"]
