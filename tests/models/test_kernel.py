"""The compiled encoder against the model's one definition, and against its authors' outputs."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr

from prestomap.models.cache import cached
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.embedder import Embedder
from prestomap.models.presto.encoder import Encoder
from prestomap.models.presto.kernel import kernel
from prestomap.models.presto.kernel.arithmetic import arithmetics
from prestomap.models.presto.kernel.folding import FoldedEncoder
from prestomap.models.presto.kernel.kernel import Kernel
from prestomap.models.presto.kernel.program import write_kernel
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import NO_LANDCOVER, Series
from prestomap.models.simd.code import Code
from prestomap.models.simd.compiler import Function, compile_for
from prestomap.models.simd.cpus import CPUS, host_kinds
from prestomap.models.simd.products import Linear
from prestomap.pipeline.benchmarks.evaluation import at_hand
from tests.support.golden import golden_series, lowest_cosine
from tests.support.instructions import emulate

HOST = host_kinds()[0]
SMALL = EncoderConfig(32, 2, 2)


def every_arithmetic(cpus):
    found = [each for cpu in cpus for precision in ("auto", "bfloat16") for each in arithmetics(cpu, precision)]
    return [pytest.param(each, id=f"{each.cpu.name} {each}") for each in found]


@pytest.fixture(autouse=True)
def _fastest(monkeypatch):
    monkeypatch.setenv("PRESTOMAP_PRECISION", "auto")


def in_torch(weights, series):
    return Embedder(weights, "float32", compiled=False)(series)


@pytest.mark.parametrize("arithmetic", every_arithmetic(host_kinds()))
def test_every_kernel_that_this_cpu_runs_gives_the_authors_embeddings(data, arithmetic):
    compiled = Kernel(Weights.published().encoder().eval(), arithmetic)
    assert compiled.agrees()
    for steps in (1, 3, 12, 24):
        series, expected = golden_series(steps)
        found = compiled(Inputs.of(series)).numpy()
        assert lowest_cosine(found, expected) >= 0.9995
        if arithmetic.is_full:
            np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "config", [EncoderConfig(16, 1, 8), EncoderConfig(48, 3, 2, 2), EncoderConfig(256, 2, 8)], ids=str
)
def test_any_size_of_model_is_served_and_no_pixel_depends_on_its_batch(config):
    weights = Weights.untrained(config=config)
    embed = Embedder(weights)
    assert embed.kernel
    for steps in (1, 12, 24):
        series = golden_series(steps)[0]
        series.values[0] = np.nan
        series.values[1, :, 2] = 1e35
        together = embed(series)
        assert lowest_cosine(together[[0, *range(2, 16)]], in_torch(weights, series)[[0, *range(2, 16)]]) >= 0.9995
        alone = np.vstack([embed(series[row : row + 1]) for row in range(len(series))])
        np.testing.assert_array_equal(alone, together)


@pytest.mark.parametrize("arithmetic", every_arithmetic(CPUS))
def test_the_code_for_every_cpu_compiles(arithmetic):
    folded = FoldedEncoder.of(Weights.untrained(config=replace(SMALL, depth=1)).encoder())
    assert len(compile_for(arithmetic.cpu, write_kernel(folded, arithmetic).finish())) > 5000


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", every_arithmetic(CPUS))
def test_the_code_for_every_cpu_gives_the_authors_embeddings_on_emulated_instructions(data, monkeypatch, arithmetic):
    emulate(monkeypatch, HOST)
    compiled = Kernel(Weights.published().encoder().eval(), arithmetic)
    for steps in (3, 24):
        series, expected = golden_series(steps)
        assert lowest_cosine(compiled(Inputs.of(series)).numpy(), expected) >= 0.9995


def layer_outputs(numbers, weights, inputs):
    """Of (input, lane)."""
    code = Code(numbers.cpu)
    strip = code.argument(code.floats, 1, len(inputs))
    result = code.argument(code.floats, len(weights))
    layer = Linear(code, numbers, weights, np.zeros(len(weights)), code.scratch(code.words, len(inputs)))
    for _, row, value in layer(strip, [code.constant(code.floats, 1)]):
        result[row] = value
    outputs = np.empty((len(weights), numbers.cpu.lanes), np.float32)
    Function(code)(np.ascontiguousarray(inputs, np.float32), outputs)
    return outputs


@pytest.mark.parametrize("arithmetic", every_arithmetic([HOST]))
@pytest.mark.parametrize("seed", range(3))
def test_no_sum_overflows_where_inputs_and_weights_point_the_same_way(arithmetic, seed):
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((16, 512))
    weights[0] = 1
    weights[1] = np.tile([-1, -1, 1, 1], 128)
    weights[2, 2:] = 0
    weights[3] = 0
    weights[4, 64:] = 0
    inputs = 1e3 * weights[: HOST.lanes].T * rng.choice([-1, 1], HOST.lanes)
    lengths = np.outer(np.linalg.norm(weights, axis=1), np.linalg.norm(inputs, axis=0))
    errors = layer_outputs(arithmetic.layers, weights, inputs) - weights @ inputs
    assert (abs(errors) <= 0.02 * lengths + 1e-6).all()


@pytest.mark.parametrize("arithmetic", every_arithmetic([HOST]))
def test_gelu_is_as_close_as_it_says(arithmetic):
    code = Code(HOST)
    numbers = code.argument(code.floats, 0)
    inputs = np.linspace(-9, 9, 4096, dtype=np.float32)
    for vector in code.loop(len(inputs) // HOST.lanes):
        numbers[vector] = arithmetic.gelu(numbers[vector])
    found = inputs.copy()
    Function(code)(found)
    np.testing.assert_allclose(found, inputs * ndtr(inputs), atol=1e-5 if arithmetic.is_full else 3e-3, rtol=0)


def test_weights_that_small_integers_cannot_hold_get_a_more_precise_kernel():
    """One hidden unit is far larger than the rest, which are then rounded away."""
    weights = Weights.untrained(config=SMALL)
    weights.arrays["blocks.0.mlp.fc1.bias"][0] = 300
    weights.arrays["blocks.0.mlp.fc2.weight"][:, 0] = 0
    series = golden_series(12)[0]
    embed = Embedder(weights)
    assert "int8" not in embed.runtime
    assert lowest_cosine(embed(series), in_torch(weights, series)) >= 0.9995


def test_torch_serves_the_models_and_cpus_that_no_kernel_does(data, monkeypatch):
    assert Embedder(Weights.untrained(config=EncoderConfig(24, 1, 2))).runtime.endswith("torch")
    monkeypatch.setattr(kernel, "host_kinds", list)
    embed = Embedder(Weights.published())
    series, expected = golden_series(12)
    assert embed.runtime.endswith("torch")
    assert lowest_cosine(embed(series), expected) >= 0.9995


def test_machine_code_is_made_once_and_again_only_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path)
    assert cached("kernels", b"recipe", lambda: b"first") == cached("kernels", b"recipe", lambda: b"second") == b"first"
    [file] = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert cached("kernels", b"recipe", lambda: b"third") == b"third"
    monkeypatch.setattr("pooch.os_cache", lambda _: file / "not a folder")
    assert cached("kernels", b"recipe", lambda: b"fourth") == b"fourth"


def test_the_shapes_that_weights_are_checked_against_are_the_encoders():
    config = EncoderConfig(32, 3, 2, 2)
    assert config.parameter_shapes() == {key: tuple(value.shape) for key, value in Encoder(config).state_dict().items()}


def real_series(data):
    for file in sorted(data.glob("series/*.npz")):
        arrays = np.load(file)
        no_cover = np.full(arrays["months"].shape, NO_LANDCOVER)
        yield Series(arrays["values"].astype(np.float32), no_cover, arrays["months"] - 1, arrays["latlon"])
    yield at_hand.corsica_series().series
    yield at_hand.east_africa_series().series
    for benchmark in (at_hand.fuel_moisture(), at_hand.algae_blooms()):
        yield benchmark.samples.series


@pytest.mark.parametrize(
    ("every", "lengths"), [(100, (2, 12)), pytest.param(1, (1, 2, 3, 4, 6, 9, 12, 18, 24), marks=pytest.mark.slow)]
)
def test_real_series_of_any_length_keep_a_cosine_of_0_9995(data, every, lengths):
    """Against the kernel in float32, which the authors' outputs check. A year is repeated to make a longer series."""
    default = Embedder(Weights.published())
    full = Embedder(Weights.published(), "float32")
    for series in real_series(data):
        for length in lengths:
            steps = np.arange(length) % series.values.shape[1]
            cut = Series(series.values[:, steps], series.landcover[:, steps], series.months[:, steps], series.latlon)
            cosine = lowest_cosine(default(cut[::every]), full(cut[::every]))
            print(len(cut), length, cosine)
            assert cosine >= 0.9995
