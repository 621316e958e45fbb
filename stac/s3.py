"""Keys for buckets, from wherever AWS's own tools find them: variables, profiles, single sign-on and roles."""

import os
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from requests import PreparedRequest
from requests.auth import AuthBase

from prestomap.stac.errors import SourceError
from prestomap.stac.network import mirrored
from prestomap.stac.providers import CDSE_BUCKET, CDSE_ENDPOINT, OPEN_BUCKETS
from prestomap.stac.settings import Network

# On a cloud's node, set it to false to use the node's role.
NO_METADATA_ADDRESS = "AWS_EC2_METADATA_DISABLED"
_PROVIDERS_AT_METADATA_ADDRESSES = ("iam-role", "container-role")
_lock = threading.Lock()


@dataclass(frozen=True)
class S3Keys(AuthBase):
    """Keys for GDAL, and the `auth` of a request without a body. No `endpoint` means AWS."""

    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    session_token: str = field(default="", repr=False)
    endpoint: str | None = field(default=None, repr=False)
    region: str = "us-east-1"

    def url(self, bucket: str, path: str) -> str:
        endpoint = self.endpoint or f"https://s3.{self.region}.amazonaws.com"
        return f"{endpoint.rstrip('/')}/{bucket}{quote(path)}"

    def gdal_options(self, network: Network) -> dict[str, str]:
        options = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_SESSION_TOKEN": self.session_token,
            "AWS_REGION": self.region,
            "AWS_NO_SIGN_REQUEST": "NO",
        }
        if self.endpoint:
            scheme, _, host = mirrored(self.endpoint, network).rstrip("/").partition("://")
            options |= {"AWS_S3_ENDPOINT": host, "AWS_HTTPS": str(scheme == "https"), "AWS_VIRTUAL_HOSTING": "FALSE"}
        return options

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        signed = AWSRequest(request.method, request.url)
        credentials = Credentials(self.access_key, self.secret_key, self.session_token or None)
        S3SigV4Auth(credentials, "s3", self.region).add_auth(signed)
        request.headers.update(signed.headers.items())
        return request


def keys_for(bucket: str) -> S3Keys | None:
    """The keys to read a bucket with, or None if it is to be read anonymously."""
    if bucket == CDSE_BUCKET:
        return _copernicus_keys()
    if bucket in OPEN_BUCKETS or os.environ.get("AWS_NO_SIGN_REQUEST", "").upper() in ("YES", "TRUE"):
        return None
    return _users_keys()


def endpoint_of_environment() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _copernicus_keys() -> S3Keys:
    access_key = os.environ.get("CDSE_S3_ACCESS_KEY") or os.environ.get("AWS_ACCESS_KEY_ID")
    secret_key = os.environ.get("CDSE_S3_SECRET_KEY") or os.environ.get("AWS_SECRET_ACCESS_KEY")
    if not (access_key and secret_key):
        raise SourceError(
            "The Copernicus Data Space needs your S3 keys. Make them in your account, and set CDSE_S3_ACCESS_KEY "
            "and CDSE_S3_SECRET_KEY; or use `provider: planetary-computer`, which needs none."
        )
    return S3Keys(access_key, secret_key, endpoint=CDSE_ENDPOINT)


def _users_keys() -> S3Keys | None:
    """Those of a role are renewed as they run out."""
    from botocore.exceptions import BotoCoreError, ClientError

    os.environ.setdefault(NO_METADATA_ADDRESS, "true")
    variables = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    try:
        with _lock:
            session = _session(variables)
            credentials = session.get_credentials()
            if credentials is None:
                return None
            keys = credentials.get_frozen_credentials()
            endpoint = endpoint_of_environment() or session.get_scoped_config().get("endpoint_url")
            region = session.get_config_variable("region")
    except (BotoCoreError, ClientError) as error:
        advice = "Mend them, or for a public bucket set AWS_NO_SIGN_REQUEST=YES."
        raise SourceError(f"Your AWS credentials cannot be used ({error}). {advice}") from None
    return S3Keys(keys.access_key, keys.secret_key, keys.token or "", endpoint, region)


@lru_cache(maxsize=1)
def _session(variables: frozenset[tuple[str, str]]) -> Any:
    """botocore reads the `variables` itself. A change in them calls for a new session."""
    import botocore.session

    session = botocore.session.Session()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    session.set_config_variable("region", region or S3Keys.region)
    if os.environ[NO_METADATA_ADDRESS].lower() != "false":
        for name in _PROVIDERS_AT_METADATA_ADDRESSES:
            session.get_component("credential_provider").remove(name)
    return session
