"""Planetary Computer tokens, fetched by the process that reads, just before it does."""

import threading
from urllib.parse import urlparse

from prestomap.stac.errors import ReadError
from prestomap.stac.network import PatientSession
from prestomap.stac.settings import Network

_RENEW_SECONDS_BEFORE_EXPIRY = 60
_lock = threading.Lock()


def is_blob(href: str) -> bool:
    return (urlparse(href).hostname or "").endswith(".blob.core.windows.net")


def sign(href: str, network: Network, refused: str | None = None) -> str:
    """A blob's unsigned href with a live token. `refused` is a signed href whose token must not be used again.

    The token is fetched here and left in the SDK's cache, because the SDK's own request has no time-out.
    """
    from planetary_computer import sas, settings, utils  # Half a second to import, and most sources never need it.

    account, container = utils.parse_blob_url(urlparse(href))
    config = settings.Settings.get()
    url = f"{config.sas_url}/{account}/{container}"
    with _lock:
        token = sas.TOKEN_CACHE.get(url)
        if token is None or token.ttl() < _RENEW_SECONDS_BEFORE_EXPIRY or (refused or "").endswith(token.token):
            key = {"Ocp-Apim-Subscription-Key": config.subscription_key} if config.subscription_key else {}
            with PatientSession(network) as session:
                response = session.get(url, headers=key)
            if response.status_code == 404:  # Somebody else's container, which may well be public.
                return href
            try:
                token = sas.TOKEN_CACHE[url] = sas.SASToken(**response.json())
            except (TypeError, ValueError):
                raise ReadError(f"{url} gave no token (HTTP {response.status_code})") from None
        return str(token.sign(href).href)
