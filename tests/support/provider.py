"""A rehearsal of the built-in providers on loopback: their STAC APIs, token service and buckets, with faults by a seed.

Every real host is a folder of one server, which a job's `network.mirrors` sends all requests to.
"""

import itertools
import json
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import shapely

from prestomap.stac.months import Month
from tests.support.scenes import write_raster
from tests.support.servers import Reply, file_reply, serve

API = "planetarycomputer.microsoft.com/api/stac/v1"
EARTH_SEARCH = "earth-search.aws.element84.com/v1"
COPERNICUS = "stac.dataspace.copernicus.eu/v1"
EODATA = "eodata.dataspace.copernicus.eu"
AGERA5 = "s3.waw3-1.cloudferro.com/agera_monthly_v2/agera5_monthly_composite"
SECRET = "s3cr3t"
COPERNICUS_KEY = "rehearsal"
PASSING_FAULTS = ("429", "500", "503", "cut", "stall")
# So that a job's usual number of attempts is always enough.
_MOST_FAULTS_OF_A_FILE = 2
_USES_OF_A_DOOMED_TOKEN = 60


@dataclass
class Holdings:
    """Items by (API, collection), and files by their URL without its scheme."""

    items: dict[tuple[str, str], list] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)

    def add_agera5(self, folder, months):
        """290 K and 3 mm a day, over 4 degrees round 3 E, 49 N."""
        for month in months:
            for band, number in (("temperature-mean", 29000), ("precipitation-flux", 300 * month.days)):
                path = folder / f"openEO_{month}-01Z_{band}.tif"
                write_raster(path, np.full((40, 40), number, "uint16"), 4326, 1.05, 50.85, 0.1)
                self.files[f"{AGERA5}/{path.name}"] = path


class Link:
    """All answers share so many bits a second."""

    def __init__(self, bits_a_second=None):
        self.bits_a_second = bits_a_second
        self.bytes = 0
        self._free_at = 0
        self._lock = threading.Lock()

    def __call__(self, size):
        with self._lock:
            self.bytes += size
            if not self.bits_a_second:
                return
            self._free_at = max(self._free_at, time.monotonic()) + 8 * size / self.bits_a_second
            wait = self._free_at - time.monotonic()
        time.sleep(max(wait, 0))


