"""`parcels` and `review`, on synthetic landscapes with some false declarations."""

import json
import tracemalloc

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from prestomap import pipeline
from prestomap.models.series import CHANNELS
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from tests.support.jobs import COLLECTIONS, Farm, class_names, cli, write_job
from tests.support.parcels import falsified, parcels_of

pytestmark = pytest.mark.usefixtures("no_ray")

FORMULA = "=1+1<b>"


def declare(farm, folder, seed, months=5, **keys):
    """A job whose head learns from all the declarations, of which one in twenty is false."""
    parcels = parcels_of(farm.land)
    parcels["cover"] = parcels["cover"].replace("maize", FORMULA)
    parcels["declared"] = falsified(parcels["cover"], 0.05, seed)
    parcels.to_file(folder / "declared.gpkg")
    cover = farm.map("declared", labels="declared.gpkg", head="forest", features="series") | keys
    job = farm.job(folder, period={"start": "2023-04", "months": months}, maps={"cover": cover}, grid={"tile": 128})
    pipeline.run(job)
    return job


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    return Farm.write(tmp_path_factory.mktemp("estate"), Landscape((120, 160)), labels=10)


@pytest.fixture(scope="module")
def job(estate, tmp_path_factory):
    return declare(estate, tmp_path_factory.mktemp("declared"), seed=0)


def shares_flagged(table):
    is_false = table["declared"] != table["cover"]
    is_flagged = table["mismatch"].fillna(False).astype(bool)
    return is_flagged[is_false].mean(), is_flagged[~is_false].mean()


def test_false_declarations_that_the_map_confirms_are_flagged_and_come_first(job):
    target = job.parent / "checked.gpkg"
    arguments = ["--parcels", job.parent / "declared.gpkg", "--declared", "declared", "--to", target, "--json"]
    summary = json.loads(cli("parcels", job, *arguments).stdout)
    table = gpd.read_file(target)
    false = table[table["declared"] != table["cover"]]
    middles = false.representative_point()
    mapped = pipeline.open_maps(job).cover.sel(x=middles.x.to_xarray(), y=middles.y.to_xarray(), method="nearest")
    assert (class_names(mapped) == false["declared"]).mean() > 0.8

    of_false, of_true = shares_flagged(table)
    assert of_false >= 0.7
    assert of_true <= 0.08
    assert table["mismatch"][: summary["mismatches"]].all()
    assert table["doubt"][: summary["mismatches"]].is_monotonic_decreasing
    assert table["held_out"].all()
    original = gpd.read_file(job.parent / "declared.gpkg")
    assert table.sort_values("parcel", ignore_index=True)[original.columns].equals(original)


def test_review_ranks_the_false_labels_first_and_the_report_draws_them(job):
    summary = json.loads(cli("review", job, "--to", job.parent / "review.gpkg", "--json").stdout)
    table = gpd.read_file(job.parent / "review.gpkg")
    of_false, of_true = shares_flagged(table)
    assert of_false >= 0.7
    assert of_true <= 0.15
    assert (table["label"] == table["declared"]).all()
    assert sorted(table["row"]) == list(range(1, summary["labels"] + 1))
    page = (job.parent / "out/report.html").read_text()
    assert f"disputes {summary['mismatches']} of {summary['statuses']['ok']} labels" in page
    assert page.count("but looks like") == min(8, summary["mismatches"])
    assert "How early it can be told" in page
    assert FORMULA not in page


@pytest.fixture(scope="module")
def untaught(farm, tmp_path_factory):
    """Its labels are a table, and lie far away."""
    folder = tmp_path_factory.mktemp("untaught")
    series = pipeline.extract(farm.job(folder, grid={"tile": 32}), farm.folder / "points.csv")
    series.assign(lon=series.lon + 1).to_parquet(folder / "far.parquet")
    maps = {name: farm.map(name, labels=None, series="far.parquet", features="series") for name in ("cover", "biomass")}
    pipeline.run(job := farm.job(folder, maps=maps, grid={"tile": 32}))
    return job


def box(farm, west, north, columns, rows):
    left, top = farm.land.transform * (west, north)
    return shapely.box(left, top - 10 * rows, left + 10 * columns, top)


def checked(job, folder, shapes, name="cover", file="parcels.gpkg", **columns):
    gpd.GeoDataFrame(columns, geometry=shapes, crs=32631).to_file(folder / file)
    return pipeline.parcels(job, name, parcels=folder / file, declared="crop" if "crop" in columns else None).table


def test_edge_pixels_count_for_a_tenth_also_where_parcels_overlap(farm, untaught, tmp_path):
    shapes = [box(farm, 10, 12, 6, 5), box(farm, 12, 14, 6, 5)]
    weights = np.pad(np.ones((3, 4)), 1, constant_values=0.1)
    maps = pipeline.open_maps(untaught).load()
    classes = checked(untaught, tmp_path, shapes)
    values = checked(untaught, tmp_path, shapes, "biomass")
    for row, (west, north) in enumerate([(10, 12), (12, 14)]):
        window = maps.isel(x=slice(west, west + 6), y=slice(north, north + 5))
        probability = window.cover_probability.sel(cover_class=classes["class"].iloc[row])
        assert classes["confidence"].iloc[row] == pytest.approx(np.average(probability, weights=weights), abs=1e-4)
        assert values["value"].iloc[row] == pytest.approx(np.average(window.biomass, weights=weights), rel=1e-5)
    assert classes[["pixels", "inner_pixels", "held_out"]].to_numpy().tolist() == [[30, 12, False]] * 2


