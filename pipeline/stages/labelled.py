"""What workers do to fit a head: read the labelled pixels, then learn from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from prestomap.models import tensor_file
from prestomap.models.series import Series
from prestomap.pipeline.grid import Box, Patch
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.pixels import PIXEL
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.stages.series import Reader, Stack
from prestomap.pipeline.stages.units import Unit
from prestomap.stac.months import Month

if TYPE_CHECKING:
    from prestomap.models.modules import Precision
    from prestomap.models.presto.weights import Weights

_MOST_PROFILED = 30


class Wanted(NamedTuple):
    """A tile's labelled pixels, the units of the months that they need, and which of those the cube holds."""

    patch: Patch
    pixels: pd.DataFrame
    months: tuple[Month, ...]
    units: Sequence[Unit]
    in_cube: Sequence[bool]


def read_labelled(work: Wanted, reader: Reader) -> tuple[pd.DataFrame, Stack]:
    """What is read is also saved, as a head may be refitted when neither the cube nor the provider has it any more."""
    zone, (east, north) = work.patch.tile.zone, work.pixels[["east", "north"]].to_numpy(np.int64).T
    name, box = f"labels/series/{work.patch.tile}.safetensors", Box.around(east, north)
    identity = hashlib.sha256(east.tobytes() + north.tobytes()).hexdigest()
    saved, about = (
        tensor_file.unpack("series", content, reader.output.url(name))
        if (content := reader.output.read(name))
        else ({}, {})
    )
    saved = saved if about.get("pixels") == identity else {}
    before, parts = len(saved), []
    for unit, in_cube in zip(work.units, work.in_cube, strict=True):
        if not (part := tensor_file.below(unit.fingerprint, saved)):
            months = [unit.month] if unit.month else []
            part = (
                {
                    layer.name: box.pick(reader.cube[zone].read(layer.name, box, months), east, north).ravel()
                    for layer in reader.layers(unit.kind)
                }
                if in_cube
                else unit.at(east, north, reader.network)
            )
            saved |= tensor_file.nest(unit.fingerprint, part)
        parts.append(part)
    if len(saved) > before:
        reader.output.write(name, tensor_file.pack("series", saved, {"pixels": identity}))
    return work.pixels, reader.assemble(zone, east, north, work.months, parts)


@dataclass(frozen=True)
class Fitting:
    """One map's fit. Called with what `read_labelled` gave for every tile, it returns the head's file."""

    name: str
    spec: Map
    labels: Labels
    reader: Reader
    weights: "Weights"
    precision: "Precision"
    about: dict[str, Any]

    def __call__(self, *tiles: tuple[pd.DataFrame, Stack]) -> bytes:
        import torch

        from prestomap.models.api import Presto

        labels, series = self._observed(tiles)
        labels.check_learnable(f"maps.{self.name}", "label that a satellite observed")
        presto = Presto(
            self.weights,
            self.precision,
            "cuda" if self.spec.head == "finetune" and torch.cuda.is_available() else "cpu",
        )
        task: Any = labels.task
        options: dict[str, Any] = {"head": self.spec.head, "features": self.spec.features, "classes": labels.classes}
        head = presto.fit(series, labels.targets(), task, groups=labels.pixels["group"].to_numpy(), **options).head
        about = (
            head.about
            | self.about
            | {
                "pixels": len(series),
                "labels": labels.notes,
                "spread": None if labels.classes else float(labels.pixels["value"].std()),
                "ndvi": _profiles(labels, series),
            }
        )
        return replace(head, about=about, extras={"pixels": labels.pixels[PIXEL].to_numpy(np.int64)}).to_bytes()

    def _observed(self, tiles: Sequence[tuple[pd.DataFrame, Stack]]) -> tuple[Labels, Series]:
        """In the labels' own order, so that the fit is the same for any tiling."""
        places = pd.concat(
            [pixels.assign(part=index, row=np.arange(len(pixels))) for index, (pixels, _) in enumerate(tiles)]
        )
        table = self.labels.pixels.merge(places, on=PIXEL, how="left")
        groups = list(table.groupby(["part", "start"]))
        length = len(self.reader.months)
        parts = [
            tiles[part][1].series(own["row"].to_numpy(), Month.parse(start).onwards(length))
            for (part, start), own in groups
        ]
        series = Series.concatenate(parts)[np.argsort(np.concatenate([own.index for _, own in groups]))]
        seen = self.reader.observed_months(series) > 0
        return replace(self.labels, pixels=self.labels.pixels[seen]), series[seen]


def _profiles(labels: Labels, series: Series) -> dict[str, list[list[float | None]]]:
    """The quartiles of NDVI in each month, for the commonest classes."""
    if labels.task != "classification":
        return {}
    ndvi, values = pd.DataFrame(series.ndvi(), dtype=float), labels.pixels["value"].to_numpy()
    quartiles = {
        name: ndvi[values == name].quantile([0.25, 0.5, 0.75]).round(3)
        for name in labels.pixels["value"].value_counts().index[:_MOST_PROFILED]
    }
    return {
        name: table.astype(object).where(table.notna(), None).to_numpy().tolist() for name, table in quartiles.items()
    }
