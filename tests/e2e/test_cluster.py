"""A head and two worker nodes."""

import random
import shutil
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import xarray as xr

from prestomap import pipeline
from tests.support import storage
from tests.support.clusters import cluster
from tests.support.commands import kill_family, started, until, workers_of

pytestmark = pytest.mark.slow


def assert_same_stores(one, other):
    for store in ("cube.zarr", "maps.zarr"):
        found = xr.open_datatree(one / store, engine="zarr")
        assert found.attrs["complete"]
        xr.testing.assert_equal(found.load(), xr.open_datatree(other / store, engine="zarr").load())


def test_a_submitted_job_on_s3_gives_the_single_machine_map(farm, ray_cluster, tmp_path):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: micromamba create -p DIR -c conda-forge seaweedfs")
    pipeline.run(alone := farm.job(tmp_path / "alone"))
    job, log = farm.job(tmp_path, output="s3://maps/out"), tmp_path / "log"
    with storage.seaweed(tmp_path) as s3, cluster(AWS_EC2_METADATA_DISABLED="true") as nodes:
        command = (
            "submit",
            job,
            "--address",
            f"http://127.0.0.1:{nodes.dashboard}",
            "--follow",
            *(f"--env={name}" for name in s3.variables),
        )
        with started(*command, log=log, **s3.variables, RAY_AUTH_TOKEN="wrong") as client:
            assert client.wait(60) == 2
        with started(*command, log=log, **s3.variables, RAY_AUTH_TOKEN=nodes.variables["RAY_AUTH_TOKEN"]) as client:
            assert client.wait(400) == 0, log.read_text()
        assert "map: 2 of 2 tiles" in log.read_text()
        with s3.in_environment():
            for open_store in (pipeline.open_cube, pipeline.open_maps):
                assert open_store(job).attrs["complete"]
                xr.testing.assert_equal(open_store(job), open_store(alone))


def test_twenty_kills_of_actors_nodes_and_drivers_change_nothing(farm, ray_cluster, tmp_path):
    settings = {
        "grid": {"tile": 8},
        "embeddings": True,
        "maps": {"cover": farm.map(smooth=10), "biomass": farm.map("biomass")},
    }
    pipeline.run(farm.job(tmp_path / "clean", **settings))

    def progress():
        with suppress(OSError):
            return sum(1 for _ in tmp_path.glob("out/records/**/*.json"))
        return 0

    rng, total = random.Random(0), sum(1 for _ in tmp_path.glob("clean/out/records/**/*.json"))
    victims = ["worker"] * 11 + ["driver"] * 6 + ["node"] * 3
    rng.shuffle(victims)
    plan, killed = list(zip(sorted(rng.sample(range(1, int(total * 0.93)), 20)), victims, strict=True)), Counter()
    with cluster() as nodes:
        job = farm.job(tmp_path, **settings, compute={"address": nodes.address})
        for _ in range(10):
            with started("run", job, log=tmp_path / "log", **nodes.variables) as driver:
                while plan and driver.poll() is None:
                    moment, victim = plan[0]
                    if progress() < moment:
                        time.sleep(0.05)
                        continue
                    if victim == "driver":
                        driver.kill()
                        driver.wait()
                    elif victim == "node":
                        kill_family(nodes.workers.pop(rng.randrange(2)))
                        nodes.workers.append(nodes.add_worker())
                    else:
                        busy = until(
                            lambda: [
                                each
                                for node in nodes.workers
                                for title in ("_Host", "_perform", "_once", "_run_on")
                                for each in workers_of(node, title)
                            ]
                        )
                        try:
                            victim = "actor" if "_Host" in " ".join((chosen := rng.choice(busy)).cmdline()) else "task"
                            chosen.kill()
                        except psutil.NoSuchProcess:
                            continue
                    killed[victim] += 1
                    del plan[0]
                if driver.wait(300) == 0:
                    break
    print(killed)
    assert killed.total() == 20, (tmp_path / "log").read_text()
    assert killed["actor"]
    assert_same_stores(tmp_path / "out", tmp_path / "clean/out")