def test_parcels_that_cannot_be_judged_say_why_and_are_not_flagged(farm, untaught, tmp_path, caplog):
    whole = box(farm, 10, 10, 8, 8)
    left, bottom, right, top = whole.bounds
    cases = {
        "ok": (shapely.Polygon([(left, bottom), (right, top), (right, bottom), (left, top)]), " WHEAT"),
        "too small": (box(farm, 10.6, 10.6, 0.3, 0.3), "wheat"),
        "outside": (box(farm, 100, 10, 8, 8), "wheat"),
        "mostly outside": (box(farm, 67, 10, 20, 8), "wheat"),
        "no polygon": (None, "wheat"),
        "not declared": (whole, None),
        "unknown class": (whole, "quinoa"),
    }
    shapes, crops = zip(*cases.values(), strict=True)
    table = checked(untaught, tmp_path, list(shapes), crop=crops, expected=list(cases))
    assert list(table["status"]) == list(table["expected"])
    assert list(table["mismatch"].notna()) == list(table["status"] == "ok")
    assert "`crop` is `quinoa` in 1 parcels, from feature 7 on" in caplog.text


def test_a_parcel_that_clouds_always_hide_says_so(farm, tmp_path):
    cloudy = {"sources": farm.sources("s2"), "period": {"start": "2023-06", "months": 1}}
    cloudy["sources"]["s2"] |= {"exclude": ["S2_20230605", "S2_20230615"]}
    pipeline.run(job := farm.job(tmp_path, maps={"cover": farm.map(features="series")}, **cloudy))
    corners = [(west, north) for west in range(0, 66, 5) for north in range(0, 41, 5)]
    table = checked(job, tmp_path, [box(farm, *corner, 5, 5) for corner in corners])
    is_clear = pipeline.open_cube(job).B04[0].notnull().values
    expected = [is_clear[north : north + 5, west : west + 5].mean() < 0.5 for west, north in corners]
    assert 0 < sum(expected) < len(expected)
    assert list(table["status"] == "cloudy") == expected


def test_bad_parcels_are_refused_by_name_and_no_file_of_the_users_is_replaced(farm, untaught, tmp_path):
    def refusal(file, *arguments, to="new.gpkg"):
        result = cli(
            "parcels", untaught, "--map", "cover", "--parcels", tmp_path / file, "--to", tmp_path / to, *arguments
        )
        return result.stderr if result.exit_code == 2 else ""

    parcels = gpd.GeoDataFrame({"crop": ["quinoa"]}, geometry=[box(farm, 10, 10, 8, 8)], crs=32631)
    parcels.to_file(tmp_path / "bare.shp")
    (tmp_path / "bare.prj").unlink()
    parcels.to_crs(4326).transform(np.fliplr).to_file(tmp_path / "swapped.gpkg")
    parcels.centroid.to_file(tmp_path / "points.gpkg")
    assert "feature 1" in refusal("bare.shp")
    assert "lon and lat are swapped" in refusal("swapped.gpkg")
    assert "has no polygons" in refusal("points.gpkg")
    assert "no `crop` is a class of the map" in refusal("bare.shp", "--crs", "EPSG:32631", "--declared", "crop")
    assert "exists already" in refusal("bare.shp", to="points.gpkg")
    assert "one of .gpkg" in refusal("bare.shp", to="new.docx")
    for _ in range(2):
        assert refusal("bare.shp", "--crs", "EPSG:32631") == ""
    assert gpd.read_file(tmp_path / "new.gpkg").crs == 32631


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".parquet", ".csv"])
def test_the_users_columns_come_back_whatever_their_names_and_text(farm, untaught, tmp_path, suffix):
    columns = {"Class": [FORMULA, "é"], "fid": ["a", "a"], "geom": [1, 2]}
    gpd.GeoDataFrame(columns, geometry=[box(farm, 10, 10, 8, 8)] * 2, crs=32631).to_parquet(tmp_path / "in.parquet")
    target = tmp_path / f"out{suffix}"
    pipeline.parcels(untaught, "cover", parcels=tmp_path / "in.parquet", to=target)
    table = {".csv": pd.read_csv, ".parquet": gpd.read_parquet}.get(suffix, gpd.read_file)(target)
    assert list(table["Class_original"]) == ["'" * (suffix == ".csv") + FORMULA, "é"]
    assert (list(table["fid"]), list(table["geom"]), list(table["pixels"])) == (["a", "a"], [1, 2], [64, 64])


