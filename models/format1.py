"""How model files of format 1 differ from today's. It is applied as a file is loaded.

A file that was loaded and saved again, or exported, may have a later number and still hold these keys. So the keys
decide, not the number.
"""

from typing import Any

import numpy as np

from prestomap.models import tensor_file
from prestomap.models.heads.forest import leaf_arrays
from prestomap.models.heads.growing import Leaves
from prestomap.models.tensor_file import Arrays

_MODELS = ("head", "adapted network")
# Of a model's extra arrays, only a change's spectral shift does not show where a label is.
_PUBLIC_EXTRA = "shift"


def head_description(description: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no limits or alternatives, scores every block, and has channels in place of a view."""
    details = dict(description["about"])
    upgraded = {"limits": None, "alternatives": [], **description, "about": details}
    if "channels" in details:
        upgraded["channels"] = details.pop("channels")
    accuracy = details.get("accuracy", {})
    if "blocks" in accuracy:
        details["accuracy"] = {"scored_blocks": accuracy["blocks"], **accuracy}
    return upgraded


def head_arrays(arrays: Arrays, description: dict[str, Any]) -> Arrays:
    """Format 1 has every output at every node of a forest. It calibrates all classes with one power, and no bias."""
    arrays = dict(arrays)
    for key in [key for key in arrays if key.endswith(".nodes")]:
        forest = key.removesuffix(".nodes")
        if f"{forest}.values" in arrays:
            values = arrays.pop(f"{forest}.values")
            arrays |= tensor_file.nest(forest, leaf_arrays([Leaves.of(values, arrays[key][:, 0])], values.shape[1]))
    power = description.get("power", 1)
    if power == 1:
        return arrays
    classes = len(description["classes"])
    calibration = {"powers": np.full(classes, power, np.float32), "biases": np.zeros(classes, np.float32)}
    return arrays | tensor_file.nest("calibration", calibration)


def label_places(content: bytes, name: str) -> Arrays:
    """The labels' places and pictures, which format 1 keeps in the file of a head or an adapted network."""
    header = tensor_file.read_header(_MODELS, content, name)
    private = _private_keys(header)
    if not private:
        return {}
    arrays, _ = tensor_file.unpack(header.kind, content, name)
    return tensor_file.below("extras", {key: arrays[key] for key in private})


def without_label_places(content: bytes, name: str) -> bytes:
    """The file of a head or an adapted network, fit to be shared."""
    header = tensor_file.read_header(_MODELS, content, name)
    private = _private_keys(header)
    if not private:
        return content
    arrays, description = tensor_file.unpack(header.kind, content, name)
    public = {key: array for key, array in arrays.items() if key not in private}
    return tensor_file.pack(header.kind, public, description)


def _private_keys(header: tensor_file.Header) -> list[str]:
    return [key for key in header.shapes if key.startswith("extras.") and key != f"extras.{_PUBLIC_EXTRA}"]
