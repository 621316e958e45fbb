"""Samples and pre-training as stages of a job."""

import json
import shutil
from collections import Counter
from unittest.mock import Mock

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import torch

from prestomap import pipeline
from prestomap.models import tensor_file
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.training import loop, pretrain, shards
from prestomap.pipeline.training.pools import PoolKey
from prestomap.pipeline.training.pretrain import decode
from prestomap.pipeline.training.sample_set import SampleSet
from prestomap.stac.raster import transformer
from tests.support import scenes
from tests.support.commands import started, until, workers_of

pytestmark = pytest.mark.usefixtures("ray_when_slow")

TINY = {"width": 32, "depth": 1, "decoder_depth": 1, "epochs": 2, "batch": 128, "precision": "float32"}


def job_of(farm, folder, **settings):
    return farm.job(folder, maps={}, samples={"pixels": 25}, pretrain=TINY | settings)


def manifest_of(folder):
    return json.loads((folder / "out/samples/manifest.json").read_text())


def encoder_of(folder):
    return Weights.load(folder / "out/pretrain/encoder.safetensors").arrays


def assert_same_encoder(one, other, tolerance):
    for name, values in encoder_of(one).items():
        # A key's bias has no effect, so its gradient is rounding alone, which Adam scales up.
        if not name.endswith("qkv.bias"):
            np.testing.assert_allclose(values, encoder_of(other)[name], atol=tolerance, rtol=0, err_msg=name)


@pytest.fixture(scope="module")
def trained(farm, tmp_path_factory):
    result = pipeline.pretrain(job := job_of(farm, tmp_path_factory.mktemp("trained"), workers=1))
    return job.parent, result.stages["pretrain"]


@pytest.fixture
def sampled(trained, tmp_path):
    shutil.copytree(trained[0] / "out", tmp_path / "out", ignore=shutil.ignore_patterns("pretrain"))
    return tmp_path


def test_samples_hold_the_cubes_values_at_their_own_places(farm, trained):
    cube, site = farm.read(trained[0] / "out/cube.zarr"), manifest_of(trained[0])["sites"][20]
    series = decode(shards.read_rows(str(trained[0] / "out/samples" / site["file"]), 3), torch.device("cpu"))
    assert series.months[0].tolist() == [4, 5, 6]
    for values, (lat, lon) in zip(series.values.numpy(), series.latlon.numpy(), strict=True):
        pixel = cube.sel(dict(zip("xy", transformer(4326, 32631).transform(lon, lat), strict=True)), method="nearest")
        for band in ("B04", "B11", "VH"):
            np.testing.assert_allclose(values[:, CHANNELS.index(band)], pixel[band], atol=1e-5)


def test_an_epoch_has_every_training_sample_once_and_no_validation_site(trained):
    sites, folder = manifest_of(trained[0])["sites"], trained[0] / "out/samples"
    own = [(site["file"], site["rows"]) for site in sites if site["split"] == "training"]
    pools = SampleSet(Output(str(folder)), manifest_of(trained[0])).pools("training")
    first, second = (pools.load(PoolKey(epoch, 0)).rows for epoch in (0, 1))
    stored = pd.concat([pd.read_parquet(folder / name) for name, _ in own])
    assert 0 < len(own) < len(sites)
    assert sorted(first[["latitude", "longitude"]].tolist()) == sorted(
        zip(stored.latitude, stored.longitude, strict=True)
    )
    assert (first["latitude"] != second["latitude"]).mean() > 0.9


def test_training_leaves_weights_curves_and_pictures_and_is_not_repeated(farm, trained):
    folder, result = trained
    assert len(list(folder.glob("out/pretrain/*/tensorboard/events*"))) >= 1
    assert len([*folder.glob("out/pretrain/*/reconstructions.png"), *folder.glob("out/samples/summary.png")]) == 2
    assert encoder_of(folder)["norm.weight"].shape == (32,)
    assert result["trained_now"]
    assert not pipeline.pretrain(job_of(farm, folder)).stages["pretrain"]["trained_now"]


@pytest.mark.slow
def test_two_workers_make_the_same_updates_as_one(farm, trained, sampled):
    assert pipeline.pretrain(job_of(farm, sampled, workers=2)).stages["pretrain"]["workers"] == 2
    assert_same_encoder(trained[0], sampled, 2e-5)
    assert abs(encoder_of(sampled)["norm.weight"] - 1).max() > 1e-3


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_a_good_checkpoint(farm, sampled):
    with pytest.raises(pipeline.UnfinishedError, match=r"not finite at step \d+\. The last good checkpoint"):
        pipeline.pretrain(job_of(farm, sampled, learning_rate=1e12, checkpoint_seconds=0))
    arrays, _ = tensor_file.unpack("checkpoint", next(sampled.glob("out/pretrain/*/checkpoint*")).read_bytes(), "")
    assert all(np.isfinite(each).all() for name, each in arrays.items() if name.startswith("model."))
    assert not (sampled / "out/pretrain/encoder.safetensors").exists()


