"""Month after month in one output."""

import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from tests.support.jobs import Farm, cli, read

pytestmark = pytest.mark.usefixtures("no_ray")

LABELLED = {"label_period": {"start": "2023-04", "months": 5}}


@pytest.fixture
def own(tmp_path):
    """A farm of one tile, whose scenes may be deleted."""
    return Farm.write(tmp_path, Landscape((40, 40), left=499_840, top=5_404_160))


def monthly(own, start, **changes):
    period = {"start": start, "months": 3}
    return own.job(
        own.folder, period=period, sources=own.sources("s2", "s1"), maps={"cover": own.map()}, **LABELLED | changes
    )


@pytest.mark.parametrize("keep", [pytest.param("all", marks=pytest.mark.slow), "period"])
def test_next_month_reads_only_itself_refits_and_keeps_the_last_map(own, keep):
    cube, out = {"cube": {"keep": keep}}, own.folder / "out"
    pipeline.run(monthly(own, "2023-05", **cube))
    before = read(out / "maps.zarr")
    for scene in own.folder.glob("catalog/*/S?_20230[4567]??"):
        shutil.rmtree(scene)

    stages = pipeline.run(monthly(own, "2023-06", **cube)).stages
    assert stages["cube"]["made"] == 2
    assert stages["cube"]["deleted_months"] == ["2023-05"] * (keep == "period")
    assert stages["fit"]["cover"]["refitted"]
    assert stages["fit"]["cover"]["inputs"]["start month"] == 6
    assert xr.open_datatree(out / "maps.zarr", engine="zarr").attrs["period"] == "2023-06_2023-08"
    xr.testing.assert_identical(read(out / "maps-2023-05_2023-07.zarr"), before)
    assert read(out / "cube.zarr").VV.count(["x", "y"]).values.tolist() == [1600 * (keep == "all"), 1600, 1600, 1600]

    stages = pipeline.run(monthly(own, "2023-06", **cube)).stages
    assert stages["cube"]["made"] == stages["map"]["made"] == 0


@pytest.mark.slow
def test_a_late_scene_redoes_its_month_alone(own):
    collection = own.folder / "catalog/sentinel-2-l2a/collection.json"
    whole = json.loads(collection.read_text())
    collection.write_text(
        json.dumps(whole | {"links": [each for each in whole["links"] if "0615" not in each["href"]]})
    )
    pipeline.run(monthly(own, "2023-05"))
    collection.write_text(json.dumps(whole))
    stages = pipeline.run(monthly(own, "2023-05")).stages
    assert (stages["cube"]["made"], stages["map"]["made"]) == (1, 1)


def test_the_last_complete_map_stays_while_the_next_fails(own):
    pipeline.run(monthly(own, "2023-05"))
    before = read(own.folder / "out/maps.zarr")
    shutil.rmtree(own.folder / "catalog/sentinel-1-rtc/S1_20230815")
    with pytest.raises(pipeline.UnfinishedError, match="S1_20230815"):
        pipeline.run(monthly(own, "2023-06"))
    xr.testing.assert_identical(read(own.folder / "out/maps.zarr"), before)
    status = pipeline.status(own.folder / "out")
    assert (status.state, status.complete, status.stores["maps.zarr"]["complete"]) == ("unfinished", False, True)
    assert "S1_20230815" in str(status)


def test_a_relative_period_is_the_last_complete_months_and_needs_dated_labels(farm, tmp_path):
    job = farm.job(tmp_path, period={"last": 12})
    this_month = pd.Period(datetime.now(UTC).strftime("%Y-%m"))
    assert str(pipeline.load_job(job).period) == f"{this_month - 12}_{this_month - 1}"
    with pytest.raises(pipeline.JobError, match="label_period"):
        pipeline.run(job)


@pytest.mark.slow
def test_labels_of_last_year_are_learnt_on_last_years_series(tmp_path):
    """Nothing of the labels' own months is mapped, and they cannot be learnt without those scenes."""
    own = Farm.write(tmp_path, Landscape((40, 40), left=499_840, top=5_404_160), months=15)
    table = pd.read_csv(tmp_path / "points.csv")
    table.assign(seen=np.where(table.index % 2, "15.06.2023", "2024-06-15")).to_csv(tmp_path / "dated.csv")
    maps = {"old": own.map(label_period={"start": "2023-01"}), "dated": own.map(labels="dated.csv", date_column="seen")}
    job = own.job(tmp_path, period={"start": "2024-05", "months": 2}, sources=own.sources("s1"), maps=maps)
    fitted = pipeline.run(job).stages["fit"]
    assert fitted["old"]["label_starts"] == ["2023-05"]
    assert fitted["dated"]["label_starts"] == ["2023-05", "2024-05"]
    assert read(tmp_path / "out/cube.zarr").time.size == 2


def held_months(own):
    return (read(own.folder / "out/cube.zarr").VV.count(["x", "y"]) > 0).values.tolist()


def trimmed(own, start, months):
    period = {"start": start, "months": months}
    return own.job(own.folder, period=period, sources=own.sources("s1"), maps={}, cube={"keep": "period"})


def test_a_shortened_period_deletes_nothing_until_it_has_moved_on(own):
    pipeline.cube(trimmed(own, "2023-04", 3))
    for start, held in [("2023-04", 3), ("2023-04", 3), ("2023-07", 4), ("2023-07", 4)]:
        result = pipeline.cube(trimmed(own, start, 1))
        assert held_months(own) == [True] * held
        assert "is shorter" in result.warnings[-1]
    result = cli("cube", trimmed(own, "2023-08", 1))
    assert "deleting 2023-04, 2023-05, 2023-06, 2023-07" in result.stderr
    assert held_months(own) == [False] * 4 + [True]


def test_a_run_that_fails_deletes_no_month(own):
    pipeline.cube(trimmed(own, "2023-04", 2))
    shutil.rmtree(own.folder / "catalog/sentinel-1-rtc/S1_20230615")
    with pytest.raises(pipeline.UnfinishedError):
        pipeline.cube(trimmed(own, "2023-05", 2))
    assert held_months(own) == [True, True, False]
