import json
import os
from pathlib import Path

import numpy as np
import pytest

from prestomap.stac import inventory, network, raster
from prestomap.stac.access import locate
from prestomap.stac.errors import SourceError
from prestomap.stac.footprint import from_box, search_boxes
from prestomap.stac.item import asset_at
from prestomap.stac.months import Month
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network, OpticalSource
from prestomap.stac.sources import optical
from tests.support.scenes import HERE, NETWORK, optical_item, pixel_grid, write_raster
from tests.support.servers import Reply, file_reply, serve


def test_a_post_waits_as_long_as_retry_after_asks(monkeypatch):
    waits, replies = [], [Reply({}), Reply(status=429, headers={"Retry-After": 7})]
    monkeypatch.setattr(network.time, "sleep", waits.append)
    with serve(lambda _: replies.pop()) as server:
        assert network.PatientSession(NETWORK).post(server.url, json={}).status_code == 200
    assert max(waits) == 7


def test_copernicus_needs_keys_and_signs_with_them(tmp_path, monkeypatch):
    asset = Asset(href="s3://eodata/a.tif")
    for name in ("AWS_ACCESS_KEY_ID", "CDSE_S3_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SourceError, match="CDSE_S3_ACCESS_KEY"):
        locate(asset, NETWORK)
    monkeypatch.setenv("CDSE_S3_ACCESS_KEY", "mine")
    monkeypatch.setenv("CDSE_S3_SECRET_KEY", "hush")
    write_raster(tmp_path / "eodata/a.tif", np.array([7], "uint8"))
    with serve(lambda request: file_reply(tmp_path / request.path[1:], request)) as server:
        mirror = Network(attempts=1, mirrors={"https://eodata.dataspace.copernicus.eu": server.url})
        assert raster.read_nearest(asset, pixel_grid(1), mirror) == 7
    assert all("Credential=mine/" in request.headers["Authorization"] for request in server.requests)


def test_an_open_bucket_is_read_without_the_users_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "mine")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    location = locate(Asset(href="s3://copernicus-dem-30m/a.tif"), NETWORK)
    assert location.url == "https://copernicus-dem-30m.s3.eu-central-1.amazonaws.com/a.tif"
    assert "mine" not in location.options.values()


def test_a_large_region_is_searched_in_small_boxes_that_cover_it():
    region = from_box(170, -20, -171, -9)
    boxes = [from_box(*box) for box in search_boxes(region)]
    assert max(box.area for box in boxes) <= 16
    assert sum(box.area for box in boxes) == pytest.approx(region.area)


@pytest.fixture
def no_aws_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def private_catalogue(folder):
    item = optical_item(folder, "a", [500])
    for asset in item["assets"].values():
        asset["href"] = Path(asset["href"]).name
    (folder / "item.json").write_text(json.dumps(item))
    (folder / "catalog.json").write_text(json.dumps({"links": [{"rel": "item", "href": "./item.json"}]}))


def red_of(catalog, settings=NETWORK):
    found = inventory.search(OpticalSource(catalog=catalog), HERE, [Month(2020, 6)], settings)
    return optical.composite(found.scenes, pixel_grid(1), settings)["B04"].item(), found


@pytest.mark.usefixtures("no_aws_settings")
@pytest.mark.parametrize("profile", ["keys", "role"])
def test_an_aws_profile_reaches_a_private_catalogue_and_its_assets(tmp_path, monkeypatch, profile):
    private_catalogue(tmp_path)
    role = (
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>role</AccessKeyId>"
        "<SecretAccessKey>b</SecretAccessKey><SessionToken>c</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
        "</Credentials></AssumeRoleResult></AssumeRoleResponse>"
    )

    def respond(request):
        if request.method == "POST":
            return Reply(role.encode())
        is_signed = f"Credential={profile}/" in request.headers.get("Authorization", "")
        return file_reply(tmp_path / Path(request.path).name, request) if is_signed else Reply(status=403)

    (tmp_path / "credentials").write_text("[keys]\naws_access_key_id = keys\naws_secret_access_key = hush\n")
    (tmp_path / "config").write_text(
        "[profile role]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = keys\n"
    )
    with serve(respond) as server:
        monkeypatch.setenv("AWS_PROFILE", profile)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert red_of("s3://bucket/scenes/catalog.json")[0] == pytest.approx(0.05)


@pytest.mark.usefixtures("no_aws_settings")
def test_a_role_at_a_metadata_address_is_used_only_on_request(monkeypatch):
    keys = {"AccessKeyId": "node", "SecretAccessKey": "b", "Token": "c", "Expiration": "2999-01-01T00:00:00Z"}
    with serve(lambda request: Reply(keys)) as server:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", server.url)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        assert (locate(Asset(href="s3://bucket/a.tif"), NETWORK).keys, server.requests) == (None, [])
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        assert locate(Asset(href="s3://bucket/a.tif"), NETWORK).keys.access_key == "node"


@pytest.mark.usefixtures("no_aws_settings")
def test_a_profile_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "mine")
    with pytest.raises(SourceError, match=r"AWS credentials cannot be used.*mine"):
        locate(Asset(href="s3://bucket/a.tif"), NETWORK)


@pytest.mark.parametrize(
    "catalog", ["https://mine.blob.core.windows.net/c/catalog.json?se=2999-01-01&sig=hush", "az://c/catalog.json"]
)
def test_a_users_own_sas_token_reaches_all_of_their_container_and_is_told_to_nobody(tmp_path, monkeypatch, catalog):
    private_catalogue(tmp_path)
    if catalog.startswith("az"):
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "mine")
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "?se=2999-01-01&sig=hush")

    def respond(request):
        is_signed = request.query.get("sig") == "hush"
        return file_reply(tmp_path / Path(request.path).name, request) if is_signed else Reply(status=403)

    with serve(respond) as server:
        red, found = red_of(catalog, Network(mirrors={"https://": f"{server.url}/"}, attempts=1))
    assert red == pytest.approx(0.05)
    assert all(request.path.startswith("/mine.blob.core.windows.net/c/") for request in server.requests)
    assert "hush" not in found.model_dump_json()


def test_an_own_token_that_has_expired_is_named():
    asset = asset_at("https://mine.blob.core.windows.net/c/a.tif?se=2020-01-01&sig=hush")
    with (
        serve(lambda request: Reply(status=404)) as server,
        pytest.raises(SourceError, match=r"SAS token .* has expired"),
    ):
        locate(asset, Network(mirrors={"https://": f"{server.url}/"}))


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_file_mentions_the_token_and_the_keys_and_shows_neither(status):
    with serve(lambda request: Reply(status=status)) as server, pytest.raises(SourceError) as refusal:
        raster.read_nearest(asset_at(f"{server.url}/a.tif?sig=hush"), pixel_grid(1), Network(attempts=1))
    assert f"HTTP {status}. If it needs a SAS token or keys" in str(refusal.value)
    assert "hush" not in str(refusal.value)
