"""From an asset's href to something that can be opened, with the right credentials and no others.

Nothing here lets a client look for credentials at a cloud's metadata address.
"""

import math
import os
from dataclasses import dataclass, field
from urllib.parse import urlparse

from prestomap.stac import signing
from prestomap.stac.errors import SourceError
from prestomap.stac.network import mirrored
from prestomap.stac.providers import OPEN_BUCKETS
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network

_CDSE_BUCKET = "eodata"
_CDSE_ENDPOINT = "https://eodata.dataspace.copernicus.eu"
_CDSE_CONNECTIONS = 4
_LOCAL_READS = 2


@dataclass(frozen=True)
class Location:
    """A path for GDAL, the options to open it with, and its URL if plain HTTP reaches it. All may hold secrets."""

    path: str = field(repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)
    url: str | None = field(default=None, repr=False)


def is_local(href: str) -> bool:
    return "://" not in href


def http_url(asset: Asset, network: Network, refused: str | None = None) -> str:
    """The asset's signed or anonymous URL, before any mirror. See `signing.sign` for `refused`."""
    parts = urlparse(asset.href)
    if parts.scheme == "gs":
        return f"https://storage.googleapis.com/{parts.netloc}{parts.path}"
    if parts.scheme == "s3":
        region = f".{OPEN_BUCKETS[parts.netloc]}" if parts.netloc in OPEN_BUCKETS else ""
        return f"https://{parts.netloc}.s3{region}.amazonaws.com{parts.path}"
    if parts.scheme not in ("http", "https"):
        raise SourceError(f"{asset.href}: {parts.scheme}:// cannot be read. Use a path, http(s)://, s3:// or gs://.")
    return (
        signing.sign(asset.href, network, refused) if signing.is_blob(asset.href) else asset.private_href or asset.href
    )


def locate(asset: Asset, network: Network, refused: str | None = None) -> Location:
    if is_local(asset.href):
        return Location(asset.href)
    parts = urlparse(asset.href)
    if parts.scheme == "s3" and (keys := _s3_options(parts.netloc, network)):
        path = f"/vsis3/{parts.netloc}{parts.path}"
        return Location(path, _range_options(path, network) | keys)
    url = http_url(asset, network, refused)
    path = f"/vsicurl/{mirrored(url, network)}"
    return Location(path, _range_options(path, network), url)


def check_credentials(asset: Asset, network: Network) -> None:
    """Refuse an asset that needs keys which the environment lacks."""
    if (parts := urlparse(asset.href)).scheme == "s3":
        _s3_options(parts.netloc, network)


def connections(asset: Asset, network: Network) -> int:
    """How many requests one worker may have open to the asset's host."""
    if is_local(asset.href):
        return min(network.connections, _LOCAL_READS)
    return min(network.connections, _CDSE_CONNECTIONS if urlparse(asset.href).netloc == _CDSE_BUCKET else 256)


def _s3_options(bucket: str, network: Network) -> dict[str, str]:
    """GDAL's options for signed requests to a bucket, or none if it is to be read anonymously."""
    key, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    endpoint, session = os.environ.get("AWS_ENDPOINT_URL"), os.environ.get("AWS_SESSION_TOKEN", "")
    if bucket == _CDSE_BUCKET:
        key, secret = os.environ.get("CDSE_S3_ACCESS_KEY", key), os.environ.get("CDSE_S3_SECRET_KEY", secret)
        endpoint, session = _CDSE_ENDPOINT, ""
        if not (key and secret):
            raise SourceError(
                "The Copernicus Data Space needs your S3 keys. Make them in your account, and set CDSE_S3_ACCESS_KEY "
                "and CDSE_S3_SECRET_KEY; or use `provider: planetary-computer`, which needs none."
            )
    if bucket in OPEN_BUCKETS or not (key and secret):
        return {}
    options = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_SESSION_TOKEN": session}
    if endpoint:
        scheme, _, host = mirrored(endpoint, network).rstrip("/").partition("://")
        options |= {"AWS_S3_ENDPOINT": host, "AWS_HTTPS": str(scheme == "https"), "AWS_VIRTUAL_HOSTING": "FALSE"}
    return options | {"AWS_NO_SIGN_REQUEST": "NO"}


def _range_options(path: str, network: Network) -> dict[str, str]:
    seconds = math.ceil(network.timeout)
    return {
        # One request for the header, then only the blocks that are wanted, neighbours merged.
        "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
        "GDAL_INGESTED_BYTES_AT_OPEN": "32768",
        "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES",
        "GDAL_HTTP_MULTIPLEX": "YES",
        "GDAL_HTTP_CONNECTTIMEOUT": str(seconds),
        "GDAL_HTTP_LOW_SPEED_TIME": str(seconds),
        "GDAL_HTTP_LOW_SPEED_LIMIT": "1000",
        "GDAL_HTTP_TIMEOUT": str(10 * seconds),
        # GDAL ignores Retry-After, so 429 and 503 are left to `raster`, which heeds it.
        "GDAL_HTTP_RETRY_CODES": "500,502,504",
        "GDAL_HTTP_MAX_RETRY": str(min(2, network.attempts - 1)),
        "GDAL_HTTP_RETRY_DELAY": str(network.backoff),
        # GDAL would otherwise remember a failure, and answer every retry from memory. The value is a list of
        # prefixes split at colons, so only the handler's name can be given.
        "CPL_VSIL_CURL_NON_CACHED": path[: path.index("/", 1) + 1],
    }
