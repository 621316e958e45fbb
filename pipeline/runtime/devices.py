"""Whether models run on GPUs.

That Ray counts a GPU proves nothing. It counts Apple's, AMD's and Intel's, and those that this build of torch has no
code or driver for. So the encoder is run on one first.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Compute
from prestomap.stac.privacy import redact

log = logging.getLogger(__name__)

_TRIAL_PIXELS = 8192
# What one core can read, give to a head with a forest, and write.
_FED_PIXELS_A_SECOND = 25_000
_FEEDER_GPU_BYTES = 3 * 2**30


@dataclass(frozen=True)
class Gpu:
    """One that has run the encoder. `device` is torch's name for it, in a worker that has reserved it."""

    name: str
    memory: int
    pixels_per_second: float
    device: str = "cuda"

    def feeders(self, cores: int) -> int:
        """How many workers share it, with a core each. No more than keep it busy, so that each gains by it."""
        to_keep_busy = math.ceil(self.pixels_per_second / _FED_PIXELS_A_SECOND)
        return max(1, min(to_keep_busy, self.memory // _FEEDER_GPU_BYTES, cores))


def probe() -> Gpu:
    """The GPU of this process. It raises whatever keeps the encoder from running there."""
    import torch

    from prestomap.models.presto.config import EncoderConfig
    from prestomap.models.presto.trial import Trial

    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} finds no CUDA device")
    seconds = Trial(EncoderConfig()).seconds_of_a_pixel(_TRIAL_PIXELS, "cuda")
    properties = torch.cuda.get_device_properties()
    return Gpu(properties.name, properties.total_memory, 1 / seconds)


def require_working(gpu: Gpu) -> None:
    """For each worker that is given one, since another node's GPU may be worse than the one that was probed."""
    import torch

    torch.ones(8, 8, device=gpu.device).matrix_power(2).cpu()


def choose_gpu(settings: Compute, is_present: Callable[[], bool], try_one: Callable[[], Gpu]) -> Gpu | None:
    """The GPU that models are to run on, or None for CPUs alone."""
    if settings.gpu is False:
        return None
    if settings.gpu is None and not is_present():
        return None
    try:
        return try_one()
    except Exception as error:  # torch, its drivers and Ray each have their own.
        give_up_gpus(settings, error)
        return None


def give_up_gpus(settings: Compute, error: BaseException) -> None:
    cause = redact(error).strip().partition("\n")[0]
    if settings.gpu:
        raise JobError(
            f"`compute.gpu` is true, and the GPU cannot be used ({cause}). "
            "Install a CUDA build of torch that suits its driver, or remove the key."
        ) from None
    log.warning("A GPU cannot be used (%s), so CPUs do its work. With `compute.gpu: false` none is tried.", cause)


def gpu_of_this_process(settings: Compute) -> Gpu | None:
    def is_present() -> bool:
        import torch

        return torch.cuda.is_available()

    return choose_gpu(settings, is_present, probe)


def device_of(gpu: Gpu | None) -> str:
    return gpu.device if gpu else "cpu"
