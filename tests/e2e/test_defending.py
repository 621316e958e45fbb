"""Uncertainty layers, `assess`, the report and `export`, on a map whose truth is known."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pystac
import pytest
import rasterio
import shapely
import xarray as xr
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import pdist

from prestomap import pipeline
from prestomap.models import tensor_file
from prestomap.models.presto.config import EncoderConfig
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import NAMES, Landscape
from prestomap.pipeline.results.exporting import tiles
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.stac.raster import transformer
from tests.e2e.stac_schemas import validate_export
from tests.support.browser import LAPTOP, PHONE, opened
from tests.support.jobs import Farm, class_names, cli, read

pytestmark = pytest.mark.usefixtures("no_ray")

RENAMED = {"wheat": "<script>alert(1)</script>", "maize": "=1+1", "grass": "牧草地"}
TRUE_NAMES = np.array([RENAMED.get(name, name) for name in NAMES])
# On the central meridian a metre of the grid is 1 / 0.9996 m of the ground.
PIXEL_HECTARES = 0.01 / 0.9996**2


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    """No water is labelled."""
    land = Landscape((90, 110), left=499_430, top=5_404_130)
    estate = Farm.write(tmp_path_factory.mktemp("defended"), land, labels=500, encoder=EncoderConfig())
    table = pd.read_csv(estate.folder / "points.csv")
    table[table.cover != "water"].replace(RENAMED).to_csv(estate.folder / "points.csv", index=False)
    return estate


@pytest.fixture(scope="module")
def job(estate):
    maps = {"cover": estate.map(), "cover2": estate.map(smooth=15), "biomass": estate.map("biomass")}
    pipeline.run(job := estate.job(estate.folder, maps=maps, sources=estate.sources("s2", "s1"), embeddings=True))
    return job


@pytest.fixture(scope="module")
def maps(estate, job):
    return estate.read(job.parent / "out/maps.zarr")


def cells(estate, table):
    x, y = transformer(4326, 32631).transform(table.lon, table.lat)
    return ((estate.land.transform.f - y) // 10).astype(int), ((x - estate.land.transform.c) // 10).astype(int)


def test_a_cover_without_labels_is_outside_the_area_of_applicability(estate, maps):
    water, outside = estate.land.cover == NAMES.index("water"), maps.cover_applicable.values == 0
    print(outside[water].mean(), outside[~water].mean())
    assert outside[water].mean() > 0.8
    assert outside[~water].mean() < 0.15


def test_intervals_hold_the_truth_as_often_as_they_say(estate, maps):
    held = (maps.biomass_lower <= estate.land.biomass) & (estate.land.biomass <= maps.biomass_upper)
    assert 0.85 < held.values[estate.land.cover != NAMES.index("water")].mean() < 0.96


def test_smoothing_is_that_of_the_whole_map_at_once(maps):
    blurred = gaussian_filter(maps.cover_probability.values, 1.5, mode="constant", radius=5, axes=(1, 2))
    np.testing.assert_allclose(maps.cover2_probability, blurred / blurred.sum(0), atol=5e-4)


@pytest.mark.parametrize("name", ["cover", "cover2"])
def test_the_class_follows_from_the_stored_probabilities_and_thresholds(maps, name):
    probabilities = maps[f"{name}_probability"]
    thresholds = np.array(probabilities.class_thresholds)[:, None, None]
    assert ((probabilities.values / thresholds).argmax(0) == maps[name]).mean() > 0.999
    assert (probabilities.values.argmax(0) != maps[name]).any()


def test_overviews_hold_the_mean_and_the_mode(job):
    fine, coarse = (read(job.parent / "out/maps.zarr", f"utm31n/{level}") for level in (0, 1))
    xr.testing.assert_allclose(coarse.biomass.variable, fine.biomass.coarsen(x=2, y=2).mean().variable)
    np.testing.assert_allclose(coarse.x, fine.x.coarsen(x=2).mean())
    fours = fine.cover.values.reshape(coarse.y.size, 2, -1, 2).swapaxes(1, 2).reshape(-1, 4)
    votes = (fours == coarse.cover.values.reshape(-1, 1)).sum(1)
    assert (votes == (fours[:, None] == fours[..., None]).sum(2).max(1)).all()


@pytest.fixture(scope="module")
def assessed(estate, job):
    drawn = pipeline.assess(job, "cover", size=600)
    table = pd.read_csv(drawn["sample"])
    table["cover"] = TRUE_NAMES[estate.land.cover[cells(estate, table)]]
    pd.concat([table, pd.read_csv(estate.folder / "points.csv")]).to_csv(job.parent / "reference.csv", index=False)
    result = cli("assess", job, "--map", "cover", "--reference", job.parent / "reference.csv", "--json")
    return drawn, table, json.loads(result.stdout)


def test_a_drawn_and_labelled_sample_gives_the_true_areas(estate, maps, assessed):
    drawn, table, result = assessed
    assert pd.Series(class_names(maps.cover)[cells(estate, table)]).value_counts().to_dict() == drawn["strata"]
    assert (result["points"], result["left_out"]["not of the sample"]) == (
        600,
        len(pd.read_csv(estate.folder / "points.csv")),
    )
    for name, pixels in zip(TRUE_NAMES, np.bincount(estate.land.cover.ravel()), strict=True):
        area = result["area_ha"][name]
        assert abs(area["estimate"] - pixels * PIXEL_HECTARES) <= 1.6 * area["ci95"] < 8
        assert result["mapped_ha"][name] == pytest.approx(
            (class_names(maps.cover) == name).sum() * PIXEL_HECTARES, rel=1e-5
        )


def test_a_labelled_sample_is_never_overwritten_and_training_labels_are_no_reference(estate, job, assessed):
    assert "exists already" in cli("assess", job, "--map", "cover", "--seed", 1).stderr
    assert (
        "were used in training"
        in cli("assess", job, "--map", "cover", "--reference", estate.folder / "points.csv").stderr
    )
    assert "cover, cover2, biomass" in cli("assess", job).stderr


def test_a_regression_is_assessed_too(estate, job, maps):
    catalog.write_labels(path := job.parent / "more.csv", estate.land, catalog.label_pixels(estate.land, 2000))
    result = pipeline.assess(job, "biomass", reference=path, design="simple")
    assert abs(result["mean"]["estimate"] - estate.land.biomass.mean()) < 1.5 * result["mean"]["ci95"] < 0.5
    assert "rmse" in cli("assess", job, "--map", "biomass", "--reference", path, "--design", "simple").stdout


def test_sums_by_polygon_count_each_pixel_in_each_and_keep_text_as_text(estate, job, maps):
    boxes = [
        shapely.box(499_430 + west, 5_403_530, 499_430 + east, 5_404_130) for west, east in ((0, 700), (500, 5000))
    ]
    gpd.GeoDataFrame({"Name": ["@west", "east"]}, geometry=boxes, crs=32631).to_file(path := job.parent / "zones.gpkg")
    result = pipeline.assess(job, "cover", zones=path, zone_column="name")
    for name, columns in (("@west", slice(70)), ("east", slice(50, None))):
        assert (
            result["zones"][name]["classes"]["=1+1"]["pixels"]
            == (class_names(maps.cover)[:60, columns] == "=1+1").sum()
        )
    table = pd.read_csv(result["table"])
    assert (table.Name[0], "'=1+1 (ha)" in table) == ("'@west", True)
    mean = pipeline.assess(job, "biomass", zones=path)["zones"]["1"]["mean"]
    assert mean == pytest.approx(maps.biomass.values[:60, :70].mean(), rel=1e-4)


def test_suggestions_are_doubtful_diverse_and_spread_out(estate, job, maps):
    table = pd.read_csv(path := pipeline.assess(job, "cover", suggest=20)["suggestions"])
    assert "no random sample" in cli("assess", job, "--map", "cover", "--reference", path).stderr
    confidence, where = maps.cover_probability.max("cover_class").values, cells(estate, table)
    assert confidence[where].mean() < confidence.mean() - 0.15
    assert pdist(np.transpose(where)).min() > 5
    assert len(set(estate.land.cover[where])) >= 5
    assert NAMES.index("water") in estate.land.cover[where]


@pytest.fixture(scope="module")
def report(job, assessed):
    pipeline.report(job)
    return Path(shutil.copy(job.parent / "out/report.html", job.parent))


def test_the_report_works_offline_shows_the_map_and_keeps_text_as_text(estate, report, maps, assessed):
    with opened(report) as page:
        legend = {
            row.inner_text(): row.locator(".swatch").evaluate("swatch => swatch.style.background")
            for row in page.locator("#legend > div").all()
        }
        picture = Image.open(io.BytesIO(base64.b64decode(page.get_attribute(".shown", "src").partition(",")[2])))
        shown = np.apply_along_axis(
            lambda pixel: np.array("rgb({}, {}, {})".format(*pixel), object), 2, np.array(picture.convert("RGBA"))
        )
        assert (shown == np.vectorize(legend.get, [object])(class_names(maps.cover))).all()
        assert set(RENAMED.values()) <= legend.keys()
        assert f"{assessed[2]['area_ha']['=1+1']['estimate']:.1f} ±" in page.inner_text("body")
        assert str(estate.folder) not in page.content()

        width = page.locator(".shown").bounding_box()["width"]
        page.hover("#map")
        assert f"Latitude {catalog.footprint(estate.land).centroid.y:.4f}" in page.inner_text("#place")
        page.click(".leaflet-control-zoom-in")
        page.wait_for_function(f"() => document.querySelector('.shown').getBoundingClientRect().width > {1.9 * width}")
        for title in ("True colour", "cover: confidence", "Coverage", "biomass"):
            before = page.get_attribute(".shown", "src")
            page.select_option("#layer", label=title)
            assert page.get_attribute(".shown", "src") != before


def probability_of_the_mapped_class(maps):
    return np.take_along_axis(maps.cover_probability.values, maps.cover.values.astype(int)[None], axis=0)[0]


def cells_of(table):
    return table.evaluate("table => [...table.rows].map(row => [...row.cells].map(cell => cell.innerText))")


def popup_at(page, press, row, column, shape):
    """The coordinates, and each layer's value, that a click or a tap on a pixel shows."""
    page.reload()
    page.locator("#map").scroll_into_view_if_needed()
    picture = page.locator(".shown").bounding_box()
    height, width = shape
    x = picture["x"] + picture["width"] * (column + 0.5) / width
    y = picture["y"] + picture["height"] * (row + 0.5) / height
    press(x, y)
    values = dict(cells_of(page.locator(".values")))
    return page.inner_text(".leaflet-popup-content b"), values


