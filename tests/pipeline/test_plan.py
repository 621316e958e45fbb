import json
import os

import pytest

from prestomap import pipeline
from tests.support.commands import started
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


@pytest.mark.slow
def test_a_region_larger_than_africa_is_tiled_in_under_two_gigabytes(tmp_path):
    job = {"region": {"bbox": [-10, -25, 40, 28]}, "period": {"start": "2023-01"}, "embeddings": True, "output": "out"}
    with started("plan", write_job(tmp_path, job), "--no-search", "--json", log=tmp_path / "log") as command:
        assert os.wait4(command.pid, 0)[2].ru_maxrss < 2 * 2**20
    plan = json.loads((tmp_path / "log").read_text())["stages"]["plan"]
    assert plan["estimate"]["square_km"] == pytest.approx(3.15e7, rel=0.01)  # R^2 x longitudes x sines of latitudes
    assert plan["tiles"] == pytest.approx(3.15e11 / 512**2, rel=0.02)
