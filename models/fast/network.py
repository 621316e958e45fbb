"""A student's network: two hidden layers, and beside the first a small one that every month goes through.

The encoder's result is a mean over the months that a pixel has. A plain network is slow to learn that, and a sum of
what one network makes of each month is not.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from prestomap.models.encoder import Precision
from prestomap.models.fast.inputs import month_columns
from prestomap.models.heads.estimators import Scaler
from prestomap.models.heads.features import Features
from prestomap.models.modules import mixed, seeded, torch_threads
from prestomap.models.tensor_file import Arrays

Tensors = dict[str, Tensor]

_WIDTH = 192
_MONTH_WIDTH = 64
# A batch's parts have a thread each.
_PARTS = 2
_PART_SIZE = 128
_RATE = 0.012
# The share of the sample that counts as usual.
_USUAL = 0.999
# Pixels come in a random order, so the first are a fair sample to take statistics of.
_SCALED = 20_000
# These stay in cache.
_PIXELS_AT_ONCE = 512


class Outputs(NamedTuple):
    """(pixel, output), of which there is one more than there are targets, and whether a pixel is unlike the sample."""

    values: Features
    is_unusual: NDArray[np.bool_]


@torch.no_grad()
def run(arrays: Arrays, inputs: Features, precision: Precision, device: str) -> Outputs:
    tensors = {key: torch.tensor(value, device=device) for key, value in arrays.items()}
    scaled = torch.from_numpy(Scaler(arrays["centre"], arrays["inverse_scale"])(inputs)).to(device)
    values = []
    lengths = []
    for batch in scaled.split(_PIXELS_AT_ONCE if device == "cpu" else len(scaled)):
        whitened = batch @ tensors["whitening"]
        lengths.append(whitened.norm(dim=1))
        if "skip" in tensors:
            values.append(_forward(tensors, whitened, _months(tensors, batch), precision))
        else:  # Format 1's has neither months nor a skip, and takes inputs as they are.
            hidden = _layer(tensors, "2", _layer(tensors, "0", batch).relu()).relu()
            values.append(_layer(tensors, "4", hidden))
    return Outputs(torch.cat(values).cpu().numpy(), (torch.cat(lengths) > 1).cpu().numpy())


def _layer(tensors: Tensors, name: str, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, tensors[f"{name}.weight"], tensors[f"{name}.bias"])


def _months(tensors: Tensors, scaled: Tensor) -> Tensor | None:
    """(step, pixel, feature): 0 in a gap, and then the gaps' flags."""
    if "month_features" not in tensors:
        return None
    by_input = scaled.T.contiguous()
    is_gap = (by_input[tensors["month_gaps"]] > 0).float()
    features = by_input[tensors["month_features"]] * tensors["month_scales"][..., None] * (1 - is_gap)
    return torch.cat([features, is_gap[:, :1], is_gap[:, -1:]], dim=1).transpose(1, 2).contiguous()


def _forward(tensors: Tensors, whitened: Tensor, months: Tensor | None, precision: Precision) -> Tensor:
    inputs = whitened * tensors["input_gain"]
    with mixed(precision, inputs.device):
        hidden = _layer(tensors, "0", inputs)
        if months is not None:
            hidden = hidden + _of_months(tensors, inputs, months)
        hidden = functional.hardswish(_layer(tensors, "2", functional.hardswish(hidden)))
    return _layer(tensors, "4", hidden.float()) * tensors["output_gain"] + inputs @ tensors["skip"]


def _of_months(tensors: Tensors, inputs: Tensor, months: Tensor) -> Tensor:
    tokens = months @ (tensors["month_whitening"] @ tensors["month_in.weight"].T)
    tokens += _layer(tensors, "context", inputs)
    tokens += (tensors["month_codes"] + tensors["month_in.bias"])[:, None]
    tokens = functional.hardswish(_layer(tensors, "month", functional.hardswish(tokens)))
    return _layer(tensors, "month_out", tokens.mean(0) * 4)


class Teaching(NamedTuple):
    """
    Attributes:
        targets: (pixel, output): standardised values; or probabilities, for the goals that have `classes`.
        months: How many the inputs have, if they are `student_inputs` and the targets come from an encoder.
        chances: (pixel,), in proportion to which each is drawn.
    """

    inputs: Features
    targets: Features
    goal: str
    months: int
    chances: NDArray[np.float64]
    steps: int


