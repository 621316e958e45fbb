"""The benchmarks that the user downloads. `docs/evaluation.md` gives each folder's layout."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.inputs import images_from_arrays, series_from_arrays
from prestomap.models.series import OPTICAL, RADAR, Images
from prestomap.pipeline.benchmarks.evaluation.at_hand import earth_engine_bands
from prestomap.pipeline.benchmarks.evaluation.benchmark import Benchmark, Split, fixed_split, folds
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.training.chip_folders import read_chip_folder, read_raster

_JULY = 7


class _Country(NamedTuple):
    """A CropHarvest task. With no `crop`, it is to tell any crop from none. The scores are the paper's F1."""

    test_files: str
    crop: str | None
    bounds: tuple[float, float, float, float]
    random_forest: float
    presto_linear: float


_CROPHARVEST = {
    "kenya": _Country("Kenya_maize*.h5", "maize", (33.89, -4.68, 41.86, 5.51), 0.559, 0.816),
    "brazil": _Country("Brazil_coffee*.h5", "coffee", (-73.99, -33.77, -34.73, 5.25), 0.0, 0.891),
    "togo": _Country("togo-eval*.h5", None, (-0.17, 5.92, 1.87, 11.14), 0.756, 0.798),
}
_CROPHARVEST_MONTHS = np.array([2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 1])
_CROPHARVEST_UNLABELLED = -1


class _TreeSatSensor(NamedTuple):
    """`presto_rf` is the paper's score."""

    bands: tuple[str, ...]
    divisor: float
    presto_rf: float


_TREESAT = {
    "s1": _TreeSatSensor(RADAR, 1, 0.3834),
    "s2": _TreeSatSensor(("B02", "B03", "B04", "B08", "B05", "B06", "B07", "B8A", "B11", "B12"), 1e4, 0.5529),
}
_TREESAT_LEAST_SHARE = 0.07
_TREESAT_LABELS = "TreeSatBA_v9_60m_multi_labels.json"

_AGRI_CLASSES = (1, 4, 5, 6, 9, 12, 14, 16, 18, 19, 23, 28, 31, 34, 36)
_AGRI_DAYS_OF_2017 = (
    3, 13, 43, 73, 93, 113, 133, 153, 163, 173, 183, 188, 193, 198, 203, 218, 233, 238, 248, 253, 263, 278, 283, 288,
)  # fmt: skip
_AGRI_CENTRE = (46.441, 5.017)
_AGRI_SIDE = 5
_AGRI_TRAINING_PARCELS = 100


def eurosat(folder: Path) -> dict[str, Benchmark]:
    """Five folds of the chips in the folder, pooled to 8 x 8 pixels. They are undated, and taken for February."""
    chips = read_chip_folder(folder)
    splits = folds(chips.labels, groups=np.arange(len(chips.labels)))
    paper = {"presto-finetuned": 0.953}
    return {"": Benchmark("classification", "accuracy", chips.for_presto(), chips.labels, splits, paper)}


class _CropHarvestSamples(NamedTuple):
    """(sample, step, 18) `values`, with a label of 0 or 1 and a (lat, lon) for each."""

    values: NDArray[Any]
    labels: NDArray[Any]
    latlon: NDArray[Any]


def cropharvest(folder: Path) -> dict[str, Benchmark]:
    table = gpd.read_file(folder / "labels.geojson")
    table["path"] = [
        folder / f"features/arrays/{index}_{dataset}.h5"
        for index, dataset in zip(table["index"], table["dataset"], strict=True)
    ]
    benchmarks = {}
    for name, country in _CROPHARVEST.items():
        training_rows = _training_rows(table, country)
        test_files = sorted((folder / "test_features").glob(country.test_files))
        if training_rows.empty or not test_files:
            raise JobError(
                f"{folder} has no features or no test_features/{country.test_files} for {name}. "
                "Download all of CropHarvest."
            )
        parts = [_read_training(training_rows, country.crop), *map(_read_test, test_files)]
        bands = earth_engine_bands(np.concatenate([part.values for part in parts]))
        series = series_from_arrays(bands, _CROPHARVEST_MONTHS, np.vstack([part.latlon for part in parts]))
        benchmarks[name] = Benchmark(
            task="classification",
            metric="f1",
            samples=Images(series, 1),
            labels=np.concatenate([part.labels for part in parts]),
            splits=fixed_split(np.arange(len(series)) >= len(training_rows)),
            paper={"random-forest": country.random_forest, "presto-linear": country.presto_linear},
        )
    return benchmarks


def _training_rows(table: pd.DataFrame, country: _Country) -> pd.DataFrame:
    west, south, east, north = country.bounds
    in_country = table["lon"].between(west, east) & table["lat"].between(south, north)
    rows = table[in_country & ~table["is_test"].astype(bool)]
    rows = rows[rows["path"].map(Path.exists).astype(bool)]
    if not country.crop:
        return rows
    # The negatives are the other named crops, and as many places without a crop.
    is_crop = rows["is_crop"].astype(bool)
    positives = rows[rows["label"] == country.crop]
    other_crops = rows[is_crop & rows["label"].notna() & (rows["label"] != country.crop)]
    no_crop = rows[~is_crop].sample(frac=1, random_state=42)
    if len(other_crops):
        no_crop = no_crop.head(len(other_crops))
    return pd.concat([positives, other_crops, no_crop])