@pytest.mark.slow
def test_a_run_whose_worker_and_then_driver_are_killed_ends_as_a_clean_one(farm, sampled, tmp_path_factory):
    def step():
        files = list(sampled.glob("out/pretrain/*/checkpoint.safetensors"))
        return tensor_file.unpack("checkpoint", files[0].read_bytes(), "")[1]["step"] if files else 0

    settings = {"epochs": 40, "checkpoint_seconds": 0}
    shutil.copytree(sampled / "out", (clean := tmp_path_factory.mktemp("clean")) / "out")
    pipeline.pretrain(job_of(farm, clean, **settings))
    with started("pretrain", job := job_of(farm, sampled, **settings), log=sampled / "log") as driver:
        until(lambda: step() > 30)
        workers_of(driver, "RayTrainWorker")[0].kill()
        until(lambda: step() > 150)
    result = pipeline.pretrain(job).stages["pretrain"]
    assert 150 < result["resumed_from"] < result["steps"]
    assert_same_encoder(clean, sampled, 1e-6)


@pytest.mark.slow
def test_training_continues_from_the_published_weights(farm, sampled, data):
    settings = {"start_from": "presto", "epochs": 1, "batch": 512, "learning_rate": 1e-5}
    pipeline.pretrain(farm.job(sampled, maps={}, samples={"pixels": 25}, pretrain=settings))
    changes = [abs(values - Weights.published().arrays[name]).max() for name, values in encoder_of(sampled).items()]
    assert 0 < max(changes) < 1e-3


@pytest.mark.slow
def test_sites_are_stratified_need_no_cube_and_can_be_extended(farm, tmp_path):
    cover = np.where(np.arange(70) < 25, 2, 5).astype("uint8") * np.ones((45, 1), "uint8")
    asset = scenes.write_raster(tmp_path / "cover.tif", cover, left=499_910, top=5_404_130)
    outline = catalog.footprint(farm.land)
    items = [scenes.item("cover", {"data": asset}, "2023-01-01T00:00:00Z", outline)]
    west, south, east, north = outline.bounds
    halves = [
        shapely.box(west, *edges[:1], east, edges[1])
        for edges in ((south, (south + north) / 2), ((south + north) / 2, north))
    ]
    gpd.GeoDataFrame({"eco": ["south", "north"]}, geometry=halves, crs=4326).to_file(tmp_path / "zones.gpkg")
    source = {"catalog": scenes.write_catalog(tmp_path, items), "classes": {2: 1, 5: 4}}
    settings = {"site_size": 8, "pixels": 16, "zones": "zones.gpkg", "zone_column": "eco", "landcover": source}

    def sample(sites):
        result = pipeline.samples(farm.job(tmp_path, maps={}, samples=settings | {"sites": sites}))
        return result.stages["samples"]["made"], manifest_of(tmp_path)["sites"]

    made, few = sample(12)
    assert made == 12
    assert list(Counter((site["zone"], site["cover"]) for site in few).values()) == [3, 3, 3, 3]
    assert not list(tmp_path.rglob("cube.zarr"))
    made, more = sample(16)
    assert (made, len(more)) == (4, 16)
    assert {site["file"] for site in few} < {site["file"] for site in more}
    assert sample(16)[0] == 0


def losses_plain_and_compiled(farm, folder, monkeypatch, device):
    def loss(name):
        return pipeline.pretrain(job_of(farm, folder / name)).stages["pretrain"]["validation"]["loss"]

    monkeypatch.setattr(loop, "on_workers", lambda run, work, *_: work(WorkerContext(device=device)))
    plain = loss("plain")
    monkeypatch.setitem(pretrain._FEWEST_STEPS_TO_FUSE, device, 0)
    return plain, loss("compiled")


@pytest.mark.slow
def test_a_compiled_network_learns_what_a_plain_one_does(farm, tmp_path, monkeypatch):
    plain, compiled = losses_plain_and_compiled(farm, tmp_path, monkeypatch, "cpu")
    assert compiled == pytest.approx(plain, rel=1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 1


@pytest.mark.slow
def test_training_goes_on_where_torch_cannot_compile(farm, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", Mock(side_effect=RuntimeError("Failed to find C compiler")))
    plain, compiled = losses_plain_and_compiled(farm, tmp_path, monkeypatch, "cpu")
    assert compiled == plain
    assert "cannot compile for this GPU (Failed to find C compiler)" in caplog.text
