"""`plan`, held against what runs turn out to take. The landscapes are synthetic."""

import time
from collections import Counter
from contextlib import suppress

import pandas as pd
import psutil
import pytest
import shapely

from prestomap import pipeline
from prestomap.models.presto.config import EncoderConfig
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from tests.support import storage
from tests.support.commands import started
from tests.support.jobs import Farm, cli, write_job

COUNTRY = {"region": {"bbox": [4, 50, 6, 52]}, "period": {"start": "2023-01"}, "embeddings": True}


def estimate_of(job, search=True):
    return pipeline.plan(job, search).stages["plan"]["estimate"]


def test_only_an_object_store_has_requests_and_egress(tmp_path):
    on_disk = estimate_of(write_job(tmp_path, COUNTRY | {"output": "out"}), search=False)
    in_cloud = estimate_of(write_job(tmp_path, COUNTRY | {"output": "s3://maps/out"}), search=False)
    assert (on_disk["costs"]["requests"], on_disk["costs"]["egress"]) == (0, 0)
    requests = in_cloud["requests"]
    assert in_cloud["costs"]["requests"] == pytest.approx(
        (0.4 * requests["reads"] + 5 * requests["writes"]) / 1e6, 0.01
    )
    pixels = in_cloud["square_km"] * 1e4
    assert in_cloud["costs"]["egress"] == pytest.approx(pixels * 128 / 1e12 * 90, rel=0.05)  # A byte for each feature.
    assert in_cloud["total_cost"] == pytest.approx(sum(in_cloud["costs"].values()), abs=0.001)


@pytest.mark.parametrize(
    ("compute", "item"),
    [
        ({"megabits": 0.001}, "waiting for providers"),
        ({"transfer_price": 1e6}, "egress"),
        ({"write_price": 1e6}, "requests"),
        ({"storage_price": 1e6}, "a month's storage"),
    ],
)
def test_the_plan_names_its_largest_item(tmp_path, compute, item):
    job = write_job(tmp_path, COUNTRY | {"output": "s3://maps/out", "compute": compute})
    assert f"The largest item is {item}:" in cli("plan", job, "--no-search").stdout


def test_on_a_slow_line_the_cores_wait_for_as_long_as_the_bytes_take(tmp_path):
    job = write_job(tmp_path, COUNTRY | {"output": "out", "compute": {"megabits": 1}})
    estimate = estimate_of(job, search=False)
    assert estimate["waiting_core_hours"] == pytest.approx(estimate["bytes_read"] / 125_000 / 3600, rel=0.01)


def test_a_mask_of_half_the_region_halves_the_mapping(farm, tmp_path):
    west, south, east, north = shapely.from_geojson((farm.folder / "region.geojson").read_text()).bounds
    (tmp_path / "half.geojson").write_text(shapely.to_geojson(shapely.box(west, south, (west + east) / 2, north)))
    job = farm.job(tmp_path, grid={"tile": 8}, mask={"file": "half.geojson"})
    assert "The mask has not been looked at" in cli("plan", job, "--no-search").stdout
    masked = estimate_of(job)
    whole = estimate_of(farm.job(tmp_path, grid={"tile": 8}))
    assert masked["mask_share"] == pytest.approx(0.5, abs=0.03)
    assert 0.5 < masked["bytes_stored"] / whole["bytes_stored"] < 0.65
    assert masked["bytes_read"] < whole["bytes_read"]


def test_labels_outside_the_region_add_to_what_is_read(farm, tmp_path):
    labels = pd.read_csv(farm.folder / "points.csv")
    west, south, east, north = shapely.from_geojson((farm.folder / "region.geojson").read_text()).bounds
    region = {"bbox": [west, south, (west + east) / 2, north]}
    assert (labels["lon"] > region["bbox"][2]).any()
    reads = [
        estimate_of(farm.job(tmp_path, region=region, maps={"cover": farm.map(outside_labels=policy)}))["bytes_read"]
        for policy in ("ignore", "use")
    ]
    assert reads[1] > 1.5 * reads[0]


@pytest.mark.slow
@pytest.mark.parametrize("keep", [True, False])
def test_the_requests_are_within_a_factor_of_one_and_a_half_of_those_that_s3_is_sent(tmp_path, keep):
    estate = Farm.write(tmp_path, Landscape((1024, 1024)), months=4, labels=100)
    maps = {"cover": estate.map(features="series")}
    job = estate.job(tmp_path, maps=maps, grid={"tile": 128}, cube={"keep": keep}, output="s3://maps/out")
    with storage.moto() as bucket, bucket.in_environment():
        estimate = estimate_of(job)["requests"]
        with bucket.requests() as requests, started("run", job, log=tmp_path / "log") as command:
            assert command.wait() == 0
    kinds = Counter(request.kind for request in requests)
    counted = {"reads": kinds["GET"] + kinds["HEAD"], "writes": kinds["PUT"] + kinds["COPY"] + kinds["LIST"]}
    print(estimate, counted, kinds)
    for kind, count in counted.items():
        assert 1 / 1.5 < estimate[kind] / count < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_so_are_the_core_hours_of_those_that_a_run_uses(tmp_path, mode):
    """By the processor time of all of the run's processes, which other work on the machine does not change."""
    estate = Farm.write(tmp_path, Landscape((896, 896)), months=12, labels=1000, encoder=EncoderConfig())
    settings = {"period": {"start": "2023-04"}, "grid": {}, "inference": {"mode": mode}}
    job = estate.job(tmp_path, maps={"cover": estate.map(head="auto")}, **settings)
    estimate = estimate_of(job)["core_hours"] * 3600
    seconds = {}
    with started("run", job, log=tmp_path / "log") as command:
        while command.poll() is None:
            with suppress(psutil.Error):
                seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in (command, *command.children(True))}
            time.sleep(0.2)
        assert command.returncode == 0
    print(f"estimated {estimate:.0f} core-seconds, and used {sum(seconds.values()):.0f}")
    assert 1 / 1.5 < estimate / sum(seconds.values()) < 1.5
