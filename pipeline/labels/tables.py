"""Delimited text and workbooks as people really save them."""

import csv
import io
import re
import unicodedata
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import pandas as pd

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.labels.text import decode

LONGITUDE = ("lon", "longitude", "long", "lng", "decimallongitude", "x", "easting")
LATITUDE = ("lat", "latitude", "decimallatitude", "y", "northing")
GEOMETRY = ("geometry", "wkt", "geom")
_EARTH_ENGINE_GEOMETRY = ".geo"
# How a form's question ends its two headings, as in KoboToolbox's `_plot_longitude` and `_plot_latitude`.
_HEADING_ENDS = (("longitude", "latitude"), ("lon", "lat"))

_HEADER_WITHIN_ROWS = 50
_DELIMITERS = ",;\t|"


def plain(name: object) -> str:
    """A heading without its case, spacing, punctuation or bracketed unit."""
    return re.sub(r"[(\[].*[)\]]|[\W_]", "", str(name).casefold())


def is_name_of(name: str, heading: str) -> bool:
    """`yield` names `Yield (2022)`, and `yield (2023)` does not."""
    without_brackets = re.sub(r"\([^)]*\)|\[[^\]]*\]", " ", heading)
    return _letters_and_numbers(name) in (_letters_and_numbers(heading), _letters_and_numbers(without_brackets))


def _letters_and_numbers(heading: str) -> tuple[str, list[str]]:
    """The numbers are listed too, so that `1.5` differs from `15`. Accents and vowel signs count as letters."""
    text = unicodedata.normalize("NFC", heading).casefold()
    letters = "".join(character for character in text if unicodedata.category(character)[0] in "LMN")
    return letters, re.findall(r"\d+", text)


