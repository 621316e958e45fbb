"""The fused encoder against the model's one definition."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from prestomap.models.presto import kernel
from prestomap.models.presto.embed import Embedder
from prestomap.models.presto.encoder import EncoderConfig
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from tests.support.golden import golden_series, lowest_cosine

on_bfloat16 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs AVX-512 BF16")


@on_bfloat16
@pytest.mark.parametrize("config", [EncoderConfig(), EncoderConfig(64, 1, 4), EncoderConfig(256, 3, 16)], ids=str)
@pytest.mark.parametrize("steps", [1, 12, 24])
def test_the_kernel_follows_float32_whatever_the_batch(config, steps):
    weights, series = Weights.untrained(config=config), golden_series(steps)[0]
    series.values[0] = np.nan
    fused = Embedder(weights, "bfloat16")
    assert fused.kernel
    assert lowest_cosine(fused(series), Embedder(weights, "float32")(series)) >= 0.9995
    np.testing.assert_array_equal(fused(series[3:4]), fused(series)[3:4])


@on_bfloat16
def test_the_amx_path_gives_the_authors_embeddings_on_emulated_tiles(data, tmp_path):
    source, header = Path(kernel.__file__).with_suffix(".c"), Path(__file__).parents[1] / "support/tiles.h"
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", "-include", header, source, "-o", tmp_path / "k.so"], check=True)
    emulated = kernel.Kernel(Weights.published().encoder().eval(), ctypes.CDLL(tmp_path / "k.so"), amx=True)
    for steps in (1, 24):
        series, expected = golden_series(steps)
        assert lowest_cosine(emulated(Inputs.of(series)).numpy(), expected) >= 0.9995


def test_without_a_compiled_kernel_torch_gives_the_authors_embeddings(data, monkeypatch):
    monkeypatch.setattr(kernel, "library", lambda: None)
    embed, (series, expected) = Embedder(Weights.published(), "bfloat16"), golden_series(12)
    assert embed.runtime == "cpu, bfloat16, torch"
    assert lowest_cosine(embed(series), expected) >= 0.9995
