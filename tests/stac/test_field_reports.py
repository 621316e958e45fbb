"""Faults that others have met in reading sources. Those that need a whole job are in `e2e`."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from prestomap.models.presto.config import NORMALISATION
from prestomap.stac import inventory
from prestomap.stac.catalog import Catalog
from prestomap.stac.errors import ReadError
from prestomap.stac.item import Item
from prestomap.stac.settings import OpticalSource
from tests.support import scenes
from tests.support.scenes import HERE, NETWORK, month_of_weather, optical_item, red, write_raster, write_weather
from tests.support.servers import Reply, serve

NAN = np.nan
JUNE_HOURS = pd.date_range("2020-06-01", periods=720, freq="h")


def real(data, name):
    return json.loads(next((data / "stac/earth-search").rglob(f"{name}.json")).read_text())


def test_the_offset_goes_by_baseline_not_by_date(tmp_path):
    assert_allclose(red([optical_item(tmp_path, "old", [500])], 1), 0.05)
    assert_allclose(
        red([optical_item(tmp_path, "new", [1500, 900, 0], baseline="05.00")], 3), [0.05, 0, NAN], atol=1e-7
    )


@pytest.mark.parametrize(
    ("name", "number"), [("S2B_24MUV_20250731_0_L2A", 500), ("S2B_T24MUV_20250731T130245_L2A", 1500)]
)
def test_the_offset_is_removed_once(data, tmp_path, name, number):
    item, made = real(data, name), optical_item(tmp_path, "made", [number])
    for key, asset in item["assets"].items():
        asset["href"] = made["assets"]["SCL" if key == "scl" else "B04"]["href"]
    assert_allclose(red([item | {"geometry": made["geometry"]}], 1), 0.05, atol=1e-7)


def test_an_offset_that_cannot_be_known_is_listed_as_ambiguous(data):
    item = real(data, "S2B_24MUV_20250731_0_L2A")
    item["properties"]["earthsearch:boa_offset_applied"] = False
    used, left_out = inventory.harmonise([Item(item, "/")], OpticalSource())
    assert not used
    assert "ambiguous" in left_out[item["id"]]


def test_an_acquisition_counts_once_but_each_datastrip_counts(data):
    items = [item for page in (1, 2) for item in real(data, f"s2-l2a-page-{page}")["features"]]
    baselines = {item["id"]: item["properties"]["s2:processing_baseline"] for item in items}
    assert [baselines[scene.id] for scene in scenes.scenes_of(items, OpticalSource())] == ["05.00"] * 8
    piece = json.loads(json.dumps(items[0]))
    piece["properties"]["s2:datastrip_id"] = "S2A_OPER_MSI_L2A_DS_S2RP_20230101T000000_S20200305T102959_N05.00"
    assert len(scenes.scenes_of([*items, piece | {"id": "piece"}], OpticalSource())) == 9


def search(page):
    """The ids that a search finds at an API whose pages are `page(number, link to the page of a number)`."""

    def respond(request):
        link = {"href": f"{server.url}/search", "method": "POST"}
        if request.method == "GET":
            return Reply({"links": [link | {"rel": "search"}]})
        return page(request.body.get("page", 0), lambda number: [link | {"rel": "next", "body": {"page": number}}])

    with serve(respond) as server:
        return sorted(item.id for item in Catalog(server.url, NETWORK).items("any", HERE, None))


def test_a_page_that_repeats_for_ever_is_an_error():
    with pytest.raises(ReadError, match="keeps repeating a page"):
        search(lambda _, link: Reply({"features": [{"id": "a"}], "links": link(0)}))


def test_a_page_that_fails_once_or_is_empty_loses_nothing():
    failures = [Reply(status=500)]
    pages = [[{"id": "a"}], [{"id": "a"}, {"id": "b"}], [], [{"id": "c"}]]

    def page(number, link):
        if number == 1 and failures:
            return failures.pop()
        return Reply({"features": pages[number], "links": link(number + 1) if number < 3 else []})

    assert search(page) == ["a", "b", "c"]


def test_a_page_that_always_fails_or_a_short_list_is_an_error():
    first = {"features": [{"id": "a"}]}
    with pytest.raises(ReadError, match="HTTP 500"):
        search(lambda number, link: Reply(status=500) if number else Reply(first | {"links": link(1)}))
    with pytest.raises(ReadError, match="says that 2 match"):
        search(lambda *_: Reply(first | {"numberMatched": 2}))


def test_zeros_at_a_scenes_edge_lose_to_the_overlapping_scene(tmp_path):
    items = [optical_item(tmp_path, "a", [0, 0, 500, 500]), optical_item(tmp_path, "b", [700] * 4)]
    assert_allclose(red(items, 4), [0.07, 0.07, 0.05, 0.05], atol=1e-7)


def test_radar_zeros_are_missing(tmp_path):
    item = scenes.radar_item(tmp_path, "a", [0.1, 0, -32768, 2.0])
    assert_allclose(scenes.decibels([item], 4), [-10, NAN, NAN, 3.01], atol=1e-3)


def test_a_missing_day_does_not_dilute_the_month(tmp_path):
    rain = np.where(JUNE_HOURS.day == 9, NAN, 0.0001)[:, None, None]
    fields, _, notes = month_of_weather(zarr=write_weather(tmp_path / "w", JUNE_HOURS, t2m=(290, "K"), tp=(rain, "m")))
    assert_allclose(fields["total_precipitation"], 0.0024, rtol=1e-5)
    assert "total_precipitation for only 29 of 30 days" in notes[0]


def test_ninety_millimetres_are_three_a_day_from_any_source(tmp_path):
    for band, number in (("temperature-mean", 29000), ("precipitation-flux", 9000)):
        write_raster(tmp_path / f"2020-06-{band}.tif", np.full((9, 9), number, "uint16"), 4326, 2.55, 50.95, 0.1)
    hourly = write_weather(tmp_path / "w", JUNE_HOURS, t2m=(290, "K"), tp=(0.000125, "m"))
    for source in ({"pattern": f"{tmp_path}/{{month}}-{{band}}.tif"}, {"zarr": hourly}):
        fields = month_of_weather(**source)[0]
        assert_allclose(fields["temperature_2m"], 290)
        assert_allclose(fields["total_precipitation"], 0.003, rtol=1e-5)
        assert_allclose(fields["total_precipitation"] / NORMALISATION["total_precipitation"][1], 0.1, rtol=1e-5)
