"""The output, its lock and its stores behave alike on a disk, on S3 and on Azure."""

import os
import secrets
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from prestomap.pipeline.errors import JobError, StaleError
from prestomap.pipeline.grid import Box, Extent, Zone
from prestomap.pipeline.storage import lock, verify
from prestomap.pipeline.storage.arrays import Shard
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.layout import ArrayLayout
from prestomap.pipeline.storage.manifest import Manifest
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import LostFileError, Records
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions, open_published
from prestomap.stac.months import Month
from tests.support import storage

ZONE = Zone(32631)
MAY = Month(2023, 5)
MADE = Provenance.of({"the scenes": 1})

# Tiles of 128 pixels make sheets of 1,024, in 64 chunks. The extent has two sheets side by side.
SHEETS = Extent(ZONE, 128, west=384, south=4216, east=400, north=4224)
SHEET = Box(384 * 128, 4216 * 128, 392 * 128, 4224 * 128)
RADAR = Layer("VV", "s1", "value", "int16", scale=0.01, extra_dim="time")
# No two of its chunks, rows or columns are alike.
NUMBERS = (np.arange(1024 * 1024).reshape(1024, 1024) % 30_011).astype("int16")
# Rows 1,000 to 1,019 and columns 880 to 909, which lie in the last chunk and the one beside it.
PART = Box(SHEET.west + 880, SHEET.north - 1020, SHEET.west + 910, SHEET.north - 1000)
INDEX_BYTES = 64 * 16 + 4

TILE = Extent(ZONE, 16, west=3120, south=33776, east=3121, north=33777)
HEIGHT = Layer("height", "height", "value", "int16", overview=None)


@pytest.fixture(scope="module", params=["disk", *storage.SERVERS])
def bucket(request):
    if request.param == "disk":
        yield None
        return
    with storage.SERVERS[request.param]() as served, served.in_environment():
        yield served


@pytest.fixture
def output(bucket, tmp_path):
    return Output(f"{bucket.url}/{secrets.token_hex(4)}" if bucket else str(tmp_path))


@pytest.fixture
def remote(bucket, output):
    if bucket is None:
        pytest.skip("only object stores have this")
    return output


# Files.


def test_of_a_range_there_is_only_what_lies_within_the_file(output):
    output.write("digits", b"0123456789")
    output.write("empty", b"")
    ranges = [(None, None), (0, 3), (4, 6), (8, 20), (10, 20), (15, 20)]
    assert [output.read("digits", *span) for span in ranges] == [b"0123456789", b"012", b"45", b"89", b"", b""]
    assert (output.read("empty"), output.read("empty", 0, 5), output.size("empty")) == (b"", b"", 0)
    assert (output.read("absent"), output.read("absent", 0, 5), output.size("absent")) == (None, None, None)


def test_listing_or_removing_a_folder_leaves_out_those_whose_names_begin_alike(output):
    for name in ("c/1/a", "c/1/deep/bb", "c/10/a", "c/1.json"):
        output.write(name, name.encode())
    assert output.sizes("c/1") == {"a": 5, "deep/bb": 11}
    assert sorted(output.files("")) == ["c/1.json", "c/1/a", "c/1/deep/bb", "c/10/a"]
    assert (output.children(), output.children("c")) == (["c"], ["1", "1.json", "10"])
    assert output.children("c/1") == ["a", "deep"]
    assert (output.sizes("c/1/de"), output.children("c/1/de"), output.exists("c/1/de")) == ({}, [], False)

    output.remove_folder("c/1")
    output.remove_folder("c/1")
    assert sorted(output.files("c")) == ["1.json", "10/a"]
    output.remove_file("c/1.json")
    output.remove_file("c/1.json")
    assert output.files("c") == ["10/a"]


def test_names_with_spaces_accents_and_brackets_are_taken_as_they_are(output):
    for folder in ("blé [1] 5%", "blé 1 5%"):
        output.write(f"{folder}/a+b", b"wheat")
    output.duplicate("blé [1] 5%/a+b", "blé [1] 5%/copy")
    assert output.sizes("blé [1] 5%") == {"a+b": 5, "copy": 5}
    output.remove_folder("blé [1] 5%")
    assert output.files("") == ["blé 1 5%/a+b"]


def test_a_duplicate_keeps_its_content_when_its_source_is_replaced(output):
    output.write("source", b"first")
    output.write("new/copy", b"to be replaced")
    output.duplicate("source", "new/copy")
    output.write("source", b"second")
    assert output.read("new/copy") == b"first"
    with pytest.raises(FileNotFoundError):
        output.duplicate("absent", "other")


