"""Pictures of a sample set, and of what a model in training makes of it."""

import io
import math
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import shapely
from matplotlib.figure import Figure
from numpy.typing import NDArray

_STRATA_SHOWN = 25


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


@mpl.rc_context({"text.parse_math": False})
def draw_sites(manifest: dict[str, Any], region: shapely.Geometry) -> bytes:
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    where, strata, gaps = figure.subplots(1, 3, width_ratios=[1.5, 1, 1])
    sites, rows = pd.DataFrame(manifest["sites"]), manifest["samples"]
    figure.suptitle(
        f"{len(sites):,} sites: {rows['training']:,} samples for training and {rows['validation']:,} for validation"
    )
    for ring in shapely.get_rings(shapely.get_parts(region)):
        where.plot(*ring.xy, color="0.7", linewidth=0.8)
    for split, own in sites.groupby("split"):
        lat, lon = np.array(own["latlon"].tolist()).T
        where.scatter(lon, lat, float(np.clip(3000 / len(sites), 2, 40)), label=str(split))
    where.set(xlabel="longitude", ylabel="latitude", aspect=1 / max(0.3, math.cos(math.radians(region.centroid.y))))
    where.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)

    largest = sorted(manifest["strata"], key=lambda each: -each["sites"])[:_STRATA_SHOWN][::-1]
    names = [", ".join(filter(None, (each["zone"][:30], each["cover"]))) or "not stratified" for each in largest]
    strata.barh(range(len(names)), [each["sites"] for each in largest], tick_label=names)
    strata.set(xlabel="sites", title="Strata" if len(names) == len(manifest["strata"]) else "The largest strata")
    for source, shares in manifest["gaps"].items():
        gaps.plot(np.arange(len(shares)) + 1, 100 * np.array(shares), marker=".", label=source)
    gaps.set(xlabel=f"month, from {manifest['start']}", ylabel="% missing", title="Gaps")
    gaps.legend(frameon=False)
    return png(figure)


def draw_reconstructions(
    truth: NDArray[Any], predicted: NDArray[Any], hidden: NDArray[Any], channels: tuple[str, ...]
) -> bytes:
    """From (pixel, step, channel) normalised values."""
    figure = Figure(figsize=(2.6 * len(truth) + 0.5, 1.8 * len(channels) + 0.8), layout="constrained")
    figure.suptitle(
        "Held-out pixels: the truth (line), what the model saw (dots), and what it made of the rest (crosses)"
    )
    steps = np.arange(truth.shape[1]) + 1
    for (row, pixel), axes in np.ndenumerate(
        figure.subplots(len(channels), len(truth), sharex=True, sharey="row", squeeze=False)
    ):
        own, masked = truth[pixel, :, row], hidden[pixel, :, row]
        axes.plot(steps, own, color="0.6")
        axes.locator_params("x", integer=True)
        axes.plot(steps[~masked], own[~masked], "o", color="0.2", markersize=4)
        axes.plot(steps[masked], predicted[pixel, masked, row], "x", color="tab:red")
        axes.set(ylabel="" if pixel else channels[row], xlabel="month" if row == len(channels) - 1 else "")
    return png(figure)
