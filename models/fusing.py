"""Compiling a network for a GPU.

Presto is so narrow that a GPU spends its time moving tokens between small operations. `torch.compile` fuses those. It
takes half a minute, so only long training asks for it.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

log = logging.getLogger(__name__)


def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # Triton, its C compiler and the driver each have their own.
        cause = str(error).strip().partition("\n")[0]
        log.warning("torch cannot compile for this GPU (%s), so it runs more slowly.", cause)
        return False
    return True


def fuse(*modules: nn.Module) -> None:
    """Each is compiled at its next call, for any number of pixels and tokens."""
    if _can_compile(next(modules[0].parameters()).device):
        for module in modules:
            module.compile(dynamic=True)


@contextmanager
def unfused() -> Iterator[None]:
    """For rare work of another kind, such as validation, which would be compiled all over again."""
    with torch.compiler.set_stance("force_eager"):
        yield
