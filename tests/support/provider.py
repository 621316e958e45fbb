"""The default providers on loopback: a STAC API, a token service, blobs and AgERA5, with faults on request."""

import itertools
import json
import random
import threading
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np

from tests.support.scenes import write_raster
from tests.support.servers import Reply, file_reply, serve

API = "planetarycomputer.microsoft.com/api/stac/v1"
SECRET = "s3cr3t"
_PAGE = 4


class Provider:
    """Serves a farm's files under the real hosts' names, as paths of one server.

    With `faulty`, a share of the requests fail in every way, though never one request three times running, and each
    token dies after some uses although its stated expiry is far off.
    """

    def __init__(self, farm, folder, faulty=False):
        self.catalog, self.folder, self.faulty = farm.folder / "catalog", folder, faulty
        self.faults, self.broken = Counter(), set()
        self._tokens, self._failures = Counter(), Counter()
        self._serial, self._random, self._lock = itertools.count(), random.Random(0), threading.Lock()
        for month, days in (("05", 31), ("06", 30), ("07", 31)):
            for band, number in (("temperature-mean", 29000), ("precipitation-flux", 300 * days)):
                path = folder / f"openEO_2023-{month}-01Z_{band}.tif"
                write_raster(path, np.full((40, 40), number, "uint16"), 4326, 1.05, 50.85, 0.1)

    def __call__(self, request):
        reply = self._answer(request)
        key = request.path, request.headers.get("Range"), json.dumps(request.body)
        with self._lock:
            if not self.faulty or reply.status >= 400 or self._failures[key] >= 2:
                return reply
            if self._random.random() > (0.5 if request.method == "POST" else 0.06):
                return reply
            fault = self._random.choice(["429", "500", "503", "cut"])
            if request.headers.get("Range") and not self.faults["stall"]:
                fault = "stall"
            self.faults[fault] += 1
            self._failures[key] += 1
        if fault.isdigit():
            return Reply({"message": "later"}, int(fault), {"Retry-After": 0})
        return Reply(reply.body, reply.status, reply.headers, cut=True, stall=30 * (fault == "stall"))

    def _answer(self, request):
        host, _, path = request.path.lstrip("/").partition("/")
        if request.path.rstrip("/") == f"/{API}":
            return Reply({"links": [{"rel": "search", "href": f"https://{API}/search", "method": "POST"}]})
        if request.path == f"/{API}/search":
            return self._search(request.body)
        if path.startswith("api/sas/v1/token/"):
            token = f"{SECRET}{next(self._serial)}"
            self._tokens[token] = 70 if self.faulty else 10**9
            expiry = datetime.now(UTC) + timedelta(minutes=45)
            return Reply({"msft:expiry": expiry.isoformat(), "token": f"st=1&se=2&sp=rl&sig={token}"})
        if host.endswith("cloudferro.com"):
            return file_reply(self.folder / path.rpartition("/")[2], request)
        if not self._tokens[token := request.query.get("sig")]:
            self.faults["expired"] += 1
            return Reply(status=403)
        self._tokens[token] -= 1
        return (
            Reply(status=500) if any(name in path for name in self.broken) else file_reply(self.catalog / path, request)
        )

    def _search(self, body):
        (collection,), start = body["collections"], int(body.get("token", 0))
        items = [json.loads(path.read_text()) for path in sorted((self.catalog / collection).glob("*.json"))]
        items = [item for item in items if item["type"] == "Feature"]
        for asset in (asset for item in items for asset in item["assets"].values()):
            asset["href"] = f"https://farm.blob.core.windows.net/{collection}/{asset['href'][2:]}"
        link = {
            "rel": "next",
            "href": f"https://{API}/search",
            "method": "POST",
            "body": body | {"token": start + _PAGE},
        }
        return Reply({"features": items[start : start + _PAGE], "links": [link] * (start + _PAGE < len(items))})


@contextmanager
def provider(farm, folder, faulty=False):
    """The provider, with `network`: the job's section that sends every request to it."""
    with serve(fake := Provider(farm, folder, faulty)) as server:
        fake.network = {"mirrors": {"https://": f"{server.url}/"}, "backoff": 0.01, "timeout": 1 if faulty else 20}
        fake.requests = server.requests
        yield fake
