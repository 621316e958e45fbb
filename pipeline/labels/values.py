"""A label column as class names or numbers."""

import logging
import re
import unicodedata
from collections import Counter
from difflib import get_close_matches
from pathlib import Path

import geopandas as gpd
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job import tables
from prestomap.pipeline.job.schema import Map

log = logging.getLogger(__name__)


def label_values(features: gpd.GeoDataFrame, spec: Map, path: Path) -> pd.Series:
    """Each feature's class name or number, without the features that have none or that `classes` ignores."""
    column = features[_find_column(features, spec.column, path)]
    text = column.astype(object).map(_as_text).astype(str)
    keys = text.map(_key)
    renames = {_key(old): new for old, new in spec.classes.items()}
    _check_renames(spec, keys, text, path)

    blank = keys.isin(tables.NOT_A_VALUE) & ~keys.isin(renames)
    if blank.any():
        log.warning("%s: %d of %d rows have no `%s`, and are left out.", path.name, blank.sum(), len(text), column.name)
    kept = ~blank & ~keys.isin([old for old, new in renames.items() if new is None])
    if not kept.any():
        raise JobError(f"{path}: every `{column.name}` is empty or ignored. Name another `column`, or mend `classes`.")
    if spec.task == "regression":
        return tables.parse_numbers(text[kept], path, features.attrs.get("decimal", "."))
    return _one_spelling(text[kept].mask(keys.isin(renames), keys.map(renames).astype(str)).astype(str), path)


def class_order(name: str) -> tuple[int, float, str]:
    """Numbers by size, then text by the alphabet."""
    return (0, float(name), "") if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else (1, 0, name.casefold())


def _find_column(features: gpd.GeoDataFrame, wanted: str, path: Path) -> str:
    columns = [str(name) for name in features.columns if name != "geometry"]
    alike = [name for name in columns if tables.plain(name) == tables.plain(wanted)]
    if wanted in columns or len(alike) == 1:
        return wanted if wanted in columns else alike[0]
    close = get_close_matches(wanted, columns, n=1)
    hint = f" Did you mean `{close[0]}`?" if close else ""
    raise JobError(f"{path} has no column `{wanted}`. Set `column` to one of: {', '.join(columns) or 'none'}.{hint}")


def _as_text(value: object) -> str:
    if pd.isna(value) is True:
        return ""
    # Whole numbers turn into floats in any column that has a gap.
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", " ".join(unicodedata.normalize("NFC", str(value)).split()))


def _key(text: str) -> str:
    return _as_text(text).casefold()


def _check_renames(spec: Map, keys: pd.Series, text: pd.Series, path: Path) -> None:
    present = set(keys)
    if unused := [old for old in spec.classes if _key(old) not in present]:
        close = get_close_matches(unused[0], sorted(set(text))[:10_000], n=1)
        hint = f" Did you mean `{close[0]}`?" if close else ""
        log.warning("%s: `classes` names %s, which no label has.%s", path.name, ", ".join(unused), hint)


def _one_spelling(names: pd.Series, path: Path) -> pd.Series:
    """Names that differ only in case are one class, under the commonest spelling."""
    spelling: dict[str, str] = {}
    for name, _ in sorted(Counter(names).items(), key=lambda entry: (-entry[1], entry[0].swapcase())):
        if (chosen := spelling.setdefault(name.casefold(), name)) != name:
            log.warning("%s: `%s` is taken to be the class `%s`.", path.name, name, chosen)
    return names.map(lambda name: spelling[name.casefold()])
