"""The job file, the grid, the stores, the Ray stages and the command line.

from prestomap import pipeline

result = pipeline.run("job.yaml")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prestomap.pipeline.api import cube, fit, map, metatrain, plan, pretrain, report, run, samples
    from prestomap.pipeline.assessment.run import assess
    from prestomap.pipeline.cluster.session import embedded_ray
    from prestomap.pipeline.errors import JobError, UnfinishedError
    from prestomap.pipeline.evaluation.few_shot import evaluate_few_shot
    from prestomap.pipeline.evaluation.run import evaluate
    from prestomap.pipeline.execution import Result
    from prestomap.pipeline.exporting.run import export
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
    "assess",
    "cube",
    "doctor",
    "embedded_ray",
    "evaluate",
    "evaluate_few_shot",
    "export",
    "fit",
    "load_job",
    "map",
    "metatrain",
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
    "assess": "assessment.run",
    "evaluate_few_shot": "evaluation.few_shot",
    "export": "exporting.run",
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
