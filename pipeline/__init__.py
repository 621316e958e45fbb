"""The job file, the grid, the stores, the Ray stages and the command line.

from prestomap import pipeline

result = pipeline.run("job.yaml")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prestomap.pipeline.api import cube, fit, map, plan, pretrain, report, run, samples
    from prestomap.pipeline.cluster.session import embedded_ray
    from prestomap.pipeline.errors import JobError, UnfinishedError
    from prestomap.pipeline.evaluation.run import evaluate
    from prestomap.pipeline.execution import Result
    from prestomap.pipeline.job.load import load_job
    from prestomap.pipeline.job.schema import Job
    from prestomap.pipeline.operations.doctor import doctor
    from prestomap.pipeline.operations.status import status
    from prestomap.pipeline.operations.submit import submit

__all__ = [
    "Job",
    "JobError",
    "Result",
    "UnfinishedError",
    "cube",
    "doctor",
    "embedded_ray",
    "evaluate",
    "fit",
    "load_job",
    "map",
    "plan",
    "pretrain",
    "report",
    "run",
    "samples",
    "status",
    "submit",
]

_HOMES = {
    "Job": "job.schema",
    "JobError": "errors",
    "Result": "execution",
    "UnfinishedError": "errors",
    "doctor": "operations.doctor",
    "embedded_ray": "cluster.session",
    "evaluate": "evaluation.run",
    "load_job": "job.load",
    "status": "operations.status",
    "submit": "operations.submit",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `prestomap --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