def first_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column whose `plain` heading comes earliest in `names`."""
    by_plain_heading: dict[str, str] = {}
    for column in columns:
        by_plain_heading.setdefault(plain(column), column)
    for name in names:
        if name in by_plain_heading:
            return by_plain_heading[name]
    return None


def location_columns(columns: Sequence[str]) -> list[tuple[str, ...]]:
    """Each location that the headings offer: the columns of x and y, or one of shapes. Only a form offers several."""
    x_column = first_column(columns, LONGITUDE)
    y_column = first_column(columns, LATITUDE)
    if x_column and y_column:
        return [(x_column, y_column)]
    geometry_column = first_column(columns, GEOMETRY)
    if geometry_column:
        return [(geometry_column,)]
    if _EARTH_ENGINE_GEOMETRY in columns:
        return [(_EARTH_ENGINE_GEOMETRY,)]
    return _locations_of_a_form(columns)


def shape_columns(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if plain(column) in GEOMETRY or column == _EARTH_ENGINE_GEOMETRY]


def _locations_of_a_form(columns: Sequence[str]) -> list[tuple[str, ...]]:
    by_lower_case = {column.lower(): column for column in columns}
    pairs: list[tuple[str, ...]] = []
    for heading, x_column in by_lower_case.items():
        for x_end, y_end in _HEADING_ENDS:
            y_heading = heading.removesuffix(x_end) + y_end
            if heading.endswith(x_end) and y_heading in by_lower_case:
                pairs.append((x_column, by_lower_case[y_heading]))
    return pairs


def read_delimited(path: Path, encoding: str | None) -> pd.DataFrame:
    """Every cell as text, indexed by line number. The header is the first row that names a location."""
    text = decode(path.read_bytes(), encoding, path).text
    csv.field_size_limit(max(csv.field_size_limit(), 2 * len(text)))  # A polygon's WKT can be long.
    for delimiter in _DELIMITERS:
        table = _table_below_header(_numbered_rows(text, delimiter), path)
        if table is not None:
            _check_quotes_are_closed(text, delimiter, path)
            return table
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    raise JobError(f"{path} has no header with `lon` and `lat`, or with `geometry`. It starts: {first_line[:100]!r}.")


def _numbered_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line that it starts on."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for row in reader:
        yield line, row
        line = reader.line_num + 1


def _check_quotes_are_closed(text: str, delimiter: str, path: Path) -> None:
    """An open quote takes all the rows after it into one cell, and so would take an empty line at the end too."""
    line, last_row = deque(_numbered_rows(text + "\n\n", delimiter), maxlen=1)[0]
    if last_row:
        raise JobError(f"{path}, line {line} opens a quote that is never closed. Close it, or remove it.")


def read_excel(path: Path, sheet: str | None) -> pd.DataFrame:
    """Like `read_delimited`, from the named sheet or the only one that has locations."""
    with warnings.catch_warnings(action="ignore"):  # openpyxl's remarks on styles and validations.
        sheets = _rows_by_sheet(path)
    tables = {}
    for name, rows in sheets.items():
        numbered_rows = enumerate(rows, 1)
        table = _table_below_header(numbered_rows, path)
        if table is not None:
            tables[name] = table
    if sheet in tables:
        return tables[sheet]
    if not sheet and len(tables) == 1:
        return next(iter(tables.values()))
    raise JobError(
        f"{path} has these sheets with `lon` and `lat`: {', '.join(tables) or 'none'}. "
        f"Add them, or choose with `layer`."
    )


def _rows_by_sheet(path: Path) -> dict[str, list[list[str]]]:
    """As text, in rows of one length. pandas would lose the word in a cell such as #REF!."""
    import openpyxl  # type: ignore[import-untyped]

    sheets = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs state a wrong size.
            rows = [[_cell_text(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
            width = max(map(len, rows), default=0)
            sheets[sheet.title] = [row + [""] * (width - len(row)) for row in rows]
    return sheets


def _cell_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def _table_below_header(numbered_rows: Iterator[tuple[int, list[str]]], path: Path) -> pd.DataFrame | None:
    """Without empty rows, repeats of the header and unnamed columns. None if no early row is a header."""
    header = _skip_to_header(numbered_rows)
    if header is None:
        return None
    body = {}
    for line, row in numbered_rows:
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise JobError(
                f"{path}, line {line} has {len(cells)} cells under {len(header)} headings. "
                "Put quotes round any value that holds the separator, such as a decimal comma."
            )
        if any(cells) and cells != header:
            padding = [""] * (len(header) - len(cells))
            body[line] = cells[: len(header)] + padding
    lines = pd.Index(list(body), name="line")
    table = pd.DataFrame(list(body.values()), index=lines, columns=header, dtype=str)
    return table.loc[:, table.columns != ""]


def _skip_to_header(numbered_rows: Iterator[tuple[int, list[str]]]) -> list[str] | None:
    """Take rows until one names a location, and return its cells."""
    for line, row in numbered_rows:
        cells = [cell.strip() for cell in row]
        if location_columns(cells):
            return cells
        if line > _HEADER_WITHIN_ROWS:
            break
    return None


def with_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Columns of text that hold only plain numbers become numbers. Codes such as 007 and 1.10 stay as they are."""
    numbers = {}
    for name, cells in table.select_dtypes(["object", "string"]).items():
        text = cells.dropna().map(str)
        text = text[text != ""]
        if len(text) and text.str.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e[+-]?[0-9]+)?").all():
            parsed = text.map(float) if text.str.contains("[.e]").any() else text.map(int)
            if parsed.nunique() == text.nunique():
                numbers[name] = parsed.reindex(cells.index)
    return table.assign(**numbers)


def csv_text(table: pd.DataFrame) -> str:
    """The table as CSV, in which no text or heading can be taken for a spreadsheet's formula."""
    guarded = table.map(_guarded).rename(columns=_guarded)
    return str(guarded.to_csv(index=False))


def _guarded(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    starts_like_a_formula = re.match(r"\s*[=+@-]|[\t\r]", cell)
    is_negative_number = re.fullmatch(r"-[\d.]+", cell)
    return f"'{cell}" if starts_like_a_formula and not is_negative_number else cell
