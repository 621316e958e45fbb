"""Reference samples and held-out fields, on a synthetic map of which 40% of the pixels are labels."""

import shutil
from collections import defaultdict

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

from prestomap import pipeline
from prestomap.models.presto.config import EncoderConfig
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import NAMES, Landscape
from prestomap.stac.raster import transformer
from tests.support.jobs import Farm, class_names, cli

pytestmark = pytest.mark.usefixtures("no_ray")

LAND = Landscape((80, 80), left=499_600, top=5_404_160)
TRUTH = np.array(NAMES)[LAND.cover]
LABELLED_ROWS = 32
PIXEL_HECTARES = 0.01 / 0.9996**2


def job_of(estate, folder, start="2023-06", **keys):
    """One month of radar and a forest: it is nearly always right at its labels, and often wrong elsewhere."""
    cover = estate.map(head="forest", label_period={"start": "2023-04", "months": 5}) | keys
    period = {"start": start, "months": 1}
    return estate.job(folder, period=period, sources=estate.sources("s1"), maps={"cover": cover}, grid={"tile": 128})


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    estate = Farm.write(tmp_path_factory.mktemp("sampled"), LAND, encoder=EncoderConfig(16, 1, 1))
    labelled = np.arange(6400).reshape(80, 80) % 97 == 0
    labelled[:LABELLED_ROWS] = True
    catalog.write_labels(estate.folder / "points.csv", LAND, labelled.nonzero())
    pipeline.map(job_of(estate, estate.folder))
    return estate


@pytest.fixture
def job(estate, tmp_path):
    shutil.copytree(estate.folder / "out", tmp_path / "out")
    return job_of(estate, tmp_path)


