"""The models on a GPU, against their authors' outputs and against the CPU."""

import numpy as np
import pytest
import torch

from prestomap.models import Adapted, Meteor, MeteorWeights, Predictor, Presto
from prestomap.models.meteor.network import BANDS
from prestomap.models.series import Series
from tests.models.test_meteor import RGB, invented, textures  # noqa: F401
from tests.support.golden import GOLDEN, golden_series, lowest_cosine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("steps", [1, 3, 12, 24])
def test_embeddings_are_the_authors(data, steps):
    series, expected = golden_series(steps)
    np.testing.assert_allclose(Presto(precision="float32", device="cuda").embed(series), expected, atol=1e-4, rtol=0)
    assert lowest_cosine(Presto(precision="bfloat16", device="cuda").embed(series), expected) >= 0.9995


@pytest.mark.parametrize("steps", [1, 12])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_pixel_among_200_000_has_the_embedding_that_it_has_alone(data, steps, precision):
    series, expected = golden_series(steps)
    rows = np.random.default_rng(0).integers(len(series), size=200_000)
    assert lowest_cosine(Presto(precision=precision, device="cuda").embed(series[rows]), expected[rows]) >= 0.9995


def test_pixels_with_one_observation_fill_the_largest_batch(data):
    series, _ = golden_series(1)
    values = np.full_like(series.values[:1], np.nan)
    values[0, 0, :2] = -12
    sparse = Series(values, np.full((1, 1), 9), series.months[:1], series.latlon[:1])
    expected = Presto(precision="float32").embed(sparse)
    for precision in ("float32", "bfloat16"):
        embeddings = Presto(precision=precision, device="cuda").embed(sparse[np.zeros(140_000, int)])
        assert lowest_cosine(embeddings, expected) >= 0.9995


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_head_that_is_fine_tuned_on_a_gpu_learns_and_predicts_alike_on_a_cpu(data, precision, tmp_path):
    series, _ = golden_series(12)
    rng = np.random.default_rng(0)
    series = series[np.zeros(400, int)]
    labels = rng.integers(2, size=400)
    series.latlon[:] = rng.uniform(50, 51, (400, 2))
    series.values[..., :2] = rng.normal(-18 + 8 * labels[:, None, None], 1, (400, 12, 2))
    predictor = Presto(precision=precision, device="cuda").fit(series[:300], labels[:300], head="finetune")
    assert (predictor.predict(series[300:]) == labels[300:]).mean() > 0.95

    predictor.save(tmp_path / "head")
    on_cpu = Predictor.load(tmp_path / "head", Presto(precision="float32"))
    np.testing.assert_allclose(on_cpu.outputs(series[300:]), predictor.outputs(series[300:]), atol=0.02)


def test_meteors_network_in_float32_is_the_authors(invented):  # noqa: F811
    chips = np.random.RandomState(0).uniform(0, 0.5, (4, len(BANDS), 64, 64))
    with torch.no_grad():
        logits = invented.network().to("cuda").logits({}, torch.tensor(chips, dtype=torch.float32, device="cuda"))
    np.testing.assert_allclose(logits.cpu(), np.load(GOLDEN / "meteor.npz")["logits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_meteor_adapts_on_a_gpu_the_same_each_time_and_predicts_alike_on_a_cpu(precision):
    meteor = Meteor(MeteorWeights.untrained(0, width=8), precision, "cuda")
    adapted = meteor.fit(*textures(5, 0), RGB, steps=30)
    chips, labels = textures(10, 1)
    assert (adapted.predict(chips) == labels).mean() > 0.9
    on_cpu = Adapted.from_bytes(adapted.to_bytes(), "")
    np.testing.assert_allclose(on_cpu.outputs(chips), adapted.outputs(chips), atol=0.03)
    again = meteor.fit(*textures(5, 0), RGB, steps=30)
    np.testing.assert_allclose(again.outputs(chips), adapted.outputs(chips), atol=1e-5)
