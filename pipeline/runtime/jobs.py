"""The Ray Jobs API."""

import logging
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from prestomap.pipeline.errors import JobError, UnfinishedError
from prestomap.pipeline.runtime.embedded import forget_token
from prestomap.pipeline.runtime.variables import variables
from prestomap.stac.privacy import public_url


@dataclass(frozen=True)
class Submission:
    id: str
    address: str
    state: str

    def __str__(self) -> str:
        return f"Job {self.id} is {self.state} on {self.address}. `prestomap status` shows its progress."


def send(address: str, folder: Path, entrypoint: str, passed_on: dict[str, str], follow: bool) -> Submission:
    """Ray's client sends the token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."""
    # These would silently take the place of the address that was given.
    settings: dict[str, str | None] = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}
    is_token_named = any(name in os.environ for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"))
    if is_token_named or Path("~/.ray/auth_token").expanduser().exists():
        settings["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE", "token")
    with variables(settings):
        forget_token()
        return _send(address, folder, entrypoint, passed_on, follow)


def _send(address: str, folder: Path, entrypoint: str, passed_on: dict[str, str], follow: bool) -> Submission:
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobStatus, JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.WARNING)
    address = address if "://" in address else f"http://{address}"
    try:
        client = JobSubmissionClient(address)
        name = client.submit_job(entrypoint=entrypoint, runtime_env={"working_dir": str(folder), "env_vars": passed_on})
    except AuthenticationError:
        raise JobError(f"{address} refused the token. Set RAY_AUTH_TOKEN to the cluster's.") from None
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise JobError(
            f"The job could not be sent to {address} ({cause}). "
            f"Give the dashboard's address, such as http://127.0.0.1:8265, and set RAY_AUTH_TOKEN."
        ) from None

    shown = 0
    state = client.get_job_status(name)
    while follow:
        state = client.get_job_status(name)
        logs = client.get_job_logs(name)
        print(logs[shown:], end="", file=sys.stderr, flush=True)
        if state.is_terminal():
            break
        shown = len(logs)
        time.sleep(2)
    if state in (JobStatus.FAILED, JobStatus.STOPPED):
        raise UnfinishedError(f"Job {name} has {state.value.lower()}. Submit it again to carry on.")
    return Submission(name, public_url(address), state.value.lower())
