"""The job file, the grid, the stores, the Ray stages and the command line.

from prestomap import pipeline

result = pipeline.run("job.yaml")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prestomap.errors import PrestomapError
    from prestomap.pipeline.api import (
        assess,
        change,
        compare,
        cube,
        export,
        extract,
        fit,
        map,
        metatrain,
        parcels,
        plan,
        pretrain,
        report,
        review,
        run,
        samples,
    )
    from prestomap.pipeline.benchmarks.evaluation.few_shot import evaluate_few_shot
    from prestomap.pipeline.benchmarks.evaluation.run import evaluate
    from prestomap.pipeline.errors import JobError, StaleError, UnfinishedError
    from prestomap.pipeline.job.load import load_job
    from prestomap.pipeline.job.schema import Job, Sources
    from prestomap.pipeline.labels.ready_made import series_from_table
    from prestomap.pipeline.operations.doctor import doctor
    from prestomap.pipeline.operations.status import status
    from prestomap.pipeline.operations.submit import submit
    from prestomap.pipeline.results.opening import open_cube, open_maps
    from prestomap.pipeline.runtime.embedded import embedded_ray
    from prestomap.pipeline.runtime.run import Result

__all__ = [
    "Job", "JobError", "PrestomapError", "Result", "Sources", "StaleError", "UnfinishedError", "assess", "change",
    "compare", "cube", "doctor", "embedded_ray", "evaluate", "evaluate_few_shot", "export", "extract", "fit",
    "load_job", "map", "metatrain", "open_cube", "open_maps", "parcels", "plan", "pretrain", "report", "review",
    "run", "samples", "series_from_table", "status", "submit",
]  # fmt: skip

# Of those that are not in `api`.
_HOMES = {
    "Job": "job.schema",
    "JobError": "errors",
    "PrestomapError": "errors",
    "Result": "runtime.run",
    "Sources": "job.schema",
    "StaleError": "errors",
    "UnfinishedError": "errors",
    "doctor": "operations.doctor",
    "embedded_ray": "runtime.embedded",
    "evaluate": "benchmarks.evaluation.run",
    "evaluate_few_shot": "benchmarks.evaluation.few_shot",
    "load_job": "job.load",
    "open_cube": "results.opening",
    "open_maps": "results.opening",
    "series_from_table": "labels.ready_made",
    "status": "operations.status",
    "submit": "operations.submit",
}

# Python binds a subpackage to its name when it is first imported. That is done here, and undone, so that `cube` stays
# the function.
import_module(f"{__name__}.cube")
del globals()["cube"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `prestomap --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
