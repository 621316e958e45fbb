"""The decoder, the masks and the loss."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prestomap.models.modules import loaded
from prestomap.models.presto import objective
from prestomap.models.presto.config import LOCATION_GROUP, TERRAIN_GROUP, EncoderConfig
from prestomap.models.presto.decoder import Autoencoder
from prestomap.models.presto.masking import STRATEGIES, Draws, hide
from prestomap.models.presto.tokens import Inputs, slot_layout
from prestomap.models.presto.weights import Weights
from tests.support.golden import GOLDEN, golden_series

batches = st.tuples(st.integers(1, 24), st.sampled_from([0, 0.3, 0.9]), st.integers(0, 999))


def draws(pixels):
    return Draws(torch.Generator().manual_seed(0), pixels)


def masks(batch, strategy, ratio=0.75):
    """Which tokens eight pixels have and which are hidden, with each slot's group and step."""
    steps, gaps, seed = batch
    generator, (group, step) = torch.Generator().manual_seed(seed), slot_layout(steps)
    present = (torch.rand(8, len(group), generator=generator) >= gaps) | (group == LOCATION_GROUP)
    return present, hide(present, steps, Draws(generator, 8), ratio, [strategy]), group, step


def test_the_decoder_matches_the_authors(data):
    weights, inputs = Weights.published(), Inputs.of(golden_series(12)[0])
    model = Autoencoder(weights.config)
    loaded(model.encoder, weights.arrays)
    loaded(model.decoder, weights.decoder)
    with torch.no_grad(), np.load(GOLDEN / "presto.npz") as golden:
        values, logits = model(inputs, inputs.present())
        np.testing.assert_allclose(values, golden["t12_reconstruction"], atol=1e-4, rtol=0)
        np.testing.assert_allclose(logits, golden["t12_landcover_logits"], atol=1e-4, rtol=0)


@given(batches, st.sampled_from(STRATEGIES), st.sampled_from([0.25, 0.5, 0.75]))
def test_every_strategy_hides_its_share_of_what_exists_and_never_the_location(batch, strategy, ratio):
    present, hidden, group, _ = masks(batch, strategy, ratio)
    assert not (hidden & ~present).any()
    assert not hidden[:, group == LOCATION_GROUP].any()
    assert hidden.sum(1).tolist() == [int((count - 1) * ratio) for count in present.sum(1).tolist()]


@given(batches, st.sampled_from(["groups", "steps", "contiguous"]))
def test_whole_units_are_hidden_until_one_more_would_not_fit(batch, strategy):
    present, hidden, group, step = masks(batch, strategy)
    unit = group if strategy == "groups" else step
    counted = (group != LOCATION_GROUP) & ((group != TERRAIN_GROUP) | (strategy == "groups"))
    for has, hides in zip(present & counted, hidden, strict=True):
        sizes = torch.bincount(unit[has], minlength=unit.max() + 1)
        whole = sizes == torch.bincount(unit[has & hides], minlength=len(sizes))
        if strategy == "contiguous":
            runs = np.split(np.arange(len(whole)), np.flatnonzero(~whole))
            in_units = max(int((sizes * whole)[run].sum()) for run in runs)
        else:
            in_units = sizes[whole].sum()
        assert hides.sum() - in_units <= sizes.max()


def test_random_tokens_favour_no_slot_and_seldom_make_a_whole_step():
    group, step = slot_layout(12)
    hidden = hide(torch.ones(4000, len(group), dtype=torch.bool), 12, draws(4000), 0.75, ["tokens"])
    np.testing.assert_allclose(hidden[:, group != LOCATION_GROUP].float().mean(0), 81 / 109, atol=0.03)
    assert hidden[:, step == 5].all(1).float().mean() == pytest.approx(0.07, abs=0.02)  # About 0.74 ** 9.


def test_the_loss_has_no_gap_as_a_target_and_the_model_sees_nothing_hidden():
    inputs, model = Inputs.of(golden_series(12)[0]), Autoencoder(EncoderConfig(32, 1, 2), 1)
    batch = objective.Masked.of(inputs, hide(inputs.present(), 12, draws(len(inputs.values))))
    assert inputs.values.isnan().any()
    assert inputs.values[batch.values].isfinite().all()
    assert (inputs.landcover[batch.classes] < 9).all()

    values, logits = model(inputs, batch.visible)
    altered = inputs._replace(values=inputs.values + 5 * batch.values)
    torch.testing.assert_close(model(altered, batch.visible)[0], values)

    squared = torch.nn.functional.mse_loss(values[batch.values], inputs.values[batch.values])
    entropy = torch.nn.functional.cross_entropy(logits[batch.classes], inputs.landcover[batch.classes])
    expected = squared + min(1, 2 * batch.classes.sum() / batch.values.sum()) * entropy
    torch.testing.assert_close((batch.errors(model) * objective.loss_weights(batch.targets())).sum(), expected)


def test_each_pixel_gets_its_own_twelve_months_in_a_row():
    steps = torch.arange(24).expand(500, -1)
    inputs = Inputs(steps[..., None].expand(-1, -1, 17).float(), steps, steps % 12, torch.zeros(500, 3))
    window = objective.random_window(inputs, draws(500))
    assert window.landcover.shape == (500, 12)
    assert (window.landcover.diff() == 1).all()
    assert (window.months == window.values[..., 0] % 12).all()
    assert set(window.landcover[:, 0].tolist()) == set(range(13))


def test_the_rate_warms_up_then_follows_a_cosine():
    shares = [objective.schedule(step, 10_000, 0.1) for step in (0, 500, 1000, 5500, 9999)]
    np.testing.assert_allclose(shares, [0, 0.5, 1, 0.5, 0], atol=1e-3)
