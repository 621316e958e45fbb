"""From synthetic scenes to a report with nothing stubbed, and the same on a tenth of the area.

The larger run has 256 million pixels. It takes over an hour on two cores, and 45 GB of disk, so it needs
PRESTOMAP_CONTINENT=1.
"""

import os
import shutil

import numpy as np
import pytest

from prestomap import pipeline
from prestomap.pipeline.benchmarks.speed.small_plots import SERIES_FILE, SmallPlots
from prestomap.pipeline.benchmarks.speed.timing import timed_command
from tests.support.jobs import class_names
from tests.support.mosaic import Mosaic

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("PRESTOMAP_CONTINENT"), reason="PRESTOMAP_CONTINENT is not set"),
]

COPY = 2048
SIDE = 16_000
# The corner of a spread.
LEFT = 491_520
TOP = 5_447_680


def measured_run(mosaic, folder, side):
    job = mosaic.job(folder, side, inference={"mode": "fast"})
    estimate = pipeline.plan(job).stages["plan"]["estimate"]
    run = timed_command("run", job)
    print(side, run.seconds, "s", run.peak_megabytes, estimate, run.result, sep="\n", flush=True)
    assert (folder / "out/report.html").is_file()
    assert run.result["stages"]["map"]["fast"]["cover"]["lower_bound"] >= 0.99

    # The last whole copy, which is the furthest from the labels.
    first = (side // COPY - 1) * COPY
    centres = 10 * (first + np.arange(COPY)) + 5
    mapped = pipeline.open_maps(job).cover.sel(x=LEFT + centres, y=TOP - centres).load()
    accuracy = (class_names(mapped) == np.array(mosaic.land.names)[mosaic.land.cover]).mean()
    print("accuracy", accuracy, flush=True)
    assert accuracy > 0.5
    return run


def test_memory_is_flat_from_a_tenth_of_the_area_to_all_of_it(data, tmp_path, monkeypatch):
    monkeypatch.setenv("PRESTOMAP_PRECISION", "auto")
    mosaic = Mosaic(tmp_path, SmallPlots((COPY, COPY), data / SERIES_FILE, LEFT, TOP), across=8)
    mosaic.write()
    with mosaic.served():
        tenth = measured_run(mosaic, tmp_path / "tenth", round(SIDE / 10**0.5))
        shutil.rmtree(tmp_path / "tenth/out/cube.zarr")
        whole = measured_run(mosaic, tmp_path / "whole", SIDE)
    for process, megabytes in whole.peak_megabytes.items():
        assert megabytes < 1.25 * tenth.peak_megabytes[process]
