import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prestomap.models import Adapted, Meteor, MeteorWeights, ModelError, occlusion
from prestomap.models.meteor import objective
from prestomap.models.meteor.change import month_of_change
from prestomap.models.meteor.network import BANDS, Network
from tests.support.golden import GOLDEN

RGB = ("B04", "B03", "B02")


@pytest.fixture(scope="module")
def invented(tmp_path_factory):
    """The golden file's weights, through a checkpoint in the authors' format."""
    state = {}
    for key, each in Network().state_dict().items():
        z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(each.shape)
        values = z / np.prod(z.shape[1:]) ** 0.5 if z.ndim > 1 else 0.1 * z + key.endswith("weight")
        state[f"module.{key}"] = torch.tensor(values).float()
    torch.save(state, path := tmp_path_factory.mktemp("meteor") / "model.pth")
    return MeteorWeights.load(path)


def test_the_network_and_its_step_are_the_authors(invented):
    golden, network = np.load(GOLDEN / "meteor.npz"), invented.network()
    chips = torch.tensor(np.random.RandomState(0).uniform(0, 0.5, (4, 15, 64, 64))).float()
    stepped = objective.stepped(network, network.adaptable(), chips, torch.tensor([1.0, 0, 0, 1]), 0.01)
    with torch.no_grad():
        found = {
            "logits": network.logits({}, chips),
            "coarse_map": network(chips),
            "logits_after_step": network.logits(stepped, chips),
        }
    assert sum(each.numel() for each in network.parameters()) == 8_004_993
    for name, values in found.items():
        np.testing.assert_allclose(values, golden[name], atol=1e-3, rtol=0, err_msg=name)


def test_dropping_bands_is_the_same_as_zeroing_them():
    weights, chips = MeteorWeights.untrained(width=4), torch.rand(2, 3, 16, 16)
    padded = torch.zeros(2, 15, 16, 16)
    padded[:, [BANDS.index(band) for band in ("B8A", "VV", "B02")]] = chips
    torch.testing.assert_close(
        weights.keeping(["b8a", "VV", "B2"]).network()(chips), weights.network()(padded), atol=1e-4, rtol=0
    )


def test_the_meta_gradient_is_that_of_finite_differences_and_first_order_is_not():
    network = MeteorWeights.untrained(0, RGB, width=2).network().double()
    generator = torch.Generator().manual_seed(0)
    task = objective.Task(*torch.rand(2, 2, 2, 3, 16, 16, dtype=torch.float64, generator=generator))
    ways = [torch.randn(each.shape, dtype=torch.float64, generator=generator) for each in network.parameters()]

    def slope(second_order):
        gradients = torch.autograd.grad(
            objective.maml_loss(network, task, 0.1, second_order), list(network.parameters())
        )
        return float(sum((gradient * way).sum() for gradient, way in zip(gradients, ways, strict=True)))

    def moved(step):
        for each, way in zip(network.parameters(), ways, strict=True):
            each.data += step * way
        return objective.maml_loss(network, task, 0.1).item()

    second, first = slope(True), slope(False)
    expected = (moved(1e-8) - moved(-2e-8)) / 2e-8
    assert second == pytest.approx(expected, rel=1e-4)
    assert first != pytest.approx(expected, rel=0.01)


def test_the_rate_falls_after_twenty_stale_cycles_and_training_stops_after_forty():
    assert [objective.schedule([1.0] + [2.0] * stale) for stale in (19, 20, 39, 40)] == [1, 0.1, 0.1, 0]
    assert objective.schedule([1.0] + [2.0] * 20 + [0.5] + [2.0] * 20) == pytest.approx(0.01)


def textures(count, seed):
    """Noise, with a bright square in one band that tells the class."""
    rng = np.random.default_rng(seed)
    chips, labels = rng.uniform(0, 0.1, (3 * count, 3, 32, 32)), np.arange(3).repeat(count)
    for chip, label in zip(chips, labels, strict=True):
        row, column = rng.integers(0, 20, 2)
        chip[label, row : row + 12, column : column + 12] += 0.3
    return chips, np.array(["red", "green", "blue"])[labels]


@pytest.fixture(scope="module")
def meteor():
    return Meteor(MeteorWeights.untrained(0, width=8))


@pytest.fixture(scope="module")
def adapted(meteor):
    return meteor.fit(*textures(5, 0), RGB, steps=30)


def test_adapting_learns_is_seeded_and_survives_its_file(meteor, adapted):
    chips, labels = textures(10, 1)
    assert (adapted.predict(chips) == labels).mean() > 0.9
    again = meteor.fit(*textures(5, 0), RGB, steps=30)
    np.testing.assert_array_equal(Adapted.from_bytes(again.to_bytes(), "").outputs(chips), adapted.outputs(chips))
    assert abs(meteor.fit(*textures(5, 0), RGB, steps=2, activation="sigmoid").outputs(chips).sum(1) - 1).max() > 0.01


def test_a_chips_prediction_does_not_depend_on_its_batch(adapted):
    chips, _ = textures(3, 2)
    np.testing.assert_allclose(
        np.vstack([adapted.outputs(chip[None]) for chip in chips]), adapted.outputs(chips), atol=1e-6
    )


def test_the_same_weights_segment(meteor):
    def squares(seed):
        chips, _ = textures(4, seed)
        return chips, (chips.max(1) > 0.2).astype(int)

    chips, masks = squares(1)
    model = meteor.fit(*squares(0), RGB, ["ground", "roof"], steps=40)
    assert ((model.predict(chips) == "roof") == masks).mean() > 0.9 > (masks == 0).mean()


def test_occlusion_points_at_what_decides(adapted):
    chip = np.random.default_rng(3).uniform(0, 0.1, (3, 32, 32))
    chip[0, 18:30, 2:14] += 0.3
    falls = occlusion(adapted, chip, "red", patch=16)
    row, column = np.unravel_index(falls.argmax(), falls.shape)
    assert (row >= 16, column < 16, falls.max() > 0.05) == (True, True, True)


@given(st.integers(2, 9), st.sets(st.integers(1, 8)))
def test_the_month_of_change_is_the_first_clear_one_that_shows_it(step, cloudy):
    scores = np.where(np.arange(10) >= step, 0.8, 0.1).astype(np.float32)
    scores[list(cloudy)] = np.nan
    changed, month = month_of_change(np.column_stack([scores, scores * 0 + 0.9, scores * 0]), range(2), range(9, 10))
    assert changed.tolist() == [True, False, False]
    assert month[0] == min(set(range(step, 10)) - cloudy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bands": ["B04", "B03", "red"]}, "red is no known band"),
        ({"bands": ["B04", "B03"]}, "2 bands"),
        ({"classes": ["red", "green", "blue", "teal"]}, "class teal has no examples"),
        ({"chips": [np.zeros((3, 32, 32)), np.zeros((3, 16, 16))]}, "Make them all alike"),
        ({"chips": textures(1, 0)[0] * 1e4}, "reflectance"),
    ],
)
def test_bad_input_is_named(meteor, change, message):
    with pytest.raises(ModelError, match=message):
        meteor.fit(**dict(zip(("chips", "labels"), textures(1, 0), strict=True), bands=RGB) | change)
