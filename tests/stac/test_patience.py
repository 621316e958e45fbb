"""Waiting for providers, asking them for less, and sharing connections."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.transform import from_origin

from prestomap.stac import budget, inventory, network, signing
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.probe import probe
from prestomap.stac.raster import PixelGrid, read_nearest
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network, OpticalSource
from tests.support import scenes
from tests.support.provider import API, Holdings, rehearsal
from tests.support.scenes import HERE, LEFT, TOP, pixel_grid, write_raster
from tests.support.servers import Reply, closed_port, file_reply, serve

JUNE = [Month(2020, 6)]
BLOB = "https://account.blob.core.windows.net/container/a.tif"


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been waited."""
    seconds = []
    monkeypatch.setattr(network, "time", type("Clock", (), {"sleep": seconds.append}))
    return seconds


def some_items(count=12, outline=HERE):
    assets = {key: {"href": f"https://host/{key}.tif"} for key in (*OpticalSource.variables, "thumbnail")}
    fields = {"outline": outline, "s2:processing_baseline": "05.00"}
    items = [scenes.item(f"day{day}", assets, f"2020-06-{day + 1:02}T10:00:00Z", **fields) for day in range(count)]
    return Holdings({(API, "sentinel-2-l2a"): items})


def search(fake, region=HERE, **settings):
    return inventory.search(OpticalSource(), region, JUNE, Network(mirrors=fake.network["mirrors"], **settings))


def searches(fake):
    return [request.body for request in fake.requests if request.body]


def test_a_search_asks_only_for_the_assets_that_it_reads():
    with rehearsal(some_items()) as fake:
        assert len(search(fake).scenes) == 12
    included = set(searches(fake)[0]["fields"]["include"])
    assert {"assets.B8A", "assets.SCL", "properties"} <= included
    assert not included & {"assets", "assets.thumbnail", "links"}


@pytest.mark.parametrize("answer", [Reply(status=400), Reply({"features": [{"id": "day0", "assets": {}}]})])
def test_a_server_that_does_not_understand_fields_is_asked_for_everything(answer):
    with rehearsal(some_items()) as fake:
        fake.before = lambda request: answer if "fields" in (request.body or {}) else None
        assert len(search(fake).scenes) == 12


def test_a_search_that_times_out_asks_for_smaller_pages_and_shorter_spans():
    def slow_if_large(request):
        if request.body and request.body["limit"] > 100:
            time.sleep(0.5)

    with rehearsal(some_items()) as fake:
        fake.before = slow_if_large
        assert len(search(fake, timeout=0.1, backoff=0).scenes) == 12
    assert [body["limit"] for body in searches(fake)][:3] == [250, 250, 62]
    assert searches(fake)[2]["datetime"] == "2020-06-01T00:00:00Z/2020-06-16T00:00:00Z"


@pytest.mark.parametrize("status", [429, 502, 503])
def test_a_search_waits_five_minutes_for_a_provider_to_come_back(waits, status, caplog):
    with rehearsal(some_items()) as fake:
        fake.before = lambda request: Reply(status=status) if request.body and sum(waits) < 300 else None
        assert len(search(fake).scenes) == 12
    assert "Waiting for it to come back" in caplog.text


def test_a_host_that_never_answers_is_given_up_within_a_minute(waits):
    with pytest.raises(ReadError, match="ConnectionError"):
        inventory.search(OpticalSource(catalog=f"http://127.0.0.1:{closed_port()}"), HERE, JUNE, Network())
    assert sum(waits) < 60


def test_a_footprint_that_runs_on_beyond_the_antimeridian_is_found():
    with rehearsal(some_items(1, shapely.box(-181.4, -17, -179, -15))) as fake:
        assert len(search(fake, shapely.box(179, -16.5, 179.2, -16.3)).scenes) == 1


class Tokens:
    """A token service that answers only while `is_open` is set."""

    def __init__(self, life):
        self.life = life
        self.issued = 0
        self.is_open = threading.Event()
        self.is_open.set()

    def __call__(self, request):
        self.is_open.wait()
        self.issued += 1
        return Reply({"msft:expiry": (datetime.now(UTC) + self.life).isoformat(), "token": f"sig={self.issued}"})


def test_a_token_is_renewed_ten_minutes_early_while_readers_go_on_with_the_old_one(monkeypatch):
    tokens = Tokens(timedelta(minutes=45))

    def after(minutes):
        later = datetime.now(UTC) + timedelta(minutes=minutes)
        monkeypatch.setattr(signing, "datetime", type("Clock", (datetime,), {"now": lambda zone: later}))
        tokens.life = timedelta(minutes=minutes + 45)
        return signing.sign(BLOB, "", settings)[-5:]

    with serve(tokens) as server:
        settings = Network(mirrors={"https://": f"{server.url}/"})
        assert (after(0), after(34), tokens.issued) == ("sig=1", "sig=1", 1)
        tokens.is_open.clear()
        assert (after(36), after(37)) == ("sig=1", "sig=1")
        tokens.is_open.set()
        assert (after(46), tokens.issued) == ("sig=2", 2)


