"""A finished map store, opened from its own metadata alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Zone
from prestomap.pipeline.stores.layers import Layer
from prestomap.pipeline.stores.output import Output, check_format
from prestomap.pipeline.stores.store import FRAME, LEVEL, Arrays, Frame


@dataclass(frozen=True)
class MapStore:
    attributes: dict[str, Any]
    zones: dict[Zone, Arrays]

    @classmethod
    def open(cls, store: Output) -> "MapStore":
        if (root := store.read_json("zarr.json")) is None:
            raise JobError(f"There are no maps at {store.root}. Run their job first.")
        check_format(root["attributes"].get("prestomap:format_version"), store.root)
        if not root["attributes"]["complete"]:
            raise JobError(f"{store.root} is not complete. Run its job to the end first.")
        nodes = root["consolidated_metadata"]["metadata"].values()
        frames = [Frame.from_json(node["attributes"][FRAME]) for node in nodes if FRAME in node["attributes"]]
        return cls(root["attributes"], {frame.extent.zone: Arrays(store, frame) for frame in frames})

    def layer(self, name: str) -> Layer:
        if name not in self.attributes["layers"]:
            raise JobError(f"There is no map `{name}`. The store has {', '.join(self.attributes['maps']) or 'none'}.")
        arrays = next(iter(self.zones.values()))
        array = arrays.open(name)
        about: dict[str, Any] = dict(array.attrs)
        leading = getattr(array.metadata, "dimension_names", [""])[0] if array.ndim == 3 else None
        index = tuple(np.asarray(arrays.open(leading)[:]).tolist()) if leading else ()
        return Layer(
            name,
            str(array.dtype),
            about,
            about.get("scale_factor"),
            leading,
            index,
            "mode" if "flag_values" in about else "mean",
        )


def class_names(layer: Layer) -> dict[int, str]:
    """Each code's name; nothing for a layer of values."""
    return dict(zip(layer.attributes.get("flag_values", ()), layer.attributes.get("class_names", ()), strict=True))


def read_level(arrays: Arrays, layer: Layer, level: int) -> NDArray[np.float32]:
    return layer.unpack(np.asarray(arrays.open(layer.name, str(level) if level else LEVEL)[...]))
