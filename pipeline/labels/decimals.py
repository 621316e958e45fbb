"""Numbers written with a decimal point or a decimal comma, and perhaps a mark between thousands."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels.blanks import are_blank

_OTHER_MARK = {".": ",", ",": "."}
_SPACES_AND_APOSTROPHES = "[\\s'\u2019\u00a0\u202f]"
# The minus sign, and the wide digits and marks of East Asian keyboards.
_TO_ASCII = {0x2212: "-"} | {ord(character) + 0xFEE0: character for character in "0123456789.,+-"}
# Such as 1,234.
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Such as 1,234,567.
_GROUPS_OF_THOUSANDS = re.compile(r"[+-]?\d{1,3}([.,]\d{3})+")
_NOT_IN_A_NUMBER = re.compile(r"[^\d.,+eE-]")


def parse_numbers(cells: pd.Series, path: Path, decimal: str | None = None) -> pd.Series:
    """Floats from text with a decimal point or comma, and NaN for blanks.

    The column's own values say which mark is the decimal one. Where all are like 1,234, the mark must be `decimal`,
    which is what the rest of the file uses; with no `decimal`, either will do.
    """
    text = cells.str.replace(_SPACES_AND_APOSTROPHES, "", regex=True).str.translate(_TO_ASCII)
    text = text[~are_blank(text)]
    mark = _mark_of_column(text, cells, path, decimal)
    with_point = text.str.replace(_OTHER_MARK[mark], "").str.replace(mark, ".")
    numbers = pd.to_numeric(with_point, errors="coerce").astype(float)
    is_bad = ~np.isfinite(numbers)
    if is_bad.any():
        raise _cell_error(cells, is_bad.idxmax(), "which is not a number. Mend it, or leave the cell empty", path)
    return numbers.reindex(cells.index)


def _mark_of_column(text: pd.Series, cells: pd.Series, path: Path, mark_of_file: str | None) -> str:
    """The decimal mark of `text`. Messages quote the `cells` that it came from."""
    row_showing = {}
    for row, value in text.items():
        mark = _mark_of_value(value)
        if mark:
            row_showing[mark] = row
    if len(row_showing) > 1:
        problem = f"but {cells.index.name} {row_showing['.']} has a decimal point. Use one decimal mark"
        raise _cell_error(cells, row_showing[","], problem, path)
    if row_showing:
        return next(iter(row_showing))
    if not mark_of_file:
        return "," if text.str.contains(",").any() else "."
    is_ambiguous = text.str.contains(_OTHER_MARK[mark_of_file], regex=False)
    if is_ambiguous.any():
        problem = "which could be thousands or decimals. Write it without a thousands mark"
        raise _cell_error(cells, is_ambiguous.idxmax(), problem, path)
    return mark_of_file


def _mark_of_value(value: str) -> str | None:
    """The decimal mark, if this value alone shows it."""
    marks = [character for character in value if character in ".,"]
    if not marks or _COULD_BE_THOUSANDS.fullmatch(value) or _NOT_IN_A_NUMBER.search(value):
        return None
    is_one_mark_repeated = len(marks) > 1 and len(set(marks)) == 1
    if is_one_mark_repeated:
        return _OTHER_MARK[marks[0]] if _GROUPS_OF_THOUSANDS.fullmatch(value) else None
    return marks[-1]


def _cell_error(cells: pd.Series, row: object, problem: str, path: Path) -> JobError:
    return JobError(f"{path}, {cells.index.name} {row}: `{cells.name}` is {cells[row]!r}, {problem}.")
