"""Whole jobs on a Ray that has a GPU, on synthetic landscapes."""

import shutil

import numpy as np
import pytest

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo.landscape import NAMES
from tests.e2e import test_meteor, test_training
from tests.e2e.test_fast import FAST, estate  # noqa: F401
from tests.e2e.test_meteor import JULY, JUNE, LAKE, forest  # noqa: F401
from tests.support.jobs import class_names

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture(scope="module")
def on_cpu(estate, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("cpu")
    pipeline.map(estate.job(folder, embeddings=True, compute={"gpu": False}))
    return folder / "out"


@pytest.fixture
def with_cube(on_cpu, tmp_path):
    shutil.copytree(on_cpu, tmp_path / "out")
    return tmp_path


def test_a_gpu_makes_the_cpus_maps(estate, on_cpu, with_cube):  # noqa: F811
    job = estate.job(with_cube, embeddings=True, compute={"gpu": True})
    assert pipeline.run(job, redo="map").stages["map"]["made"] > 0
    expected = estate.read(on_cpu / "maps.zarr")
    maps = estate.read(with_cube / "out/maps.zarr")
    assert (maps.cover == expected.cover).mean() > 0.9999
    np.testing.assert_allclose(maps.cover_probability, expected.cover_probability, atol=0.005)
    np.testing.assert_allclose(maps.biomass, expected.biomass, atol=0.001 * float(expected.biomass.max()))


@pytest.mark.parametrize("inference", [{"precision": "bfloat16"}, FAST, FAST | {"precision": "bfloat16"}], ids=str)
def test_bfloat16_and_fast_mode_agree_with_the_cpus_exact_map(estate, on_cpu, with_cube, inference):  # noqa: F811
    pipeline.map(estate.job(with_cube, inference=inference, compute={"gpu": True}))
    agrees = estate.read(with_cube / "out/maps.zarr").cover == estate.read(on_cpu / "maps.zarr").cover
    assert agrees.mean() >= inference.get("agreement", 0.99)


def test_the_published_encoder_is_fine_tuned_and_maps_the_landscape(data, estate, with_cube):  # noqa: F811
    keys = {"model": {}, "maps": {"cover": estate.map(head="finetune")}, "compute": {"gpu": True}}
    pipeline.map(estate.job(with_cube, **keys))
    mapped = class_names(estate.read(with_cube / "out/maps.zarr").cover)
    assert (mapped == np.array(NAMES)[estate.land.cover]).mean() > 0.7


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_pretraining_lowers_the_validation_loss(farm, tmp_path, precision):
    def loss(folder, **settings):
        result = pipeline.pretrain(test_training.job_of(farm, folder, precision=precision, **settings))
        return result.stages["pretrain"]["validation"]["loss"]

    assert loss(tmp_path, epochs=20) < 0.8 * loss(tmp_path, epochs=1, learning_rate=1e-9)


def test_a_compiled_network_learns_what_a_plain_one_does(farm, tmp_path, monkeypatch):
    plain, compiled = test_training.losses_plain_and_compiled(farm, tmp_path, monkeypatch, "cuda")
    assert compiled == pytest.approx(plain, rel=0.01)


def test_meteor_is_meta_trained_adapted_and_run(forest, tmp_path):  # noqa: F811
    cover = {"landcover": {"catalog": str(forest / "cover/catalog.json"), "classes": {1: 0, 2: 1}}}
    training = test_meteor.job_of(forest, tmp_path / "meta", sources=cover, metatrain=test_meteor.TINY)
    weights = pipeline.metatrain(training).stages["metatrain"]["network"]
    pipeline.run(test_meteor.job_of(forest, tmp_path, maps=test_meteor.maps_of(forest, weights), compute={"gpu": True}))
    maps = test_meteor.on_forest(tmp_path)
    assert ((class_names(maps.lake) == "water") == LAKE).mean() > 0.9
    changed = class_names(maps.found) == "changed"
    assert (changed & (JUNE | JULY)).sum() / (changed | JUNE | JULY).sum() > 0.8
