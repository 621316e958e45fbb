"""Whatever a catalogue holds, an item is used or is listed as left out."""

import json
import os
import random
from copy import deepcopy

import pytest
import shapely

from prestomap.stac import inventory
from prestomap.stac.errors import SourceError
from prestomap.stac.months import Month
from prestomap.stac.settings import LandcoverSource, OpticalSource, RadarSource, TerrainSource
from tests.support import scenes
from tests.support.scenes import HERE, NETWORK, optical_item, write_catalog
from tests.support.servers import Reply, serve

JUNE = [Month(2020, 6)]
ODD_VALUES = (
    *(None, True, 0, -1, 1e308, float("nan"), 10**400),
    *("", " ", "text", "12.5", "²", "http://[", "\0", "ftp://a/b", "\ud800", "0001-01-01T00:00:00+14:00"),
    *([], [None], [[]], [1, 2, 3], [[[0, 0], [1, 1], [0, 0]]], {}, {"href": 3}, {"type": "Polygon"}),
)


def mutated(document, draws):
    """With a few values anywhere in it replaced or taken out."""
    document = deepcopy(document)
    for _ in range(draws.randint(1, 3)):
        node = document
        while node:
            key = draws.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if isinstance(node[key], dict | list) and node[key] and draws.random() < 0.75:
                node = node[key]
            elif draws.random() < 0.2:
                del node[key]
                break
            else:
                node[key] = deepcopy(draws.choice(ODD_VALUES))
                break
    return document


def real_items(data):
    sources = {
        "sentinel-2-l2a": OpticalSource,
        "sentinel-2-c1-l2a": OpticalSource,
        "sentinel-1-rtc": RadarSource,
        "cop-dem-glo-30": TerrainSource,
        "io-lulc-annual-v02": LandcoverSource,
    }
    paths = sorted(path for path in data.glob("stac/*/items/*/*.json") if path.parent.name in sources)
    return [(sources[path.parent.name], path.parent.name, json.loads(path.read_text())) for path in paths]


def fuzz_items(data, folder, count):
    items = real_items(data)
    outcomes = {"used": 0, "left out": 0, "elsewhere": 0, "refused": 0}
    for seed in range(count):
        draws = random.Random(seed)
        source, collection, item = draws.choice(items)
        # Only what is read is worth changing. No server is to be asked for a stamp.
        used = {key: item[key] for key in ("type", "id", "geometry", "bbox", "properties")}
        used["properties"] = item["properties"] | {"updated": "2020"}
        used["assets"] = {key: asset | {"href": f"{key}.tif"} for key, asset in item["assets"].items()}
        month = Month.parse((item["properties"]["datetime"] or item["properties"]["start_datetime"])[:7])
        odd = mutated(used, draws)
        settings = source(catalog=write_catalog(folder, [odd]), collection=collection)
        try:
            listed = inventory.search(settings, shapely.box(-180, -90, 180, 90), [month], NETWORK)
            listed.model_dump_json()
        except SourceError:
            outcomes["refused"] += 1
        except Exception as error:
            pytest.fail(f"seed {seed}: {error!r}")
        else:
            outcomes["used" if listed.scenes else "left out" if listed.left_out else "elsewhere"] += 1
    return outcomes


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_no_item_gives_a_traceback(data, tmp_path, count):
    outcomes = fuzz_items(data, tmp_path, count)
    print(outcomes)
    assert min(outcomes["used"], outcomes["left out"]) > count / 10
    assert outcomes["elsewhere"] + outcomes["refused"] < count / 100


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_no_answer_of_an_api_gives_a_traceback(tmp_path, count):
    item = optical_item(tmp_path, "a", [500])
    served = {}
    with serve(lambda request: Reply(served.get(request.path, {}))) as server:
        link = {"href": f"{server.url}/search", "method": "POST", "rel": "search"}
        following = {"href": f"{server.url}/next", "method": "POST", "rel": "next", "body": {"page": 1}, "merge": True}
        following["headers"] = {"Page": "1"}
        whole = {
            "/": {"links": [link, {"rel": "data", "href": f"{server.url}/collections"}], "conformsTo": []},
            "/search": {"features": [{"id": "b"}], "numberMatched": 2, "context": {"matched": 2}, "links": [following]},
            "/next": {"features": [item], "links": []},
            "/collections": {"collections": [{"id": "s2"}]},
        }
        # Whatever host an odd href names, the request comes here.
        mirrors = {"": f"{server.url}/", server.url: server.url}
        network = NETWORK.model_copy(update={"attempts": 1, "mirrors": mirrors | {"h": f"{server.url}/"}})
        found = 0
        for seed in range(count):
            served = mutated(whole, random.Random(seed))
            try:
                found += len(
                    inventory.search(OpticalSource(catalog=server.url, collection="s2"), HERE, JUNE, network).scenes
                )
            except SourceError:
                pass
            except Exception as error:
                pytest.fail(f"seed {seed}: {error!r}")
    assert count / 10 < found < count


def test_numbers_that_are_written_as_text_are_read(tmp_path):
    clear = optical_item(tmp_path, "clear", [250], **{"eo:cloud_cover": "12.5"})
    clear["assets"]["B04"] = clear["assets"]["B04"] | {"raster:bands": [{"scale": "0.0002", "nodata": "0"}]}
    cloudy = optical_item(tmp_path, "cloudy", [9000], **{"eo:cloud_cover": "80"})
    assert scenes.red([clear, cloudy], 1, max_cloud_cover=50) == pytest.approx(0.05)


def test_what_is_no_item_is_listed_by_its_place(tmp_path):
    catalog = write_catalog(tmp_path / "scenes", [None, optical_item(tmp_path, "a", [500]), {"type": "Feature"}])
    listed = inventory.search(OpticalSource(catalog=catalog), HERE, JUNE, NETWORK)
    assert [scene.id for scene in listed.scenes] == ["a"]
    assert listed.left_out == {f"item {place} of scenes/catalog.json": "it has no id" for place in (1, 3)}


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no ? in a name")
def test_a_local_catalogue_may_lie_in_a_folder_of_any_name(farm, tmp_path):
    folder = tmp_path / "50% #1? [é];a=b"
    folder.symlink_to(farm.folder / "catalog")
    region = shapely.from_geojson((farm.folder / "region.geojson").read_text())
    listed = inventory.search(OpticalSource(catalog=str(folder)), region, [Month(2023, 6)], NETWORK)
    assert len(listed.scenes) == 3
    assert all(asset.href.startswith(str(folder)) for asset in listed.scenes[0].assets.values())