class Provider:
    """
    Attributes:
        seed: With one, a share of the requests meet one of `PASSING_FAULTS`, and each token dies after some uses
            although its stated expiry is far off. `faults` counts them.
        broken: Any file whose URL has one of these texts answers 500.
        page: The most items that a search returns at once.
        most_open: For each host, the most requests that were ever open together.
        before: Is given each request first, and may answer it.
    """

    def __init__(self, holdings, seed=None, bits_a_second=None):
        self.holdings = holdings
        self.seed = seed
        self.link = Link(bits_a_second)
        self.broken = set()
        self.page = 4
        self.before = lambda request: None
        self.faults = Counter()
        self.most_open = Counter()
        self._open = {}
        self._asked = Counter()
        self._failed = Counter()
        self._uses_left = Counter()
        self._serial = itertools.count()
        self._lock = threading.Lock()

    def __call__(self, request):
        url = request.path.strip("/")
        host = url.partition("/")[0]
        with self._lock:
            self._open.setdefault(host, set()).add(id(request))
            self.most_open[host] = max(self.most_open[host], len(self._open[host]))
        reply = self.before(request) or self._with_fault(url, request, self._answer(url, request))
        return replace(reply, link=self.link, done=lambda: self._open[host].discard(id(request)))

    def _with_fault(self, url, request, reply):
        is_service = url not in self.holdings.files
        key = url, json.dumps(request.body)
        with self._lock:
            self._asked[key] += 1
            draws = random.Random(f"{self.seed} {key} {self._asked[key]}")
            is_spared = self.seed is None or reply.status >= 400 or self._failed[key] >= _MOST_FAULTS_OF_A_FILE
            if is_spared or draws.random() > (0.3 if is_service else 0.06):
                return reply
            # A stall costs a whole time-out, so there is one, and at most one more.
            fault = "stall" if len(reply.body) > 1 and not self.faults["stall"] else draws.choice(PASSING_FAULTS)
            if fault == "stall" and self.faults["stall"] > 1:
                fault = "cut"
            self.faults[fault] += 1
            self._failed[key] += 1
        if fault.isdigit():
            return Reply({"message": "later"}, int(fault), {"Retry-After": 0})
        return replace(reply, cut=True, stall=30 * (fault == "stall"))

    def _answer(self, url, request):
        api = url.removesuffix("/search")
        if api in (API, EARTH_SEARCH, COPERNICUS):
            return self._search(api, request.body) if api != url else self._landing_page(api)
        if "/api/sas/v1/token/" in url:
            token = f"{SECRET}{next(self._serial)}"
            self._uses_left[token] = 10**9 if self.seed is None else _USES_OF_A_DOOMED_TOKEN
            expiry = datetime.now(UTC) + timedelta(minutes=45)
            return Reply({"msft:expiry": expiry.isoformat(), "token": f"st=1&se=2&sp=rl&sig={token}"})
        if ".blob.core.windows.net/" in url:
            token = request.query.get("sig")
            with self._lock:
                self._uses_left[token] -= 1
                if self._uses_left[token] < 0:
                    self.faults["expired"] += 1
                    return Reply(status=403)
        if url.startswith(EODATA) and f"Credential={COPERNICUS_KEY}/" not in request.headers.get("Authorization", ""):
            self.faults["unsigned"] += 1
            return Reply(status=403)
        if any(text in url for text in self.broken):
            return Reply(status=500)
        return file_reply(self.holdings.files[url], request) if url in self.holdings.files else Reply(status=404)

    @staticmethod
    def _landing_page(api):
        link = {"rel": "search", "href": f"https://{api}/search", "method": "POST"}
        return Reply({"conformsTo": ["https://api.stacspec.org/v1.0.0/item-search#fields"], "links": [link]})

    def _search(self, api, body):
        """Earth Search counts its matches, fails on a large page, and links on from its last one."""
        if body["limit"] > {API: 1000, EARTH_SEARCH: 99, COPERNICUS: 200}[api]:
            return Reply(status=500 if api == EARTH_SEARCH else 400)
        [collection] = body["collections"]
        items = [item for item in self.holdings.items.get((api, collection), []) if _matches(item, body)]
        start = int(body.get("token", 0))
        end = start + min(self.page, body["limit"])
        features = [_with_fields(item, body.get("fields")) for item in items[start:end]]
        link = {"rel": "next", "href": f"https://{api}/search", "method": "POST", "body": body | {"token": end}}
        if api == EARTH_SEARCH:
            return Reply({"features": features, "numberMatched": len(items), "links": [link] * bool(features)})
        return Reply({"features": features, "links": [link] * (end < len(items))})


def _matches(item, body):
    """One that is too malformed to tell is returned for any search."""
    try:
        start, _, end = body.get("datetime", "0001-01-01T00:00Z/9999-01-01T00:00Z").partition("/")
        moment = datetime.fromisoformat(item["properties"]["datetime"])
        is_timely = datetime.fromisoformat(start) <= moment <= datetime.fromisoformat(end)
        return is_timely and shapely.geometry.shape(item["geometry"]).intersects(shapely.box(*body["bbox"]))
    except (AttributeError, KeyError, TypeError, ValueError):
        return True


def _with_fields(item, fields):
    if not fields or not isinstance(item, dict):
        return item
    kept = {key: value for key, value in item.items() if key in fields["include"]}
    assets = item.get("assets")
    if isinstance(assets, dict):
        assets = {key: asset for key, asset in assets.items() if f"assets.{key}" in fields["include"]}
    return kept | {"assets": assets}


@contextmanager
def rehearsal(holdings, **conditions):
    """The provider, with its `requests`, and `network`: the job's section that sends every request to it."""
    fake = Provider(holdings, **conditions)
    with serve(fake) as server:
        timeout = 20 if fake.seed is None else 1
        fake.network = {"mirrors": {"https://": f"{server.url}/"}, "backoff": 0.01, "timeout": timeout}
        fake.requests = server.requests
        yield fake


def provider(farm, folder, faulty=False):
    """A farm's scenes at the Planetary Computer."""
    holdings = Holdings()
    holdings.add_agera5(folder, Month(2023, 5).onwards(3))
    for path in sorted(farm.folder.glob("catalog/*/*.json")):
        item = json.loads(path.read_text())
        for asset in item.get("assets", {}).values():
            url = f"farm.blob.core.windows.net/{path.parent.name}/{asset['href'][2:]}"
            holdings.files[url] = path.parent / asset["href"]
            asset["href"] = f"https://{url}"
        if item["type"] == "Feature":
            holdings.items.setdefault((API, path.parent.name), []).append(item)
    return rehearsal(holdings, seed=0 if faulty else None)
