"""A job as it may be saved or shown: with no part of a URL that could be a credential."""

from typing import Any

from prestomap.pipeline.job.schema import Job
from prestomap.stac.privacy import public_site, public_url, redact


def public_job(job: Job) -> Any:
    return _without_secrets(job.model_dump(mode="json"))


def _without_secrets(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {public_url(name): _without_secrets(entry, name) for name, entry in value.items()}
    if isinstance(value, list):
        return [_without_secrets(entry, key) for entry in value]
    if not isinstance(value, str):
        return value
    if key in ("catalog", "zarr", "pattern"):
        return public_site(value)
    return redact(value) if key == "title" else public_url(value)
