"""Work that is too small to gain from Ray, each time in a process of its own."""

import json
import subprocess
import sys

import pytest
import xarray as xr

from prestomap import pipeline
from prestomap.models.presto.weights import Weights
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from tests.support.commands import own_environment
from tests.support.jobs import Farm, read

PROGRAM = """
import json, sys
from prestomap import pipeline
for function in sys.argv[2:]:
    getattr(pipeline, function)(sys.argv[1])
print(json.dumps([name for name in ("ray", "torch", "sklearn") if name in sys.modules]))
"""


def imported_by(job, *functions):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, job, *functions], env=own_environment())
    return json.loads(printed)


@pytest.fixture(scope="module")
def job(farm, tmp_path_factory):
    job = farm.job(tmp_path_factory.mktemp("small"), maps={"cover": farm.map(smooth=20)}, embeddings=True)
    assert imported_by(job, "run", "export", "assess") == ["torch", "sklearn"]
    return job


def test_a_rerun_with_nothing_to_do_imports_neither_ray_nor_torch(job):
    assert imported_by(job, "run", "status", "export") == []


@pytest.mark.usefixtures("ray_cluster")
def test_ray_makes_the_same_maps(farm, job, tmp_path):
    pipeline.run(farm.job(tmp_path, maps={"cover": farm.map(smooth=20)}, embeddings=True))
    xr.testing.assert_equal(read(tmp_path / "out/maps.zarr"), read(job.parent / "out/maps.zarr"))


@pytest.mark.slow
def test_a_rerun_in_fast_mode_with_the_published_weights_imports_no_torch(data, tmp_path):
    estate = Farm.write(tmp_path, Landscape((160, 200)), months=4, labels=300)
    fast = {"mode": "fast", "agreement": 0.98, "sample": 3000}
    job = estate.job(tmp_path, maps={"cover": estate.map()}, model={"weights": "presto"}, inference=fast)
    assert imported_by(job, "run") == ["torch", "sklearn"]
    assert "cover_model" in read(tmp_path / "out/maps.zarr")
    assert imported_by(job, "run") == []


@pytest.mark.slow
def test_a_job_that_names_an_address_gets_ray_however_small(farm, tmp_path):
    assert "ray" in imported_by(farm.job(tmp_path, maps={}, compute={"address": "local"}), "cube")


@pytest.mark.slow
def test_a_small_job_pretrains_without_ray(farm, tmp_path):
    job = farm.job(tmp_path, maps={}, samples={"pixels": 25}, pretrain={"width": 32, "depth": 1, "epochs": 1})
    assert "ray" not in imported_by(job, "pretrain")
    assert Weights.load(tmp_path / "out/pretrain/encoder.safetensors").config.width == 32