def test_what_another_client_changes_is_seen_at_once(output):
    def seen():
        return (
            output.sizes("a"),
            output.children("a"),
            output.size("a/new"),
            output.exists("a/new"),
            output.read("a/new"),
        )

    other = type(output.fs)(**output.fs.storage_options, skip_instance_cache=True)
    output.write("a/old", b"1")
    before = ({"old": 1}, ["old"], None, False, None)
    assert seen() == before
    for content in (b"12", b"123"):
        other.pipe_file(output.url("a/new"), content)
        assert seen() == ({"new": len(content), "old": 1}, ["new", "old"], len(content), True, content)
    other.rm_file(output.url("a/new"))
    assert seen() == before


def test_a_folder_with_other_things_in_it_is_refused(output):
    output.write("thesis.txt", b"mine")
    with pytest.raises(JobError, match=r"already holds something else \(thesis.txt\)"), lock.claim(output):
        pass
    assert output.files("") == ["thesis.txt"]


# The lock.


def test_a_second_run_is_refused_until_the_first_has_ended(output):
    with lock.claim(output), pytest.raises(JobError, match="Another run is working"), lock.claim(output):
        pass
    with lock.claim(output):
        assert output.format_version() == 2


def test_another_machines_lease_is_refused_while_it_beats_and_taken_over_once_it_stops(remote, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    here = lock.this_process()
    with ExitStack() as stack:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(lock, "this_process", lambda: here | {"machine": "elsewhere"})
            stack.enter_context(lock.claim(remote))
        with pytest.raises(JobError, match="Another run"), lock.claim(remote):
            pass

    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.2)
    for number, dead in ((5, {"machine": "elsewhere"}), (7, {"began": time.time() - 1e6})):
        remote.write_json(f"locks/{number}", here | dead)
        with lock.claim(remote):
            assert remote.read_json(f"locks/{number + 1}")["pid"] == os.getpid()


def test_of_two_runs_that_find_the_lease_free_only_one_gets_it(remote, monkeypatch):
    monkeypatch.setattr(lock, "_outlast", lambda output, name: output.write_json("locks/1", {"pid": "the rival"}))
    with pytest.raises(JobError, match="Another run"), lock.claim(remote):
        pass
    assert remote.read_json("locks/1") == {"pid": "the rival"}


# Records.


def test_a_result_is_current_only_once_its_writing_has_ended(output):
    records = Records(output, "records", "data")
    records.expect("a/b", MADE).save("file", b"first")
    assert (records.keys(), records.expect("a/b", MADE).stale()) == (["a/b"], {})

    results = records.expect("a/b", Provenance.of({"the scenes": 2}))
    assert results.stale() == {"": "the scenes changed"}
    with ExitStack() as stack:
        stack.enter_context(results.writing()).write("file", b"second")
        assert records.expect("a/b", MADE).stale() == {"": "it has not been made"}
    assert records.expect("a/b", results.wanted).stale() == {}


def test_a_check_names_each_file_that_is_not_as_its_record_says(output):
    records = Records(output, "records", "data")
    for name in ("whole", "gone", "short", "other"):
        records.expect(name, MADE).save(name, b"1234")
    output.remove_file("data/gone")
    output.write("data/short", b"12")
    output.write("data/other", b"4321")
    faults = {loss.file: loss.fault for loss in verify.quick_losses(records) if loss.file != "other"}
    assert faults == {"gone": "is missing", "short": "has 2 bytes in place of 4"}
    assert [loss.fault for loss in verify.losses_by_content(records, "other")] == ["is damaged"]


# Shards.


def cube_with_a_sheet(output, with_room=False, index_first=True):
    layout = replace(ArrayLayout.of_cube(SHEETS, [MAY], with_room), index_first=index_first)
    manifest = Manifest(kind="cube", version="1", layouts=(layout,), products=(Product("s1", "", (RADAR,)),))
    store = Store(output, "cube.zarr", manifest)
    store.save()
    write(store, RADAR, Shard(SHEET, MAY), NUMBERS)
    return store


def write(store, layer, shard, numbers):
    arrays = store.zones[ZONE]
    with store.records.expect(arrays.record_key(layer.product, shard), MADE).writing() as writer:
        arrays.write(writer, layer, shard, numbers, [""])


def read_afresh(store, box):
    return Store(store.output, "cube.zarr", store.manifest).zones[ZONE].read(RADAR, box, [MAY])[0]


@pytest.mark.parametrize("index_first", [True, False])
def test_a_shard_is_read_whole_or_in_part_and_where_none_was_written_there_is_no_data(output, index_first):
    store = cube_with_a_sheet(output, index_first=index_first)
    np.testing.assert_array_equal(read_afresh(store, SHEET), NUMBERS)
    np.testing.assert_array_equal(read_afresh(store, PART), NUMBERS[1000:1020, 880:910])
    across_the_edge = Box(SHEET.east - 2, SHEET.north - 1, SHEET.east + 2, SHEET.north)
    assert read_afresh(store, across_the_edge).tolist() == [[1022, 1023, -32768, -32768]]