def _read_training(rows: pd.DataFrame, crop: str | None) -> _CropHarvestSamples:
    import h5py

    values = []
    for path in rows["path"]:
        with h5py.File(path) as file:
            values.append(file["array"][:])
    is_positive = rows["label"] == crop if crop else rows["is_crop"]
    return _CropHarvestSamples(np.stack(values), is_positive.to_numpy(int), rows[["lat", "lon"]].to_numpy())


def _read_test(path: Path) -> _CropHarvestSamples:
    import h5py

    with h5py.File(path) as file:
        labels = file["y"][:]
        values = file["x"][:]
        latlon = np.column_stack([file["lats"][:], file["lons"][:]])
    is_labelled = labels != _CROPHARVEST_UNLABELLED
    return _CropHarvestSamples(values[is_labelled], labels[is_labelled].astype(int), latlon[is_labelled])


def treesatai(folder: Path) -> dict[str, Benchmark]:
    label_file = folder / _TREESAT_LABELS
    if not label_file.exists():
        label_file = folder / "labels" / _TREESAT_LABELS
    shares = json.loads(label_file.read_bytes())
    training_files = (folder / "train_filenames.lst").read_text().split()
    test_files = (folder / "test_filenames.lst").read_text().split()
    files = training_files + test_files
    is_test = np.arange(len(files)) >= len(training_files)
    labels = _genera_present(shares, files)
    is_learnable = labels[~is_test].any(0)
    labels = labels[:, is_learnable]

    benchmarks = {}
    for name, sensor in _TREESAT.items():
        rasters = [read_raster(folder / name / "60m" / file) for file in files]
        pixels = np.stack([raster.pixels for raster in rasters]) / sensor.divisor
        bands = {band: pixels[:, index] for index, band in enumerate(sensor.bands)}
        samples = images_from_arrays(bands, _JULY, np.array([raster.latlon for raster in rasters]))
        paper = {"presto-rf": sensor.presto_rf}
        benchmarks[name] = Benchmark("multilabel", "weighted_f1", samples, labels, fixed_split(is_test), paper)
    return benchmarks


def _genera_present(shares: dict[str, list[tuple[str, float]]], files: list[str]) -> NDArray[np.bool_]:
    """(file, genus), from each file's genera and their shares."""
    genera = sorted({genus for pairs in shares.values() for genus, _ in pairs})
    is_present = np.zeros((len(files), len(genera)), bool)
    for row, file in enumerate(files):
        for genus, share in shares[file]:
            is_present[row, genera.index(genus)] = share > _TREESAT_LEAST_SHARE
    return is_present


def s2_agri100(folder: Path) -> dict[str, Benchmark]:
    """A square of 5 x 5 pixels from each parcel."""
    code_of_parcel = json.loads((folder / "META/labels.json").read_bytes())["label_44class"]
    squares = []
    codes = []
    for path in sorted((folder / "DATA").glob("*.npy")):
        code = code_of_parcel[path.stem]
        if code not in _AGRI_CLASSES:
            continue
        square = _first_square(np.load(path))
        if square is not None:
            squares.append(square)
            codes.append(code)
    numbers = np.stack(squares)
    labels = np.array(codes)
    bands = {band: numbers[:, :, index] / np.float32(1e4) for index, band in enumerate(OPTICAL)}
    dates = np.datetime64("2016-12-31") + np.array(_AGRI_DAYS_OF_2017, "timedelta64[D]")
    samples = images_from_arrays(bands, dates, _AGRI_CENTRE)
    splits = partial(_agri_splits, labels)
    return {"": Benchmark("classification", "accuracy", samples, labels, splits, {"presto-finetuned": 0.6889})}


def _agri_splits(labels: NDArray[Any], seed: int) -> list[Split]:
    """Train on 100 parcels of each class, or on half of a small class, and test the rest."""
    draws = pd.Series(np.random.default_rng(seed).random(len(labels)))
    by_class = draws.groupby(labels)
    training_size = np.minimum(_AGRI_TRAINING_PARCELS, by_class.transform("size") / 2)
    is_test = by_class.rank() > training_size
    return [Split.testing(is_test.to_numpy())]


def _first_square(parcel: NDArray[Any]) -> NDArray[Any] | None:
    """The first square of a (step, band, y, x) parcel that lies wholly inside it. Outside is 0."""
    is_inside = parcel[0, 0] != 0
    squares = np.lib.stride_tricks.sliding_window_view(is_inside, (_AGRI_SIDE, _AGRI_SIDE))
    corners = np.argwhere(squares.all((2, 3)))
    if not len(corners):
        return None
    y, x = corners[0]
    return parcel[..., y : y + _AGRI_SIDE, x : x + _AGRI_SIDE].copy()
