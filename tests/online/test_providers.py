"""One search and one block from each keyless provider, and the download of the weights."""

import pytest
import shapely

from prestomap.models.presto.weights import Weights
from prestomap.stac import settings
from prestomap.stac.months import Month
from prestomap.stac.probe import probe

pytestmark = pytest.mark.online

SOURCES = [
    (settings.OpticalSource(), 2023),
    (settings.RadarSource(), 2023),
    (settings.WeatherSource(), 2020),
    (settings.WeatherSource(), 2023),
    *((settings.TerrainSource(collection=name), 2023) for name in ("cop-dem-glo-30", "nasadem")),
    *((settings.LandcoverSource(collection=name), 2021) for name in ("esa-worldcover", "io-lulc-annual-v02")),
    *(
        (settings.OpticalSource(provider="earth-search", collection=name), 2023)
        for name in ("sentinel-2-l2a", "sentinel-2-c1-l2a")
    ),
    (settings.TerrainSource(provider="earth-search"), 2023),
]


@pytest.mark.parametrize(
    ("source", "year"), SOURCES, ids=[f"{each.kind}-{each.provider}-{each.collection}-{year}" for each, year in SOURCES]
)
def test_a_block_of_flanders_has_plausible_values(source, year):
    assert " is about " in probe(source, shapely.box(4.05, 50.74, 4.07, 50.75), [Month(year, 6)], settings.Network())


def test_the_published_weights_download(monkeypatch, tmp_path):
    monkeypatch.delenv("PRESTOMAP_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Weights.published().config.width == 128
