"""Whole jobs against the rehearsal provider, in each real provider's layout. The scenes are synthetic."""

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import geopandas as gpd
import numpy as np
import psutil
import pytest
import shapely
import xarray as xr

from prestomap import pipeline
from tests.support.archive import EAST, EPSG, LAYOUTS, MONTH, NORTH, Archive
from tests.support.commands import started, workers_of
from tests.support.jobs import write_job
from tests.support.provider import COPERNICUS, COPERNICUS_KEY, EODATA, PASSING_FAULTS, rehearsal

pytestmark = pytest.mark.usefixtures("no_ray")

SEEDS = int(os.environ.get("PRESTOMAP_SEEDS", "20"))


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    monkeypatch.setenv("CDSE_S3_ACCESS_KEY", COPERNICUS_KEY)
    monkeypatch.setenv("CDSE_S3_SECRET_KEY", "hush")


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    return cache(lambda layout, **sizes: Archive(tmp_path_factory.mktemp(layout), layout, **sizes))


def job_of(archive, folder, network, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    gpd.GeoSeries([archive.region], crs=EPSG).to_file(folder / "region.gpkg")
    job = {
        "region": {"file": "region.gpkg"},
        "period": {"start": str(MONTH), "months": 1},
        "sources": {"s2": archive.layout},
        "network": network,
        "grid": {"tile": 256},
        "output": "out",
    }
    return write_job(folder, job | changes)


def assert_is_expected(job, archive, without=()):
    cube = pipeline.open_cube(job).isel(time=0).load()
    for name, values in archive.expected(without).items():
        np.testing.assert_allclose(cube[name], values, atol=0.0051 if name[0] == "V" else 0.000051, err_msg=name)
    return cube


def rehearse(archive, seeds, folder):
    with rehearsal(archive.holdings) as fake:
        job = job_of(archive, folder / "healthy", fake.network)
        assert pipeline.cube(job).warnings == []
    healthy = assert_is_expected(job, archive)
    faults = set()
    for seed in seeds:
        holdings, bad_scenes = archive.damaged(seed)
        with rehearsal(holdings, seed=seed) as fake:
            job = job_of(archive, folder / str(seed), fake.network)
            warnings = " ".join(pipeline.cube(job).warnings)
        cube = assert_is_expected(job, archive, without=bad_scenes)
        others = ["elevation", "slope", "temperature_2m", "total_precipitation"]
        xr.testing.assert_equal(cube[others], healthy[others])
        assert {name for name in (*archive.optical, *archive.radar) if name in warnings} == set(bad_scenes), seed
        assert fake.most_open[COPERNICUS.partition("/")[0]] <= 1
        assert fake.most_open[EODATA] <= 4
        faults |= fake.faults.keys()
    assert "unsigned" not in faults
    return faults


def test_with_every_fault_the_cube_lacks_only_the_lost_and_malformed_scenes_and_names_them(archives, tmp_path):
    assert len(rehearse(archives("copernicus-data-space", shrink=4), [0], tmp_path)) > 2


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_that_holds_at_full_size_for_many_seeds(archives, layout, tmp_path):
    assert rehearse(archives(layout), range(SEEDS), tmp_path) >= set(PASSING_FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_slow_link_makes_no_transfer_start_again(archives, layout, tmp_path):
    """A time-out of 1 s stands for the usual 30, as if the link were thirty times slower or as many shared it."""
    archive = archives(layout, patch=1024, side=512, optical=3, radar=2)
    sent = {}
    for name, bits_a_second in (("fast", None), ("slow", 30e6)):
        with rehearsal(archive.holdings, bits_a_second=bits_a_second) as fake:
            job = job_of(archive, tmp_path / name, fake.network | {"timeout": 1})
            pipeline.cube(job)
        assert_is_expected(job, archive)
        sent[name] = fake.link.bytes
    print(layout, sent)
    assert sent["fast"] > 30e6
    assert sent["slow"] <= 1.1 * sent["fast"]


@pytest.mark.slow
def test_a_default_jobs_workers_stay_within_a_gigabyte_on_full_scenes(tmp_path):
    """A whole sheet, with twice the usual scenes."""
    archive = Archive(tmp_path / "files", "planetary-computer", patch=4096, side=4096, optical=12, radar=8)
    largest = 0
    with rehearsal(archive.holdings) as fake:
        job = job_of(archive, tmp_path, fake.network, grid={})
        sheet = shapely.box(EAST + 5, NORTH + 5, EAST + 20_475, NORTH + 20_475)
        gpd.GeoSeries([sheet], crs=EPSG).to_file(tmp_path / "region.gpkg")
        with started("cube", job, log=tmp_path / "log") as command:
            while command.poll() is None:
                with suppress(psutil.Error, OSError):
                    largest = max([largest, *(peak_memory(worker) for worker in workers_of(command, ""))])
                time.sleep(0.2)
    assert command.returncode == 0, (tmp_path / "log").read_text()
    print(f"{largest / 2**20:.0f} MB")
    assert 300 * 2**20 < largest < 2**30


def peak_memory(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)|$", Path(f"/proc/{process.pid}/status").read_text())[1] or 0)
