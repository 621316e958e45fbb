"""The benchmarks. Those that users download are generated here, with labels that show in the pixels."""

import json

import geopandas as gpd
import h5py
import numpy as np
import pytest
import shapely

from prestomap import pipeline
from prestomap.pipeline.benchmarks.evaluation import at_hand
from tests.support.chips import write_chip
from tests.support.jobs import cli


def scores(task, *options):
    result = cli("evaluate", task, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def on_generated(task, folder):
    return pipeline.evaluate(task, "random", folder, ["linear", "presto-rf"], seeds=[0])


def test_linear_regression_on_algae_is_near_the_papers(data):
    result = scores("algae-blooms", "--methods", "linear")
    assert result["metric"] == "rmse"
    assert result["scores"] == {"linear": pytest.approx(0.850, abs=0.03)}


def test_ablations_cut_months_and_sources(data):
    series = at_hand.algae_blooms().ablated(4, ["s1", "landcover"]).samples.series
    assert series.values.shape[1] == 4
    assert np.isnan(series.channels(("VV", "VH"))).all()
    assert np.isfinite(series.channels(("B04",))).any()
    assert (series.landcover == 9).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mnist"], "no task mnist"),
        (["corsica", "--methods", "svm"], "no method svm"),
        (["treesatai", "--data", "."], "not laid out"),
    ],
)
def test_a_wrong_request_is_explained(arguments, message):
    result = cli("evaluate", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_cropharvest(tmp_path):
    rng = np.random.default_rng(0)
    rows = []

    def series(positive):
        typical = [-10, -17, *[1000 + 2000 * positive] * 11, 295, 0.003, 300, 2, 0.3]
        return typical * rng.uniform(0.98, 1.02, (12, 18))

    (tmp_path / "features/arrays").mkdir(parents=True)
    (tmp_path / "test_features").mkdir()
    for stem, crop, lon, lat in (
        ("Kenya_maize_2020_0", "maize", 36, 0),
        ("Brazil_coffee_2020_0", "coffee", -45, -12),
        ("togo-eval", None, 1, 8),
    ):
        for index in range(20):
            positive = index % 2
            rows.append(
                {
                    "index": index,
                    "dataset": stem,
                    "lon": lon,
                    "lat": lat,
                    "is_test": False,
                    "is_crop": positive,
                    "label": crop if positive else None,
                }
            )
            with h5py.File(tmp_path / f"features/arrays/{index}_{stem}.h5", "w") as file:
                file["array"] = series(positive)
        with h5py.File(tmp_path / f"test_features/{stem}.h5", "w") as file:
            file.update(
                y=[0, 1, -1, 1], x=[series(positive) for positive in (0, 1, 1, 1)], lats=[lat] * 4, lons=[lon] * 4
            )
    gpd.GeoDataFrame(rows, geometry=[shapely.Point(0, 0)] * 60, crs=4326).to_file(
        tmp_path / "labels.geojson", index=False
    )
    result = on_generated("cropharvest", tmp_path)
    assert (result.metric, list(result.parts)) == ("f1", ["kenya", "brazil", "togo"])
    assert result.scores == {"linear": 1, "presto-rf": 1}


@pytest.mark.parametrize("label_folder", [".", "labels"])
def test_treesatai(tmp_path, label_folder):
    rng = np.random.default_rng(0)
    shares = {}
    for index in range(40):
        oak = index % 2
        name = f"{index}.tif"
        shares[name] = [["Quercus" if oak else "Pinus", 0.95], ["Pinus" if oak else "Quercus", 0.05]]
        write_chip(tmp_path / "s1/60m" / name, rng.normal(-15 + 6 * oak, 0.1, (3, 6, 6)))
        write_chip(tmp_path / "s2/60m" / name, rng.normal(1000 + 2000 * oak, 20, (12, 6, 6)))
    (tmp_path / label_folder).mkdir(exist_ok=True)
    (tmp_path / label_folder / "TreeSatBA_v9_60m_multi_labels.json").write_text(json.dumps(shares))
    (tmp_path / "train_filenames.lst").write_text("\n".join(list(shares)[:30]))
    (tmp_path / "test_filenames.lst").write_text("\n".join(list(shares)[30:]))
    assert min(on_generated("treesatai", tmp_path).scores.values()) > 0.9


def test_s2_agri100(tmp_path):
    rng = np.random.default_rng(0)
    codes = {str(index): (1, 4, 2)[index % 3] for index in range(24)}
    for folder in ("DATA", "META"):
        (tmp_path / folder).mkdir()
    for name, code in codes.items():
        parcel = rng.normal(800 * code, 20, (24, 10, 6, 7)).astype("int16")
        np.save(tmp_path / f"DATA/{name}.npy", np.pad(parcel, [(0, 0), (0, 0), (1, 0), (2, 0)]))
    (tmp_path / "META/labels.json").write_text(json.dumps({"label_44class": codes}))
    assert min(on_generated("s2-agri100", tmp_path).scores.values()) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "forest", "tuned", "default"), [("fuel-moisture", 24.9, 26, 24.5), ("algae-blooms", 0.86, 0.88, 0.9)]
)
def test_the_papers_regressions(data, task, forest, tuned, default):
    result = scores(task, "--methods", "presto-rf,presto-finetuned,default")["scores"]
    assert result["presto-rf"] == pytest.approx(forest, rel=0.02)
    assert result["presto-finetuned"] <= tuned
    assert result["default"] <= default
