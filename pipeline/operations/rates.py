"""The core-seconds that mapping takes. The encoder's are measured on this machine, once, and kept in the cache."""

import platform
import time
from dataclasses import dataclass
from importlib import metadata

import numpy as np

from prestomap.models import gaps
from prestomap.models.cache import cached
from prestomap.models.encoder import Precision, chosen_precision
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS, NO_LANDCOVER, OPTICAL, Series
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.methods.pixel.sizes import Sizes

# From the benchmark's hard landscape, for a pixel of twelve months: all but the encoder, and a student.
_REST_SECONDS = 12e-6
_STUDENT_SECONDS = 12e-6
_STEP_SECONDS = 0.012
_PASSED_ON = 0.1
# One month in so many has no clear observation.
_CLOUDY_EVERY = 4
_TRIAL_PIXELS = 64


@dataclass(frozen=True)
class _Trial:
    config: EncoderConfig
    months: int
    sources: tuple[str, ...]
    precision: Precision

    def seconds_of_a_pixel(self) -> float:
        """By the clock of the process, which other work on the machine does not move."""
        import torch

        from prestomap.models.presto.embedder import Embedder
        from prestomap.pipeline.runtime.in_process import threads_restored

        embed = Embedder(Weights.untrained(config=self.config), self.precision)
        series = self._series()
        times = []
        with threads_restored():
            torch.set_num_threads(1)
            for _ in range(3):
                began = time.process_time()
                embed(series)
                times.append(time.process_time() - began)
        return min(times) / len(series)

    def _series(self) -> Series:
        """Which tokens there are decides the time, and their values do not."""
        channels = [name for source in self.sources for name in gaps.SOURCES.get(source, ())]
        values = np.full((_TRIAL_PIXELS, self.months, len(CHANNELS)), np.nan, np.float32)
        values[..., np.isin(CHANNELS, channels)] = 0.1
        values[:, _CLOUDY_EVERY - 1 :: _CLOUDY_EVERY, np.isin(CHANNELS, OPTICAL)] = np.nan
        landcover = np.full(values.shape[:2], 0 if "landcover" in channels else NO_LANDCOVER)
        return Series(values, landcover, np.zeros_like(landcover), np.zeros((_TRIAL_PIXELS, 2)))


def encoder_seconds(job: Job) -> float:
    """Of one pixel. Weights from a file, and an encoder of the user's own, count as the published ones."""
    if not job.embeddings and all(spec.features == "series" for spec in job.pixel_maps.values()):
        return 0
    config = EncoderConfig()
    if job.model.weights == "pretrain":
        config = EncoderConfig(job.pretrain.width, job.pretrain.depth, heads=job.pretrain.width // 16)
    trial = _Trial(config, job.period.months, tuple(job.sources.active()), chosen_precision(job.inference.precision))
    recipe = repr((trial, platform.node(), metadata.version("prestomap")))
    return float(cached("rates", recipe.encode(), lambda: str(trial.seconds_of_a_pixel()).encode()))


def mapping_seconds(job: Job, pixels: float) -> dict[str, float]:
    """By `inference.mode`."""
    if not job.makes_maps:
        return {"exact": 0, "fast": 0}
    encoder = encoder_seconds(job)
    years = job.period.months / 12
    exact = pixels * (encoder + _REST_SECONDS * years)
    sizes = Sizes.of(pixels, job.inference)
    if not sizes.is_worth_it(pixels):
        return {"exact": exact, "fast": exact}
    students = len(job.pixel_maps) + bool(job.embeddings)
    teaching = (sizes.teaching + sizes.audit) * encoder + students * sizes.steps * _STEP_SECONDS
    by_pixel = (_REST_SECONDS + students * _STUDENT_SECONDS) * years + min(1, students * _PASSED_ON) * encoder
    return {"exact": exact, "fast": teaching + pixels * by_pixel}
