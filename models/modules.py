"""What every torch model here needs: seeds, precision, and weights as plain arrays."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from prestomap.models.encoder import Precision as Precision
from prestomap.models.encoder import chosen_precision
from prestomap.models.tensor_file import Arrays

Module = TypeVar("Module", bound=nn.Module)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """For torch, `auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32."""
    chosen = chosen_precision(precision)
    if chosen != "auto":
        return torch.float32 if chosen == "float32" else torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def mixed(precision: Precision, device: torch.device) -> torch.autocast:
    """Matrix products in the chosen precision, with weights and their updates in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=choose_dtype(precision, device) == torch.bfloat16)


def repeatable_convolutions() -> AbstractContextManager[None]:
    """A GPU's fastest sum their gradients in any order, and a few steps make that a visible difference."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def to_device(array: NDArray[Any], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """A contiguous copy. To a GPU it goes through pinned memory, and does not wait."""
    pinned = torch.device(device).type == "cuda"
    staged = torch.empty(array.shape, dtype=dtype, pin_memory=pinned)
    np.copyto(staged.numpy(), array, casting="unsafe")
    return staged.to(device, non_blocking=pinned)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and leave the caller's own sequence as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def torch_threads(count: int, each: int) -> Iterator[ThreadPoolExecutor]:
    """A pool of so many threads, `each` with so many of torch's own."""
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(each,)) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)


def arrays_of(module: nn.Module) -> Arrays:
    return {key: value.detach().cpu().numpy().copy() for key, value in module.state_dict().items()}


def loaded(module: Module, arrays: Arrays) -> Module:
    module.load_state_dict({key: torch.tensor(value) for key, value in arrays.items()})
    return module
