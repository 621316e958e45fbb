"""The file that encoders and heads are kept in: safetensors, with a versioned JSON description in its header."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from prestomap.models.errors import ModelError

# The format of each kind of file that is not 1. An earlier release would misread these, and so must refuse them.
_FORMATS = {"head": 2, "student": 2, "adapted network": 2}
_KEY = "prestomap"

Arrays = dict[str, NDArray[Any]]


def pack(kind: str, arrays: Mapping[str, NDArray[Any]], description: Mapping[str, Any]) -> bytes:
    header = json.dumps({"kind": kind, "format_version": _FORMATS.get(kind, 1), **description}, sort_keys=True)
    return safetensors.numpy.save({key: np.asarray(value, order="C") for key, value in arrays.items()}, {_KEY: header})


def unpack(kind: str, content: bytes, name: str) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and description in a file of the given kind. `name` is for messages."""
    try:
        arrays = safetensors.numpy.load(content)
        # The library reads metadata only from a local path. The header is JSON after its length in 8 bytes.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        description = json.loads(header["__metadata__"][_KEY])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ModelError(f"{name} is damaged, or is not a prestomap {kind} ({error}). Replace the file.") from error
    if (found := description.pop("kind")) != kind:
        raise ModelError(f"{name} holds a {found}, where the {kind} was expected. Name another file.")
    version = description.pop("format_version")
    newest = _FORMATS.get(kind, 1)
    if version > newest:
        raise ModelError(f"{name} has format {version}, and this release reads {newest}. Upgrade prestomap.")
    return arrays, description


def nest(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    return {f"{prefix}.{key}": value for key, value in arrays.items()}


def below(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    return {key.removeprefix(f"{prefix}."): value for key, value in arrays.items() if key.startswith(f"{prefix}.")}
