"""`assess` reads its files as labels are read."""

import pandas as pd
import pytest
import shapely

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo import catalog
from tests.support.jobs import cli

pytestmark = pytest.mark.slow

RENAMED = {"wheat": "小麦", "maize": "NA"}


@pytest.fixture(scope="module")
def job(no_ray, farm, tmp_path_factory):
    maps = {"cover": farm.map(features="series", classes=RENAMED)}
    path = farm.job(tmp_path_factory.mktemp("assessed"), maps=maps, sources=farm.sources("s2"))
    pipeline.run(path)
    return path


def test_a_reference_in_a_named_encoding_keeps_a_class_called_na(farm, job, tmp_path):
    path = tmp_path / "reference.csv"
    catalog.write_labels(path, farm.land, catalog.label_pixels(farm.land, 900))
    table = pd.read_csv(path).replace(RENAMED)
    table.to_csv(path, index=False, encoding="gbk")
    result = pipeline.assess(job, reference=path, design="simple", encoding="gbk")
    assert result["left_out"].get("without a value", 0) == 0
    assert result["area_ha"]["NA"]["estimate"] > 0
    assert result["area_ha"]["小麦"]["estimate"] > 0


def test_zones_in_a_named_encoding_keep_their_names(job, tmp_path):
    path = tmp_path / "zones.csv"
    pd.DataFrame({"name": ["север"], "wkt": [shapely.box(2.9, 48.7, 3.1, 48.9).wkt]}).to_csv(path, encoding="cp1251")
    result = pipeline.assess(job, zones=path, zone_column="name", encoding="windows-1251")
    assert list(result["zones"]) == ["север"]
    assert "--encoding is russian" in cli("assess", job, "--zones", path, "--encoding", "russian").stderr
