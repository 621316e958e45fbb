"""Opening a raster and using it, so that the result is right or there is an error."""

import logging
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple, TypeVar

import rasterio
import requests
from rasterio.errors import RasterioError
from rasterio.session import DummySession

from prestomap.stac.access import Location, is_local, locate, note_region
from prestomap.stac.budget import Budget
from prestomap.stac.errors import GONE, REFUSED, BadFileError, ReadError, advice_if_refused
from prestomap.stac.network import FIRST_BYTE, THROTTLED, backoff, budget_for, mirrored, retry_after
from prestomap.stac.privacy import redact
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network

T = TypeVar("T")

_STATUS_IN_A_MESSAGE = re.compile(r"(?:HTTP (?:response|error) code|response_code)[^\d\n]{1,4}(\d{3})\b")
_NO_RASTER = "not recognized as"
_FILE_LOCKS = [threading.Lock() for _ in range(1024)]


def with_dataset(
    asset: Asset,
    network: Network,
    use: Callable[[rasterio.DatasetReader], T],
    cache_keys: dict[str, str] | None = None,
) -> T:
    """Open an asset and use it, again and again if need be. Failure is always an error, never missing data.

    Uses that share `cache_keys` let GDAL remember a file's size and header from one success to the next.
    """
    cache_keys = {} if cache_keys is None else cache_keys
    attempts = min(2, network.attempts) if is_local(asset.href) else network.attempts
    refused = None
    statuses: list[int | None] = []
    causes = []
    for attempt in range(1, attempts + 1):
        location = locate(asset, network, refused)
        budget = budget_for(mirrored(location.url, network), network) if location.url else None
        with _turn_at(asset.href, budget) if budget else nullcontext():
            cache_key = cache_keys.pop(asset.href, None) or secrets.token_hex(8)
            try:
                value = _use_once(asset, location.cached_as(cache_key), use)
                cache_keys[asset.href] = cache_key
                return value
            except RasterioError as error:
                causes.append(redact(error.__cause__ or error).replace(f"#{cache_key}", ""))
            except BadFileError as error:  # Once, it may be a header that was not fetched whole.
                if attempt == attempts or str(error) in causes:
                    raise
                causes.append(str(error))
            answer = _ask_why(asset, location, network)
        met = {answer.status, *map(int, _STATUS_IN_A_MESSAGE.findall(causes[-1]))}
        if budget and not THROTTLED.isdisjoint(met):
            budget.shrink()
        refused = None if met.isdisjoint(REFUSED) else location.url
        statuses.append(answer.status)
        is_gone_for_good = len(statuses) > 1 and statuses[-2] in GONE and statuses[-1] in GONE
        if is_gone_for_good or attempt == attempts:
            break
        time.sleep(max(backoff(network, attempt), answer.retry_after))

    message = f"{asset.href} cannot be read: {causes[-1]}"
    if all(status in (200, 206, 416) for status in statuses) and all(_NO_RASTER in cause for cause in causes):
        raise BadFileError(f"{asset.href} is not a raster")
    if statuses[-1] not in (None, 200, 206) and location.url:
        message = f"{asset.href} answered HTTP {statuses[-1]}{advice_if_refused(statuses[-1])}"
    raise ReadError(message, statuses[-1])


@contextmanager
def _turn_at(href: str, budget: Budget) -> Iterator[None]:
    """Closing a remote file empties GDAL's cache of it, under the feet of any other thread that reads the same one."""
    with _FILE_LOCKS[hash(href) % len(_FILE_LOCKS)], budget.connection():
        yield


def _use_once(asset: Asset, location: Location, use: Callable[[rasterio.DatasetReader], T]) -> T:
    _signalled.errors = []
    with rasterio.Env(session=_Credentials(location.options)), rasterio.open(location.path) as dataset:
        fault = _fault_of(dataset, asset)
        value = None if fault else use(dataset)
    if _signalled.errors:
        raise RasterioError(_signalled.errors[0])
    if fault:
        raise BadFileError(f"{asset.href} cannot be used: {fault}")
    return value  # type: ignore[return-value]


def _fault_of(dataset: rasterio.DatasetReader, asset: Asset) -> str | None:
    if dataset.crs is None or dataset.transform.is_identity:
        return "it has no CRS or transform"
    if asset.band > dataset.count:
        return f"it has no band {asset.band}"
    if dataset.dtypes[asset.band - 1].startswith("complex"):
        return "it holds complex numbers"
    return None


class _Credentials(DummySession):  # type: ignore[misc]
    """Hands GDAL its options. rasterio's own sessions start boto3, which asks a metadata address for keys."""

    def __init__(self, options: dict[str, str]) -> None:
        super().__init__()
        self.options = options

    def get_credential_options(self) -> dict[str, str]:
        return self.options


class _Answer(NamedTuple):
    status: int | None
    retry_after: float = 0


def _ask_why(asset: Asset, location: Location, network: Network) -> _Answer:
    """The status that the server gives now, and how long it asks us to wait. GDAL passes on neither."""
    if location.url is None:
        return _Answer(200 if Path(location.path).exists() else 404)
    url = mirrored(location.url, network)
    try:
        with requests.get(
            url, headers=FIRST_BYTE, auth=location.keys, timeout=network.timeout, stream=True
        ) as response:
            note_region(asset, response)
            return _Answer(response.status_code, retry_after(response))
    except OSError:
        return _Answer(None)


# GDAL goes on after some errors. If it cannot fetch a file's index of blocks, it gives those blocks as nodata, and a
# tag that it cannot fetch is ignored. rasterio then only logs what GDAL signalled, so each thread listens for that.
_signalled = threading.local()
_FAILURE = re.compile(r"GDAL signalled an error(?!.*PROJ)|IO error|Can ?not read", re.DOTALL)


def _listen(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if hasattr(_signalled, "errors") and _FAILURE.search(message):
        _signalled.errors.append(message.rpartition("msg=")[2])
    return logging.getLogger("rasterio").isEnabledFor(record.levelno)


for _name in ("rasterio._err", "rasterio._env"):
    logging.getLogger(_name).setLevel(logging.INFO)
    logging.getLogger(_name).addFilter(_listen)
