"""Tokens for Azure's blobs: the user's own, or the Planetary Computer's, which the process that reads fetches."""

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from urllib.parse import parse_qs, urlparse

from pydantic import AwareDatetime, BaseModel, Field

from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.network import PatientSession, mirrored
from prestomap.stac.providers import BLOB_HOST
from prestomap.stac.settings import Network

_RENEW_BEFORE_EXPIRY = timedelta(minutes=10)
# A read that has begun must be able to end.
_UNUSABLE_BEFORE_EXPIRY = timedelta(minutes=1)


def container_of(href: str) -> tuple[str, str]:
    """A blob's account and container."""
    blob = urlparse(href)
    return blob.netloc.partition(".")[0], blob.path.lstrip("/").partition("/")[0]


def blob_url(href: str) -> str:
    """Of az://container/path, in the account that the environment names."""
    account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise SourceError(f"{href} names no account. Set AZURE_STORAGE_ACCOUNT_NAME, or give its https:// URL.")
    return f"https://{account}{BLOB_HOST}/{href.partition('://')[2]}"


def has_expired(token: str) -> bool:
    """By what a token's query says of itself."""
    try:
        expiry = datetime.fromisoformat(parse_qs(token)["se"][0])
    except (KeyError, ValueError):
        return False
    return expiry.replace(tzinfo=expiry.tzinfo or UTC) < datetime.now(UTC)


def sign(href: str, token_of_href: str, network: Network, refused: str | None = None) -> str:
    """A blob's unsigned href with a live token. `refused` is a signed href whose token must not be used again.

    The user's own token comes first. While that is live, the Planetary Computer is told nothing of their container.
    """
    account, container = container_of(href)
    own = token_of_href
    if (not own or has_expired(own)) and account == os.environ.get("AZURE_STORAGE_ACCOUNT_NAME"):
        own = os.environ.get("AZURE_STORAGE_SAS_TOKEN", own).lstrip("?")
    if own and not has_expired(own):
        return f"{href}?{own}"
    token = _issuer_of(account, container, network).token(network, refused)
    if own and not token:
        raise ReadError(f"The SAS token for {href} has expired. Make a new one", 403)
    return f"{href}?{token}" if token else href


class _Answer(BaseModel):
    token: str = Field(repr=False)
    expiry: AwareDatetime = Field(alias="msft:expiry")


@dataclass(frozen=True)
class _Token:
    """Its `query` is empty for somebody else's container, which may well be public."""

    query: str
    renew_at: datetime
    use_until: datetime

    @classmethod
    def expiring(cls, query: str, expiry: datetime) -> "_Token":
        life = expiry - datetime.now(UTC)
        return cls(query, expiry - min(_RENEW_BEFORE_EXPIRY, life / 2), expiry - min(_UNUSABLE_BEFORE_EXPIRY, life / 4))

    def is_usable(self, refused: str | None) -> bool:
        was_refused = bool(self.query and refused and refused.endswith(self.query))
        return not was_refused and datetime.now(UTC) < self.use_until


class _Issuer:
    """The Planetary Computer's tokens for one container. A thread of its own fetches the next while one is still good.

    Only the settings are the SDK's. Its request has no time-out, and it cannot be told that a token was refused.
    """

    def __init__(self, url: str, subscription_key: str | None) -> None:
        self._url = url
        self._headers = {"Ocp-Apim-Subscription-Key": subscription_key} if subscription_key else {}
        self._token: _Token | None = None
        self._renewal: Future[_Token] | None = None
        self._lock = threading.Lock()

    def token(self, network: Network, refused: str | None) -> str:
        with self._lock:
            token = self._token if self._token and self._token.is_usable(refused) else None
            if token and datetime.now(UTC) < token.renew_at:
                return token.query
            if self._renewal is None:
                self._renewal = Future()
                threading.Thread(target=self._renew, args=(self._renewal, network), daemon=True).start()
            renewal = self._renewal
        return (token or renewal.result()).query

    def _renew(self, renewal: Future[_Token], network: Network) -> None:
        """All who wait for it share its failure too, and so do not each try in turn."""
        try:
            token = self._fetch(network)
        except Exception as error:
            with self._lock:
                self._renewal = None
            renewal.set_exception(error)
            return
        with self._lock:
            self._token = token
            self._renewal = None
        renewal.set_result(token)

    def _fetch(self, network: Network) -> _Token:
        with PatientSession(network, waits_out_outages=True) as session:
            session.has_been_answered = self._token is not None
            response = session.get(self._url, headers=self._headers)
        if response.status_code == 404:
            return _Token.expiring("", datetime.now(UTC) + timedelta(hours=1))
        try:
            answer = _Answer.model_validate_json(response.content)
        except ValueError:
            raise ReadError(f"{self._url} gave no token (HTTP {response.status_code})") from None
        return _Token.expiring(answer.token, answer.expiry)


# By the URL that is asked, after any mirror.
_issuers: dict[str, _Issuer] = {}


def _issuer_of(account: str, container: str, network: Network) -> _Issuer:
    service, subscription_key = _service()
    url = f"{service}/{account}/{container}"
    return _issuers.setdefault(mirrored(url, network), _Issuer(url, subscription_key))


@cache
def _service() -> tuple[str, str | None]:
    from planetary_computer.settings import Settings  # Half a second to import, and most sources never need it.

    settings = Settings.get()
    return settings.sas_url, settings.subscription_key
