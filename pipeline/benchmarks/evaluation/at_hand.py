"""The benchmarks whose data is small enough to download: two of the paper's, and two of WorldCereal's."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.inputs import series_from_arrays
from prestomap.models.series import OPTICAL, RADAR, TERRAIN, WEATHER, Images, Series
from prestomap.pipeline.benchmarks.evaluation.benchmark import Benchmark, fixed_split, folds
from prestomap.pipeline.benchmarks.evaluation.files import fetch
from prestomap.pipeline.labels import worldcereal

_FEWEST_OF_A_CLASS = 15
_FUEL_MOISTURE_PAPER = {
    "linear": 28.20,
    "random-forest": 23.84,
    "mosaiks-rf": 28.75,
    "presto-rf": 25.98,
    "presto-finetuned": 25.28,
}
_ALGAE_BLOOMS_PAPER = {
    "linear": 0.850,
    "random-forest": 1.249,
    "mosaiks-rf": 0.972,
    "presto-rf": 0.884,
    "presto-finetuned": 0.815,
}


class LabelledSeries(NamedTuple):
    series: Series
    labels: NDArray[Any]


def earth_engine_bands(array: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """From the authors' (sample, step, 18) layout, which CropHarvest shares."""
    names = (*RADAR, *OPTICAL[:8], "B09", *OPTICAL[8:], *WEATHER, *TERRAIN)
    bands = {}
    for index, name in enumerate(names):
        divisor = 1e4 if name in OPTICAL else 1
        bands[name] = array[..., index] / divisor
    del bands["B09"]
    return bands


def fuel_moisture() -> Benchmark:
    return _regression("fuel_moisture", _FUEL_MOISTURE_PAPER, group_file="site")


def algae_blooms() -> Benchmark:
    return _regression("algae_blooms", _ALGAE_BLOOMS_PAPER)


def _regression(folder: str, paper: dict[str, float], group_file: str | None = None) -> Benchmark:
    def read(name: str) -> NDArray[Any]:
        return np.asarray(np.load(fetch(f"presto/{folder}/npy/{name}.npy")))

    bands = earth_engine_bands(read("s1_s2_era5_srtm"))
    bands["landcover"] = read("dynamic_world")
    series = series_from_arrays(bands, read("month") + 1, read("latlon"))
    return Benchmark(
        task="regression",
        metric="rmse",
        samples=Images(series, 1),
        labels=read("target"),
        splits=fixed_split(read("is_test")),
        paper=paper,
        groups=read(group_file) if group_file else None,
    )


def corsica_series() -> LabelledSeries:
    """The file has a row for each sample and month."""
    table = pd.read_parquet(fetch("worldcereal/corsica_2022_long.geoparquet"))
    months = pd.date_range("2021-11", periods=12, freq="MS")
    column_of_band = {
        **{band: f"S2-L2A-{band}" for band in OPTICAL if band != "B8A"},
        **{band: f"S1-SIGMA0-{band}" for band in RADAR},
        "temperature_2m": "AGERA5-TMEAN",
        "total_precipitation": "AGERA5-PRECIP",
    }
    numbers = {}
    for band, column in column_of_band.items():
        numbers[band] = table.pivot(index="sample_id", columns="timestamp", values=column)[months]
    samples = table.groupby("sample_id").first()
    for band in TERRAIN:
        numbers[band] = samples[band]
    return LabelledSeries(_worldcereal_series(numbers, months, samples), samples["ewoc_code"].to_numpy())


def east_africa_series() -> LabelledSeries:
    """The file has a row for each sample, and a column for each band and month."""
    table = pd.read_parquet(fetch("worldcereal/east_africa_2017_wide.parquet"))
    months = pd.date_range("2016-12", periods=12, freq="MS")
    stem_of_band = {
        **{band: f"OPTICAL-{band}" for band in OPTICAL},
        **{band: f"SAR-{band}" for band in RADAR},
        "temperature_2m": "METEO-temperature_mean",
        "total_precipitation": "METEO-precipitation_flux",
    }
    numbers = {}
    for band, stem in stem_of_band.items():
        by_month = [table.filter(like=f"{stem}-ts{step}-") for step in range(len(months))]
        numbers[band] = pd.concat(by_month, axis=1)
    numbers["elevation"] = table["DEM-alt-20m"]
    numbers["slope"] = table["DEM-slo-20m"]
    return LabelledSeries(_worldcereal_series(numbers, months, table), table["label_full"].to_numpy(str))


def _worldcereal_series(numbers: dict[str, Any], months: pd.DatetimeIndex, places: pd.DataFrame) -> Series:
    days = months.days_in_month.to_numpy()
    bands = {band: worldcereal.physical(band, table.to_numpy(float), days) for band, table in numbers.items()}
    return series_from_arrays(bands, months.to_numpy(), places[["lat", "lon"]].to_numpy())


def corsica() -> Benchmark:
    return _crop_types(corsica_series())


def east_africa() -> Benchmark:
    return _crop_types(east_africa_series())


def _crop_types(samples: LabelledSeries) -> Benchmark:
    """Five folds of 0.1 degree blocks, on the classes that have enough samples."""
    class_sizes = pd.Series(samples.labels).groupby(samples.labels).transform("size").to_numpy()
    is_common = class_sizes >= _FEWEST_OF_A_CLASS
    series = samples.series[is_common]
    labels = samples.labels[is_common].astype(str)
    block_row, block_column = np.floor(series.latlon * 10).astype(float).T
    blocks = block_row * 10_000 + block_column
    return Benchmark("classification", "macro_f1", Images(series, 1), labels, folds(labels, blocks))
