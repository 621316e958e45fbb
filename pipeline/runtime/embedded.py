"""A Ray for this machine alone."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prestomap.pipeline.runtime.variables import variables

# Windows finds the home folder by the second.
_HOME_VARIABLES = ("HOME", "USERPROFILE")
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Threads that spin while they wait starve the other workers.
    "OMP_WAIT_POLICY": "PASSIVE",
}
_running = False


def is_running() -> bool:
    return _running


def prepare_import() -> None:
    """Ray takes a second to import, so it is imported where it is used, after this."""
    # Under `uv run`, Ray would otherwise ship the current folder and rebuild the environment for every worker.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    # It would answer a scheduler's SIGTERM with a stack dump.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # It would print the traceback of a failed task again, for the value that nobody fetches.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")


def forget_token() -> None:
    """Ray keeps the first token that a process uses, and would show it to every later cluster."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]  # Its stubs lack it.

    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def embedded_ray(cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """A Ray for this machine alone: it listens on loopback, wants a token, and calls nobody.

    Stages start one when they need it. Wrap several in this to start it only once. By default it has all the
    machine's `cpus` and `gpus`.
    """
    global _running
    prepare_import()
    import ray

    # Ray reads this from the environment on import, which may be long past, and has no public way to set it.
    from ray._private import ray_constants

    user_home = dict.fromkeys(_HOME_VARIABLES, str(Path.home()))
    was_reachable = ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="prestomap-") as home, variables(_SETTINGS):
        # Without this file in its home, the head asks metadata addresses which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray_constants.ENABLE_RAY_CLUSTER = False
        forget_token()
        try:
            with variables(dict.fromkeys(_HOME_VARIABLES, home) | {"PYTHONUSERBASE": site.getuserbase()}):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    log_to_driver=False,
                    configure_logging=False,
                    runtime_env={"env_vars": user_home},
                )
            _running = True
            yield
        finally:
            _running = False
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = was_reachable
