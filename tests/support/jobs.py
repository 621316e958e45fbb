"""Job files on a small synthetic landscape, and reading what they make as a user would."""

from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rioxarray  # noqa: F401
import xarray as xr
import yaml
from typer.testing import CliRunner

from prestomap import pipeline
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.cli.main import app
from prestomap.pipeline.labels.region import grid_of
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.run import Result, Run
from prestomap.pipeline.storage.output import Output
from prestomap.stac.months import Month

SMALL_ENCODER = EncoderConfig(32, 1, 2)
COLLECTIONS = {"s2": "sentinel-2-l2a", "s1": "sentinel-1-rtc", "weather": "weather", "dem": "cop-dem-glo-30"}


@dataclass
class Farm:
    folder: Path
    land: Landscape

    @classmethod
    def write(cls, folder, land, months=5, labels=150, encoder=SMALL_ENCODER):
        catalog.write_catalog(folder / "catalog", land, Month(2023, 4).onwards(months), radar_passes=1)
        catalog.write_region(folder / "region.geojson", land)
        catalog.write_labels(folder / "points.csv", land, catalog.label_pixels(land, labels))
        Weights.untrained(config=encoder).save(folder / "untrained.safetensors")
        return cls(folder, land)

    def sources(self, *kinds):
        """The named sources, or all four, with the others switched off."""
        location = str(self.folder / "catalog/catalog.json")
        return {
            kind: {"catalog": location, "collection": name} if kind in (kinds or COLLECTIONS) else None
            for kind, name in COLLECTIONS.items()
        }

    def map(self, column="cover", **changes):
        task = "regression" if column == "biomass" else "classification"
        return {"task": task, "labels": str(self.folder / "points.csv"), "column": column, "head": "linear"} | changes

    def job(self, folder, **changes):
        job = {
            "region": {"file": str(self.folder / "region.geojson")},
            "period": {"start": "2023-05", "months": 3},
            "sources": self.sources(),
            "model": {"weights": str(self.folder / "untrained.safetensors")},
            "maps": {"cover": self.map(), "biomass": self.map("biomass")},
            "grid": {"tile": 64},
            "output": "out",
        }
        return write_job(folder, job | changes)

    def read(self, store):
        """A store's 10 m group, cut to the landscape."""
        (height, width), corner = self.land.shape, self.land.transform
        return read(store).sel(x=corner.c + 5 + 10 * np.arange(width), y=corner.f - 5 - 10 * np.arange(height))


def write_job(folder, job):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yaml").write_text(yaml.safe_dump(job, allow_unicode=True, sort_keys=False))
    return folder / "job.yaml"


def read(store, group="utm31n/0"):
    return xr.open_datatree(store, engine="zarr")[group].to_dataset().load()


def class_names(codes):
    """A class map as its names, with "" where it has none."""
    names = dict(zip(codes.attrs["flag_values"], codes.attrs["class_names"], strict=True))
    return np.vectorize(lambda code: names.get(code, ""), otypes=[object])(codes.values)


def cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@contextmanager
def bare_run(folder, **keys):
    """For work that needs no scenes."""
    job = pipeline.Job(region={"bbox": [3, 48, 3.01, 48.01]}, period={"start": "2023-01"}, output=str(folder), **keys)
    with closing(Cluster(job.compute)) as cluster:
        yield Run(job, Output(str(folder)), grid_of(job), cluster, Result(str(folder)))
