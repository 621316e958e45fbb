"""What is known of a fitted model: what it takes and gives, what it learnt from, and how well it does.

Reading a card needs neither torch nor scikit-learn.
"""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from prestomap.models import format1, tensor_file
from prestomap.models.errors import ModelError
from prestomap.models.record import Record

METEOR_ARCHITECTURE = "METEOR ResNet-12"
ANY_SIZE = -1

# For each source, such as "s2", the names of some months.
MonthsBySource = dict[str, list[str]]

_FEATURES_IN_WORDS = {
    "embedding": "the encoder's embedding",
    "both": "the encoder's embedding and the monthly series",
    "series": "the monthly series",
}
# The fields of a card that have one key each in JSON, and those keys.
_JSON_KEYS = {
    "features": "features",
    "encoder": "encoder",
    "calendar": "calendar",
    "extra_variables": "extra_variables",
    "label_type": "label_type",
    "priors": "priors",
    "priors_from": "priors_from",
    "inputs": "inputs",
    "gaps": "gaps",
    "pixels_of_a_sample": "pixels_of_a_sample",
    "penalties": "penalties",
    "candidates": "candidates",
    "by_month": "by_month",
    "fingerprint": "fingerprint",
    "labels_fingerprint": "made_from",
    "survey_fingerprint": "survey",
}
_NOT_IN_SUMMARY = ("ndvi", "penalties", "calendar", "encoder", "extra_variables", "label_type", "made_from", "survey")


class ClassScores(Record):
    """One class's scores. They are None where it cannot be validated.

    Attributes:
        support: The number of scored samples.
        true_share: Of the land. If probabilities are calibrated, `mean_probability` and `predicted_share` equal it.
        stated: The mean probability where the class is predicted. If that is calibrated, it equals `precision`.
    """

    precision: float | None
    recall: float | None
    f1: float | None
    support: int
    true_share: float | None = None
    mean_probability: float | None = None
    predicted_share: float | None = None
    stated: float | None = None


class Scores(Record):
    """Those of classes, or those of values. The others are None.

    Attributes:
        confusion: Counts of samples, with a row for each true class and a column for each predicted one.
    """

    accuracy: float | None = None
    macro_f1: float | None = None
    weighted_f1: float | None = None
    calibration_error: float | None = None
    classes: dict[str, ClassScores] = Field(default_factory=dict)
    confusion: tuple[tuple[int, ...], ...] | None = None
    rmse: float | None = None
    mae: float | None = None
    bias: float | None = None
    r2: float | None = None


class Intervals(Record):
    """The ends of some scores' 95% intervals."""

    accuracy: tuple[float, float] | None = None
    macro_f1: tuple[float, float] | None = None
    rmse: tuple[float, float] | None = None


class Accuracy(Record):
    """The result of cross-validation in spatial blocks.

    Attributes:
        blocks: How many hold a label. `scored_blocks`, `folds`, `samples` and `fields` count what was scored.
        not_validated: Classes that no score counts, since their labels lie in one block.
        raw_band_forest: The scores of a random forest on the series alone, in the same folds.
    """

    blocks: int
    scored_blocks: int
    block_metres: int
    folds: int
    samples: int
    fields: int | None = None
    scores: Scores
    intervals: Intervals = Intervals()
    not_validated: tuple[str, ...] = ()
    raw_band_forest: Scores


class Candidate(Record):
    """One of the heads that were tried, and how it did on held-out blocks, before calibration.

    Attributes:
        error: What the choice goes by: the RMSE of values, or of the probabilities with classes balanced.
    """

    architecture: str
    features: Literal["embedding", "both", "series"]
    error: float
    accuracy: float | None = None
    is_chosen: bool = False


class JobInputs(Record):
    """What a job must have to use a head that another job fitted.

    Attributes:
        start_month: 1 for January.
        radar_directions: The passes that the head learnt from. Empty if it is tied to none.
    """

    start_month: int = Field(validation_alias="start month", serialization_alias="start month")
    months: int
    sources: tuple[str, ...]
    encoder: str | None = None
    radar_directions: tuple[str, ...] = Field(
        default=(), validation_alias="radar directions", serialization_alias="radar directions"
    )


class GapPart(Record):
    """A share of the map that has a head of its own, for the months that it lacks."""

    share: float
    lacks: MonthsBySource


class Gaps(Record):
    """The months that a head does without, because the map lacks them or because the labels do."""

    map_lacks: MonthsBySource
    labels_lack: MonthsBySource
    parts: tuple[GapPart, ...]


class ClassCount(Record):
    pixels: int
    fields: int