@pytest.mark.parametrize(("suffix", "id_column"), [(".gpkg", "fid"), (".geojson", "id")])
def test_ids_whole_numbers_and_lists_come_back_as_they_were(farm, untaught, tmp_path, suffix, id_column):
    codes = pd.array([2**60 + 1, None], "Int64")
    columns = {id_column: [1000, 1010], "code": codes, "tags": ['["a", "b"]', '["c"]']}
    parcels = gpd.GeoDataFrame(columns, geometry=[box(farm, 10, 10, 8, 8)] * 2, crs=32631).to_crs(4326)
    parcels.to_file(tmp_path / f"in{suffix}", **{"ID_FIELD": "id"} if suffix == ".geojson" else {})
    pipeline.parcels(untaught, "cover", parcels=tmp_path / f"in{suffix}", to=tmp_path / "out.geojson")
    rows = [feature["properties"] for feature in json.loads((tmp_path / "out.geojson").read_text())["features"]]
    assert [(row[id_column], row["code"], row["tags"]) for row in rows] == [
        (1000, 2**60 + 1, ["a", "b"]),
        (1010, None, ["c"]),
    ]


@pytest.mark.slow
def test_series_that_were_extracted_from_polygons_are_reviewed_by_polygon(estate, job, tmp_path):
    pipeline.extract(job, job.parent / "declared.gpkg").to_parquet(tmp_path / "series.parquet")
    cover = estate.map("declared", labels=None, series="series.parquet", head="forest", features="series")
    pipeline.fit(of_series := estate.job(tmp_path, period={"start": "2023-04", "months": 5}, maps={"cover": cover}))
    by_parcel = [pipeline.review(each).table.set_index("parcel")["doubt"].sort_index() for each in (job, of_series)]
    pd.testing.assert_series_equal(*by_parcel)


@pytest.mark.slow
def test_of_two_thousand_parcels_nine_tenths_of_the_false_are_flagged_and_a_twentieth_of_the_rest_at_most(tmp_path):
    farm = Farm.write(tmp_path, Landscape((820, 820), seed=7), months=6, labels=10)
    job = declare(farm, tmp_path, seed=7, months=6, head="auto")
    table = pipeline.parcels(job, parcels=tmp_path / "declared.gpkg", declared="declared").table
    of_false, of_true = shares_flagged(table)
    print(len(table), of_false, of_true, table["status"].value_counts().to_dict())
    assert len(table) >= 2000
    assert of_false >= 0.9
    assert of_true <= 0.05


@pytest.mark.slow
def test_the_memory_of_parcels_grows_no_faster_than_their_number(farm, untaught, tmp_path):
    peaks = []
    for count in (10_000, 100_000):
        west, north = np.random.default_rng(0).uniform(0, 40, (2, count))
        left, top = farm.land.transform * (west, north)
        gpd.GeoSeries(shapely.box(left, top - 50, left + 50, top), crs=32631).to_file(tmp_path / "many.gpkg")
        tracemalloc.start()
        assert pipeline.parcels(untaught, "cover", parcels=tmp_path / "many.gpkg").statuses == {"ok": count}
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 10 * peaks[0]


def review_of_real_series(data, name, folder, seed):
    """With one label in twenty swapped, among the classes that have at least fifteen."""
    arrays = np.load(data / f"series/{name}.npz")
    labels = pd.Series(arrays["label"].astype(str))
    is_common = (labels.groupby(labels).transform("size") >= 15).to_numpy()
    table = pd.DataFrame(arrays["latlon"][is_common], columns=["lat", "lon"]).assign(cover=labels[is_common].to_numpy())
    table["declared"] = falsified(table["cover"], 0.05, seed)
    months = pd.date_range(f"2018-{np.ravel(arrays['months'])[0]}", periods=12, freq="MS")
    bands = {
        f"{band}_{month:%Y-%m}": arrays["values"][is_common, step, channel]
        for channel, band in enumerate(CHANNELS)
        for step, month in enumerate(months)
    }
    folder.mkdir(exist_ok=True)
    table.join(pd.DataFrame(bands)).to_parquet(folder / "series.parquet")
    location = str(data / "flanders-2019/catalog/catalog.json")
    job = {
        "region": {"bbox": [4.0584, 50.7430, 4.0677, 50.7489]},
        "period": {"start": f"{months[0]:%Y-%m}", "months": 12},
        "sources": {kind: {"catalog": location, "collection": name} for kind, name in COLLECTIONS.items()},
        "maps": {"cover": {"task": "classification", "series": "series.parquet", "column": "declared"}},
        "output": "out",
    }
    pipeline.fit(job := write_job(folder, job))
    return pipeline.review(job).table


@pytest.mark.slow
@pytest.mark.parametrize("name", ["france_2023", "rondonia_2019"])
def test_review_finds_most_swapped_labels_among_real_series(data, tmp_path, name):
    of_false, of_true = shares_flagged(review_of_real_series(data, name, tmp_path, seed=0))
    print(name, of_false, of_true)
    assert of_false > 0.7
    assert of_true < of_false / 3
