"""The core-seconds that mapping takes. The encoder's are measured on this machine, once, and kept in the cache."""

import platform
import time
from importlib import metadata

from prestomap.models.cache import cached
from prestomap.models.encoder import chosen_precision
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.trial import Trial
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.methods.pixel.sizes import Sizes

# From the benchmark's hard landscape, for a pixel of twelve months: all but the encoder, and a student.
_REST_SECONDS = 12e-6
_STUDENT_SECONDS = 12e-6
_STEP_SECONDS = 0.012
# To start, survey the gaps, and write the report; and to fit a head to a few thousand labels.
_RUN_SECONDS = 20
_HEAD_SECONDS = 25
_PASSED_ON = 0.1
_TRIAL_PIXELS = 64


def _measured_seconds(trial: Trial) -> float:
    """By the clock of the process, which other work on the machine does not move."""
    import torch

    from prestomap.pipeline.runtime.in_process import threads_restored

    with threads_restored():
        torch.set_num_threads(1)
        return trial.seconds_of_a_pixel(_TRIAL_PIXELS, "cpu", time.process_time)


def encoder_seconds(job: Job) -> float:
    """Of one pixel. Weights from a file, and an encoder of the user's own, count as the published ones."""
    if not job.embeddings and all(spec.features == "series" for spec in job.pixel_maps.values()):
        return 0
    config = EncoderConfig()
    if job.model.weights == "pretrain":
        config = EncoderConfig(job.pretrain.width, job.pretrain.depth, heads=job.pretrain.width // 16)
    trial = Trial(config, job.period.months, tuple(job.sources.active()), chosen_precision(job.inference.precision))
    recipe = repr((trial, platform.node(), metadata.version("prestomap")))
    return float(cached("rates", recipe.encode(), lambda: str(_measured_seconds(trial)).encode()))


def fitting_seconds(job: Job) -> float:
    """With all else that does not grow with the region."""
    return _RUN_SECONDS + _HEAD_SECONDS * sum(not spec.fitted for spec in job.maps.values())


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