def test_readers_share_one_patient_request_for_a_token_and_its_failure():
    with serve(lambda request: Reply(status=429)) as server, ThreadPoolExecutor(8) as pool:
        settings = Network(mirrors={"https://": f"{server.url}/"}, attempts=2, backoff=0.02)
        readers = [pool.submit(signing.sign, BLOB, "", settings) for _ in range(8)]
        assert all("HTTP 429" in str(reader.exception()) for reader in readers)
    assert len(server.requests) == 6


def test_all_processes_of_a_machine_share_one_budget_of_connections():
    program = (
        "import sys; from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "from prestomap.stac.network import Network, PatientSession\n"
        "print(flush=True); input()\n"
        "list(Pool(8).map(PatientSession(Network(connections=3)).get, [sys.argv[1]] * 16))"
    )
    with rehearsal(Holdings()) as fake:
        fake.before = lambda request: time.sleep(0.03)
        command = [sys.executable, "-c", program, fake.network["mirrors"]["https://"] + "host/file"]
        processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
        for process in processes:
            process.stdout.readline()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda process: process.communicate(b"\n"), processes))
    assert (len(fake.requests), fake.most_open["host"]) == (32, 3)


def test_the_budget_halves_when_a_read_is_throttled_and_grows_back_in_a_minute(tmp_path, monkeypatch):
    write_raster(tmp_path / "a.tif", np.array([7], "uint8"))
    refusals = [Reply(status=503)] * 2
    settings = Network(connections=32, backoff=0)
    with serve(lambda request: refusals.pop() if refusals else file_reply(tmp_path / "a.tif", request)) as server:
        assert read_nearest(Asset(href=f"{server.url}/a.tif"), pixel_grid(1), settings) == 7
    shrunk = network.budget_for(server.url, settings)
    assert shrunk.allowed() == 16
    later = time.time() + 60
    monkeypatch.setattr(budget, "time", type("Clock", (), {"time": lambda: later}))
    assert shrunk.allowed() == 32


def write_large_cog(path):
    """Its index of blocks runs far beyond the first request, and its data lies under the end of that."""
    layout = {"tiled": True, "blockxsize": 256, "blockysize": 256, "sparse_ok": True}
    corner = from_origin(LEFT - 400_000, TOP + 400_000, 10, 10)
    with rasterio.open(path, "w", "GTiff", 44_000, 44_000, 1, 32631, corner, "uint16", 0, **layout) as file:
        file.write(numbers(600), 1, window=((40_000, 40_600),) * 2)


def write_tiled_jp2(path):
    write_raster(path.with_name("plain.tif"), numbers(600))
    options = {"reversible": True, "quality": 100, "blockxsize": 256, "blockysize": 256}
    rasterio.shutil.copy(path.with_name("plain.tif"), path, driver="JP2OpenJPEG", **options)


def numbers(side):
    return np.random.default_rng(0).integers(1, 5000, (side, side), "uint16")


@pytest.mark.parametrize(("name", "write"), [("a.tif", write_large_cog), ("a.jp2", write_tiled_jp2)])
@pytest.mark.parametrize("fault", [503, 403, "cut"])
def test_whichever_request_of_a_read_fails_the_pixels_are_right(tmp_path, name, write, fault):
    write(tmp_path / name)
    failing = [None]

    def respond(request):
        reply = file_reply(tmp_path / name, request)
        if len(server.requests) != failing[0]:
            return reply
        return Reply(reply.body, reply.status, reply.headers, cut=True) if fault == "cut" else Reply(status=fault)

    def read():
        server.requests.clear()
        grid = PixelGrid.from_corner(32631, LEFT, TOP, (600, 600))
        # In a thread, as a job reads: there GDAL's own threads would not see its options.
        return pool.submit(read_nearest, Asset(href=f"{server.url}/{name}"), grid, scenes.NETWORK).result()

    with serve(respond) as server, ThreadPoolExecutor(1) as pool:
        read()
        requests = len(server.requests)
        assert requests > 3
        for failing[0] in range(1, requests + 1):
            np.testing.assert_array_equal(read(), numbers(600), err_msg=f"request {failing[0]}")


def test_a_probe_reads_every_band_across_its_blocks_even_under_cloud(tmp_path):
    """The region lies within the first block of each file. In one band, the block that meets it at a corner is junk."""
    item = scenes.optical_item(tmp_path, "a", numbers(600), classes=9)
    path = tmp_path / "tiled.tif"
    rasterio.shutil.copy(tmp_path / "a.tif", path, tiled=True, compress="deflate")
    item["assets"] = item["assets"] | {"B12": {"href": str(path)}}
    source = OpticalSource(catalog=scenes.write_catalog(tmp_path, [item]))
    region = PixelGrid.from_corner(32631, LEFT + 100, TOP - 100, (8, 8)).envelope()
    assert "all cloud" in probe(source, region, JUNE, scenes.NETWORK)

    with rasterio.open(path) as file:
        offset = int(file.get_tag_item("BLOCK_OFFSET_1_1", "TIFF", bidx=1))
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(1000))
    with pytest.raises(SourceError, match=r"item a: .*tiled\.tif cannot be read"):
        probe(source, region, JUNE, scenes.NETWORK)
