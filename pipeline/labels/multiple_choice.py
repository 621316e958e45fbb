"""Cells that list several classes. Forms put only a space between them, which a class's name may have too."""

import logging
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels.blanks import is_blank
from prestomap.pipeline.labels.spelling import class_key, tidy

log = logging.getLogger(__name__)

_SEPARATOR = r"\s*[;,|]\s*"


def split(cells: pd.Series, table: pd.DataFrame, renamed_keys: Collection[str], path: Path) -> pd.Series:
    """A row for each class in each of the `cells`, which are a column of the `table` as text."""
    ticked = _ticked_choices(cells, table)
    others = cells.drop(ticked.index)
    if not others.str.contains(_SEPARATOR).any():
        _check_spaces(others, set(ticked.explode()), renamed_keys, path)
    lists = pd.concat([ticked, others.str.split(_SEPARATOR, regex=True)])
    return lists.reindex(cells.index).explode()


def _ticked_choices(cells: pd.Series, table: pd.DataFrame) -> pd.Series:
    """Beside `crop`, KoboToolbox and ODK write 1 or 0 under `crop/maize`. A cell that was edited since is left out."""
    prefix = f"{cells.name}/"
    ticks: dict[object, list[str]] = {}
    for heading in table.columns:
        if str(heading).startswith(prefix):
            is_ticked = pd.to_numeric(table[heading], errors="coerce") == 1
            for row in table.index[is_ticked]:
                ticks.setdefault(row, []).append(heading.removeprefix(prefix))
    agreeing = {row: choices for row, choices in ticks.items() if _words(" ".join(choices)) == _words(cells[row])}
    return pd.Series(agreeing, dtype=object)


def _words(name: str) -> tuple[str, ...]:
    return tuple(sorted(class_key(word) for word in name.split()))


def _check_spaces(cells: pd.Series, choices: set[str], renamed_keys: Collection[str], path: Path) -> None:
    """Refuse `maize beans` if each word is a class too, or `beans maize` is. `winter wheat` gets a warning."""
    names = {class_key(name): tidy(name) for name in [*choices, *cells.unique()]}
    orders = Counter(_words(name) for name in names.values())
    spaced = {}
    for row, cell in cells.drop_duplicates().items():
        if len(cell.split()) > 1 and not (cell in choices or is_blank(cell) or class_key(cell) in renamed_keys):
            spaced[row] = tidy(cell)
    for row, name in spaced.items():
        words = _words(name)
        if orders[words] > 1 or all(word in names for word in words):
            listed = "; ".join(name.split())
            raise JobError(
                f"{path}, {cells.index.name} {row}: `{cells.name}` is {name!r}, which could be one class or several "
                f"with spaces between them. Write `{listed}`, or export the form with a column for each choice. "
                f"Or say which with `classes: {{'{name}': '{listed}'}}` or `classes: {{'{name}': '{name}'}}`."
            )
    if spaced:
        name = next(iter(spaced.values()))
        log.warning("%s: `%s` is taken to be one class. Put `;` between the classes of a cell.", path.name, name)