def test_a_shard_is_one_request_to_write_and_a_chunk_one_to_read_once_the_index_is_known(bucket, remote):
    with bucket.requests() as requests:
        arrays = cube_with_a_sheet(remote).zones[ZONE]
        for west in (SHEET.west, SHEET.west + 512):
            arrays.read(RADAR, Box(west, SHEET.south, west + 128, SHEET.south + 128), [MAY])
        remote.exists("so that the server has logged all before")
    assert [request.kind for request in requests if "/VV/c/" in request.key] == ["PUT", "GET", "GET", "GET"]


def test_plain_xarray_reads_part_of_a_cube_that_has_room_to_grow(output):
    cube_with_a_sheet(output, with_room=True)
    cube = xr.open_zarr(storage.zarr_store(output, "cube.zarr"), group="utm31n/0", chunks=None)
    assert (str(cube.time.values[0])[:7], float(cube.x[0])) == ("2014-01", 5)
    part = cube.VV.sel(time="2023-05-01", x=slice(500_320, 500_620), y=slice(5_396_720, 5_396_520))
    np.testing.assert_allclose(part, NUMBERS[1000:1020, 880:910] / 100)


@pytest.mark.parametrize("index_first", [True, False])
def test_a_missing_empty_or_truncated_shard_is_named_and_never_read_as_no_data(output, index_first):
    store = cube_with_a_sheet(output, index_first=index_first)
    name = "cube.zarr/utm31n/0/VV/c/0/0/0"
    content = output.read(name)
    for kept in (len(content) - 1, len(content) // 2, INDEX_BYTES, 10, 0, None):
        if kept is None:
            output.remove_file(name)
        else:
            output.write(name, content[:kept])
        for box in (SHEET, PART):
            with pytest.raises(LostFileError, match=f"{name} is {'missing' if kept is None else 'damaged'}") as raised:
                read_afresh(store, box)

    raised.value.loss.record()
    assert "is missing" in store.records.expect("utm31n/s1/2023-05/x48y527", MADE).stale()[""]
    with pytest.raises(LostFileError):
        read_afresh(store, PART)


def test_a_reader_that_knows_a_shards_index_reads_the_shard_that_has_replaced_it(output):
    store = cube_with_a_sheet(output)
    store.zones[ZONE].read(RADAR, PART, [MAY])
    write(Store(output, "cube.zarr", store.manifest), RADAR, Shard(SHEET, MAY), NUMBERS // 7)
    np.testing.assert_array_equal(store.zones[ZONE].read(RADAR, PART, [MAY])[0], NUMBERS[1000:1020, 880:910] // 7)


def test_a_reader_that_knows_a_shards_index_is_told_when_the_shard_is_lost(output):
    arrays = cube_with_a_sheet(output).zones[ZONE]
    arrays.read(RADAR, PART, [MAY])
    output.remove_file("cube.zarr/utm31n/0/VV/c/0/0/0")
    with pytest.raises(LostFileError, match="is missing"):
        arrays.read(RADAR, PART, [MAY])


# Versions.


def draft(output, height, period="2023-05_2023-07"):
    product = Product("height", str(height), (HEIGHT,))
    layouts = (ArrayLayout.of_maps(TILE),)
    manifest = Manifest(kind="maps", layouts=layouts, products=(product,), period=period, complete=True)
    store = Versions(output, "maps").draft(manifest)
    write(store, HEIGHT, Shard(TILE.box), np.full((16, 16), height, "int16"))
    return store


def publish(store):
    versions = Versions(store.output, "maps")
    versions.publish(store)
    for version in versions.discarded():
        versions.delete(version)


def height_in(store):
    return store.zones[ZONE].read(HEIGHT, TILE.box).max()


def test_readers_find_only_what_is_published_and_keep_their_version_until_it_is_deleted(output):
    publish(draft(output, 1))
    reader = open_published(output.url("maps.zarr"))
    second = draft(output, 2)
    assert height_in(open_published(output.url("maps.zarr"))) == 1
    publish(second)
    assert (height_in(open_published(output.url("maps.zarr"))), height_in(reader)) == (2, 1)

    publish(draft(output, 3))
    with pytest.raises(StaleError, match="is gone"):
        height_in(reader)


def test_each_periods_maps_are_found_by_their_usual_name_and_again_when_the_pointer_is_lost(output):
    def heights():
        return [height_in(open_published(output.url(name))) for name in ("maps-2023-05_2023-07.zarr", "maps.zarr")]

    publish(draft(output, 1))
    publish(draft(output, 2, "2023-06_2023-08"))
    draft(output, 3, "2023-06_2023-08")
    pointer = output.read_json("maps.json")
    assert heights() == [1, 2]
    assert xr.open_zarr(storage.zarr_store(output, pointer["store"]), group="utm31n/0").height.max() == 2

    output.write("maps.json", b'{"store": "versi')
    assert heights() == [1, 2]
    output.remove_file("maps.json")
    Versions(output, "maps").settle()
    assert output.read_json("maps.json")["store"] == pointer["store"]
    assert heights() == [1, 2]
