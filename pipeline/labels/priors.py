"""A map's `priors`, in the spelling of its labels' classes."""

import numpy as np

from prestomap.models.errors import ModelError
from prestomap.models.heads.targets import Priors, class_shares
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.labels.values import same_class


def priors_for(spec: Map, classes: tuple[str, ...]) -> Priors:
    if isinstance(spec.priors, str):
        return spec.priors
    return {same_class(name, classes): share for name, share in spec.priors.items()}


def check_priors(name: str, spec: Map, labels: Labels) -> None:
    """Refuse at once what fitting would refuse."""
    if isinstance(spec.priors, str):
        return
    priors = priors_for(spec, labels.classes)
    if len(priors) < len(spec.priors):
        raise JobError(f"maps.{name}: `priors` names a class twice, in different spellings. Remove one.")
    try:
        class_shares(priors, labels.classes, np.ones(len(labels.classes)))
    except ModelError as error:
        raise JobError(f"maps.{name}: {error}") from None