def cells(table):
    x, y = transformer(4326, 32631).transform(table.lon, table.lat)
    return ((LAND.transform.f - y) // 10).astype(int), ((x - LAND.transform.c) // 10).astype(int)


def labelled_sample(job, answers=TRUTH, **settings):
    path = pipeline.assess(job, **settings)["sample"]
    table = pd.read_csv(path)
    table.assign(cover=answers[cells(table)]).to_csv(path, index=False)
    return path


def mapped(estate, job):
    return class_names(estate.read(job.parent / "out/maps.zarr").cover)


def is_near(figure, truth):
    """Within three standard errors."""
    return abs(figure["estimate"] - truth) <= 1.5 * figure["ci95"]


def test_a_sample_is_not_biased_by_training_pixels_and_stays_valid_after_a_remap(estate, job):
    right = mapped(estate, job) == TRUTH
    assert right[:LABELLED_ROWS].mean() > right[LABELLED_ROWS:].mean() + 0.2
    before = pipeline.assess(job, reference=(sample := labelled_sample(job, size=1200)))
    assert is_near(before["overall_accuracy"], right.mean())
    assert all(is_near(area, (name == TRUTH).sum() * PIXEL_HECTARES) for name, area in before["area_ha"].items())

    pipeline.map(job_of(estate, job.parent, smooth=20))
    after = pipeline.assess(job, reference=sample)
    assert abs((mapped(estate, job) == TRUTH).mean() - right.mean()) > 0.05
    assert is_near(after["overall_accuracy"], (mapped(estate, job) == TRUTH).mean())
    assert after["area_ha"] == before["area_ha"]


def test_a_sample_keeps_its_design_however_it_is_saved_and_in_another_output(estate, job, tmp_path):
    table = pd.read_csv(sample := labelled_sample(job))
    assert table.weight.sum() == pytest.approx(6400 * PIXEL_HECTARES, rel=1e-4)
    expected = pipeline.assess(job, reference=sample)["area_ha"]
    table.round({"lon": 3, "lat": 3}).sort_values("cover").to_excel(tmp_path / "rounded.xlsx", index=False)
    places = gpd.GeoDataFrame(table[["cover"]], geometry=gpd.points_from_xy(table.lon, table.lat), crs=4326)
    places.to_crs(3035).to_file(tmp_path / "bare.gpkg")
    for name in ("rounded.xlsx", "bare.gpkg"):
        assert pipeline.assess(job, reference=tmp_path / name)["area_ha"] == expected
    shutil.rmtree(tmp_path / "out/assessments")
    elsewhere = pipeline.assess(job, reference=sample)["area_ha"]
    assert all(elsewhere[name] == pytest.approx(figures, rel=1e-3) for name, figures in expected.items())


@pytest.mark.slow
def test_a_sample_that_has_taught_the_map_gives_areas_but_no_accuracy(estate, job, tmp_path):
    sample = labelled_sample(job, size=1200)
    areas = pipeline.assess(job, reference=sample)["area_ha"]
    pd.concat([pd.read_csv(estate.folder / "points.csv"), pd.read_csv(sample)]).to_csv(tmp_path / "more.csv")
    pipeline.map(job_of(estate, tmp_path, labels="more.csv"))
    result = pipeline.assess(job, reference=sample)
    assert (result["area_ha"], "overall_accuracy" in result) == (areas, False)
    assert "cross-validated" in pipeline.report(job).stages["map"]["headlines"]["cover"]
    assert "taught the map" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_a_sample_is_no_answer_for_another_period(estate, job):
    sample = labelled_sample(job)
    pipeline.map(job_of(estate, job.parent, start="2023-08"))
    assert "was drawn for 2023-06_2023-06" in cli("assess", job, "--reference", sample).stderr
    assert pipeline.assess(job, reference=sample, design="relabelled")["points"] == 500


@pytest.mark.slow
def test_held_out_fields_get_a_plain_score_that_displaces_no_estimate(estate, job, tmp_path):
    squares = [(40, 5, 20), (64, 30, 12), (50, 60, 4), (10, 10, 5)]  # Row, column and side. The last taught the map.
    boxes = [shapely.box(*LAND.transform * (x, y + side), *LAND.transform * (x + side, y)) for y, x, side in squares]
    labelled = pd.read_csv(estate.folder / "points.csv")
    labelled[cells(labelled)[0] < LABELLED_ROWS].to_csv(tmp_path / "north.csv")
    pipeline.map(job_of(estate, tmp_path, labels="north.csv"))
    fields = [mapped(estate, job)[y : y + side, x : x + side] for y, x, side in squares[:3]]
    commonest = [pd.Series(field.ravel()).mode()[0] for field in fields]
    names = [*commonest[:2], next(name for name in NAMES if name != commonest[2])]
    gpd.GeoDataFrame({"cover": [*names, "grass"]}, geometry=boxes, crs=32631).to_file(tmp_path / "test.gpkg")

    estimate = pipeline.assess(job, reference=labelled_sample(job))["overall_accuracy"]
    result = pipeline.assess(job, reference=tmp_path / "test.gpkg")
    assert (result["fields"], result["left_out"]["used in training"]) == (3, 1)
    assert result["by_field"]["accuracy"] == pytest.approx(2 / 3)
    by_pixel = sum((field == name).sum() for field, name in zip(fields, names, strict=True)) / 560
    assert result["by_pixel"]["accuracy"] == pytest.approx(by_pixel, abs=0.08)  # A field is known by 100 pixels.
    assert "ci95" not in str(result)
    assert "area" not in str(result)
    assert pipeline.report(job).stages["map"]["headlines"]["cover"].startswith(f"{estimate['estimate']:.1%} (")
    assert "Held-out labels" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("avoids_training", [False, True])
@pytest.mark.parametrize("design", ["simple", "stratified"])
def test_a_sample_from_elsewhere_gives_estimates_once_its_design_is_stated(estate, job, design, avoids_training):
    rng = np.random.default_rng(0)
    names = mapped(estate, job)
    allowed = np.ones(LAND.shape, bool)
    allowed[cells(pd.read_csv(estate.folder / "points.csv"))] = not avoids_training
    strata = [allowed] if design == "simple" else [allowed & (names == name) for name in np.unique(names)]
    drawn = np.concatenate([rng.permutation(np.flatnonzero(each))[: 800 // len(strata)] for each in strata])
    catalog.write_labels(path := job.parent / "survey.csv", LAND, np.unravel_index(drawn, LAND.shape))
    assert "area_ha" not in pipeline.assess(job, reference=path)
    result = pipeline.assess(job, reference=path, design=design)
    assert is_near(result["overall_accuracy"], (names == TRUTH).mean())
    assert (result["overall_accuracy"]["ci95"] < 0.06) != avoids_training
    assert all(is_near(area, (name == TRUTH).sum() * PIXEL_HECTARES) for name, area in result["area_ha"].items())


def test_sums_replace_only_their_own_unchanged_table(job):
    zones = job.parent / "cover-zones.csv"
    zones.write_text(f'name,geometry\nall,"{catalog.footprint(LAND).wkt}"\n')
    assert "exists already" in cli("assess", job, "--zones", zones).stderr
    zones = zones.rename(job.parent / "zones.csv")
    table = job.parent / pipeline.assess(job, zones=zones)["table"]
    assert pd.read_csv(pipeline.assess(job, zones=zones, zone_column="name")["table"]).name.tolist() == ["all"]
    table.write_text(table.read_text() + "my notes\n")
    assert "exists already" in cli("assess", job, "--zones", zones).stderr


@pytest.mark.slow
def test_a_thousand_samples_cover_the_truth_with_dense_labels_a_rare_class_and_a_remap(estate, job, tmp_path):
    samples = [labelled_sample(job, seed=seed, out=tmp_path / f"samples/{seed}.csv") for seed in range(1000)]
    never_missed = [name for name in NAMES if (mapped(estate, job)[name == TRUTH] == name).all()]
    pipeline.map(job_of(estate, tmp_path, smooth=15))
    accuracy = (mapped(estate, job) == TRUTH).mean()
    held = defaultdict(list)
    for sample in samples:
        result = pipeline.assess(job, reference=sample)
        figures = {"accuracy": (result["overall_accuracy"], accuracy)}
        figures |= {name: (area, (name == TRUTH).sum() * PIXEL_HECTARES) for name, area in result["area_ha"].items()}
        for name, (figure, truth) in figures.items():
            held[name].append(abs(figure["estimate"] - truth) <= figure["ci95"])
    coverage = {name: sum(each) / 1000 for name, each in held.items()}
    print(coverage, {name: (name == TRUTH).mean() for name in NAMES})
    assert min((name == TRUTH).mean() for name in held if name in NAMES) < 0.03
    assert min(coverage.values()) >= 0.92
    assert np.mean([coverage[name] for name in NAMES]) <= 0.98
    # No sample can know that a class is never missed, so the interval of such a class is wider than it need be.
    assert all(share <= 0.98 for name, share in coverage.items() if name not in never_missed)


@pytest.mark.slow
def test_a_class_that_the_job_comes_to_ignore_gives_its_land_to_no_other(estate, job):
    sample = labelled_sample(job)
    before = pipeline.assess(job, reference=sample)
    pipeline.map(job_of(estate, job.parent, classes={"grass": None, "wheat": None}))
    after = pipeline.assess(job, reference=sample)
    assert after["area_ha"] == before["area_ha"]
    assert is_near(after["overall_accuracy"], (mapped(estate, job) == TRUTH).mean())


def test_stopping_early_is_harmless_and_skipping_a_class_is_not_hidden(job, tmp_path):
    table = pd.read_csv(labelled_sample(job))
    maize = (TRUTH == "maize").sum() * PIXEL_HECTARES
    table[:300].to_csv(tmp_path / "early.csv", index=False)
    early = pipeline.assess(job, reference=tmp_path / "early.csv")
    assert ("statement" in early, is_near(early["area_ha"]["maize"], maize)) == (False, True)
    assert early["area_ha"]["maize"]["ci95"] < maize / 2
    table[table.cover != "maize"].to_csv(tmp_path / "choosy.csv", index=False)
    choosy = pipeline.assess(job, reference=tmp_path / "choosy.csv")
    assert ("were skipped" in choosy["statement"], is_near(choosy["area_ha"]["maize"], maize)) == (True, True)
