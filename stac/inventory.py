"""Search one source, and harmonise what it has for a region and a period."""

from collections.abc import Mapping, Sequence

import shapely

from prestomap.stac.access import check_credentials
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.providers import MOST_CONNECTIONS, PROVIDERS
from prestomap.stac.scene import Inventory
from prestomap.stac.search import EXCLUDED, SUPERSEDED, TOO_CLOUDY, Search, harmonise
from prestomap.stac.settings import Network, Source

__all__ = ["ROUTINE_REASONS", "SUPERSEDED", "harmonise", "nothing_usable", "search", "searches_at_once"]

ROUTINE_REASONS = (EXCLUDED, TOO_CLOUDY, SUPERSEDED)
_SEARCHES_AT_ONCE = 16


def search(source: Source, region: shapely.Geometry, months: Sequence[Month], network: Network) -> Inventory:
    """Everything usable that a source has for some ascending months, which may be nothing.

    An error says what to do instead.
    """
    sensor = source.sensor
    try:
        inventory = sensor.find(Search(source, region, months, network))
        if inventory.scenes:
            for asset in inventory.scenes[0].assets.values():
                check_credentials(asset)
    except ReadError as error:
        raise ReadError(f"sources.{sensor.name}: {error}. {sensor.alternatives}", error.status) from None
    except SourceError as error:
        raise SourceError(f"sources.{sensor.name}: {error} {sensor.alternatives}") from None
    return inventory


def searches_at_once(source: Source) -> int:
    """The most that its catalogue is asked together, by all machines."""
    url = source.catalog or (PROVIDERS[source.provider].url if source.provider else "")
    return MOST_CONNECTIONS.get(url.rstrip("/"), _SEARCHES_AT_ONCE)


def nothing_usable(
    source: Source,
    origin: str,
    left_out: Mapping[str, Sequence[str]],
    region: shapely.Geometry,
    months: Sequence[Month],
) -> SourceError:
    """The error for a source without one usable scene. `left_out` has some ids for each reason."""
    sensor = source.sensor
    if left_out:
        reasons = " ".join(f"{item_ids[0]}: {reason}." for reason, item_ids in left_out.items())
        finding = f"No item of {origin} can be used. {reasons}"
    else:
        box = ", ".join(f"{edge:.6g}" for edge in region.bounds)
        period = "" if sensor.is_timeless else f" from {months[0]} to {months[-1]}"
        finding = (
            f"There are no scenes of {origin} for the region [{box}]{period}. "
            "Check the period, and that the region is west, south, east, north."
        )
    return SourceError(f"sources.{sensor.name}: {finding} {sensor.alternatives}")
