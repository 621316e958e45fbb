"""METEOR in jobs, on a synthetic forest with a lake and a planted clearing."""

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.models import MeteorWeights
from prestomap.stac.raster import transformer
from tests.e2e.stac_schemas import validate_export
from tests.support import scenes
from tests.support.chips import write_chip
from tests.support.jobs import class_names, cli, read, write_job

pytestmark = pytest.mark.usefixtures("ray_when_slow")

SIDE = 128
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]
LAKE = np.hypot(ROWS - 95, COLUMNS - 35) < 28
JUNE = (abs(ROWS - 30) <= 8) & (abs(COLUMNS - 62) <= 10)
JULY = (abs(ROWS - 90) <= 7) & (abs(COLUMNS - 100) <= 7)
# Red and near infrared, which stand for all bands.
LEAF, WATER, SOIL = (300, 3200), (350, 150), (1500, 2000)
TINY = {"width": 8, "chip": 16, "tasks": 2, "iterations": 40, "cycle": 20, "shots": 1}
CHANGE = {"task": "change", "before": {"start": "2020-04", "months": 2}, "after": {"start": "2020-08", "months": 1}}


def lonlat(rows, columns):
    return transformer(32631, 4326).transform(
        scenes.LEFT + 10 * np.add(columns, 0.5), scenes.TOP - 10 * np.add(rows, 0.5)
    )


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    """April to August; September has only cloud. One clearing is cut in June and one in July."""
    folder, rng, items = tmp_path_factory.mktemp("forest"), np.random.default_rng(0), []
    for month in range(4, 10):
        cleared = (JUNE & (month >= 6)) | (JULY & (month >= 7))
        red, infrared = (
            np.select([cleared, LAKE], [soil, water], leaf * (1 + 0.03 * month)) * rng.normal(1, 0.06, LAKE.shape)
            for leaf, water, soil in zip(LEAF, WATER, SOIL, strict=True)
        )
        item = scenes.optical_item(
            folder, f"red{month}", red, classes=4 + 5 * (month == 9), time=f"2020-0{month}-10T10:00:00Z"
        )
        bright = scenes.write_raster(folder / f"infrared{month}.tif", infrared.astype("uint16"))
        item["assets"] |= dict.fromkeys(["B06", "B07", "B08", "B8A"], bright)
        items.append(item)
    scenes.write_catalog(folder / "s2", items)
    cover = scenes.write_raster(folder / "cover.tif", np.where(LAKE, 1, 2).astype("uint8"))
    scenes.write_catalog(folder / "cover", [scenes.item("cover", {"data": cover}, "2020-01-01T00:00:00Z")])
    corners = np.column_stack(lonlat([-0.5, -0.5, SIDE - 0.5, SIDE - 0.5], [-0.5, SIDE - 0.5, SIDE - 0.5, -0.5]))
    (folder / "region.geojson").write_text(shapely.to_geojson(shapely.Polygon(corners)))
    rows, columns = np.array([[75, 95, 110, 95, 100, 10, 50, 60, 120, 70], [35, 14, 45, 55, 30, 15, 100, 30, 75, 62]])
    table = pd.DataFrame(dict(zip(("lon", "lat"), lonlat(rows, columns), strict=True)))
    table.assign(what=np.where(LAKE[rows, columns], "water", "land")).to_csv(folder / "five.csv", index=False)
    pd.DataFrame(dict(zip(("lon", "lat"), lonlat([30], [62]), strict=True))).to_csv(folder / "cut.csv", index=False)
    return folder


def job_of(forest, folder, **changes):
    sources = dict.fromkeys(["s1", "weather", "dem"]) | {"s2": {"catalog": str(forest / "s2/catalog.json")}}
    job = {"region": {"file": str(forest / "region.geojson")}, "period": {"start": "2020-04", "months": 6}}
    return write_job(folder, job | {"sources": sources | changes.pop("sources", {}), "output": "out"} | changes)


