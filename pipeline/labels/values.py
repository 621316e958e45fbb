"""A label column as class names or numbers."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.labels import multiple_choice, sentinels, tables
from prestomap.pipeline.labels.blanks import are_blank
from prestomap.pipeline.labels.decimals import parse_numbers
from prestomap.pipeline.labels.spelling import class_key, tidy, unguarded
from prestomap.pipeline.wording import some

log = logging.getLogger(__name__)

# Stands between the classes of one multilabel value.
SEVERAL = ";"
_MOST_SEARCHED_FOR_A_HINT = 10_000
# Such as 3.30101E+09, which is how Excel saves 3301010101 from a narrow column.
_SHORTENED_CODE = r"[0-9]+(?:[.,][0-9]+)?E\+[01][0-9]"


class LabelValues(NamedTuple):
    """A label column, as it was understood.

    Attributes:
        values: Each feature's class or number, without the features that are blank or ignored.
        blank: How many features have no value.
        ignored: How many have only values that `classes` ignores.
        spellings: For each class that was typed in several ways, those ways.
    """

    values: pd.Series
    blank: int
    ignored: int
    spellings: dict[str, list[str]]


def label_values(features: gpd.GeoDataFrame, column: str | None, spec: Map, path: Path) -> LabelValues:
    """For `multilabel` a cell lists its classes with semicolons, commas or bars, and `none` is a place without any."""
    column = find_column(features, column, path)
    renames = _renames_by_key(spec, path)
    typed = features[column].astype(object).map(_as_typed).astype(str)
    if spec.task == "multilabel":
        typed = multiple_choice.split(typed, features, renames, path)
    entries = _entries(typed)
    _warn_of_unused_renames(spec, entries, path)

    is_blank = are_blank(entries["key"]) & ~entries["key"].isin(renames)
    _warn_of_words_for_nothing(entries["text"][is_blank], spec.task, path)
    is_ignored = entries["key"].isin([old for old, new in renames.items() if new is None])
    is_left_out = is_blank | is_ignored
    if is_left_out.all():
        raise JobError(
            f"{path}: every `{column}` is empty or ignored. Fill it in, name another `column`, or mend `classes`."
        )
    blank = _count_whole_features(is_blank)
    ignored = _count_whole_features(is_left_out) - blank
    entries = entries[~is_left_out]
    is_renamed = entries["key"].isin(renames)

    if spec.task == "regression":
        cells = entries["typed"].map(unguarded).astype(str).rename(column)
        numbers = parse_numbers(cells, path, features.attrs.get("decimal", "."))
        sentinels.refuse_among_measurements(numbers[~is_renamed], cells, path)
        sentinels.refuse_too_large(numbers, cells, path)
        return LabelValues(numbers.dropna(), blank + int(numbers.isna().sum()), ignored, {})

    _refuse_shortened_codes(entries["text"][~is_renamed], column, path)
    sentinels.warn_of_classes(entries["text"][~is_renamed], path)
    new_names = entries["key"].map(renames).astype(str)
    entries = entries.assign(name=entries["text"].mask(is_renamed, new_names).astype(str), is_renamed=is_renamed)
    if spec.task == "multilabel":  # `classes` may turn one name into several.
        entries = entries.assign(name=entries["name"].str.split(rf"\s*{SEVERAL}\s*", regex=True)).explode("name")
    names = _one_spelling(entries["name"].astype(str), path)
    spellings = _spellings(entries.assign(name=names.to_numpy())[~entries["is_renamed"]])
    if spec.task == "multilabel":
        names = names.groupby(level=0).agg(_multilabel_value)
    return LabelValues(names, blank, ignored, spellings)


def _entries(typed: pd.Series) -> pd.DataFrame:
    """A row for each value, indexed by its feature: as it was `typed`, as tidy `text`, and as a `key` to compare by."""
    text = typed.map(tidy).astype(str)
    return pd.DataFrame({"typed": typed, "text": text, "key": text.map(class_key)})


def _as_typed(cell: object) -> str:
    """GeoJSON and Parquet can hold a list in a cell."""
    if isinstance(cell, list | np.ndarray):
        return SEVERAL.join(map(_as_typed, cell))
    return "" if pd.isna(cell) is True else str(cell)


def _renames_by_key(spec: Map, path: Path) -> dict[str, str | None]:
    first_spellings: dict[str, str] = {}
    for old, new in spec.classes.items():
        first = first_spellings.setdefault(class_key(old), old)
        if spec.classes[first] != new:
            raise JobError(
                f"{path}: `{first}` and `{old}` are spellings of one class, and `classes` treats them differently. "
                "If they are two classes, give them other names in the file."
            )
    return {key: spec.classes[old] for key, old in first_spellings.items()}


def _refuse_shortened_codes(names: pd.Series, column: str, path: Path) -> None:
    shortened = names[names.str.fullmatch(_SHORTENED_CODE)]
    if not shortened.empty:
        code = shortened.iloc[0]
        raise JobError(
            f"{path}, {names.index.name} {shortened.index[0]}: `{column}` has {code}, which is a long code that a "
            "spreadsheet has rounded. Save the original again with that column as text, or say which class it is "
            f"with `classes: {{'{code}': NAME}}`."
        )


def _warn_of_words_for_nothing(blanks: pd.Series, task: str, path: Path) -> None:
    words = sorted(set(blanks) - {""})
    if not words:
        return
    advice = "" if task == "regression" else f" To keep a class, write `classes: {{'{words[-1]}': '{words[-1]}'}}`."
    log.warning("%s: %s is taken to mean no value.%s", path.name, some([f"`{word}`" for word in words]), advice)


def _count_whole_features(is_true_of_entry: pd.Series) -> int:
    """The number of features for which something is true of every entry."""
    return int(is_true_of_entry.groupby(level=0).all().sum())


def _multilabel_value(names: Iterable[str]) -> str:
    classes = {name for name in names if name.lower() != "none"}
    return SEVERAL.join(sorted(classes))


def class_order(name: str) -> tuple[int, float, str]:
    """Numbers by size, then text by the alphabet."""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name):
        return 0, float(name), ""
    return 1, 0, name.casefold()


def find_column(features: gpd.GeoDataFrame, wanted: str | None, path: Path) -> str:
    """The column of that name, or else the only one that differs in case, punctuation or a bracket left out."""
    columns = [str(name) for name in features.columns if name != "geometry"]
    choices = ", ".join(columns) or "none"
    if wanted is None:
        raise JobError(f"{path} needs a `column` that holds its labels. It has: {choices}.")
    if wanted in columns:
        return wanted
    if any(tables.is_name_of(wanted, heading) for heading in features.attrs.get("repeated", [])):
        raise JobError(f"{path} has two columns called `{wanted}`. Rename one.")
    alike = [name for name in columns if tables.is_name_of(wanted, name)]
    if len(alike) == 1:
        return alike[0]
    raise JobError(f"{path} has no column `{wanted}`. Set `column` to one of: {choices}.{_hint(wanted, columns)}")


def same_class(name: str, known: Iterable[str]) -> str:
    """The known class that a name is a spelling of, or else the name."""
    for known_name in known:
        if class_key(known_name) == class_key(name):
            return known_name
    return name


def _hint(mistyped: str, choices: Iterable[str]) -> str:
    close = get_close_matches(mistyped, choices, n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def _warn_of_unused_renames(spec: Map, entries: pd.DataFrame, path: Path) -> None:
    keys = set(entries["key"])
    unused = [old for old in spec.classes if class_key(old) not in keys]
    if unused:
        hint = _hint(unused[0], sorted(set(entries["text"]))[:_MOST_SEARCHED_FOR_A_HINT])
        log.warning("%s: `classes` names %s, which no label has.%s", path.name, ", ".join(unused), hint)


def _one_spelling(names: pd.Series, path: Path) -> pd.Series:
    """Names that have one `class_key` are one class, under the commonest spelling. Lower case wins a tie."""
    counts = Counter(names)
    commonest_first = sorted(counts, key=lambda name: (-counts[name], name.swapcase()))
    spelling_of_key: dict[str, str] = {}
    for name in commonest_first:
        chosen = spelling_of_key.setdefault(class_key(name), name)
        if chosen != name:
            log.warning("%s: `%s` is taken to be the class `%s`.", path.name, name, chosen)
    return names.map(lambda name: spelling_of_key[class_key(name)])


def _spellings(entries: pd.DataFrame) -> dict[str, list[str]]:
    distinct = entries.drop_duplicates(["name", "typed"])
    return {name: sorted(typed) for name, typed in distinct.groupby("name")["typed"] if len(typed) > 1}
