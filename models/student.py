"""Fast mode's model: a small network that imitates the encoder and one head, and knows when not to be trusted."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import betaincinv
from torch import Tensor, nn
from torch.nn import functional

from prestomap.models import tensor_file
from prestomap.models.heads.estimators import Scaler
from prestomap.models.heads.features import Features
from prestomap.models.modules import Precision, arrays_of, mixed, seeded
from prestomap.models.series import CHANNELS, NO_LANDCOVER, WEATHER, Series

Goal = Literal["classification", "multilabel", "regression", "embedding"]

CONFIDENCE = 0.95
_WIDTH, _BATCH, _EPOCHS, _MOST_STEPS = 256, 512, 30, 5000
_USUAL = 0.998
# Pixels come in a random order, so the first are a fair sample to take statistics of.
_SCALED = 20_000


def student_inputs(series: Series, features: Features) -> Features:
    """All that the encoder sees: the `series_features`, then where the gaps are, weather, land cover and place."""
    values = series.values.T
    gaps = np.isnan(values[[CHANNELS.index("VV"), CHANNELS.index("B04")]]).reshape(-1, len(series))
    weather = values[[CHANNELS.index(name) for name in WEATHER]].reshape(-1, len(series))
    cover = series.landcover[:, series.landcover.shape[1] // 2] == np.arange(NO_LANDCOVER)[:, None]
    return np.concatenate([features.T, gaps, weather, cover, series.latlon.T], dtype=np.float32).T


def agrees(goal: Goal, fast: Features, exact: Features, tolerance: float) -> NDArray[np.bool_]:
    """The same classes; a value within the tolerance; or an embedding whose cosine is within it of 1."""
    if goal == "classification":
        return np.asarray(fast.argmax(1) == exact.argmax(1))
    return np.asarray(
        ((fast > 0.5) == (exact > 0.5)).all(1) if goal == "multilabel" else error(goal, fast, exact) <= tolerance
    )


def error(goal: Goal, fast: Features, exact: Features) -> Features:
    if goal == "embedding":
        return np.asarray(1 - (fast * exact).sum(1) / np.linalg.norm(fast, axis=1) / np.linalg.norm(exact, axis=1))
    return np.asarray(np.abs(fast - exact).max(1))


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, outputs)
    )


@dataclass(frozen=True)
class Student:
    """A pixel goes to the exact model if its risk is above `threshold`, which it always is if it is unlike the sample.

    `arrays` has the network, the scaling of its inputs and outputs, and the `whitening` under which the sample's pixels
    have a length of at most 1, but for one in 500.
    """

    goal: Goal
    tolerance: float
    arrays: tensor_file.Arrays
    threshold: float = -1e30
    about: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def distil(cls, goal: Goal, tolerance: float, inputs: Features, exact: Features, precision: Precision) -> "Student":
        scaler, numeric = Scaler.of(inputs[:_SCALED]), goal in ("regression", "embedding")
        scaled = torch.from_numpy(np.ascontiguousarray(scaler(inputs)))
        centre, scale = (exact.mean(0), exact.std(0).mean() + 1e-9) if numeric else (np.zeros_like(exact[0]), 1)
        targets, steps = (
            torch.tensor((exact - centre) / scale),
            min(_MOST_STEPS, max(600, _EPOCHS * len(scaled) // _BATCH)),
        )
        with seeded(0):
            network = _network(scaled.shape[1], exact.shape[1] + 1)
            optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
            rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
            for batch in torch.randint(len(scaled), (steps, _BATCH)):
                with mixed(precision, scaled.device):
                    outputs = network(scaled[batch]).float()
                optimiser.zero_grad()
                _loss(goal, outputs, targets[batch]).backward()
                optimiser.step()
                rates.step()
        variances, axes = torch.linalg.eigh((scaled.T @ scaled).double() / len(scaled))
        whitening = (axes / (variances + 0.05).sqrt()).float()
        whitening /= (scaled[:_SCALED] @ whitening).norm(dim=1).quantile(_USUAL)
        scaling = {
            "output_centre": centre,
            "output_scale": np.array([scale], np.float32),
            "whitening": whitening.numpy(),
        }
        return cls(goal, tolerance, arrays_of(network) | scaler.arrays() | scaling)

    @torch.no_grad()
    def __call__(self, inputs: Features, precision: Precision, device: str = "cpu") -> tuple[Features, Features]:
        """(pixel, output) as the exact model would give them, and each pixel's risk."""
        own = {key: torch.tensor(value, device=device) for key, value in self.arrays.items()}
        scaled = torch.from_numpy(Scaler(self.arrays["centre"], self.arrays["inverse_scale"])(inputs)).to(device)
        with mixed(precision, scaled.device):
            hidden = scaled
            for layer in (0, 2):
                hidden = functional.linear(hidden, own[f"{layer}.weight"], own[f"{layer}.bias"]).relu_()
            unusual = (scaled @ own["whitening"]).float().norm(dim=1) > 1
        outputs = functional.linear(hidden.float(), own["4.weight"], own["4.bias"])
        values, risk = outputs[:, :-1], outputs[:, -1]
        if self.goal == "classification":
            values = values.softmax(1)
            risk = values.topk(2).values.diff()[:, 0]
        elif self.goal == "multilabel":
            values = values.sigmoid()
            risk = -(values - 0.5).abs().amin(1)
        else:
            values = values * own["output_scale"] + own["output_centre"]
        return values.cpu().numpy(), risk.masked_fill(unusual, torch.inf).nan_to_num(torch.inf, torch.inf).cpu().numpy()

    def calibrated(self, inputs: Features, exact: Features, allowed: float, precision: Precision) -> "Student":
        """With the highest threshold under which at most the share `allowed` of these pixels would disagree."""
        fast, risk = self(inputs, precision)
        order = np.argsort(risk)
        fits = ((~agrees(self.goal, fast, exact, self.tolerance))[order].cumsum() <= allowed * len(risk)) & np.isfinite(
            risk[order]
        )
        return replace(self, threshold=float(risk[order][fits].max(initial=-1e30)))

    def audit(
        self, inputs: Features, exact: Features, clusters: NDArray[Any], classes: tuple[str, ...], precision: Precision
    ) -> dict[str, Any]:
        """What the map would be at these pixels, against the exact model. Bounds are one-sided, at 95%."""
        fast, risk = self(inputs, precision)
        fast = np.where((passed_on := risk > self.threshold)[:, None], exact, fast)
        same, errors = agrees(self.goal, fast, exact, self.tolerance), error(self.goal, fast, exact)
        result = _share(same, clusters) | {"exact_share": float(passed_on.mean())}
        if not classes:
            measure = "1 - cosine" if self.goal == "embedding" else "absolute"
            return result | {
                "tolerance": self.tolerance,
                "error": measure,
                "mean_error": float(errors.mean()),
                "largest_error": float(errors.max()),
            }
        members = exact > 0.5 if self.goal == "multilabel" else exact.argmax(1)[:, None] == np.arange(len(classes))
        return result | {
            "classes": {
                name: _share(same[own], clusters[own])
                for name, own in zip(classes, members.T, strict=True)
                if own.any()
            }
        }

    def to_bytes(self) -> bytes:
        return tensor_file.pack(
            "student", self.arrays, {key: value for key, value in vars(self).items() if key != "arrays"}
        )

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Student":
        arrays, description = tensor_file.unpack("student", content, name)
        return cls(arrays=arrays, **description)


def _loss(goal: Goal, outputs: Tensor, targets: Tensor) -> Tensor:
    """For values, the last output learns the logarithm of the error that the others make."""
    values = outputs[:, :-1]
    if goal == "classification":
        return functional.cross_entropy(values, targets)
    if goal == "multilabel":
        return functional.binary_cross_entropy_with_logits(values, targets)
    errors = (values - targets).abs().mean(1)
    return errors.mean() + 0.02 * (outputs[:, -1] + errors.detach() * (-outputs[:, -1]).exp()).mean()


def _share(same: NDArray[np.bool_], clusters: NDArray[Any]) -> dict[str, Any]:
    """Clopper and Pearson's bound, on the smaller sample that pixels drawn in clusters are worth."""
    share, size = float(same.mean()), len(same)
    spread = (np.bincount(np.unique(clusters, return_inverse=True)[1], same - share) ** 2).sum()
    worth = size / max(1, spread / max(size * share * (1 - share), 1e-12))
    bound = float(betaincinv(share * worth, (1 - share) * worth + 1, 1 - CONFIDENCE)) if share else 0.0
    return {"agreement": share, "lower_bound": bound, "pixels": size}
