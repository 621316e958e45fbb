"""Pre-training samples on disk: a Parquet file for each site."""

import io
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prestomap.models.series import CHANNELS, OPTICAL, RADAR, Series
from prestomap.pipeline.storage.output import FORMAT_VERSION

# A value is stored as a 16-bit multiple of its channel's scale.
MISSING = -32768
_LARGEST = 32767
_SCALE_OF_CHANNEL = {
    **dict.fromkeys(RADAR, 0.01),
    **dict.fromkeys(OPTICAL, 1e-4),
    "temperature_2m": 0.02,
    "total_precipitation": 1e-5,
    "elevation": 0.5,
    "slope": 0.01,
}
SCALES = np.array([_SCALE_OF_CHANNEL[name] for name in CHANNELS], np.float32)

ROWS_IN_GROUP = 320

# Samples, as an array of `row_type`.
Rows = NDArray[Any]


def row_type(months: int) -> np.dtype[Any]:
    """A sample. The columns of a file are these fields, with the first two as fixed-size binary."""
    return np.dtype(
        [
            ("values", "<i2", (months, len(CHANNELS))),
            ("landcover", "u1", (months,)),
            ("latitude", "<f4"),
            ("longitude", "<f4"),
            ("first_month", "u1"),
        ]
    )


def to_parquet(series: Series) -> bytes:
    """Rows are shuffled, so that each row group is a fair sample of the site. Months must follow one another."""
    series = series[np.random.default_rng(0).permutation(len(series))]
    multiples = np.rint(series.values / SCALES).clip(-_LARGEST, _LARGEST)
    packed = np.nan_to_num(multiples, nan=MISSING).astype("<i2")
    columns = {
        "values": _binary_column(packed),
        "landcover": _binary_column(series.landcover.astype("u1")),
        "latitude": series.latlon[:, 0].astype("<f4"),
        "longitude": series.latlon[:, 1].astype("<f4"),
        "first_month": (series.months[:, 0] + 1).astype("u1"),
    }
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "channels": " ".join(CHANNELS),
        "steps": " ".join(map(str, SCALES)),
    }
    table = pa.table(columns, metadata=metadata)
    file = io.BytesIO()
    pq.write_table(table, file, ROWS_IN_GROUP, use_dictionary=False, compression="zstd", write_statistics=False)
    return file.getvalue()


def _binary_column(array: NDArray[Any]) -> pa.Array:
    """Each row's bytes as one cell."""
    cell_type = pa.binary(array[0].nbytes)
    return pa.Array.from_buffers(cell_type, len(array), [None, pa.py_buffer(array.tobytes())])


def read_rows(source: str | pa.NativeFile, months: int, group: int | None = None) -> Rows:
    """A whole file, or one of its row groups."""
    with pq.ParquetFile(source) as file:
        table = file.read(use_threads=False) if group is None else file.read_row_group(group, use_threads=False)
    rows = np.empty(len(table), row_type(months))
    for column_name, column in zip(table.column_names, table.columns, strict=True):
        field = rows[column_name]
        _, data = column.combine_chunks().buffers()
        field[:] = np.frombuffer(data, field.dtype, field.size).reshape(field.shape)
    return rows
