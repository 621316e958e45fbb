"""A file that is replaced under the same name is noticed, and one that is left alone is not."""

import os
import pickle
import shutil
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
import zarr
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from prestomap.stac import ReadError, inventory
from prestomap.stac.item import Item, asset_at
from prestomap.stac.months import Month
from prestomap.stac.raster import read_nearest
from prestomap.stac.scene import Asset, Inventory, Scene
from prestomap.stac.settings import Network, RadarSource, TerrainSource, WeatherSource
from prestomap.stac.stamps import asset_stamp, local_stamp
from tests.support.scenes import HERE, NETWORK, item, pixel_grid, write_catalog, write_weather
from tests.support.servers import Reply, closed_port, serve

JUNE = Month(2020, 6)


def scene_with(**hrefs):
    assets = {name: asset_at(str(href)) for name, href in hrefs.items()}
    return Scene(id="a", time=datetime(2020, 6, 1, tzinfo=UTC), outline=HERE.wkt, assets=assets)


def searched_stamp(folder, asset, network=NETWORK, **properties):
    catalog = write_catalog(folder, [item("a", {"data": asset}, **properties)])
    (scene,) = inventory.search(TerrainSource(catalog=catalog), HERE, [JUNE], network).scenes
    return scene.stamp


def test_a_scenes_description_is_the_text_that_stored_cubes_were_fingerprinted_by():
    assets = {"vv": {"href": "https://host.test/vv.tif?key=1", "nodata": -32768}, "vh": {"href": "/data/vh.tif"}}
    radar = item("a", assets, platform="Sentinel-1A", **{"sat:orbit_state": "ascending", "proj:epsg": 32631})
    (scene,), _ = inventory.harmonise([Item(radar, "/")], RadarSource())
    assert scene.model_copy(update={"stamp": "abc"}).description() == (
        '{"id":"a","time":"2020-06-10T10:00:00Z",'
        '"outline":"POLYGON ((3.1 50.4, 3.1 50.6, 2.9 50.6, 2.9 50.4, 3.1 50.4))","assets":{'
        '"VV":{"href":"https://host.test/vv.tif","band":1,"variable":null,"scale":null,"offset":null,'
        '"nodata":-32768.0,"units":"linear","legend":null},'
        '"VH":{"href":"/data/vh.tif","band":1,"variable":null,"scale":null,"offset":null,'
        '"nodata":null,"units":"linear","legend":null}},'
        '"epsg":32631,"platform":"sentinel-1a","direction":"ascending","step_days":null,"revision":""}'
    )


def test_an_inventory_saves_its_stamps():
    found = Inventory(kind="s1", origin="", scenes=[scene_with(VV="a.tif").model_copy(update={"stamp": "abc"})])
    assert Inventory.model_validate(found.model_dump(mode="json")).scenes[0].stamp == "abc"
    assert Inventory.model_validate_json(found.model_dump_json()).scenes[0].stamp == "abc"


def test_a_local_stamp_follows_size_and_second_but_not_the_folder(tmp_path):
    def stamp(name, content, moment):
        path = tmp_path / name
        path.write_bytes(content)
        os.utime(path, (moment, moment))
        return local_stamp(scene_with(VV=path, VH="https://host.test/vh.tif"))

    first = stamp("a", b"1", 1000.25)
    assert stamp("moved", b"1", 1000) == first
    assert len({"", first, stamp("a", b"12", 1000), stamp("a", b"1", 1001)}) == 4
    assert local_stamp(scene_with(VV=tmp_path / "a", VH=tmp_path / "absent")) is None
    assert local_stamp(scene_with(VV="https://host.test/vv.tif")) == ""
    assert asset_stamp(Asset(href=str(tmp_path / "a")), NETWORK)
    assert asset_stamp(Asset(href=str(tmp_path / "absent")), NETWORK) == ""


def test_mending_one_month_of_a_zarr_store_changes_only_its_stamp(tmp_path):
    days = pd.date_range("2020-06-01", periods=60)
    store = write_weather(tmp_path / "weather", days, chunk_steps=30, t2m=(290, "K"), tp=(2, "mm"))
    for path in (tmp_path / "weather").rglob("*"):
        os.utime(path, (1000, 1000))
    scenes = inventory.search(WeatherSource(zarr=store), HERE, JUNE.onwards(2), NETWORK).scenes
    before = [local_stamp(scene) for scene in scenes]
    zarr.open_array(f"{store}/t2m")[45] = 280
    changed = [scene for scene, stamp in zip(scenes, before, strict=True) if local_stamp(scene) != stamp]
    assert [(str(scene.month), *scene.assets) for scene in changed] == [("2020-07", "temperature_2m")]
    shutil.rmtree(store)
    assert local_stamp(scenes[0]) is None


