"""The real run: real scenes, real declarations, the published weights."""

import json
import shutil
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr

from tests.support.jobs import COLLECTIONS, class_names, cli, read, write_job

X, Y = 574685 + 10 * np.arange(64), 5622435 - 10 * np.arange(64)
BBOX = [4.0584, 50.7430, 4.0677, 50.7489]
MONTHS = np.arange("2018-11", "2019-11", dtype="datetime64[M]")


@pytest.fixture(scope="module")
def source(data):
    return data / "flanders-2019"


@pytest.fixture(scope="module")
def output(source, tmp_path_factory, no_ray):
    labels = str(source / "points.csv")
    job = {
        "region": {"bbox": BBOX},
        "period": {"start": "2018-11", "months": 12},
        "sources": {
            kind: {"catalog": str(source / "catalog/catalog.json"), "collection": name}
            for kind, name in COLLECTIONS.items()
        },
        "maps": {
            "crop": {"task": "classification", "labels": labels, "column": "crop"},
            "ndvi": {"task": "regression", "labels": labels, "column": "july_ndvi"},
        },
        "embeddings": True,
        "output": "out",
    }
    result = cli("run", path := write_job(tmp_path_factory.mktemp("flanders"), job), "--json")
    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout)["complete"]
    return path.parent / "out"


def medians(source, collection, convert):
    """(month, y, x) from the files alone. `convert` is given a function that reads one of an item's assets."""
    passes = defaultdict(list)
    for path in (source / "catalog" / collection).rglob("*.json"):
        if (item := json.loads(path.read_text()))["type"] == "Feature":

            def asset(key, path=path, item=item):
                with rasterio.open(path.parent / item["assets"][key]["href"]) as file:
                    return file.read(1).repeat(64 // file.height, 0).repeat(64 // file.width, 1).astype(float)

            passes[item["properties"]["datetime"][:7]].append(convert(asset))
    with warnings.catch_warnings(action="ignore"):
        return np.array([np.nanmedian(passes[str(month)] or np.full((1, 64, 64), np.nan), axis=0) for month in MONTHS])


def reflectance(source, band):
    def convert(asset):
        clear = ~np.isin(asset("SCL"), [0, 1, 3, 8, 9, 10]) & (asset(band) > 0)
        is_artefact = (asset(band) == 1) & ~np.isin(asset("SCL"), [2, 4, 6] if band == "B02" else [2, 6])
        return np.where(clear & ~is_artefact, asset(band) / 10_000, np.nan)

    return medians(source, "sentinel-2-l2a", convert)


def test_the_cube_equals_medians_of_the_scenes(source, output):
    cube = read(output / "cube.zarr").sel(x=X, y=Y)
    assert (cube.time.values == MONTHS).all()
    for band in ("B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12"):
        np.testing.assert_allclose(cube[band], reflectance(source, band), atol=0.51e-4, rtol=0)
    for name in ("vv", "vh"):
        expected = medians(source, "sentinel-1-rtc", lambda asset, name=name: 10 * np.log10(asset(name)))
        np.testing.assert_allclose(cube[name.upper()], expected, atol=0.0051, rtol=0)


def test_the_weather_is_the_monthly_mean_in_kelvin_and_metres(source, output):
    daily = xr.open_zarr(next(source.rglob("*.zarr"))).sel(time=slice("2018-11", "2019-10"))
    monthly = {each.attrs["units"][0]: each[:, 1, 1].resample(time="MS").mean() for each in daily.data_vars.values()}
    weather = read(output / "cube.zarr", "utm31n/weather").isel(latitude=1, longitude=1)
    np.testing.assert_allclose(weather.temperature_2m, monthly["K"], rtol=1e-5)
    np.testing.assert_allclose(weather.total_precipitation, monthly["m"] / 1000, rtol=1e-5)


def agreement(source, output):
    with rasterio.open(source / "crops.tif") as file:
        names = json.loads((source / "crops.json").read_text())
        truth = np.vectorize(lambda code: names[str(code)])(file.read(1))
    share = (class_names(read(output / "maps.zarr").crop.sel(x=X, y=Y)) == truth).mean()
    print(f"agreement {share:.3f}")
    return share


def test_the_crop_map_agrees_with_the_declarations(source, output):
    assert agreement(source, output) >= 0.85


def test_the_ndvi_map_explains_julys_ndvi(source, output):
    red, nir = (reflectance(source, band)[8] for band in ("B04", "B08"))
    truth, mapped = (nir - red) / (nir + red), read(output / "maps.zarr").ndvi.sel(x=X, y=Y).values
    r2 = 1 - np.nanmean((mapped - truth) ** 2) / np.nanvar(truth)
    print(f"R2 {r2:.3f}")
    assert np.isfinite(mapped).all()
    assert r2 >= 0.8


def two_years_later(catalog, last_month):
    """Add the scenes and weather from November 2018 to a month of 2019 again, as if a new season had got that far."""
    for collection in (catalog / COLLECTIONS["s2"], catalog / COLLECTIONS["s1"]):
        listing = json.loads((collection / "collection.json").read_text())
        for path in list(collection.glob("*/item.json")):
            item = json.loads(path.read_text())
            time = item["properties"].pop("datetime")
            if "2018-11" <= time[:7] <= last_month:
                item["properties"] |= {"datetime": f"{int(time[:4]) + 2}{time[4:]}", "s2:datastrip_id": None}
                path.with_name("again.json").write_text(json.dumps(item | {"id": f"{item['id']}_again"}))
                listing["links"].append({"rel": "item", "href": f"{path.parent.name}/again.json"})
        (collection / "collection.json").write_text(json.dumps(listing))
    daily = xr.open_zarr(next(catalog.rglob("*.zarr"))).drop_encoding().load()
    again = daily.sel(time=slice("2018-11", last_month))
    again["time"] = again.time.to_index() + pd.DateOffset(years=2)
    xr.concat([daily, again], "time").to_zarr(catalog / "weather.zarr", zarr_format=2)


@pytest.mark.slow
def test_a_season_of_which_seven_months_have_come_is_mapped_from_last_years_labels(source, tmp_path, no_ray):
    shutil.copytree(source / "catalog", catalog := tmp_path / "catalog", copy_function=shutil.copyfile)
    for folder in (catalog, *catalog.rglob("*/")):
        folder.chmod(0o755)
    two_years_later(catalog, "2019-05")
    sources = {kind: {"catalog": "catalog/catalog.json", "collection": name} for kind, name in COLLECTIONS.items()}
    job = {
        "region": {"bbox": BBOX},
        "period": {"start": "2020-11", "months": 12},
        "label_period": {"start": "2018-11", "months": 12},
        "sources": sources | {"weather": {"zarr": "catalog/weather.zarr"}},
        "maps": {"crop": {"task": "classification", "labels": str(source / "points.csv"), "column": "crop"}},
        "output": "out",
    }
    result = cli("run", write_job(tmp_path, job))
    assert "labels of November 2018 to October 2019" in result.stdout
    assert agreement(source, tmp_path / "out") >= 0.82