@pytest.mark.parametrize("device", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_click_or_tap_gives_the_stored_values_and_the_page_fits_the_screen(estate, report, maps, device):
    names = class_names(maps.cover)
    confidence = probability_of_the_mapped_class(maps)
    legend_ends = np.quantile(maps.biomass, [0.01, 0.99])
    with opened(report, **device) as page:
        press = page.touchscreen.tap if device is PHONE else page.mouse.click
        for name in RENAMED.values():
            # The least certain pixel of the class, away from the map's buttons.
            row, column = min(np.argwhere(names[:60] == name), key=lambda cell: confidence[*cell])
            place, values = popup_at(page, press, row, column, names.shape)

            assert values["cover"] == name
            assert values["cover2"] == class_names(maps.cover2)[row, column]
            assert float(values["cover: confidence"][:-1]) == pytest.approx(100 * confidence[row, column], abs=0.51)
            biomass = float(re.search(r"-?[\d.]+", values["biomass"])[0])
            assert biomass == pytest.approx(np.clip(maps.biomass.values[row, column], *legend_ends), abs=0.3)
            assert values["Coverage"] == f"{maps.observed_months.values[row, column]:.0f} of 3 months"
            lon, lat = transformer(32631, 4326).transform(maps.x.values[column], maps.y.values[row])
            assert list(map(float, re.findall(r"[\d.]+", place))) == pytest.approx([lat, lon], abs=1e-4)
        assert page.evaluate("document.documentElement.scrollWidth") == device["viewport"]["width"]


def test_the_report_opens_with_hectares_and_its_confusion_tables_share_their_axes(estate, report, maps, assessed):
    _, sample, _ = assessed
    labels = pd.read_csv(estate.folder / "points.csv")
    with opened(report) as page:
        summary = page.locator(".summary").nth(1)
        bars = cells_of(summary.locator(".bars"))
        widths = [bar.bounding_box()["width"] for bar in summary.locator(".bar").all()]
        assert summary.bounding_box()["y"] < page.locator("#map").bounding_box()["y"]
        sampled = cells_of(page.locator(".confusion").nth(0))
        validated = cells_of(page.locator(".confusion").nth(1))

    hectares = pd.Series(class_names(maps.cover2).ravel()).value_counts() * PIXEL_HECTARES
    assert [(name, size) for name, _, size in bars] == [(name, f"{size:.1f} ha") for name, size in hectares.items()]
    assert widths == pytest.approx(list(hectares / hectares.max() * widths[0]), abs=1)
    for table, truth in ((sampled, sample), (validated, labels)):
        column_sums = np.array([row[1:] for row in table[1:]], int).sum(0)
        assert dict(zip(table[0][1:], column_sums, strict=True)) == truth.cover.value_counts().to_dict()


@pytest.mark.parametrize("is_validated", [True, False])
def test_a_head_whose_labels_are_not_known_is_reported_as_such(job, monkeypatch, is_validated):
    card_of = PublishedMaps.card
    unknown = dict.fromkeys(["labels", "label_notes", "gaps"] + ([] if is_validated else ["accuracy", "priors"]))
    monkeypatch.setattr(PublishedMaps, "card", lambda maps, name: card_of(maps, name).model_copy(update=unknown))
    headline = pipeline.report(job).stages["map"]["headlines"]["cover2"]
    page = (job.parent / "out/report.html").read_text()
    assert "labels outside this job" in headline
    assert page.count("The model was fitted outside this job") == 3
    assert ("was not cross-validated" in page) != is_validated
    assert "METEOR" not in page


def test_exported_confidence_is_the_probability_of_the_mapped_class(job, maps, tmp_path):
    [path] = pipeline.export(job, tmp_path, ["cover_confidence"]).files
    with rasterio.open(path) as file:
        assert (Path(path).name, file.count, file.nodata) == ("cover_confidence.tif", 1, 65535)
        np.testing.assert_allclose(file.read(1) * file.scales[0], probability_of_the_mapped_class(maps), rtol=1e-6)
    assert "--layers has biomass_confidence" in cli("export", job, "--layers", "biomass_confidence").stderr


def test_confidence_in_another_crs_has_a_value_just_where_the_map_has(job, tmp_path):
    paths = pipeline.export(job, tmp_path, ["cover", "cover_confidence"], "EPSG:4326").files
    with rasterio.open(paths[0]) as classes, rasterio.open(paths[1]) as confidence:
        assert not classes.read_masks().all()
        np.testing.assert_array_equal(confidence.read_masks(), classes.read_masks())


def test_exported_files_lie_in_place_to_the_pixel_and_pystac_reads_them(estate, job, maps):
    result = pipeline.export(job, layers=["cover", "cover_probability", "biomass", "embedding"])
    collection = pystac.Collection.from_file(result.collection)
    items = {item.id: item for item in collection.get_items()}
    (sheet,) = (item for name, item in items.items() if name.startswith("utm31n"))
    for name, asset in sheet.assets.items():
        with rasterio.open(asset.get_absolute_href()) as file:
            assert (file.transform, file.crs, file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"]) == (
                estate.land.transform,
                32631,
                "COG",
            )
            np.testing.assert_allclose(file.read().squeeze() * file.scales[0], maps[name], rtol=1e-6)
            if name == "cover":
                assert [file.tags(1)[f"CLASS_{code}"] for code in range(7)] == maps.cover.class_names
                assert (file.nodata, len({file.colormap(1)[code] for code in range(7)})) == (255, 7)
    assert [each.description for each in sheet.assets["cover"].ext.classification.classes] == maps.cover.class_names
    assert sheet.assets["cover_probability"].ext.raster.bands[0].scale == 1e-4
    assert items["model-biomass"].ext.mlm.tasks == ["regression"]
    assert items["encoder"].ext.mlm.output[0].result.shape == [-1, 128]
    assert all(Path(item.assets["model"].get_absolute_href()).exists() for item in items.values() if item is not sheet)
    assert pipeline.export(job, layers=["cover"]).written == 0
    assert pystac.Collection.from_file(result.collection).get_item(sheet.id).assets.keys() == sheet.assets.keys()


@pytest.mark.parametrize("crs", [None, "EPSG:4326"])
def test_exported_stac_is_valid_by_the_schemas_that_pystac_packages(job, tmp_path, crs):
    folder = tmp_path if crs else None  # The usual folder has these files already.
    layers = ["cover", "cover_confidence", "biomass", "embedding"]
    items = validate_export(pipeline.export(job, folder, layers, crs).collection)
    assert {name.partition("_")[0] for name in items} == {
        "merged4326" if crs else "utm31n",
        "model-cover",
        "model-biomass",
        "encoder",
    }


def test_no_head_file_holds_a_labels_place(estate, job):
    folder = Path(pipeline.export(job, layers=["cover"]).collection).parent
    for file in (folder / "model-cover/head.safetensors", *job.parent.glob("out/heads/*/*")):
        arrays, _ = tensor_file.unpack("head", file.read_bytes(), "")
        eastings = estate.land.transform.c // 10 + np.arange(estate.land.shape[1])
        assert not [name for name, array in arrays.items() if np.isin(array, eastings).any()]


def test_an_export_of_some_layers_has_only_their_models(job, tmp_path):
    def models(*layers):
        folder = Path(pipeline.export(job, tmp_path / layers[0], layers).collection).parent
        return {path.parent.name for path in folder.rglob("*.safetensors")}

    assert models("cover2") == {"model-cover2", "encoder"}
    assert models("observed_months") == set()


def test_an_export_into_another_crs_is_gdals_own_warp(job, maps, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "SIDE_PIXELS", 128)
    files, seen = pipeline.export(job, tmp_path, ["biomass"], "EPSG:4326").files, 0
    for path in files:
        with rasterio.open(path) as file:
            found, expected = (
                file.read(1),
                maps.biomass.rio.reproject(4326, shape=file.shape, transform=file.transform).values,
            )
        assert np.isclose(found, expected, equal_nan=True).mean() > 0.97
        seen += np.isfinite(found).sum()
    assert len(files) > 1
    assert seen == pytest.approx(9900 * 100 / (9.267 * 6.122), rel=0.01)  # A pixel's sides in metres, at 48.8 N.


@pytest.mark.slow
def test_after_an_edit_nothing_old_passes_for_new_and_nothing_is_lost(estate, job, maps, tmp_path):
    shutil.copytree(job.parent / "out", out := tmp_path / "out")
    settings = {"maps": {"cover": estate.map(classes={"barley": "potato"})}, "sources": estate.sources("s2")}
    result = cli("export", edited := estate.job(tmp_path, **settings), "--layers", "cover,cover_probability")
    assert (result.exit_code, "out of date" in result.stderr) == (2, True)
    assert cli("export", edited, "--layers", "cover,cover_probability", "--as-stored").exit_code == 0
    pipeline.map(edited)
    assert not {"biomass", "cover2", "embedding"} & set(read(out / "maps.zarr"))
    retired = estate.read(next(out.glob("retired/*.zarr")))
    xr.testing.assert_equal(
        retired[["biomass", "cover2_probability", "embedding"]], maps[["biomass", "cover2_probability", "embedding"]]
    )
    assert cli("export", edited, "--layers", "cover").exit_code == 0
    assert [path.relative_to(out).parts[0] for path in out.rglob("cover_probability.tif")] == ["retired"]
