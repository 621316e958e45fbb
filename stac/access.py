"""Where an asset is, and how to get at it. Nothing here asks a cloud's metadata address unless the user allows it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from urllib.parse import quote, urlparse

import requests

from prestomap.stac import s3, signing
from prestomap.stac.errors import GONE, REFUSED, SourceError
from prestomap.stac.network import FIRST_BYTE, PatientSession, budget_for, mirrored
from prestomap.stac.providers import CDSE_BUCKET, CDSE_ENDPOINT, OPEN_BUCKETS, is_blob
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network

_LOCAL_READS = 4
_REMOTE_READS = 16
# GDAL's own threads do not see the options of the thread that reads, and what fails in them fails silently.
_ONE_THREAD = {"GDAL_NUM_THREADS": "1"}
# Of the buckets that have named theirs.
_regions: dict[str, str] = {}


@dataclass(frozen=True)
class Location:
    """Where an asset is. Every field may hold secrets.

    Attributes:
        path: What GDAL opens, with `options`.
        url: What plain HTTP asks for, before any mirror, and signed with `keys` if there are any. None if it is local.
    """

    path: str = field(repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)
    url: str | None = field(default=None, repr=False)
    keys: s3.S3Keys | None = field(default=None, repr=False)

    def cached_as(self, key: str) -> "Location":
        """GDAL remembers a remote file's size, or a failure, and would answer every retry from memory.

        A URL gets the key as its fragment, which GDAL's cache tells apart and no server is sent. Another path is never
        cached, at the price of a second request for its size. That option takes only the handler's name.
        """
        if self.path.startswith("/vsicurl/"):
            return replace(self, path=f"{self.path}#{key}")
        return replace(self, options=self.options | {"CPL_VSIL_CURL_NON_CACHED": "/vsis3/"})


def is_local(href: str) -> bool:
    return "://" not in href


def locate(asset: Asset, network: Network, refused: str | None = None) -> Location:
    """`refused` is an earlier location's `url`, whose token must not be used again."""
    if is_local(asset.href):
        return Location(asset.href, _ONE_THREAD)
    bucket, key = _bucket_and_key(asset.href)
    keys = s3.keys_for(bucket) if asset.href.startswith("s3://") else None
    if keys:
        keys = replace(keys, region=_regions.get(bucket, keys.region))
        path = f"/vsis3/{bucket}{key}"
        return Location(path, _range_options(network) | keys.gdal_options(network), keys.url(bucket, key), keys)
    url = _url_without_keys(asset, network, refused)
    path = f"/vsicurl/{mirrored(url, network)}"
    return Location(path, _range_options(network), url)


def _bucket_and_key(href: str) -> tuple[str, str]:
    bucket, slash, key = href.partition("://")[2].partition("/")
    return bucket, slash + key


def _url_without_keys(asset: Asset, network: Network, refused: str | None) -> str:
    scheme = urlparse(asset.href).scheme
    bucket, key = _bucket_and_key(asset.href)
    if scheme == "gs":
        return f"https://storage.googleapis.com/{bucket}{quote(key)}"
    if scheme == "s3":
        endpoint = s3.endpoint_of_environment()
        if endpoint and bucket not in OPEN_BUCKETS:
            return f"{endpoint.rstrip('/')}/{bucket}{quote(key)}"
        region = f".{OPEN_BUCKETS[bucket]}" if bucket in OPEN_BUCKETS else ""
        return f"https://{bucket}.s3{region}.amazonaws.com{quote(key)}"
    href = signing.blob_url(asset.href) if scheme == "az" else asset.href
    if scheme not in ("http", "https", "az"):
        raise SourceError(f"{href}: {scheme}:// cannot be read. Use a path, http(s)://, s3://, gs:// or az://.")
    if is_blob(href):
        return signing.sign(href, urlparse(asset.private_href or "").query, network, refused)
    return asset.private_href or href


def request(
    method: str, asset: Asset, session: PatientSession, headers: Mapping[str, str] | None = None, stream: bool = False
) -> requests.Response:
    """For a remote asset. It is asked again while there is a newer token to try, or another region."""
    location = locate(asset, session.network)
    for _ in range(session.network.attempts):
        response = session.request(method, str(location.url), headers=headers, auth=location.keys, stream=stream)
        note_region(asset, response)
        if response.status_code < HTTPStatus.MULTIPLE_CHOICES:
            break
        renewed = locate(asset, session.network, location.url if response.status_code in REFUSED else None)
        if renewed == location:
            break
        response.close()
        location = renewed
    return response


def note_region(asset: Asset, response: requests.Response) -> None:
    """A bucket that is asked in the wrong region names its own."""
    region = response.headers.get("x-amz-bucket-region")
    if region:
        bucket, _ = _bucket_and_key(asset.href)
        _regions[bucket] = region


def first_byte(asset: Asset, session: PatientSession) -> requests.Response:
    """A remote asset's status and headers, without its content."""
    with request("GET", asset, session, FIRST_BYTE, stream=True) as response:
        return response


def head(asset: Asset, session: PatientSession) -> requests.Response:
    """The same as `first_byte` and cheaper, but a URL may be signed for GET only."""
    response = request("HEAD", asset, session)
    return response if response.status_code in (200, *GONE) else first_byte(asset, session)


def check_credentials(asset: Asset) -> None:
    """Refuse an asset that needs keys which the environment lacks."""
    if asset.href.startswith("s3://"):
        s3.keys_for(_bucket_and_key(asset.href)[0])


def reads_at_once(asset: Asset, network: Network) -> int:
    """How many threads of one process should read files like this one. The machine's budget may allow fewer."""
    if is_local(asset.href):
        return min(network.connections or _LOCAL_READS, _LOCAL_READS)
    url = CDSE_ENDPOINT if asset.href.startswith(f"s3://{CDSE_BUCKET}/") else asset.href
    return min(budget_for(mirrored(url, network), network).size, _REMOTE_READS)


def _range_options(network: Network) -> dict[str, str]:
    seconds = str(math.ceil(network.timeout))
    return _ONE_THREAD | {
        # One request for the header, then only the blocks that are wanted, neighbours merged, on one connection.
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
        "GDAL_INGESTED_BYTES_AT_OPEN": "32768",
        "GDAL_HTTP_MULTIRANGE": "SERIAL",
        # Only silence ends a transfer, however long it takes.
        "GDAL_HTTP_CONNECTTIMEOUT": seconds,
        "GDAL_HTTP_LOW_SPEED_TIME": seconds,
        "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
        # GDAL ignores Retry-After, so 429 and 503 are left to `opening`, which heeds it.
        "GDAL_HTTP_RETRY_CODES": "500,502,504",
        "GDAL_HTTP_MAX_RETRY": str(min(2, network.attempts - 1)),
        "GDAL_HTTP_RETRY_DELAY": str(network.backoff),
    }
