"""Reading a catalogue's JSON documents, from a disk or a server."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from pystac import Link
from pystac_client.exceptions import APIError
from pystac_client.stac_api_io import StacApiIO

from prestomap.stac.access import is_local, request
from prestomap.stac.errors import BadFileError, ReadError, advice_if_refused
from prestomap.stac.item import asset_at
from prestomap.stac.network import PatientSession
from prestomap.stac.privacy import public_site, public_url, without_echo
from prestomap.stac.settings import Network

Json = dict[str, Any]


def links(document: Json, *relations: str) -> list[Json]:
    listed = document.get("links")
    entries = listed if isinstance(listed, list) else []
    return [link for link in entries if isinstance(link, dict) and link.get("rel") in relations]


def has_href(link: Json) -> bool:
    """One that can be followed."""
    href = link.get("href")
    if not isinstance(href, str) or not href.strip():
        return False
    try:
        urlparse(href)
    except ValueError:
        return False
    return True


class Documents:
    """Those of the catalogue at `location`. See `PatientSession` for `asks_less_after`."""

    def __init__(self, location: str, network: Network, asks_less_after: Collection[int] = ()) -> None:
        self.location = location
        self.session = PatientSession(network, waits_out_outages=True, asks_less_after=asks_less_after)
        self._io = StacApiIO(max_retries=None)
        self._io.session = self.session

    def read(self, target: str | Link, **search: Any) -> Json:
        """`search` has the method and parameters of a request to an API."""
        href = target if isinstance(target, str) else str(target.href)
        try:
            if is_local(href):
                document = json.loads(Path(href).read_bytes())
            elif href.startswith(("http://", "https://")):
                document = self._io.read_json(target, **search)
            else:
                document = self._from_bucket(href)
        except APIError as error:
            if isinstance(error.__context__, ReadError):
                raise error.__context__ from None
            status = getattr(error, "status_code", None)
            answer = " ".join(re.sub("<[^>]*>", " ", without_echo(str(error), self.location)).split())
            message = f"{self._name(href)} answered HTTP {status}: {answer[:200].rstrip('.')}"
            raise ReadError(message + advice_if_refused(status), status) from None
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else None
            raise ReadError(f"{self._name(href)} cannot be read ({error.strerror})", status) from None
        except (ValueError, RecursionError):
            document = None
        if not isinstance(document, dict):
            raise BadFileError(f"{self._name(href)} is not STAC JSON")
        return document

    def _from_bucket(self, href: str) -> Any:
        response = request("GET", asset_at(href), self.session)
        status = response.status_code
        if status != 200:
            raise ReadError(f"{self._name(href)} answered HTTP {status}{advice_if_refused(status)}", status)
        return json.loads(response.content)

    def _name(self, href: str) -> str:
        """A document, for messages. Below a private catalogue, only the part after the catalogue's own path shows."""
        path = self.location.partition("?")[0]
        folder = path.rpartition("/")[0]
        is_api = not path.endswith(".json")
        if is_local(href) or href == self.location or not href.startswith(f"{folder}/") or is_api:
            return public_url(href)
        return f"{href.removeprefix(f'{folder}/').partition('?')[0]} of {public_site(href)}"
