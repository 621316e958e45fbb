"""The public providers and their quirks. Adding a provider is adding a record here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlparse

from prestomap.stac import bands
from prestomap.stac.months import Month

_OPTICAL_AND_MASK = (*bands.OPTICAL, bands.SCL)


@dataclass(frozen=True)
class Provider:
    """A service.

    Attributes:
        url: A STAC API, a Zarr store or a file pattern, as `form` says.
        collections: What it has of each kind, the default first.
        assets: The keys under which its items may hold each variable.
        page_size: The most items that it reliably returns at once.
    """

    url: str
    collections: Mapping[str, tuple[str, ...]]
    assets: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    page_size: int = 100
    form: Literal["catalog", "zarr", "pattern"] = "catalog"


def _optical(*keys: str) -> dict[str, tuple[str, ...]]:
    return {band: (key,) for band, key in zip(_OPTICAL_AND_MASK, keys, strict=True)}


DEFAULT = "planetary-computer"
PROVIDERS = {
    DEFAULT: Provider(
        url="https://planetarycomputer.microsoft.com/api/stac/v1",
        collections={
            "s2": ("sentinel-2-l2a",),
            "s1": ("sentinel-1-rtc",),
            "weather": ("era5-pds",),
            "dem": ("cop-dem-glo-30", "nasadem"),
            "landcover": ("esa-worldcover", "io-lulc-annual-v02"),
        },
        assets={
            **_optical(*_OPTICAL_AND_MASK),
            "VV": ("vv",),
            "VH": ("vh",),
            "elevation": ("data", "elevation"),
            "landcover": ("map", "data"),
        },
        page_size=250,
    ),
    "earth-search": Provider(
        url="https://earth-search.aws.element84.com/v1",
        collections={"s2": ("sentinel-2-l2a", "sentinel-2-c1-l2a"), "dem": ("cop-dem-glo-30",)},
        assets={
            **_optical(
                "blue", "green", "red", "rededge1", "rededge2", "rededge3", "nir", "nir08", "swir16", "swir22", "scl"
            ),
            "elevation": ("data",),
        },
        page_size=50,
    ),
    "copernicus-data-space": Provider(
        url="https://stac.dataspace.copernicus.eu/v1",
        collections={"s2": ("sentinel-2-l2a",)},
        assets=_optical(
            *(f"{band}_{10 if band in ('B02', 'B03', 'B04', 'B08') else 20}m" for band in _OPTICAL_AND_MASK)
        ),
        page_size=200,
    ),
    "agera5": Provider(
        url="https://s3.waw3-1.cloudferro.com/agera_monthly_v2/agera5_monthly_composite/openEO_{month}-01Z_{band}.tif",
        collections={"weather": ()},
        form="pattern",
    ),
    "arco-era5": Provider(
        url="gs://gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3",
        collections={"weather": ()},
        form="zarr",
    ),
}

# The collection's own extent is open-ended, but it has nothing later.
ERA5_PDS_LAST_MONTH = Month(2020, 12)

BLOB_HOST = ".blob.core.windows.net"
CDSE_BUCKET = "eodata"
CDSE_ENDPOINT = "https://eodata.dataspace.copernicus.eu"

# The requests that a machine may have open to a service. A free account of the Copernicus Data Space has four
# connections, and its catalogue's firewall refuses even a few searches at once.
MOST_CONNECTIONS = {CDSE_ENDPOINT: 4, PROVIDERS["copernicus-data-space"].url: 1}

# Buckets that need no account, and that items name by s3:// all the same.
OPEN_BUCKETS = {"copernicus-dem-30m": "eu-central-1", "sentinel-cogs": "us-west-2", "sentinel-s2-l2a": "eu-central-1"}

# Source classes to Dynamic World's, by the start of the collection's id. Whatever is not listed is missing: IO's
# clouds, and its rangeland, which mixes grass and shrub.
LEGENDS = {
    "esa-worldcover": {80: 0, 10: 1, 95: 1, 30: 2, 100: 2, 90: 3, 40: 4, 20: 5, 50: 6, 60: 7, 70: 8},
    "io-lulc": {1: 0, 2: 1, 4: 3, 5: 4, 7: 6, 8: 7, 9: 8},
    "dynamic-world": {code: code for code in range(9)},
}


def is_blob(href: str) -> bool:
    """Whether it is in Azure's storage, as all of the Planetary Computer's files are."""
    return (urlparse(href).hostname or "").endswith(BLOB_HOST)


def provider_at(location: str) -> Provider | None:
    return next((provider for provider in PROVIDERS.values() if provider.url == location.rstrip("/")), None)


def asset_keys(variable: str) -> list[str]:
    """Every key under which a provider holds a variable. They never clash, so an item's keys show its layout."""
    return [*(key for provider in PROVIDERS.values() for key in provider.assets.get(variable, ())), variable]


def processing_baseline(properties: Mapping[str, Any]) -> float | None:
    stated = properties.get("s2:processing_baseline") or properties.get("processing:version")
    try:
        baseline = float(str(stated).lstrip("N"))
    except ValueError:
        return None
    return baseline if 0 < baseline < 100 else None


def reflectance_offset(properties: Mapping[str, Any], declared: float | None) -> float | None:
    """What to add to a Sentinel-2 item's scaled numbers, or None if its metadata cannot tell.

    ESA adds 1000 to every number from baseline 04.00 on, also when it reprocesses an old scene, so dates say nothing.
    """
    baseline = processing_baseline(properties)
    removed = properties.get("earthsearch:boa_offset_applied")
    if removed:  # Earth Search goes on declaring -0.1 after it has taken the offset out of the pixels.
        return 0.0
    if removed is not None:  # Where the flag is false, new scenes have been seen both with the offset and without.
        return 0.0 if baseline is not None and baseline < 4 else None
    if declared is not None or baseline is None:
        return declared
    return -0.1 if baseline >= 4 else 0.0  # The Planetary Computer states only the baseline.