class LabelSummary(Record):
    """The labelled pixels that a job's head learnt from.

    Attributes:
        starts: The first month of each period that they describe, such as "2023-05".
        fields_are: What `fields` counts, in words: "fields", "places" or "fields or places".
        hectares_near: Of the land that lies close to a label.
        spread: The standard deviation of a regression's values.
        ndvi: For the commonest classes, (quartile, month) NDVI. None where no pixel is clear.
    """

    starts: tuple[str, ...] = Field(validation_alias="label_starts", serialization_alias="label_starts")
    pixels: int
    fields: int | None = None
    fields_are: str = "places"
    hectares_near: float = Field(
        default=0, validation_alias="hectares_near_labels", serialization_alias="hectares_near_labels"
    )
    by_class: dict[str, ClassCount] = Field(default_factory=dict)
    spread: float | None = None
    ndvi: dict[str, tuple[tuple[float | None, ...], ...]] = Field(default_factory=dict)


class LabelNotes(Record):
    """What was found in reading a label file.

    Attributes:
        counts: Of the rows or pixels that were mended or left out, by reason.
        spellings: For each class that was typed in several ways, those ways.
    """

    file: str
    rows: int
    counts: dict[str, int] = Field(default_factory=dict)
    spellings: dict[str, tuple[str, ...]] = Field(default_factory=dict)

    @classmethod
    def from_json(cls, notes: Mapping[str, Any]) -> Self:
        """In JSON, each count has a key of its own beside the other fields."""
        fields = {key: value for key, value in notes.items() if key in ("file", "rows", "spellings")}
        counts = {key: value for key, value in notes.items() if key not in fields}
        return cls(counts=counts, **fields)

    def to_json(self) -> dict[str, Any]:
        notes = super().to_json()
        notes.pop("counts", None)
        return notes | self.counts


class Adaptation(Record):
    """How METEOR was adapted.

    Attributes:
        chip: The side of its square chips, in pixels.
        recall: The share of its own examples that it gets right, in its worst class.
        examples: How many each class has.
        unusable: How many more were too cloudy.
    """

    bands: tuple[str, ...]
    chip: int | None = None
    steps: int | None = None
    recall: float | None = None
    examples: dict[str, int] = Field(default_factory=dict)
    unusable: int = 0