def test_what_an_item_states_is_its_stamp_and_no_server_is_asked(tmp_path):
    with serve(lambda _: Reply(headers={"ETag": "1"})) as server:
        asset = {"href": f"{server.url}/a.tif"}
        stamps = [
            searched_stamp(tmp_path, asset, updated="2021-01-01T00:00:00Z"),
            searched_stamp(tmp_path, asset, updated="2022-01-01T00:00:00Z"),
            searched_stamp(tmp_path, asset | {"updated": "2023-01-01T00:00:00Z"}),
            searched_stamp(tmp_path, asset | {"file:checksum": "1220aa"}),
            searched_stamp(tmp_path, asset | {"file:checksum": "1220bb"}),
            searched_stamp(tmp_path, asset | {"file:size": 9}),
        ]
    assert len({"", *stamps}) == 7
    assert not server.requests


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_otherwise_the_server_is_asked_through_mirrors_and_retries(tmp_path, header):
    replies = [Reply(status=503), *(Reply(b"1", headers={header: version}) for version in "aab")]
    with serve(lambda _: replies.pop(0)) as server:
        network = Network(backoff=0, mirrors={"https://host.test": server.url})
        stamps = [searched_stamp(tmp_path, {"href": f"https://host.test/a.tif?key={key}"}, network) for key in "xyz"]
    assert "" != stamps[0] == stamps[1] != stamps[2]
    assert [(request.method, request.query["key"]) for request in server.requests] == [("HEAD", key) for key in "xxyz"]


def test_a_server_that_refuses_head_gives_the_same_stamp_from_one_byte():
    modified = {"Last-Modified": "Mon, 01 Jun 2020 00:00:00 GMT"}

    def respond(request):
        if request.path == "/plain.tif":
            return Reply(b"12345", headers=modified)
        if request.method == "HEAD":
            return Reply(status=403)
        return Reply(b"1", 206, modified | {"Content-Range": "bytes 0-0/5"})

    with serve(respond) as server:
        stamps = [asset_stamp(asset_at(f"{server.url}/{name}.tif"), NETWORK) for name in ("plain", "signed")]
    assert "" != stamps[0] == stamps[1]


@pytest.mark.parametrize("reply", [Reply(b"1"), Reply(status=404, headers={"ETag": "page"}), Reply(status=500)])
def test_a_server_that_cannot_tell_gives_no_stamp_and_fails_nothing(tmp_path, reply):
    with serve(lambda _: reply) as server:
        assert searched_stamp(tmp_path, {"href": f"{server.url}/a.tif"}) == ""


def test_a_server_that_is_down_gives_no_stamp(tmp_path):
    assert searched_stamp(tmp_path, {"href": f"http://127.0.0.1:{closed_port()}/a.tif"}) == ""


def test_a_built_in_providers_files_are_not_asked_for():
    listing = {"type": "FeatureCollection", "features": [item("a", {"data": {"href": "https://host.test/a.tif"}})]}
    with serve(lambda _: Reply(listing, headers={"ETag": "1"})) as server:
        network = Network(mirrors={"https://": f"{server.url}/"})
        (scene,) = inventory.search(TerrainSource(provider="earth-search"), HERE, [JUNE], network).scenes
    assert scene.stamp == ""
    assert [request.method for request in server.requests] == ["GET"]


def test_a_private_bucket_is_asked_in_its_own_region_with_a_signature_of_what_is_sent(monkeypatch):
    def respond(request):
        if "/eu-west-1/" not in request.headers["Authorization"]:
            return Reply(status=400, headers={"x-amz-bucket-region": "eu-west-1"})
        return Reply(headers={"ETag": "1"})

    with serve(respond) as server:
        settings = {"ACCESS_KEY_ID": "mine", "SECRET_ACCESS_KEY": "hush", "SESSION_TOKEN": "t", "REGION": "us-east-1"}
        for name, value in (settings | {"ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        assert asset_stamp(asset_at("s3://bucket/my masks/a+b.tif"), NETWORK)

    sent = server.requests[-1]
    amazon_headers = {name: value for name, value in sent.headers.items() if name.lower().startswith("x-amz")}
    expected = AWSRequest(sent.method, f"{server.url}/bucket/my%20masks/a%2Bb.tif", amazon_headers)
    expected.context["timestamp"] = sent.headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials("mine", "hush", "t"), "s3", "eu-west-1")
    signature = signer.signature(signer.string_to_sign(expected, signer.canonical_request(expected)), expected)
    assert sent.headers["Authorization"].endswith(f"Signature={signature}")


@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize(("status", "is_gone"), [(404, True), (410, True), (403, False), (503, False)])
def test_only_a_remote_file_that_does_not_exist_is_gone(status, is_gone, attempts):
    with serve(lambda _: Reply(status=status)) as server, pytest.raises(ReadError) as raised:
        read_nearest(asset_at(f"{server.url}/a.tif"), pixel_grid(1), Network(attempts=attempts, backoff=0))
    assert pickle.loads(pickle.dumps(raised.value)).is_gone == is_gone


def test_a_missing_local_file_is_gone_and_a_damaged_one_is_not(tmp_path):
    (tmp_path / "damaged.tif").write_bytes(np.arange(9).tobytes())
    for name, is_gone in (("absent", True), ("damaged", False)):
        with pytest.raises(ReadError) as raised:
            read_nearest(Asset(href=str(tmp_path / f"{name}.tif")), pixel_grid(1), NETWORK)
        assert raised.value.is_gone == is_gone
