"""What people and programs write in a cell that has no value."""

import re

import pandas as pd

_WORDS = frozenset({"", "na", "n/a", "nan", "null", "<null>", "<na>", "-"})
# In any language, most of a spreadsheet's errors are like #REF!, #DIV/0! or #NAME?. The rest are its words for #N/A,
# LibreOffice's Err:502, and the #### of a column that is too narrow.
_SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/. ]*[!?]|#\w/\w|#(nv|yok|hiányzik|getting_data)|err:\d{3}|#{3,}")


def is_blank(cell: str) -> bool:
    text = cell.strip().casefold()
    return text in _WORDS or _SPREADSHEET_ERROR.fullmatch(text) is not None


def are_blank(cells: pd.Series) -> pd.Series:
    blanks = [cell for cell in cells.dropna().unique() if is_blank(cell)]
    return cells.isna() | cells.isin(blanks)
