"""Timing a command as a user would start it."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from prestomap.pipeline.errors import UnfinishedError


class Timed(NamedTuple):
    """`peak_megabytes` has the resident memory of the driver and of its largest worker."""

    result: dict[str, Any]
    seconds: float
    peak_megabytes: dict[str, int]


def timed_command(*arguments: object) -> Timed:
    words = [str(argument) for argument in arguments]
    began = time.perf_counter()
    peaks = {"driver": 0, "worker": 0}
    with tempfile.TemporaryFile() as printed:
        command = [sys.executable, "-m", "prestomap.pipeline", *words, "--json"]
        process = psutil.Popen(command, stdout=printed, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.Error):
                peaks["driver"] = max(peaks["driver"], process.memory_info().rss // 2**20)
                for child in process.children(recursive=True):
                    if child.name().startswith("ray::"):
                        peaks["worker"] = max(peaks["worker"], child.memory_info().rss // 2**20)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        if process.returncode:
            raise UnfinishedError(f"`prestomap {' '.join(words)}` failed, as it says above.")
        printed.seek(0)
        return Timed(json.load(printed), round(time.perf_counter() - began, 1), peaks)
