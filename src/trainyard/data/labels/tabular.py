"""Parse delimited text and JSON Lines into rows, and select the image and label columns of record formats.

Throughout this module, `origin` identifies the file in error messages.
"""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from trainyard.errors import InputError

_DELIMITERS = "\t;,|"
_DELIMITER_SAMPLE_LINES = 200
_LEADING_FILE_NAME_PATTERN = re.compile(r"(.+?\.[A-Za-z]{3,4})\s+(.+)")
#: For each setting, the conventional keys in order of preference.
_CONVENTIONAL_KEYS = {
    "image_key": ("image_raw", "image/encoded", "image", "img", "img_raw", "image_bytes", "jpg", "png"),
    "label_key": ("label", "image/class/label", "labels", "class", "target", "class_id", "label_id", "category"),
}


class TableParseError(InputError):
    """A file cannot be parsed as a table."""


class Row(NamedTuple):
    line_number: int
    cells: list[str]

    def get_cell(self, column: int | None) -> str:
        """Return the cell at index `column`, or an empty string if there is none."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def decode_text(content: bytes, origin: object) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and normalize line endings. Fall back to Windows-1252, Excel's CSV encoding."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="backslashreplace")
    if "\0" in text:
        raise TableParseError(f"{origin} is not a text file; save the table as CSV in UTF-8")
    return re.sub(r"\r+\n?", "\n", text).replace("\ufeff", "").removesuffix("\x1a")


def parse_delimited_rows(text: str, origin: object) -> list[Row]:
    """Detect the delimiter of `text`, and return its non-empty rows with stripped cells."""
    first_lines = text.split("\n", _DELIMITER_SAMPLE_LINES)[:_DELIMITER_SAMPLE_LINES]
    sample_lines = [line for line in first_lines if line.strip()]
    try:
        delimiter = max(_DELIMITERS, key=lambda delimiter: _count_consistent_lines(sample_lines, delimiter))
        if 2 * _count_consistent_lines(sample_lines, delimiter) < len(sample_lines):
            rows = _parse_whitespace_rows(text)
        else:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [Row(reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise TableParseError(f"{origin} is not a table: {error}") from None
    stripped_rows = (Row(line_number, [_strip_cell(cell) for cell in cells]) for line_number, cells in rows)
    return [row for row in stripped_rows if any(row.cells)]


def parse_json_lines(text: str, origin: object) -> list[Row]:
    """Return a header row with the keys of all objects, followed by one row for each object."""
    try:
        records = {number: json.loads(line) for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        keys = list(dict.fromkeys(key for record in records.values() for key in record))
        return [Row(0, keys)] + [
            Row(line_number, ["" if record.get(key) is None else str(record[key]) for key in keys])
            for line_number, record in records.items()
        ]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise TableParseError(f"{origin} must have one JSON object on each line") from None


def normalize_integer(cell: str) -> str:
    """Convert `3.0` (pandas), `3.000e+00` (NumPy) and `3,00` (spreadsheets) to `3`. Return other text unchanged."""
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d", re.sub(r"\+0(?=\d)", "+", cell)) and float(cell).is_integer():
        return str(int(float(cell)))
    match = re.fullmatch(r"\+?(-?\d+)(?:[.,]0{1,2})?", cell)
    return unicodedata.normalize("NFKC", match[1]) if match else cell


def select_record_key(
    setting: str, requested_key: str | None, plausible_keys: Collection[str], keys: Collection[str], origin: object
) -> str:
    """Select the TFRecord feature or Parquet column for `setting`, which is `image_key` or `label_key`.

    Return `requested_key` if set, otherwise the first conventional key in `keys`, otherwise the only element of
    `plausible_keys`. Raise `InputError` if the key is missing or ambiguous.
    """
    conventional_keys = [key for name in _CONVENTIONAL_KEYS[setting] for key in keys if key.casefold() == name]
    candidates = [requested_key] if requested_key else conventional_keys[:1] or list(plausible_keys)
    if len(candidates) != 1 or candidates[0] not in keys:
        missing = f"key {requested_key!r}" if requested_key else f"unambiguous {setting.removesuffix('_key')} key"
        raise InputError(f"{origin} has no {missing}; its keys are {sorted(keys)}, so set {setting} to one of them")
    return candidates[0]


def _count_consistent_lines(lines: list[str], delimiter: str) -> int:
    """Return how many of `lines` have the most frequent column count above 1, when split at `delimiter`."""
    column_counts = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    return max((line_count for column_count, line_count in column_counts.items() if column_count > 1), default=0)


def _parse_whitespace_rows(text: str) -> list[Row]:
    """Split lines at whitespace. If the word counts differ, the cells contain spaces, so split only once."""
    lines = [line.strip() for line in text.split("\n")]
    if len({len(line.split()) for line in lines if line}) == 1:
        return [Row(line_number, line.split()) for line_number, line in enumerate(lines, 1)]
    rows = []
    for line_number, line in enumerate(lines, 1):
        match = _LEADING_FILE_NAME_PATTERN.fullmatch(line)
        rows.append(Row(line_number, list(match.groups()) if match else line.rsplit(maxsplit=1)))
    return rows


def _strip_cell(cell: str) -> str:
    """Strip whitespace, and unwrap the `="007"` syntax that preserves leading zeros in spreadsheets."""
    cell = cell.strip().strip("\u200b")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
