"""What release 0.1.0 stored opens whole, and its jobs carry on. `make_format1.py` made it, from synthetic scenes."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio

from prestomap import pipeline
from prestomap.models import Adapted, Predictor, Presto, series_from_arrays, series_from_xarray, tensor_file
from prestomap.models.fast.inputs import student_inputs
from prestomap.models.fast.student import Student
from prestomap.models.heads.features import series_features
from prestomap.models.presto.weights import Weights
from tests.support.inline import after, killed_at
from tests.support.jobs import read

pytestmark = pytest.mark.usefixtures("no_ray")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format1")
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(released):
    return dict(np.load(released / "expected.npz"))


@pytest.fixture
def copy(released, tmp_path):
    return shutil.copytree(released, tmp_path / "moved")


def assert_as_stored(folder, store, expected):
    arrays = {key.partition(":")[2]: values for key, values in expected.items() if key.startswith(f"{store}:")}
    dataset = read(folder / store)
    assert arrays.keys() == set(dataset.data_vars)
    for name, values in arrays.items():
        np.testing.assert_array_equal(dataset[name].astype("float32"), values)


@pytest.mark.parametrize("name", ["classes", "finetuned", "values"])
def test_a_head_saved_in_python_gives_the_same_outputs(released, expected, name, tmp_path):
    series = series_from_arrays({"VV": expected["radar"], "VH": expected["radar"] - 6}, [5, 6, 7], expected["latlon"])
    presto = Presto(released / "untrained.safetensors")
    Predictor.load(released / f"{name}.safetensors", presto).save(tmp_path / "again")
    for path in (released / f"{name}.safetensors", tmp_path / "again"):
        np.testing.assert_allclose(Predictor.load(path, presto).outputs(series), expected[name], atol=2e-3)


def test_a_student_makes_the_pixels_that_it_made(copy, expected):
    job = (copy / "fast.yaml").read_text().replace("keep: false", "keep: true").replace("output: fast", "output: new")
    (copy / "new.yaml").write_text(job)
    pipeline.cube(copy / "new.yaml")
    made = expected["fast/maps.zarr:cover_model"].ravel() == 1
    series = series_from_xarray(read(copy / "new/cube.zarr"))[made]
    student = Student.from_bytes(next(copy.glob("fast/students/*/*")).read_bytes(), "student")
    guess = student(student_inputs(series, series_features(series)), "float32")
    assert student.passes_on(guess).mean() < 0.001
    assert (guess.outputs.argmax(1) == expected["fast/maps.zarr:cover"].ravel()[made]).mean() > 0.999


def test_finished_maps_are_exported_and_assessed_as_they_are(copy, expected, caplog):
    job = copy / "finished.yaml"
    export = pipeline.export(job, copy / "export", ["cover", "embedding"])
    with rasterio.open(export.files[0]) as file:
        np.testing.assert_array_equal(file.read(1), expected["finished/maps.zarr:cover"])
    arrays, _ = tensor_file.unpack("head", (copy / "export/model-cover/head.safetensors").read_bytes(), "")
    assert not tensor_file.below("extras", arrays)

    saved = pd.read_json(copy / "finished/assessments/2023-05_2023-07/cover.json", typ="series")
    result = pipeline.assess(job, "cover", reference=copy / "cover-sample.csv", design="stratified")
    for name, area in saved["area_ha"].items():
        assert result["area_ha"][name]["estimate"] == pytest.approx(area["estimate"], abs=area["ci95"] / 2)
    with pytest.raises(pipeline.JobError, match="were used in training"):
        pipeline.assess(job, "cover", reference=copy / "points.csv")
    assert "changed after" not in caplog.text


def test_a_finished_job_reads_no_scene_and_trains_nothing_again(copy, expected):
    for scene in copy.glob("catalog/sentinel*/S?_*/"):
        shutil.rmtree(scene)
    stages = pipeline.run(copy / "finished.yaml").stages
    assert (stages["cube"]["made"], stages["samples"]["made"], stages["pretrain"]["trained_now"]) == (0, 0, False)
    assert_as_stored(copy, "finished/cube.zarr", expected)
    maps = read(copy / "finished/maps.zarr")
    np.testing.assert_array_equal(maps.embedding, expected["finished/maps.zarr:embedding"])
    assert (maps.cover == expected["finished/maps.zarr:cover"]).mean() > 0.85


@pytest.mark.slow
def test_training_resumes_from_a_checkpoint_and_its_samples(copy):
    before = Weights.load(copy / "finished/pretrain/encoder.safetensors").arrays
    for name in ("result.json", "weights.safetensors"):
        next(copy.glob(f"finished/pretrain/*/{name}")).unlink()
    result = pipeline.pretrain(copy / "finished.yaml").stages["pretrain"]
    assert (result["trained_now"], result["resumed_from"]) == (True, result["steps"] - 1)
    after = Weights.load(copy / "finished/pretrain/encoder.safetensors").arrays
    assert all(np.allclose(after[name], values, atol=1e-4) for name, values in before.items())


def test_a_jobs_head_still_serves_as_fitted(copy, expected):
    job = pipeline.load_job(copy / "finished.yaml").model_dump(mode="json", exclude_unset=True)
    maps = {name: {"fitted": f"finished/heads/2023-05_2023-07/{name}.safetensors"} for name in ("cover", "biomass")}
    keys = {"maps": maps, "model": {"weights": "finished/pretrain/encoder.safetensors"}, "output": "new"}
    pipeline.run(pipeline.Job.model_validate(job | keys).at(copy))
    new = read(copy / "new/maps.zarr")
    for name in ("cover_probability", "cover_dissimilarity", "biomass", "biomass_upper"):
        np.testing.assert_allclose(new[name], expected[f"finished/maps.zarr:{name}"], atol=0.021)
    assert not any(b"extras" in path.read_bytes() for path in copy.glob("new/heads/*/*"))


def test_a_meteor_map_stands_and_its_network_loses_its_labels_places(copy, expected):
    assert pipeline.run(copy / "meteor.yaml").stages["map"]["made"] == 0
    assert_as_stored(copy, "meteor/maps.zarr", expected)
    assert Adapted.from_bytes(next(copy.glob("meteor/heads/*/*")).read_bytes(), "").extras == {}
    assert "What the network looks at" in (copy / "meteor/report.html").read_text()


def test_a_run_that_was_cut_short_is_finished(copy):
    assert not pipeline.status(copy / "cut-short.yaml").complete
    assert pipeline.run(copy / "cut-short.yaml").stages["cube"]["made"] == 0
    assert pipeline.status(copy / "cut-short.yaml").complete
    assert read(copy / "cut-short/maps.zarr").cover.notnull().all()


def test_edited_labels_stay_tied_to_their_period(copy):
    pd.read_csv(copy / "points.csv")[1:].to_csv(copy / "points.csv", index=False)
    (copy / "cut-short.yaml").write_text((copy / "cut-short.yaml").read_text().replace("2023-05", "2024-05"))
    with pytest.raises(pipeline.JobError, match="used for 2023-05_2023-07"):
        pipeline.fit(copy / "cut-short.yaml")


def test_stores_that_are_not_migrated_open_whole(copy, expected):
    maps = pipeline.open_maps(copy / "finished.yaml")
    np.testing.assert_array_equal(maps.cover, expected["finished/maps.zarr:cover"])
    scaled = expected["finished/maps.zarr:embedding"] * expected["finished/maps.zarr:embedding_scale"]
    np.testing.assert_allclose(maps.embedding, scaled)
    shutil.rmtree(copy / "finished/weather")
    cube = pipeline.open_cube(copy / "finished.yaml")
    np.testing.assert_allclose(cube.B08, expected["finished/cube.zarr:B08"], rtol=1e-6)
    assert cube.temperature_2m.notnull().all()
    assert json.loads((copy / "finished/prestomap.json").read_text()) == {"format_version": 1}


def shards_of(output):
    return {path: path.stat().st_ino for path in output.glob("*.zarr/*/0/*/c/*/**/*") if path.is_file()}


def test_a_migration_that_is_killed_again_and_again_is_finished_and_rewrites_no_shard(copy, expected):
    job = copy / "finished.yaml"
    shards = shards_of(copy / "finished")
    for scene in copy.glob("catalog/sentinel*/S?_*/"):
        shutil.rmtree(scene)
    for changes in (2, 4, 7, 15, 30, 45, 70, 110):
        with killed_at(after(changes)):
            pipeline.samples(job)
        assert_as_stored(copy, "finished/cube.zarr", expected)
        assert_as_stored(copy, "finished/maps.zarr", expected)
    stages = pipeline.samples(job).stages
    assert (stages["cube"]["made"], stages["samples"]["made"]) == (0, 0)
    assert json.loads((copy / "finished/prestomap.json").read_text()) == {"format_version": 2}
    assert shards_of(copy / "finished") == shards
    assert not any(b"extras" in path.read_bytes() for path in copy.glob("finished/heads/*/*"))
    assert pipeline.export(job, copy / "export", ["cover"], as_stored=True).written == 1


def test_a_migrated_cube_grows_and_notices_a_mended_scene(copy, expected):
    job = copy / "finished.yaml"
    assert pipeline.cube(job).stages["cube"]["made"] == 0
    os.utime(copy / "catalog/sentinel-1-rtc/S1_20230615/VV.tif", (1e9, 1e9))
    assert pipeline.cube(job).stages["cube"]["made"] == 4
    job.write_text(job.read_text().replace("2023-05", "2023-04"))
    pipeline.cube(job)
    cube = read(copy / "finished/cube.zarr")
    assert cube.time.size == 4
    np.testing.assert_array_equal(cube.VV[1:].astype("float32"), expected["finished/cube.zarr:VV"])


def test_a_growth_that_format_1_was_killed_in_is_finished(copy, expected):
    """It had parked one layer's shards, to put them back a month further on."""
    output = copy / "finished"
    frame = json.loads((output / "cube.zarr/utm31n/0/zarr.json").read_text())["attributes"]["prestomap:frame"]
    intent = {"frame": frame | {"first": "2023-04", "months": 4}, "shift": {"time": 1, "y": 0, "x": 0}}
    shutil.move(output / "cube.zarr/utm31n/0/B04/c", output / "relayout-cube/utm31n/0/B04")
    (output / "relayout-cube/intent.json").write_text(json.dumps(intent))
    assert pipeline.cube(copy / "finished.yaml").stages["cube"]["made"] == 0
    cube = read(output / "cube.zarr")
    for band in ("B04", "VV"):
        np.testing.assert_array_equal(cube[band][1:].astype("float32"), expected[f"finished/cube.zarr:{band}"])
    assert cube.B04[0].isnull().all()
