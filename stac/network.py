"""HTTP with time-outs, retries and a budget of connections."""

import itertools
import logging
import os
import random
import time
from collections.abc import Collection
from http import HTTPStatus
from typing import Any
from urllib.parse import urlparse

import requests
from urllib3.exceptions import InvalidHeader, ReadTimeoutError
from urllib3.util import Retry

from prestomap.stac.budget import Budget, budget_of
from prestomap.stac.errors import ReadError
from prestomap.stac.privacy import public_site
from prestomap.stac.providers import MOST_CONNECTIONS
from prestomap.stac.settings import Network

log = logging.getLogger(__name__)

TRANSIENT = frozenset({408, 425, 429, 500, 502, 503, 504})
THROTTLED = frozenset({429, 503})
FIRST_BYTE = {"Range": "bytes=0-0"}
_LONGEST_BACKOFF = 30.0
_MOST_DOUBLINGS = 6
_LONGEST_RETRY_AFTER = 600.0
_CONNECTIONS_OF_A_CORE = 8
_FEWEST_CONNECTIONS = 32
# A service that every read depends on gets so many times the attempts of a file.
_PATIENCE = 3
_ATTEMPTS_BEFORE_ASKING_LESS = 2


def mirrored(url: str, network: Network) -> str:
    """The URL after the longest mirror rule that matches its start."""
    start = max((prefix for prefix in network.mirrors if url.startswith(prefix)), key=len, default="")
    return network.mirrors[start] + url[len(start) :] if start else url


def budget_for(url: str, network: Network) -> Budget:
    """That of the host of a URL, after any mirror."""
    size = network.connections or max(_FEWEST_CONNECTIONS, _CONNECTIONS_OF_A_CORE * (os.cpu_count() or 1))
    for service, most in MOST_CONNECTIONS.items():
        if url.startswith(mirrored(service, network)):
            return budget_of(mirrored(service, network), min(size, most))
    return budget_of(urlparse(url).netloc, size)


def backoff(network: Network, failures: int) -> float:
    """Seconds to wait. The jitter keeps workers that failed together from coming back together."""
    doubled = network.backoff * 2.0 ** min(failures - 1, _MOST_DOUBLINGS)
    return min(doubled, _LONGEST_BACKOFF) * random.uniform(1, 1.25)


def retry_after(response: requests.Response) -> float:
    try:
        return min(Retry().parse_retry_after(response.headers.get("Retry-After", "0")), _LONGEST_RETRY_AFTER)
    except InvalidHeader:
        return 0.0


class PatientSession(requests.Session):
    """Repeats any request, POST included, that fails in a way that may pass.

    urllib3's own retries stop once the headers have arrived, and so miss a connection that is cut within the body.
    An answer that does not come in time counts as a 504.

    Args:
        waits_out_outages: For minutes. A host that has never answered may be misspelt, so it is not waited for.
        asks_less_after: Statuses that are soon raised, as the caller has a smaller request to try.
    """

    def __init__(
        self, network: Network, waits_out_outages: bool = False, asks_less_after: Collection[int] = ()
    ) -> None:
        super().__init__()
        self.network = network
        self.has_been_answered = False
        self._waits_out_outages = waits_out_outages
        self._asks_less_after = asks_less_after

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        request.url = mirrored(str(request.url), self.network)
        return super().prepare_request(request)

    def send(self, request: requests.PreparedRequest, **kwargs: Any) -> requests.Response:
        kwargs["timeout"] = self.network.timeout
        url = str(request.url)
        budget = budget_for(url, self.network)
        for attempt in itertools.count(1):
            wait = backoff(self.network, attempt)
            try:
                with budget.connection():
                    response = super().send(request, **kwargs)
            except requests.RequestException as error:
                is_late = isinstance(error, requests.ReadTimeout) or isinstance(error.__context__, ReadTimeoutError)
                status = int(HTTPStatus.GATEWAY_TIMEOUT) if is_late else None
                cause = f"no answer in {self.network.timeout:g} s" if is_late else type(error).__name__
            else:
                self.has_been_answered = True
                status = response.status_code
                if status not in TRANSIENT:
                    return response
                if status in THROTTLED:
                    budget.shrink()
                cause = f"HTTP {status}"
                wait = max(wait, retry_after(response))
            if attempt >= self._attempts_after(status):
                break
            if attempt == self.network.attempts:
                log.warning("%s keeps failing (%s). Waiting for it to come back.", public_site(url), cause)
            time.sleep(wait)
        raise ReadError(f"{url} failed {attempt} times ({cause})", status)

    def _attempts_after(self, status: int | None) -> int:
        if status in self._asks_less_after:
            return min(_ATTEMPTS_BEFORE_ASKING_LESS, self.network.attempts)
        if self._waits_out_outages and (status or self.has_been_answered):
            return _PATIENCE * self.network.attempts
        return self.network.attempts
