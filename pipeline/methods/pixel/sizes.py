"""How much fast mode spends on teaching and auditing. More of either lets a student pass fewer pixels on."""

from dataclasses import dataclass

import numpy as np

from prestomap.pipeline.job.schema import Inference

_LEAST_GAIN = 4


@dataclass(frozen=True)
class Sizes:
    """The pixels to teach with and to audit with, and the steps of training."""

    teaching: int
    audit: int
    steps: int

    @classmethod
    def of(cls, pixels: float, settings: Inference) -> "Sizes":
        teaching = settings.sample or int(np.clip(pixels / 100, 20_000, 120_000))
        for_a_bound = max(min(teaching / 2, 12_000), 30 / (1 - settings.agreement))
        audit = int(max(for_a_bound, min(pixels / 60, 100_000)))
        return cls(teaching, audit, steps=int(np.clip(pixels / 1400, 1200, 24_000)))

    def is_worth_it(self, pixels: float) -> bool:
        return pixels >= _LEAST_GAIN * (self.teaching + 2 * self.audit)