def trained(teaching: Teaching, precision: Precision) -> Arrays:
    scaler = Scaler.of(teaching.inputs[:_SCALED])
    scaled = torch.from_numpy(np.ascontiguousarray(scaler(teaching.inputs)))
    targets = torch.from_numpy(np.ascontiguousarray(teaching.targets, np.float32))
    fixed = _fixed_tensors(teaching, scaler, scaled, targets)
    chances = teaching.chances / teaching.chances.sum()
    batches = np.random.default_rng(0).choice(len(scaled), (teaching.steps, _PARTS, _PART_SIZE), p=chances)
    with seeded(0):
        learnt = _initial_tensors(len(fixed["skip"]), targets.shape[1] + 1, fixed)
    tensors = fixed | learnt

    def gradients(rows: Tensor) -> tuple[Tensor, ...]:
        part = scaled[rows]
        outputs = _forward(tensors, part @ tensors["whitening"], _months(tensors, part), precision)
        return torch.autograd.grad(_loss(teaching.goal, outputs, targets[rows]), list(learnt.values()))

    optimiser = torch.optim.AdamW(learnt.values(), weight_decay=0.01, fused=True)
    with torch_threads(_PARTS, each=1) as pool:
        for step, parts in enumerate(torch.from_numpy(batches)):
            for tensor, *of_parts in zip(learnt.values(), *pool.map(gradients, parts), strict=True):
                tensor.grad = sum(of_parts[1:], of_parts[0])
            optimiser.param_groups[0]["lr"] = _RATE * min(20 * (step + 1), teaching.steps - step) / teaching.steps
            optimiser.step()
    return scaler.arrays() | {key: tensor.detach().contiguous().numpy() for key, tensor in tensors.items()}


def _fixed_tensors(teaching: Teaching, scaler: Scaler, scaled: Tensor, targets: Tensor) -> Tensors:
    """Under the `whitening`, the usual pixels have a length of at most 1. The `skip` is the best linear map."""
    # Inputs that never vary are scaled to zero, and have no direction of their own.
    whitening = _whitening(scaled[:_SCALED])[:, -max(1, int((scaler.inverse_scale > 0).sum())) :]
    whitened = scaled[:_SCALED] @ whitening
    gain = whitened.norm(dim=1).quantile(_USUAL).clamp(min=1e-6)
    tensors = {
        "whitening": whitening / gain,
        "input_gain": gain[None],
        "skip": torch.zeros(whitened.shape[1], targets.shape[1] + 1),
        "output_gain": torch.ones(1),
    }
    if teaching.goal == "values":
        gram = whitened.T @ whitened + torch.eye(whitened.shape[1])
        tensors["skip"][:, :-1] = torch.linalg.solve(gram, whitened.T @ targets[:_SCALED])
        tensors["output_gain"] *= (targets[:_SCALED] - whitened @ tensors["skip"][:, :-1]).std()
    if teaching.months:
        features, gaps = month_columns(teaching.months, scaled.shape[1])
        # A band has one scale in all months, as they share their weights.
        deviations = np.divide(1, scaler.inverse_scale, where=scaler.inverse_scale > 0, out=scaler.centre * 0)[features]
        tensors["month_scales"] = torch.from_numpy(deviations / (deviations.mean(0) + 1e-9))
        tensors["month_features"] = torch.from_numpy(features)
        tensors["month_gaps"] = torch.from_numpy(gaps)
        months = _months(tensors, scaled[:_SCALED])
        tensors["month_whitening"] = _whitening(months.flatten(0, 1))  # type: ignore[union-attr]
    return tensors


def _whitening(inputs: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh((inputs.T @ inputs).double() / len(inputs))
    whitening: Tensor = (axes / (variances + 0.05).sqrt()).float()
    return whitening


def _initial_tensors(inputs: int, outputs: int, fixed: Tensors) -> Tensors:
    layers = {"0": (inputs, _WIDTH), "2": (_WIDTH, _WIDTH), "4": (_WIDTH, outputs)}
    tensors = {}
    if "month_features" in fixed:
        tensors["month_codes"] = 0.3 * torch.randn(len(fixed["month_features"]), _MONTH_WIDTH)
        layers["context"] = inputs, _MONTH_WIDTH
        layers["month_in"] = len(fixed["month_whitening"]), _MONTH_WIDTH
        layers["month"] = _MONTH_WIDTH, _MONTH_WIDTH
        layers["month_out"] = _MONTH_WIDTH, _WIDTH
    for name, sizes in layers.items():
        tensors |= torch.nn.Linear(*sizes).state_dict(prefix=f"{name}.")
    return {name: tensor.requires_grad_() for name, tensor in tensors.items()}


def _loss(goal: str, outputs: Tensor, targets: Tensor) -> Tensor:
    """For values, the last output learns the logarithm of the error that the others make."""
    values = outputs[:, :-1]
    if goal == "classification":
        return functional.cross_entropy(values, targets)
    if goal == "multilabel":
        return functional.binary_cross_entropy_with_logits(values, targets)
    errors = ((values - targets).square().mean(1) + 1e-6).sqrt()
    log_errors = outputs[:, -1] - 2
    return errors.mean() + 0.02 * (log_errors + errors.detach() * (-log_errors).exp()).mean()
