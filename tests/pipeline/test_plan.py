import json

import pandas as pd
import pytest

from prestomap import pipeline
from prestomap.pipeline.benchmarks.speed.timing import timed_command
from prestomap.pipeline.operations import rates
from prestomap.pipeline.runtime.cluster import Cluster
from tests.support.jobs import cli, write_job


def test_the_plan_counts_scenes_and_prices_each_choice_without_a_cube(farm, tmp_path):
    cheap, dear = (
        json.loads(cli("plan", farm.job(tmp_path), "--price", price, "--json").stdout)["stages"]["plan"]
        for price in (100, 300)
    )
    assert (cheap["tiles"], cheap["estimate"]["scenes"]["s2"], cheap["estimate"]["scenes"]["s1"]) == (2, 9, 3)
    assert dear["estimate"]["compute_cost"] == pytest.approx(3 * cheap["estimate"]["compute_cost"], rel=0.01)
    choices = cheap["estimate"]["choices"]
    assert choices["none"]["bytes_stored"] < choices["period"]["bytes_stored"]
    assert choices["none"]["next_month"]["bytes_read"] > choices["period"]["next_month"]["bytes_read"]
    assert not (tmp_path / "out/cube.zarr").exists()
    assert pipeline.status(tmp_path / "out").complete is False


def test_the_plan_names_each_choice_as_a_job_file_does(farm, tmp_path):
    rows = cli("plan", farm.job(tmp_path), "--no-search").stdout.partition("cube.keep")[2].splitlines()[1:4]
    assert [row[:12].strip() for row in rows] == ["* true", "period", "false"]


@pytest.mark.usefixtures("no_ray")
@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_doctor_names_a_class_that_has_only_one_field(farm, tmp_path, monkeypatch, task):
    monkeypatch.setattr(Cluster, "total", lambda self, resource: 1)
    table = pd.read_csv(farm.folder / "points.csv").assign(cover="grass")
    table.loc[0, "cover"] = "hops;grass" if task == "multilabel" else "hops"
    table.to_csv(tmp_path / "hops.csv", index=False)
    maps = {"cover": farm.map(task=task, labels="hops.csv"), "biomass": farm.map("biomass")}
    checks = {check.name: check for check in pipeline.doctor(farm.job(tmp_path, maps=maps))}
    assert checks["maps.cover"].ok
    assert "Only one field or place has hops." in checks["maps.cover"].finding
    assert checks["maps.biomass"].finding.endswith("labelled pixels")


@pytest.mark.slow
def test_a_region_larger_than_africa_is_tiled_in_under_two_gigabytes(tmp_path):
    job = {"region": {"bbox": [-10, -25, 40, 28]}, "period": {"start": "2023-01"}, "embeddings": True, "output": "out"}
    command = timed_command("plan", write_job(tmp_path, job), "--no-search")
    assert 0 < command.peak_megabytes["driver"] < 2048
    plan = command.result["stages"]["plan"]
    assert plan["estimate"]["square_km"] == pytest.approx(3.15e7, rel=0.01)  # R^2 x longitudes x sines of latitudes
    assert plan["tiles"] == pytest.approx(3.15e11 / 512**2, rel=0.02)


def test_the_plan_measures_this_machine_once_and_says_what_fast_mode_would_save(tmp_path, monkeypatch):
    trials = []
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setattr(rates, "_measured_seconds", lambda trial: trials.append(trial) or 3.6e-3)
    job = {"region": {"bbox": [4, 50, 5, 51]}, "period": {"start": "2023-01"}, "embeddings": True, "output": "out"}
    estimate = pipeline.plan(path := write_job(tmp_path, job), search=False).stages["plan"]["estimate"]
    hours = estimate["map_core_hours"]
    assert hours["exact"] == pytest.approx(estimate["square_km"] * 1e4 * 3.6e-3 / 3600, rel=0.01)
    assert hours["fast"] < hours["exact"] / 5
    assert f"would save about {hours['exact'] - hours['fast']:,.2f} of" in cli("plan", path, "--no-search").stdout
    assert len(trials) == 1
