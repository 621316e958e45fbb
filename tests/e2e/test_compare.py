"""`compare`, `test:`, and heads from a notebook, on a synthetic landscape."""

import json
import shutil

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LinearRegression
from sklearn.svm import LinearSVC

from prestomap import pipeline
from prestomap.models import ModelError, Predictor, Presto
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import NAMES
from tests.support.jobs import class_names, cli

pytestmark = pytest.mark.usefixtures("no_ray")


@pytest.fixture(scope="module")
def cubed(farm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubed")
    pipeline.cube(farm.job(folder, maps={}))
    catalog.write_labels(folder / "all.csv", farm.land, catalog.label_pixels(farm.land, 500))
    points = pd.read_csv(folder / "all.csv")
    points[:400].to_csv(folder / "train.csv", index=False)
    points[390:].to_csv(folder / "test.csv", index=False)
    shuffled = points[:400].copy()
    for column in ("cover", "biomass"):
        shuffled.loc[::3, column] = np.random.default_rng(0).permutation(shuffled[column][::3])
    shuffled.to_csv(folder / "shuffled.csv", index=False)
    return folder


@pytest.fixture
def folder(cubed, tmp_path):
    shutil.copytree(cubed, tmp_path, dirs_exist_ok=True)
    return tmp_path


def job_of(farm, folder, column="cover", **keys):
    return farm.job(
        folder, maps={column: farm.map(column, labels="train.csv", head="forest", features="series") | keys}
    )


def compared(farm, folder, *fits, column="cover"):
    for keys in fits:
        pipeline.fit(job := job_of(farm, folder, column, **keys))
    return pipeline.compare(job)


@pytest.mark.slow
@pytest.mark.parametrize("column", ["cover", "biomass"])
def test_another_seed_makes_no_clear_difference_and_shuffled_labels_are_worse(farm, folder, column):
    comparison = compared(farm, folder, {}, {"seed": 1}, column=column)
    latest, earlier = comparison.fits
    assert comparison.verdict == "no clear difference"
    assert latest.folds.score != earlier.folds.score
    assert earlier.folds.contrast.low < 0 < earlier.folds.contrast.high

    job = job_of(farm, folder, column, labels="shuffled.csv")
    assert "out of date" in cli("compare", job).stderr
    pipeline.fit(job)
    assert "Fit 3 against fit 2: worse." in cli("compare", job).stdout
    comparison = compared(farm, folder, {}, column=column)
    assert comparison.verdict == "better"
    assert [fit.folds.pixels == 400 for fit in comparison.fits] == [True, False, True]


@pytest.mark.slow
def test_renaming_merging_or_giving_up_classes_makes_no_fit_better(farm, folder):
    classes = {"maize": "corn", "wheat": "cereal", "barley": "cereal", "potato": None}
    comparison = compared(farm, folder, {"test": "test.csv"}, {"test": "test.csv", "classes": classes})
    assert comparison.verdict == "no clear difference"
    assert comparison.fits[1].test.score.accuracy == pytest.approx(comparison.fits[0].test.score.accuracy, abs=0.05)


@pytest.mark.slow
def test_more_labels_and_an_encoder_are_compared_on_the_latest_labels_and_the_test(farm, folder):
    pd.read_csv(folder / "train.csv")[:30].to_csv(folder / "few.csv", index=False)
    compared(farm, folder, {"labels": "few.csv"}, {"head": "auto", "features": "auto", "test": "test.csv"})
    comparison = json.loads(cli("compare", folder / "job.yaml", "--json").stdout)
    latest, earlier = comparison["fits"]
    assert (earlier["folds"]["pixels"], earlier["test"]["pixels"]) == (400, 100)
    assert (comparison["verdict"], earlier["test"]["contrast"]["verdict"]) == ("better", "better")
    assert [candidate["is_chosen"] for candidate in latest["candidates"]].count(True) == 1
    assert {"linear + forest", "knn"} < {candidate["architecture"] for candidate in latest["candidates"]}


def test_the_test_score_is_that_of_the_map_without_the_labels_that_taught_it(farm, folder):
    pipeline.run(job_of(farm, folder))
    result = pipeline.run(job := job_of(farm, folder, test="test.csv"))
    assert (result.stages["fit"]["cover"]["refitted"], result.stages["map"]["made"]) == (False, 0)
    unseen = pd.read_csv(folder / "all.csv")[400:]
    places = gpd.points_from_xy(unseen.lon, unseen.lat, crs=4326).to_crs(32631)
    mapped = pipeline.open_maps(job).cover.sel(x=xr.DataArray(places.x), y=xr.DataArray(places.y), method="nearest")
    test = result.stages["fit"]["cover"]["test"]
    assert (test["fields"], test["also_taught"]) == (100, 10)
    assert test["scores"]["accuracy"] == pytest.approx((class_names(mapped) == unseen.cover).mean())
    assert "test.csv has 100 fields or points that did not teach the map" in (folder / "out/report.html").read_text()


def test_a_test_field_that_holds_a_training_point_is_left_out_whole(farm, folder):
    points = pd.read_csv(folder / "train.csv")
    middle = gpd.points_from_xy(points.lon, points.lat, crs=4326).to_crs(32631)[0]
    gpd.GeoDataFrame({"cover": ["wheat"]}, geometry=[shapely.buffer(middle, 200)], crs=32631).to_file(folder / "t.gpkg")
    with pytest.raises(pipeline.JobError, match="every label of `test` also teaches"):
        pipeline.fit(job_of(farm, folder, test="t.gpkg"))


def test_a_test_in_other_names_than_the_labels_is_refused(farm, folder):
    pd.read_csv(folder / "test.csv").assign(cover=7).to_csv(folder / "codes.csv")
    with pytest.raises(pipeline.JobError, match="`test` has classes such as 7, and none of the labels'"):
        pipeline.fit(job_of(farm, folder, test="codes.csv"))


def test_a_head_that_was_fitted_in_python_makes_the_map_that_it_predicts(farm, folder):
    series, samples = pipeline.series_from_table(pipeline.extract(job_of(farm, folder), folder / "train.csv"))
    predictor = Presto(farm.folder / "untrained.safetensors").fit(series, samples["cover"], head="linear")
    predictor.save(folder / "mine.safetensors")
    job = farm.job(folder, maps={"cover": {"fitted": "mine.safetensors"}})
    pipeline.run(job)
    places = gpd.points_from_xy(samples.lon, samples.lat, crs=4326).to_crs(32631)
    mapped = pipeline.open_maps(job).cover.sel(x=xr.DataArray(places.x), y=xr.DataArray(places.y), method="nearest")
    assert (class_names(mapped) == predictor.predict(series)).mean() > 0.995
    assert "fitted outside this job" in (folder / "out/report.html").read_text()

    Presto(farm.folder / "untrained.safetensors").fit(series, samples["cover"], head="knn").save(
        folder / "mine.safetensors"
    )
    assert not pipeline.status(job).complete
    later = farm.job(folder, maps={"cover": {"fitted": "mine.safetensors"}}, period={"start": "2023-06", "months": 3})
    with pytest.raises(pipeline.JobError, match="fitted with start month 5, and this job has 6"):
        pipeline.run(later)


@pytest.mark.parametrize(
    "estimator", [ExtraTreesClassifier(20), LinearSVC(C=0.1)], ids=lambda each: type(each).__name__
)
def test_a_scikit_learn_estimator_gets_a_map_areas_and_a_report_and_is_never_stored(farm, folder, estimator):
    job = pipeline.load_job(job_of(farm, folder)).with_map("cover", head=estimator)
    pipeline.run(job)
    assert (class_names(pipeline.open_maps(job).cover) == np.array(NAMES)[farm.land.cover]).mean() > 0.75
    assert type(estimator).__name__ in (folder / "out/report.html").read_text()
    assert not hasattr(estimator, "classes_")
    assert not any(b"sklearn" in file.read_bytes() for file in (folder / "out").rglob("*") if file.is_file())
    assert pipeline.status(job).complete
    assert pipeline.run(job).stages["map"]["made"] == 0
    assert not pipeline.status(job.with_map("cover", head=estimator.__class__())).complete
    [file] = folder.glob("out/heads/*/cover.safetensors")
    with pytest.raises(ModelError, match="never stored"):
        Predictor.load(file)


@pytest.mark.slow
def test_an_estimator_is_compared_while_the_job_has_it(farm, folder):
    pipeline.fit(path := job_of(farm, folder, test="test.csv"))
    pipeline.fit(job := pipeline.load_job(path).with_map("cover", head=DummyClassifier()))
    assert pipeline.compare(job).verdict == "worse"
    pipeline.fit(path)
    assert "never stored" in pipeline.compare(path).fits[1].why_not_scored
    with pytest.raises(ModelError, match="a classification needs a classifier"):
        pipeline.run(job.with_map("cover", head=LinearRegression()))


def test_suggestions_carry_the_predicted_class_and_come_as_a_geopackage_too(farm, folder):
    pipeline.run(job := job_of(farm, folder))
    pipeline.assess(job, suggest=12)
    points = gpd.read_file(folder / "cover-suggestions.gpkg").to_crs(32631)
    places = {"x": xr.DataArray(points.geometry.x.to_numpy()), "y": xr.DataArray(points.geometry.y.to_numpy())}
    assert list(points["predicted"]) == list(class_names(pipeline.open_maps(job).cover.sel(places, method="nearest")))

    pipeline.assess(job, size=60, out=folder / "sample.gpkg")
    sample = gpd.read_file(folder / "sample.gpkg")
    columns, rows = ~farm.land.transform * sample.to_crs(32631).get_coordinates().to_numpy().T
    sample.assign(cover=np.array(NAMES)[farm.land.cover[rows.astype(int), columns.astype(int)]]).to_file(
        folder / "sample.gpkg"
    )
    assert pipeline.assess(job, reference=folder / "sample.gpkg")["kind"] == "estimate"
    with pytest.raises(pipeline.JobError, match="exists already"):
        pipeline.assess(job, size=60, out=folder / "sample.gpkg")
