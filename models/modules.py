"""What every torch model here needs: seeds, precision, and weights as plain arrays."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from prestomap.models.encoder import Precision as Precision
from prestomap.models.errors import ModelError
from prestomap.models.tensor_file import Arrays

Module = TypeVar("Module", bound=nn.Module)


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 only where the hardware has it: emulated, it is slower than float32.

    `PRESTOMAP_PRECISION` says what `auto` is, for results that must not depend on the machine.
    """
    chosen = os.environ.get("PRESTOMAP_PRECISION", "auto") if precision == "auto" else precision
    if chosen not in ("auto", "float32", "bfloat16"):
        raise ModelError(f"The precision is {chosen!r}. Use auto, float32 or bfloat16, in PRESTOMAP_PRECISION too.")
    if chosen != "auto":
        return torch.float32 if chosen == "float32" else torch.bfloat16
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def usable(device: str) -> str:
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise ModelError(f'device is {device}, and torch finds no GPU. Use "cpu", or install a CUDA build of torch.')
    return device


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


def arrays_of(module: nn.Module) -> Arrays:
    return {key: value.detach().cpu().numpy().copy() for key, value in module.state_dict().items()}


def loaded(module: Module, arrays: Arrays) -> Module:
    module.load_state_dict({key: torch.tensor(value) for key, value in arrays.items()})
    return module


def read_state_dict(path: Path) -> Arrays:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {key: value.detach().float().numpy() for key, value in state.items()}
    except Exception as error:  # torch raises half a dozen unrelated types for a damaged file.
        raise ModelError(
            f"{path} is corrupt, or is not a plain state dict ({type(error).__name__}). "
            "Replace the file, or name other `weights`."
        ) from error
