"""When two cells are the same class, written differently."""

import math
import re
import unicodedata
from functools import lru_cache

import numpy as np

# Such as 1.100000023841858, which is what the code 1.1 becomes in 32 bits.
_LONG_FRACTION = re.compile(r"-?[0-9]{1,7}\.[0-9]{10,}")
# A file has few names, in many rows.
_REMEMBERED = 4096


def unguarded(cell: str) -> str:
    """Without the apostrophe that `csv_text` puts before what looks like a formula."""
    return re.sub(r"^'(?=[=+@-])", "", cell.strip())


@lru_cache(_REMEMBERED)
def tidy(cell: str) -> str:
    """A class's name without what programs and slips of the hand add to it."""
    text = " ".join(unicodedata.normalize("NFC", unguarded(cell)).split())
    if _LONG_FRACTION.fullmatch(text):
        text = _as_typed_before_float32(text)
    # Whole numbers turn into floats in any column with a gap.
    return re.sub(r"^(-?[0-9]+)(\.0+|,00?)$", r"\1", text)


def _as_typed_before_float32(text: str) -> str:
    narrow = np.float32(text)
    was_float32 = math.isclose(float(narrow), float(text), rel_tol=1e-12)
    return np.format_float_positional(narrow, trim="-") if was_float32 else text


@lru_cache(_REMEMBERED)
def class_key(name: str) -> str:
    """The same for all spellings of a class. A spreadsheet turns the code 01 into 1, and may turn 1.5 into 1,5."""
    key = unicodedata.normalize("NFKC", tidy(name)).casefold().replace(" ", "")
    key = re.sub(r"^0+(?=[0-9]+$)", "", key)
    return re.sub(r"^(-?[0-9]+),([0-9]{1,2})$", r"\1.\2", key)