@pytest.fixture(scope="module")
def weights(forest):
    cover = {"landcover": {"catalog": str(forest / "cover/catalog.json"), "classes": {1: 0, 2: 1}}}
    result = pipeline.metatrain(job_of(forest, forest / "meta", sources=cover, metatrain=TINY))
    assert set(result.stages["metatrain"]["chips"]) == {"water", "trees"}
    return result.stages["metatrain"]["network"]


def maps_of(forest, weights):
    common = {"method": "meteor", "weights": weights, "chip": 32}
    labelled = common | {"labels": str(forest / "five.csv"), "column": "what", "month": "2020-05"}
    return {
        "found": common | CHANGE,
        "shown": common | CHANGE | {"labels": str(forest / "cut.csv")},
        "lake": labelled | {"task": "segmentation", "steps": 60},
        "chips": labelled | {"task": "classification", "chip": 16},
    }


def on_forest(folder):
    return read(folder / "out/maps.zarr").sel(
        x=scenes.LEFT + 5 + 10 * np.arange(SIDE), y=scenes.TOP - 5 - 10 * np.arange(SIDE)
    )


@pytest.fixture(scope="module")
def mapped(forest, weights):
    pipeline.run(job_of(forest, forest / "large", maps=maps_of(forest, weights), grid={"tile": 256}))
    return forest / "large"


@pytest.mark.parametrize("name", ["found", "shown"])
def test_clearings_are_found_in_their_place_and_month(mapped, name):
    maps = on_forest(mapped)
    changed, months = class_names(maps[name]) == "changed", class_names(maps[f"{name}_month"])
    assert (changed & (JUNE | JULY)).sum() / (changed | JUNE | JULY).sum() > 0.8
    assert (months[JUNE] == "2020-06").mean() > 0.7
    assert (months[JULY] == "2020-07").mean() > 0.7
    assert maps[f"{name}_score"].sel({f"{name}_date": "2020-09"}).isnull().all()


def test_ten_points_give_a_segmentation_and_a_report_with_occlusion(mapped):
    maps = on_forest(mapped)
    assert ((class_names(maps.lake) == "water") == LAKE).mean() > 0.9 > (~LAKE).mean()
    np.testing.assert_allclose(maps.chips_probability.sum("chips_class"), 1, atol=1e-3)
    assert (mapped / "out/report.html").read_text().count("Its occlusion sensitivity") == 6


@pytest.mark.slow
def test_the_report_names_only_the_month_and_the_source_that_were_read(farm, weights, tmp_path):
    spec = {"method": "meteor", "task": "classification", "weights": weights, "chip": 16, "month": "2023-06"}
    table = pd.read_csv(farm.folder / "points.csv")
    ends = table.sort_values("lon").iloc[[0, 1, 2, 3, 4, -5, -4, -3, -2, -1]]
    ends.assign(side=["west"] * 5 + ["east"] * 5).to_csv(tmp_path / "sides.csv", index=False)
    maps = {"side": spec | {"labels": "sides.csv", "column": "side"}}
    pipeline.run(farm.job(tmp_path, maps=maps, grid={"resolution": 20}))
    page = (tmp_path / "out/report.html").read_text()
    assert "This map shows June 2023. METEOR made it from Sentinel-2, with" in page
    assert "squares of 320 m" in page
    sources = page.partition("<h2>Sources")[2].partition("</table>")[0]
    assert (sources.count("<tr><td"), "<td>June 2023</td>" in sources) == (1, True)


@pytest.mark.slow
def test_another_tile_size_gives_the_same_maps_and_a_rerun_does_nothing(forest, weights, mapped, tmp_path):
    pipeline.run(job := job_of(forest, tmp_path, maps=maps_of(forest, weights), grid={"tile": 72}))
    xr.testing.assert_equal(on_forest(tmp_path), on_forest(mapped))
    assert pipeline.run(job).stages["map"]["made"] == 0


@pytest.mark.parametrize("crs", [None, "EPSG:4326"])
def test_meteor_maps_are_exported_with_their_networks_as_valid_stac(mapped, tmp_path, crs):
    layers = ["lake", "chips", "found", "found_score"]
    items = validate_export(pipeline.export(mapped / "job.yaml", tmp_path, layers, crs).collection)
    tasks = [items[f"model-{name}"]["properties"]["mlm:tasks"] for name in ("lake", "chips", "found")]
    assert tasks == [["semantic-segmentation"], ["classification"], ["semantic-segmentation"]]


