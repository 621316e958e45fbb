"""Labels outside the region, in several files, and as ready-made series. The scenes are synthetic but for Flanders'."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.models import read_card
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import NAMES, Landscape
from prestomap.stac.months import Month
from tests.support.jobs import COLLECTIONS, class_names, cli, write_job
from tests.support.parcels import parcels_of
from tests.support.provider import provider

pytestmark = pytest.mark.usefixtures("no_ray")

WEST_PIXELS = 24


@pytest.fixture(scope="module")
def files(farm, tmp_path_factory):
    """The farm's west as a region, and labels of its east."""
    folder = tmp_path_factory.mktemp("halves")
    left, top = farm.land.transform.c, farm.land.transform.f
    divide = left + 10 * WEST_PIXELS
    gpd.GeoSeries([shapely.box(left, top - 450, divide, top)], crs=32631).to_file(folder / "west.gpkg")
    points = pd.read_csv(farm.folder / "points.csv")
    is_east = gpd.points_from_xy(points.lon, points.lat, crs=4326).to_crs(32631).x > divide
    points[is_east].to_csv(folder / "east.csv", index=False)
    parcels_of(farm.land).to_file(folder / "fields.gpkg")
    return folder


def west_job(farm, files, folder, **keys):
    cover = farm.map(labels=str(files / "east.csv")) | keys
    return farm.job(folder, region={"file": str(files / "west.gpkg")}, maps={"cover": cover})


def probabilities(job):
    return pipeline.open_maps(job).cover_probability.load()


@pytest.fixture(scope="module")
def from_the_east(farm, files, tmp_path_factory):
    job = west_job(farm, files, tmp_path_factory.mktemp("west"))
    return job, pipeline.run(job)


def test_labels_outside_the_region_teach_what_they_would_within_it(farm, files, from_the_east, tmp_path):
    job, result = from_the_east
    masked = farm.job(
        tmp_path, maps={"cover": farm.map(labels=str(files / "east.csv"))}, mask={"file": str(files / "west.gpkg")}
    )
    pipeline.run(masked)
    whole = probabilities(masked)
    np.testing.assert_allclose(whole[..., :WEST_PIXELS], probabilities(job), atol=2e-4)
    assert whole[..., WEST_PIXELS:].isnull().all()
    assert result.stages["plan"]["labelled_pixels_outside"] == len(pd.read_csv(files / "east.csv"))
    assert pipeline.status(job).complete
    assert not pipeline.run(job).stages["fit"]["cover"]["refitted"]


