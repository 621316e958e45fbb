"""The kept fits of a map, the labels that they can all be scored on, and folds that they all share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from prestomap.models import gaps
from prestomap.models.card import ModelCard, read_card
from prestomap.models.encoder import Encoder
from prestomap.models.heads.blocks import Blocks
from prestomap.models.heads.given import fingerprint_of
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import PIXEL
from prestomap.pipeline.labels.located import KEY, LocatedSeries
from prestomap.pipeline.labels.spelling import class_key
from prestomap.pipeline.methods.pixel.encoders import saved_encoder
from prestomap.pipeline.methods.pixel.examples import Examples
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage.fits import FitFiles, KeptFit, read_kept
from prestomap.stac.months import Month

_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Contender:
    """A fit that can be made again.

    Attributes:
        estimator: The scikit-learn one, if its head is that.
        successors: What the latest fit calls each of its classes that has been renamed or merged.
    """

    fit: KeptFit
    card: ModelCard
    encoder: Encoder
    estimator: Any
    examples: Examples
    test: Examples | None
    successors: dict[str, str]

    @classmethod
    def of(cls, fit: KeptFit, run: Run, latest: "Contender | None") -> "Contender":
        """Its labels' periods are named as the `latest` fit's. `JobError` says why a fit cannot be one."""
        files = FitFiles.of(fit)
        card = read_card(read_kept(run.output, files.head), files.head)
        if latest and card.task != latest.card.task:
            raise JobError(f"it is a {card.task}")
        encoder = saved_encoder(card.encoder, run.job, run.output)
        if encoder is None:
            raise JobError("its encoder is not the job's, and is not stored")
        spec = run.job.maps.get(fit.name)
        estimator = spec.head if spec and spec.has_given_head else None
        needed = fit.settings.get("estimator")
        if needed and (estimator is None or fingerprint_of(estimator) != needed):
            raise JobError("its scikit-learn estimator is not the job's, and is never stored")

        months = (_first_month(latest.fit) - _first_month(fit) + 6) % 12 - 6 if latest else 0
        examples = _shifted(Examples.read(run.output, files.labels), months)
        test = _shifted(Examples.read(run.output, files.test), months) if fit.test else None
        successors = _successors(examples, latest) if latest and card.task == "classification" else {}
        return cls(fit, card, encoder, estimator, examples, test, successors)

    def series_for(self, wanted: Examples, own: Examples | None, latest: "Contender") -> LocatedSeries:
        """For the `latest` fit's labels: its `own` series, or else the latest's if it can take those, or else none."""
        usable = [own.series] if own else []
        if self._can_take_series_of(latest):
            usable.append(wanted.series)
        if usable:
            return LocatedSeries.concatenate(usable).at(wanted.series.keys)
        blanks = self.examples.series.at(wanted.series.keys)
        return replace(blanks, series=gaps.keep_only(blanks.series, np.zeros_like(gaps.observed(blanks.series))))

    def _can_take_series_of(self, other: "Contender") -> bool:
        has_its_sources = set(self.fit.settings["sources"]) <= set(other.fit.settings["sources"])
        is_alike = (self.card.calendar, self.card.extra_variables) == (other.card.calendar, other.card.extra_variables)
        return has_its_sources and is_alike

    def agrees_with(self, pixels: pd.DataFrame) -> NDArray[np.bool_]:
        """Whether it has no other label for each of these pixels."""
        own = pixels[KEY].merge(self.examples.pixels, on=KEY, how="left")["value"]
        if self.card.task == "regression":
            is_same = np.isclose(own.to_numpy(float), pixels["value"].to_numpy(float))
        else:
            renamed = own.astype(object).fillna("").replace(self.successors)
            is_same = renamed.map(class_key).to_numpy() == pixels["value"].map(class_key).to_numpy()
        return np.asarray(is_same | own.isna())

    def disputed_classes(self, pixels: pd.DataFrame) -> list[str]:
        """Those for most of whose pixels it has another label, as when a class has been split."""
        if self.card.task == "regression":
            return []
        shared = pixels.merge(self.examples.pixels[KEY], on=KEY)
        agreement = pd.Series(self.agrees_with(shared)).groupby(shared["value"]).mean()
        return list(agreement.index[agreement < 0.5])

    def has_learnt(self, pixels: pd.DataFrame) -> NDArray[np.bool_]:
        """Whether a pixel of each one's group taught it."""
        is_taught = pd.MultiIndex.from_frame(pixels[KEY]).isin(pd.MultiIndex.from_frame(self.examples.pixels[KEY]))
        return np.asarray(pixels["group"].isin(pixels["group"][is_taught]))


def _successors(examples: Examples, latest: Contender) -> dict[str, str]:
    """For each class of which nearly all labels now have one other name, that name."""
    pairs = examples.pixels.merge(latest.examples.pixels, on=KEY, suffixes=("", "_now"))
    shares = pairs.groupby("value")["value_now"].value_counts(normalize=True)
    return {earlier: now for earlier, now in shares.index[shares > _NEARLY_ALL] if earlier != now}


def _first_month(fit: KeptFit) -> Month:
    return Month.parse(fit.period.partition("_")[0])


def _shifted(examples: Examples, months: int) -> Examples:
    def later(keys: pd.DataFrame) -> pd.DataFrame:
        starts = keys["start"].to_numpy(str).astype("datetime64[M]") + np.timedelta64(months, "M")
        return keys.assign(start=starts.astype(str))

    return replace(
        examples, pixels=later(examples.pixels), series=replace(examples.series, keys=later(examples.series.keys))
    )


def shared_folds(contenders: Sequence[Contender]) -> tuple[list[NDArray[np.intp]], NDArray[np.intp]]:
    """The fold of each one's examples, and the block of the first one's. What any fit groups stays together."""
    tables = [contender.examples.with_series().assign(fit=number) for number, contender in enumerate(contenders)]
    table = pd.concat(tables, ignore_index=True)
    pixel = table.groupby(PIXEL).ngroup().to_numpy()
    group = table.groupby(["fit", "group"]).ngroup().to_numpy() + pixel.max() + 1
    links = coo_array((np.ones(len(table)), (pixel, group)), (group.max() + 1,) * 2)
    _, linked = connected_components(links, directed=False)

    latlon = np.vstack([contender.examples.series.series.latlon for contender in contenders])
    blocks = Blocks.of(latlon, linked[pixel])
    is_classification = contenders[0].card.task == "classification"
    folds = blocks.folds(pd.factorize(table["value"])[0] if is_classification else np.zeros(len(table), int))
    of_fit = table["fit"].to_numpy()
    return [folds[of_fit == number] for number in range(len(contenders))], blocks.index[of_fit == 0]
