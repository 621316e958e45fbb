"""Arrays as PNG pictures, in URLs that lie within the page."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from prestomap.pipeline.results.colours import rgb

Pixels = NDArray[np.float32]

_CLEAR = 255


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def indexed(indices: NDArray[Any], colours: Sequence[str]) -> str:
    """From (y, x) indices into `colours`. NaN is transparent."""
    image = Image.fromarray(np.nan_to_num(indices, nan=_CLEAR).astype(np.uint8))
    image.putpalette([part for colour in colours for part in rgb(colour)] + [0] * 3 * (256 - len(colours)))
    image.info["transparency"] = _CLEAR
    return data_url(image)


def true_colour(bands: Pixels) -> str:
    """From (3, y, x), with one stretch for all three so that the colours stay true."""
    known = np.isfinite(bands).all(0)
    low, high = np.quantile(bands[:, known], [0.005, 0.995]) if known.any() else (0, 1)
    low = min(low, 0.0) if high > 0 else low
    shades = (np.nan_to_num(bands - low) / max(high - low, 1e-6)).clip(0, 1) ** 0.9
    return data_url(Image.fromarray((np.dstack([*shades, known]) * 255).astype(np.uint8)))
