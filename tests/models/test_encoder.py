import numpy as np
import pytest
import torch

from prestomap.models.errors import ModelError
from prestomap.models.presto.embedder import Embedder
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS, Series
from tests.support.golden import golden_series, lowest_cosine


@pytest.fixture(scope="module")
def published(data):
    return Weights.published()


@pytest.mark.parametrize("steps", [1, 3, 12, 24])
def test_float32_matches_the_authors_alone_and_batched(published, steps):
    series, expected = golden_series(steps)
    embed = Embedder(published, "float32")
    np.testing.assert_allclose(embed(series), expected, atol=1e-4, rtol=0)
    alone = np.concatenate([embed(series[pixel : pixel + 1]) for pixel in range(len(series))])
    np.testing.assert_allclose(alone, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("steps", [1, 3, 12, 24])
def test_bfloat16_keeps_the_direction_of_the_authors_embeddings(published, steps):
    series, expected = golden_series(steps)
    assert lowest_cosine(Embedder(published, "bfloat16")(series), expected) >= 0.9995


def test_missing_tokens_never_reach_the_blocks():
    series, _ = golden_series(12)
    values = np.full_like(series.values[:1], np.nan)
    values[0, :5, :2] = -12  # Five radar tokens, and the location.
    embed, seen = Embedder(Weights.untrained(), "float32", compiled=False), []
    embed.encoder.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].shape))
    embed(Series(values, np.full((1, 12), 9), series.months[:1], series.latlon[:1]))
    assert seen == [torch.Size([1, 6, 128])]


def test_a_series_of_the_wrong_shape_is_refused():
    with pytest.raises(ModelError, match=r"\(2, 25, 16\)"):
        Series(np.zeros((2, 25, len(CHANNELS)), np.float32), np.zeros((2, 25)), np.zeros((2, 25)), np.zeros((2, 2)))