def test_only_the_tiles_under_far_labels_are_searched_and_those_without_scenes_are_named(farm, tmp_path):
    points = pd.read_csv(farm.folder / "points.csv")
    pd.concat([points, points[:3].assign(lon=-60.2, lat=[-10.1, -10.101, -10.102])]).to_csv(tmp_path / "two.csv")
    with provider(farm, tmp_path) as fake:
        cover = farm.map(labels="two.csv", features="series")
        result = pipeline.fit(
            farm.job(tmp_path, sources={"weather": None}, maps={"cover": cover}, network=fake.network)
        )
    boxes = np.array([request.body["bbox"] for request in fake.requests if request.path.endswith("/search")])
    assert set(boxes[:, 0] // 10) == {-7, 0}
    assert (boxes[:, 2:] - boxes[:, :2]).max() < 0.2
    assert result.stages["fit"]["cover"]["pixels"] == len(points)
    assert any("3 labelled pixels have no observation" in warning for warning in result.warnings)


def test_outside_labels_can_be_ignored(farm, files, tmp_path):
    job = west_job(farm, files, tmp_path, labels=str(farm.folder / "points.csv"), outside_labels="ignore")
    plan = pipeline.plan(job).stages["plan"]
    inside = len(pd.read_csv(farm.folder / "points.csv")) - len(pd.read_csv(files / "east.csv"))
    assert (plan["labelled_pixels"], plan["labelled_pixels_outside"]) == ({"cover": inside}, 0)


@pytest.mark.parametrize("labels", ["points.csv", "east.csv"])
def test_swapped_axes_are_named_whether_or_not_the_labels_would_be_in_the_region(farm, files, tmp_path, labels):
    table = pd.read_csv((farm.folder if labels == "points.csv" else files) / labels)
    table.rename(columns={"lon": "lat", "lat": "lon"}).to_csv(tmp_path / "swapped.csv")
    result = cli("plan", west_job(farm, files, tmp_path, labels="swapped.csv"))
    assert (result.exit_code, "if lon and lat are swapped" in result.stderr) == (2, True)


def test_labels_of_another_place_and_year_are_learnt_on_that_years_scenes(farm, tmp_path):
    """Its catalogue has nothing of the mapped year there."""
    far = Landscape((45, 70), epsg=32632, left=500_000, top=5_404_130, seed=1)
    catalog.write_catalog(tmp_path / "far", far, Month(2021, 5).onwards(3), radar_passes=1)
    catalog.write_labels(tmp_path / "far.csv", far, catalog.label_pixels(far, 300))
    links = [
        {"rel": "child", "href": str(folder / "sentinel-2-l2a/collection.json")}
        for folder in (farm.folder / "catalog", tmp_path / "far")
    ]
    (tmp_path / "both.json").write_text(json.dumps({"type": "Catalog", "id": "both", "links": links}))
    sources = farm.sources("s2") | {"s2": {"catalog": "both.json", "collection": "sentinel-2-l2a"}}
    cover = farm.map(labels={"file": "far.csv", "label_period": {"start": "2021-05", "months": 3}}, features="series")
    pipeline.run(job := farm.job(tmp_path, sources=sources, maps={"cover": cover}))
    truth = np.array(NAMES)[farm.land.cover]
    assert (class_names(pipeline.open_maps(job).cover) == truth).mean() > 1.5 * np.bincount(
        farm.land.cover.ravel()
    ).max() / truth.size


def test_several_files_teach_as_one_whatever_their_columns_and_spellings(farm, files, from_the_east, tmp_path):
    table = pd.read_csv(files / "east.csv")
    table[::2].to_csv(tmp_path / "one.csv")
    other = table[1::2].assign(crop=table.cover.str.upper()).drop(columns="cover")
    gpd.GeoDataFrame(other[["crop"]], geometry=gpd.points_from_xy(other.lon, other.lat, crs=4326)).to_crs(3035).to_file(
        tmp_path / "other.gpkg"
    )
    job = west_job(farm, files, tmp_path, labels=["one.csv", {"file": "other.gpkg", "column": "crop"}])
    pipeline.run(job)
    np.testing.assert_array_equal(probabilities(job), probabilities(from_the_east[0]))


def test_a_group_column_keeps_its_rows_in_one_block(farm, tmp_path):
    points = pd.read_csv(farm.folder / "points.csv")
    points.assign(farm=np.arange(len(points)) % 4).to_csv(tmp_path / "farms.csv")
    cover = farm.map(labels="farms.csv", group_column="farm", features="series")
    fit = pipeline.fit(farm.job(tmp_path, maps={"cover": cover})).stages["fit"]["cover"]
    assert fit["fields"] == 4
    assert "accuracy needs 10" in fit["accuracy"]["statement"]


@pytest.mark.slow
def test_a_mask_keeps_the_polygons_of_some_classes_and_an_edit_makes_only_its_tiles_again(farm, files, tmp_path):
    fields = gpd.read_file(files / "fields.gpkg")
    fields.to_file(tmp_path / "mask.gpkg")
    mask = {"file": "mask.gpkg", "column": "cover", "classes": ["Wheat", "maize"]}
    job = farm.job(tmp_path, maps={"cover": farm.map(features="series")}, mask=mask, grid={"tile": 16})
    made = pipeline.run(job).stages["map"]["made"]
    cover = pipeline.open_maps(job).cover
    kept = fields[fields.cover.isin(["wheat", "maize"])]
    x, y = np.meshgrid(cover.x, cover.y)
    is_mapped = cover.notnull().values
    assert not (is_mapped & ~shapely.intersects_xy(kept.union_all().buffer(0.1), x, y)).any()
    assert is_mapped[shapely.contains_xy(kept.union_all().buffer(-0.1), x, y)].all()

    fields.drop(kept.area.idxmin()).to_file(tmp_path / "mask.gpkg")
    assert not pipeline.status(job).complete
    assert pipeline.run(job).stages["map"]["made"] < made / 2


@pytest.mark.parametrize("labels", ["east.csv", pytest.param("fields.gpkg", marks=pytest.mark.slow)])
def test_series_from_extract_give_the_same_map_as_their_labels(farm, files, tmp_path, labels):
    of_labels = west_job(farm, files, tmp_path / "labels", labels=str(files / labels))
    table = pipeline.extract(of_labels, files / labels)
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "series.parquet")
    of_series = west_job(farm, files, tmp_path / "series", labels=None, series=str(tmp_path / "series.parquet"))
    for job in (of_labels, of_series):
        pipeline.run(job)
    xr.testing.assert_equal(probabilities(of_series), probabilities(of_labels))
    assert not (tmp_path / "series/out/labels/outside").exists()


