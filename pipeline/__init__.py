"""The job file, the grid, the stores, the Ray stages and the command line.

from prestomap import pipeline

result = pipeline.run("job.yaml")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prestomap.pipeline.api import Result, cube, fit, map, plan, run
    from prestomap.pipeline.checkup import doctor
    from prestomap.pipeline.cluster import embedded_ray
    from prestomap.pipeline.errors import JobError, UnfinishedError
    from prestomap.pipeline.job.load import load_job
    from prestomap.pipeline.job.schema import Job

__all__ = [
    "Job",
    "JobError",
    "Result",
    "UnfinishedError",
    "cube",
    "doctor",
    "embedded_ray",
    "fit",
    "load_job",
    "map",
    "plan",
    "run",
]

_HOMES = {
    "Job": "job.schema",
    "JobError": "errors",
    "UnfinishedError": "errors",
    "doctor": "checkup",
    "embedded_ray": "cluster",
    "load_job": "job.load",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `prestomap --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