class ModelCard(Record):
    """The card of a head or of an adapted network. What does not apply to a model, or is not known, is None.

    Attributes:
        task: Such as "classification", "multilabel", "regression", "segmentation" or "change".
        architecture: Such as "linear + forest".
        dense: Whether it gives a value for each pixel of a chip.
        features: What a head reads: the encoder's embedding, the series, or both.
        feature_count: How many numbers a head is given for each sample.
        encoder: The fingerprint of the encoder that it must be used with.
        calendar: The months of its series, 0 for January, if all samples had the same.
        extra_variables: The names in `Series.extra` that it was fitted with, sorted.
        pixels_of_a_sample: More than one if it was fitted on images.
        label_type: The NumPy type in which classes were given.
        priors: Each class's share of the land. `priors_from` is "labels", "equal" or "the job".
        penalties: That of each of its members, and 0 for one that is not linear.
        candidates: The heads that it was chosen from, if there were several.
        by_month: The scores of a quick forest on the raw bands of the first month, of the first two, and so on.
        why_no_accuracy: In sentences, if it could not be validated.
        fingerprint: Of all that a job put into it.
        labels_fingerprint: Of its settings, its labels and their pixels: all but the gaps of the map.
        survey_fingerprint: Of the sample of the map's gaps that it was last checked against.
    """

    task: str
    classes: tuple[str, ...] = ()
    architecture: str
    dense: bool = False

    features: Literal["embedding", "both", "series"] | None = None
    feature_count: int | None = None
    encoder: str | None = None
    calendar: tuple[int, ...] | None = None
    extra_variables: tuple[str, ...] = ()
    pixels_of_a_sample: int = 1
    inputs: JobInputs | None = None
    gaps: Gaps | None = None
    adaptation: Adaptation | None = None

    labels: LabelSummary | None = None
    label_notes: LabelNotes | None = None
    label_type: str = "str"
    priors: dict[str, float] | None = None
    priors_from: str = "labels"
    accuracy: Accuracy | None = None
    why_no_accuracy: str | None = None
    penalties: tuple[float, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    by_month: tuple[Scores, ...] = ()

    fingerprint: str = ""
    labels_fingerprint: str = ""
    survey_fingerprint: str = ""

    @property
    def radar_directions(self) -> tuple[str, ...]:
        """The passes that it learnt from. Empty if it is tied to none."""
        return self.inputs.radar_directions if self.inputs else ()

    @property
    def input_name(self) -> str:
        if self.adaptation:
            return " ".join(self.adaptation.bands)
        return _FEATURES_IN_WORDS["series" if self.features == "series" else "both"]

    @property
    def features_in_words(self) -> str:
        """What the model reads of its input."""
        return _FEATURES_IN_WORDS[self.features] if self.features else self.input_name

    @property
    def input_shape(self) -> dict[str, int]:
        """The dimensions of one sample, in order."""
        if self.adaptation:
            return {"channel": len(self.adaptation.bands), **self._chip_shape}
        return {"feature": self.feature_count or ANY_SIZE}

    @property
    def output_shape(self) -> dict[str, int]:
        """The dimensions of one sample's outputs, in order."""
        shape = {"class": len(self.classes) or 1}
        return shape | self._chip_shape if self.dense else shape

    @property
    def _chip_shape(self) -> dict[str, int]:
        side = self.adaptation.chip if self.adaptation else None
        return {"height": side or ANY_SIZE, "width": side or ANY_SIZE}

    def summary(self) -> dict[str, Any]:
        """As `fit --json` gives it."""
        details = {key: value for key, value in self._details().items() if key not in _NOT_IN_SUMMARY}
        return {"classes": self.classes, **details}

    def to_json(self) -> dict[str, Any]:
        """As it stands in the description of a model's file."""
        kind = {"dense": self.dense} if self.adaptation else {"task": self.task}
        return {"classes": list(self.classes), **kind, "about": self._details()}

    def _details(self) -> dict[str, Any]:
        given = super().to_json()
        details = {key: given[field] for field, key in _JSON_KEYS.items() if field in given}
        if self.adaptation:
            details |= {"task": self.task, "labels": {}, **self.adaptation.to_json()}
        else:
            details["head"] = self.architecture
        if self.labels:
            details |= self.labels.to_json()
        if self.label_notes:
            details["labels"] = self.label_notes.to_json()
        if self.accuracy:
            details["accuracy"] = self.accuracy.to_json()
        elif self.why_no_accuracy:
            details["accuracy"] = {"statement": self.why_no_accuracy}
        return details

    @classmethod
    def of_head(cls, description: Mapping[str, Any], feature_count: int, name: str) -> Self:
        """From the description in a head's file. `name` is for messages."""
        kind = {"task": description["task"], "architecture": description["about"]["head"]}
        return cls._parsed(description, name, feature_count=feature_count, **kind)

    @classmethod
    def of_adapted(cls, description: Mapping[str, Any], name: str) -> Self:
        """From the description in an adapted network's file. `name` is for messages."""
        details = description["about"]
        dense = description["dense"]
        return cls._parsed(
            description,
            name,
            task=details.get("task", "segmentation" if dense else "classification"),
            architecture=METEOR_ARCHITECTURE,
            dense=dense,
            adaptation=details | {"bands": description["bands"]},
        )

    @classmethod
    def _parsed(cls, description: Mapping[str, Any], name: str, **fields: Any) -> Self:
        details = description["about"]
        fields |= {field: details[key] for field, key in _JSON_KEYS.items() if key in details}
        if "label_starts" in details:
            fields["labels"] = details
        accuracy = details.get("accuracy", {})
        if "statement" in accuracy:
            fields["why_no_accuracy"] = accuracy["statement"]
        elif accuracy:
            fields["accuracy"] = accuracy
        try:
            if details.get("labels"):
                fields["label_notes"] = LabelNotes.from_json(details["labels"])
            return cls(classes=description["classes"], **fields)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise ModelError(f"{name} is damaged: its card has no valid `{place}`. Replace the file.") from error


def read_card(content: bytes, name: str) -> ModelCard:
    """The card in the file of a head or an adapted network. Only the header is read. `name` is for messages."""
    header = tensor_file.read_header(("head", "adapted network"), content, name)
    if header.kind == "adapted network":
        return ModelCard.of_adapted(header.description, name)
    (feature_count,) = header.shapes["scaler.centre"]
    return ModelCard.of_head(format1.head_description(header.description), feature_count, name)


class Agreement(Record):
    """The share of sampled pixels on which a fast map agrees with the exact one, and its one-sided lower bound."""

    agreement: float = 0
    lower_bound: float = 0
    pixels: int = 0


class ClassAgreement(Agreement):
    """Among the pixels of one class.

    Attributes:
        gained: Pixels that the fast map wrongly adds to the class, as a share of the class.
        judged: Whether the sample has enough of the class to prove the target.
    """

    gained: float | None = None
    judged: bool = False


class Audit(Agreement):
    """How well the map that a student would make agrees with the exact one. With no pixels, it shows nothing.

    Attributes:
        target: The agreement that was promised.
        exact_share: Of the pixels, those that the student passes on to the exact model.
        agreement_alone: What the agreement would be if it passed none on.
        tolerance: For values and embeddings, the `error` up to which two agree.
        error: How that is measured: "absolute" or "1 - cosine".
        accuracy_loss: For classes, by how much the map's accuracy is expected to be lower than the exact map's.
    """

    target: float
    exact_share: float = 0
    agreement_alone: float | None = None
    classes: dict[str, ClassAgreement] = Field(default_factory=dict)
    tolerance: float | None = None
    error: str | None = None
    mean_error: float | None = None
    rms_error: float | None = None
    largest_error: float | None = None
    accuracy_loss: float | None = None

    @property
    def holds(self) -> bool:
        """Whether it shows the promised agreement, overall and for each class that it can judge."""
        bounds = [of_class.lower_bound for of_class in self.classes.values() if of_class.judged]
        return min([self.lower_bound, *bounds]) >= self.target

    @property
    def rare_classes_hold(self) -> bool:
        """Whether the classes that are too rare for a bound reach the target by their estimates."""
        return all(of_class.agreement >= self.target for of_class in self.classes.values())