def test_extract_gives_the_cubes_values_and_the_files_columns(farm, from_the_east):
    job, _ = from_the_east
    cube = pipeline.open_cube(job).isel(x=5, y=7).load()
    places = gpd.GeoDataFrame({"name": ["=a"], "B04": [3]}, geometry=[shapely.Point(cube.x, cube.y)], crs=32631)
    table = pipeline.extract(job, places)
    assert (list(table["name"]), list(table["B04_original"])) == (["=a"] * 3, [3] * 3)
    assert list(table["timestamp"]) == list(cube.time.values)
    for band in ("B04", "VH", "temperature_2m", "slope"):
        np.testing.assert_allclose(table[band], np.broadcast_to(cube[band], 3), rtol=1e-6)
    assert pipeline.status(job).complete


def test_series_beside_labels_add_to_them(farm, files, from_the_east, tmp_path):
    table = pd.read_csv(files / "east.csv")
    table[:40].to_csv(tmp_path / "some.csv", index=False)
    pipeline.extract(from_the_east[0], table[30:]).to_parquet(tmp_path / "rest.parquet")
    pipeline.run(job := west_job(farm, files, tmp_path, labels="some.csv", series="rest.parquet"))
    np.testing.assert_array_equal(probabilities(job), probabilities(from_the_east[0]))


def flanders_job(data, folder, bbox, **keys):
    location = str(data / "flanders-2019/catalog/catalog.json")
    job = {
        "region": {"bbox": bbox},
        "period": {"start": "2018-11", "months": 12},
        "sources": {kind: {"catalog": location, "collection": name} for kind, name in COLLECTIONS.items()},
        "maps": {"crop": {"task": "classification"} | keys},
        "output": "out",
    }
    return write_job(folder, job)


FLANDERS_WEST = [4.0584, 50.7430, 4.0630, 50.7489]


@pytest.mark.slow
def test_in_flanders_labels_from_the_east_map_the_west(data, tmp_path):
    points = pd.read_csv(data / "flanders-2019/points.csv")
    east = points[points.lon > FLANDERS_WEST[2] + 0.0002]
    east.to_csv(tmp_path / "east.csv", index=False)
    job = flanders_job(data, tmp_path, FLANDERS_WEST, labels="east.csv", column="crop")
    pipeline.run(job)
    west = points[(points.lon < FLANDERS_WEST[2] - 0.0002) & points.crop.isin(east.crop)]
    places = gpd.points_from_xy(west.lon, west.lat, crs=4326).to_crs(32631)
    mapped = pipeline.open_maps(job).crop.sel(x=xr.DataArray(places.x), y=xr.DataArray(places.y), method="nearest")
    accuracy = (class_names(mapped) == west.crop).mean()
    print(f"{accuracy:.3f} of {len(west)}; the commonest class has {west.crop.value_counts(normalize=True).max():.3f}")
    assert accuracy > west.crop.value_counts(normalize=True).max()

    pipeline.extract(job, tmp_path / "east.csv").to_parquet(tmp_path / "east.parquet")
    of_series = flanders_job(data, tmp_path / "series", FLANDERS_WEST, series="../east.parquet", column="crop")
    pipeline.run(of_series)
    xr.testing.assert_equal(pipeline.open_maps(of_series).crop, pipeline.open_maps(job).crop)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "column", "start", "lacks"),
    [
        ("corsica_2022_long.geoparquet", "ewoc_code", "2021-11", "B8A"),
        ("east_africa_2017_wide.parquet", "label_full", "2016-11", "s1"),
    ],
)
def test_worldcereals_files_teach_a_map_as_they_are(data, tmp_path, file, column, start, lacks):
    job = flanders_job(data, tmp_path, FLANDERS_WEST, series=str(data / "worldcereal" / file), column=column)
    assert cli("run", job).exit_code == 0
    card = read_card(next(tmp_path.glob("out/heads/*/crop.safetensors")).read_bytes(), "")
    assert (card.labels.starts, card.radar_directions) == ((start,), ())
    assert card.labels.pixels > 400
    assert lacks in card.gaps.labels_lack
    assert pipeline.open_maps(job).crop.notnull().mean() > 0.9
