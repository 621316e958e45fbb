"""The command line in a process of its own, for tests that kill it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened"
        time.sleep(0.05)
    return found


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def own_environment(**variables):
    return {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | variables


@contextmanager
def started(*arguments, log, **variables):
    """It is killed on leaving, with every process below it. It uses Ray, however small its job is."""
    variables = {"RAY_ADDRESS": "local"} | variables
    command = [sys.executable, "-m", "prestomap.pipeline", *map(str, arguments)]
    with log.open("a") as file:
        process = psutil.Popen(command, env=own_environment(**variables), stdout=file, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        kill_family(process)


def workers_of(process, title):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if " ".join(child.cmdline()).startswith(f"ray::{title}") else []
    return found
