"""Stamps: short hashes that change when a file is replaced under the same name. "" means that nothing is known.

No href goes into a stamp, so it holds no secret and stays the same when files are moved.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import requests
from requests.adapters import HTTPAdapter

from prestomap.stac.access import head, is_local, reads_at_once
from prestomap.stac.errors import ReadError, SourceError, UnusableItemError
from prestomap.stac.item import Item, asset_at
from prestomap.stac.months import Month
from prestomap.stac.network import PatientSession
from prestomap.stac.scene import Asset, Scene
from prestomap.stac.settings import Network

_DIGITS = 16
_ASSET_FIELDS = ("updated", "file:checksum", "file:size")
_MOST_CHUNKS = 2000


def local_stamp(scene: Scene) -> str | None:
    """The stamp of a scene's local files: "" if it has none, and None if one of them is missing."""
    facts = {}
    for name, asset in scene.assets.items():
        if not is_local(asset.href):
            continue
        facts[name] = _chunk_facts(asset, scene.month) if asset.variable else _file_facts(Path(asset.href))
        if facts[name] is None:
            return None
    return _hash(facts)


def asset_stamp(asset: Asset, network: Network) -> str:
    """The stamp of one local or remote file: "" if it is missing, or its server says nothing of its version."""
    if is_local(asset.href):
        return _hash(_file_facts(Path(asset.href)))
    return _hash(_ask_servers([asset], network)[asset.href])


def with_remote_stamps(
    scenes: Sequence[Scene], items: Iterable[Item], network: Network, ask_servers: bool
) -> list[Scene]:
    """The scenes with the stamps of their remote assets, from what their items state or else from their servers."""
    items_by_id = {item.id: item for item in items}
    stated = [_stated_facts(scene, items_by_id.get(scene.id)) for scene in scenes]

    unstated = {}
    if ask_servers:
        for scene, facts in zip(scenes, stated, strict=True):
            for name, asset in scene.assets.items():
                # A Zarr store is no one file. Its metadata changes with every month that is added.
                if not (is_local(asset.href) or asset.variable or name in facts):
                    unstated[asset.href] = asset
    answers = _ask_servers(list(unstated.values()), network)

    stamped = []
    for scene, facts in zip(scenes, stated, strict=True):
        answered = {name: answers[asset.href] for name, asset in scene.assets.items() if asset.href in answers}
        # A stamp of only the files that happened to answer would look like a change.
        if None in answered.values():
            stamp = ""
        else:
            stamp = _hash({name: answer for name, answer in answered.items() if answer} | facts)
        stamped.append(scene.model_copy(update={"stamp": stamp}))
    return stamped


def _hash(facts: object) -> str:
    if not facts:
        return ""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:_DIGITS]


def _file_facts(path: Path) -> list[Any] | None:
    """Size and time of change. Whole seconds survive a copy to any file system."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, int(status.st_mtime)]


def _chunk_facts(asset: Asset, month: Month) -> list[Any] | None:
    """The facts of the files that hold one month of a Zarr array, so that adding a month changes no other's stamp."""
    import zarr  # These take half a second to import, and only a Zarr source needs them.

    from prestomap.stac.remote_zarr import DAMAGE, local_store, open_zarr

    folder = Path(asset.href, str(asset.variable))
    try:
        array = open_zarr(asset, Network())[asset.variable]
        stored = zarr.open_array(local_store(folder), mode="r")
    except (ReadError, *DAMAGE):
        return None

    chunk_numbers = []
    for dimension, chunk_size in zip(array.dims, stored.shards or stored.chunks, strict=True):
        coordinates = array[dimension].values
        positions = np.arange(len(coordinates))
        if coordinates.dtype.kind == "M":
            positions = positions[coordinates.astype("datetime64[M]") == np.datetime64(str(month))]
        chunk_numbers.append(np.unique(positions // chunk_size))
    shape = [len(numbers) for numbers in chunk_numbers]
    count = math.prod(shape)

    facts = []
    for flat_index in range(0, count, count // _MOST_CHUNKS + 1):
        index = np.unravel_index(flat_index, shape)
        chunk = tuple(int(numbers[position]) for numbers, position in zip(chunk_numbers, index, strict=True))
        # A chunk that holds only the fill value has no file, and is not missing.
        facts.append(_file_facts(folder / stored.metadata.encode_chunk_key(chunk)))
    return facts


def _stated_facts(scene: Scene, item: Item | None) -> dict[str, list[Any]]:
    """What an item says of the version of each of a scene's remote assets, for those that it says anything of."""
    if item is None:
        return {}
    entries: dict[str, Mapping[str, Any]] = {}
    for key, entry in item.assets.items():
        if any(field in entry for field in _ASSET_FIELDS):
            with suppress(UnusableItemError):  # It may be an asset that is not used.
                entries[asset_at(item.href(key)).href] = entry
    stated = {}
    for name, asset in scene.assets.items():
        entry = entries.get(asset.href, {})
        facts = [item.properties.get("updated"), *(entry.get(field) for field in _ASSET_FIELDS)]
        if any(facts) and not is_local(asset.href):
            stated[name] = facts
    return stated


def _ask_servers(assets: Sequence[Asset], network: Network) -> dict[str, list[Any] | None]:
    """By href, what each asset's server says of its version: [] if nothing, and None if it did not answer for it."""
    if not assets:
        return {}
    silent_hosts: set[str] = set()

    def ask(asset: Asset) -> list[Any] | None:
        host = urlparse(asset.href).netloc
        if host in silent_hosts:
            return None
        try:
            return _version_facts(head(asset, session))
        except ReadError as error:
            # Waiting out the retries for each of thousands of files would take hours.
            if error.status is None:
                silent_hosts.add(host)
            return None
        except SourceError:
            return None

    threads = min(reads_at_once(asset, network) for asset in assets)
    with PatientSession(network) as session, ThreadPoolExecutor(threads) as pool:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=threads))
        return dict(zip((asset.href for asset in assets), pool.map(ask, assets), strict=True))


def _version_facts(response: requests.Response) -> list[Any] | None:
    if not response.ok:
        return None
    headers = response.headers
    if "ETag" in headers:
        return [headers["ETag"]]
    if "Last-Modified" in headers:
        length = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length")
        return [headers["Last-Modified"], length]
    return []