@pytest.mark.slow
def test_where_nothing_changes_the_map_shows_nothing(forest, weights, tmp_path):
    quiet = CHANGE | {"before": {"start": "2020-04", "months": 1}, "after": {"start": "2020-05", "months": 1}}
    maps = {"loss": quiet | {"weights": weights}}
    result = pipeline.run(job_of(forest, tmp_path, period={"start": "2020-04", "months": 2}, maps=maps))
    assert "no lasting change" in result.warnings[-1]
    assert (class_names(on_forest(tmp_path).loss) == "unchanged").all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": None}, "METEOR needs meta-trained `weights`"),
        ({"bands": ["B04", "red"]}, "red is no known band"),
        ({"bands": ["B04", "VV"]}, "which these weights have"),
        ({"month": "2020-09"}, "no chip of the class land is usable: in 2020-09"),
        ({"month": "2020-11"}, "outside the period"),
        ({"head": "forest"}, "`head` belongs to `method: presto`"),
    ],
)
def test_bad_input_is_named(forest, weights, tmp_path, change, message):
    spec = maps_of(forest, weights)["lake"] | {"month": "2020-09"} | change
    result = cli("run", job_of(forest, tmp_path, period={"start": "2020-09", "months": 1}, maps={"lake": spec}))
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_a_network_that_has_not_learnt_its_examples_makes_no_map(forest, weights, tmp_path):
    spec = maps_of(forest, weights)["lake"] | {"steps": 1, "step_size": 1e-6}
    with pytest.raises(pipeline.JobError, match="of its own examples"):
        pipeline.run(job_of(forest, tmp_path, period={"start": "2020-05", "months": 1}, maps={"lake": spec}))


def folder_job(folder, **settings):
    job = {"region": {"bbox": [0, 0, 1, 1]}, "period": {"start": "2020-01"}, "output": "out"}
    return write_job(folder, job | {"metatrain": TINY | {"width": 2, "iterations": 2} | settings})


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["maml", "first-order", "protonet"])
def test_two_workers_train_as_one_on_a_folder_by_class(tmp_path, algorithm):
    for number, pixels in enumerate(np.random.default_rng(0).uniform(0, 3000, (12, 2, 20, 20))):
        write_chip(tmp_path / f"chips/{number % 3}/{number}.tif", pixels, ["B04", "B08"])
    settings = {"chips": str(tmp_path / "chips"), "algorithm": algorithm}
    one, two = (
        MeteorWeights.load(
            pipeline.metatrain(folder_job(tmp_path / str(count), workers=count, **settings)).stages["metatrain"][
                "network"
            ]
        )
        for count in (1, 2)
    )
    start, key = MeteorWeights.untrained(0, ["B04", "B08"], 2), "layer2.0.conv1.weight"
    assert (one.bands, one.algorithm) == (("B04", "B08"), algorithm)
    assert abs(one.arrays[key] - two.arrays[key]).mean() < 0.02 * abs(one.arrays[key] - start.arrays[key]).mean()


@pytest.mark.slow
def test_sen12ms_scenes_are_regions_and_its_classes_are_merged(tmp_path):
    cover = np.zeros((4, 32, 32))
    cover[0] = np.kron([[1, 5], [12, 14]], np.ones((16, 16)))
    for scene in (1, 2, 3):
        for sensor, pixels in (("s1", np.full((2, 32, 32), -12)), ("s2", np.full((13, 32, 32), 900)), ("lc", cover)):
            write_chip(
                tmp_path / f"chips/ROIs1158_spring/{sensor}_{scene}/ROIs1158_spring_{sensor}_{scene}_p30.tif", pixels
            )
    result = pipeline.metatrain(folder_job(tmp_path, chips="chips")).stages["metatrain"]
    assert result["chips"] == {"forest": 6, "cropland": 6}
    assert len(MeteorWeights.load(result["network"]).bands) == 15
