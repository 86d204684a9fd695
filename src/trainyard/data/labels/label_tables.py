"""Parse tables that list images with their labels or splits, and infer the role of each column."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trainyard.data.file_tree import normalize_unicode
from trainyard.data.images.decoding import IMAGE_NAME_PATTERN
from trainyard.data.labels.layout import SplitMatcher
from trainyard.data.labels.tabular import Row, decode_text, normalize_integer, parse_delimited_rows, parse_json_lines
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

_COLUMN_SAMPLE_ROWS = 500
_HEADER_SEARCH_ROWS = 20

# These patterns match the output of `_normalize_header`.
_IMAGE_HEADER_PATTERN = re.compile(r"(image|img|picture|photo)?(file)?(name|path|id)?s?")
_ROW_ID_HEADER_PATTERN = re.compile(f"{_IMAGE_HEADER_PATTERN.pattern}|index|unnamed|no|nr|row")
_LABEL_HEADER_PATTERN = re.compile(r"(image)?(label|class|classe|category|target)s?(name|id|index|idx|number)?")
_LIKELY_LABEL_HEADER_PATTERN = re.compile(r"species|breed|diagnosis|dx|y|gt|groundtruth|type|kind|tag")
_SPLIT_HEADER_PATTERN = re.compile(r"(data)?(split|set|subset|partition|usage|phase|stage)s?|is(train|val|test)[a-z]*")

#: The missing-value markers of spreadsheets and pandas. `NA` and `None` are omitted, because they may be classes.
_MISSING_VALUE_PATTERN = re.compile(r"#[A-Z/0]+[!?]?|nan|NaN|null|NULL|[nN]/[aA]|<NA>")


class LabelEntry(NamedTuple):
    image_name: str
    label: str  # empty if unspecified
    split: str | None  # None if unspecified


class LabelTable(NamedTuple):
    """A parsed table, with each row resolved to an image of the source."""

    origin: str  # identifies the file in messages
    entries: list[LabelEntry]
    missing_image_errors: list[str]  # one message for each row whose image does not exist
    has_explicit_label_column: bool  # whether a header or the `label_key` setting identifies the label column
    ambiguity_error: str  # non-empty if several columns could be the label column
    class_names: dict[int, str]  # non-empty if the table has both a class index column and a class name column


class ImagePathResolver:
    """Resolves table cells to image names.

    A cell may omit the directories or the extension, or may be an absolute path from another machine.
    """

    def __init__(self, image_names: Collection[str], split_by_directory: dict[str, str]) -> None:
        self.image_count = len(image_names)
        self._split_by_directory = split_by_directory
        self._names_by_stem: dict[str, list[str]] = defaultdict(list)
        self._names_by_parent_and_stem: dict[str, list[str]] = defaultdict(list)  # stems may repeat across directories
        for name in image_names:
            components = _normalize_path(name)
            self._names_by_stem[components[-1]].append(name)
            self._names_by_parent_and_stem["/".join(components[-2:])].append(name)
        self._directory_names = {name for directory in split_by_directory for name in _normalize_path(f"{directory}/")}

    def find_images(self, cell: str, table_directory: str = "", split: str | None = None, label: str = "") -> list[str]:
        """Return the images that `cell` may refer to. `table_directory`, `split` and `label` break ties."""
        cell = cell.replace("\\", "/")
        components = _normalize_path(cell)
        if len(components) > 1 and components[-2] in self._directory_names:
            matches = self._names_by_parent_and_stem.get("/".join(components[-2:]), [])
        else:
            matches = self._names_by_stem.get(components[-1], [])
        if len(components) > 2:
            matches = [name for name in matches if self._is_compatible_path(components, _normalize_path(name))]
        relative_path = posixpath.normpath(posixpath.join(table_directory, cell))
        for tie_breaker in (
            lambda name: name == posixpath.join(table_directory, cell),  # in a bucket, `a//b` differs from `a/b`
            lambda name: relative_path in (name, posixpath.splitext(name)[0]),
            lambda name: self._split_by_directory[posixpath.dirname(name)] == (split or "train"),
            lambda name: name.startswith(f"{table_directory}/"),
            lambda name: label in name.split("/")[:-1],
            lambda name: f"/{name}".endswith(f"/{cell}") or f"/{posixpath.splitext(name)[0]}".endswith(f"/{cell}"),
        ):
            if len(matches) > 1:
                matches = list(filter(tie_breaker, matches)) or matches
        return matches

    def _is_compatible_path(self, cell_components: list[str], image_components: list[str]) -> bool:
        """Compare two paths from the end, and accept a first mismatch only at a directory unknown to the source.

        Such a directory is assumed to be the location of the images when the table was written.
        """
        for cell_component, image_component in zip(reversed(cell_components), reversed(image_components), strict=False):
            if cell_component != image_component:
                return cell_component not in self._directory_names
        return True


class _LabelColumnReader:
    """Selects the label column, or a group of one-hot columns, and reads each row's label."""

    def __init__(
        self, rows: list[Row], header: Row, used_columns: set[int | None], settings: PrepareSettings, origin: str
    ) -> None:
        self._header = header
        self._label_column: int | None = None
        self._one_hot_columns: list[int] = []
        self.ambiguity_error = ""
        self.class_names: dict[int, str] = {}
        values = {
            column: [_normalize_value(row.get_cell(column)) for row in rows]
            for column in range(max(len(row.cells) for row in rows))
            if column not in used_columns
        }
        explicit_columns = [column for column in _find_columns(header.cells, _LABEL_HEADER_PATTERN) if column in values]
        row_id_columns = _find_columns(header.cells, _ROW_ID_HEADER_PATTERN)  # such as `id` and `Unnamed: 0`
        categorical_columns = [
            column
            for column, cells in values.items()
            if any(cells)
            and not _has_fractional_numbers(cells)
            and (len(values) == 1 or (column not in row_id_columns and not _is_row_counter(cells)))
        ]
        likely_columns = [
            column
            for column in _find_columns(header.cells, _LIKELY_LABEL_HEADER_PATTERN)
            if column in categorical_columns
        ]
        text_columns = [
            column
            for column in categorical_columns
            if not all(re.fullmatch(r"[-\d.]*", cell) for cell in values[column])
        ]
        binary_columns = [column for column in categorical_columns if set(values[column]) <= {"0", "1", ""}]
        fallback_columns = text_columns if not header.cells and len(text_columns) == 1 else categorical_columns
        candidates = explicit_columns or likely_columns or fallback_columns
        self.is_explicit = bool(explicit_columns or settings.label_key)
        if settings.label_key:
            self._label_column = _resolve_column_setting("label_key", settings.label_key, header, origin)
        elif header.cells and not explicit_columns and _is_one_hot([values[column] for column in binary_columns]):
            self._one_hot_columns = binary_columns
        elif len(candidates) == 1:
            self._label_column = candidates[0]
        elif len(candidates) == 2 and (match := _match_index_and_name_columns(candidates, values)):
            self._label_column, self.class_names = match
        elif candidates:
            choices = ", ".join(header.get_cell(column) or str(column + 1) for column in candidates)
            self.ambiguity_error = f"{origin} has several possible label columns; set label_key to one of {choices}"

    def read_label(self, row: Row) -> str:
        """Return the label of `row`, or an empty string if it has none."""
        for column in self._one_hot_columns:
            if normalize_integer(row.get_cell(column)) == "1":
                return self._header.cells[column]
        return normalize_unicode(_normalize_value(row.get_cell(self._label_column)))


def parse_label_table(
    content: bytes, origin: str, table_name: str, resolver: ImagePathResolver, settings: PrepareSettings
) -> LabelTable | None:
    """Parse a table whose path in the source is `table_name`. Return `None` if it does not annotate the images.

    Raises:
        TableParseError: `content` is not a table.
        InputError: A row matches several images or has an unknown split, or a column setting matches no column.
    """
    parse_rows = parse_json_lines if table_name.lower().endswith(".jsonl") else parse_delimited_rows
    rows = parse_rows(decode_text(content, origin), origin)
    header = next((row for row in rows[:_HEADER_SEARCH_ROWS] if _is_header(row, settings)), Row(0, []))
    if header.cells:
        rows = [row for row in rows if row.line_number > header.line_number and row.cells != header.cells]
    image_column = _find_image_column(rows, header, resolver, settings, origin)
    if image_column is None:
        return None
    if not header.cells:
        # An unrecognized header, for example in another language, is the row before the first image reference.
        start = next(
            index for index, row in enumerate(rows) if _is_image_reference(row.get_cell(image_column), resolver)
        )
        if start and len(rows[start - 1].cells) >= len(rows[start].cells):
            header = rows[start - 1]
        rows = rows[start:]
    has_multiple_columns = any(sum(map(bool, row.cells)) > 1 for row in rows)
    rows = [
        row
        for row in rows
        if _is_image_reference(row.get_cell(image_column), resolver)
        or not _is_comment(row, image_column, has_multiple_columns)
    ]

    matcher = SplitMatcher.from_settings(settings)
    split_column = _find_split_column(rows, header, image_column, matcher, settings)
    label_reader = _LabelColumnReader(rows, header, {image_column, split_column}, settings, origin)
    table_directory, table_file_name = posixpath.split(table_name)
    table_split = matcher.match_name(table_file_name) or matcher.match_name(posixpath.basename(table_directory))
    distinct_labels = {label_reader.read_label(row) for row in rows} - {""}
    image_cells = [row.get_cell(image_column) for row in rows]
    has_paths = any("/" in cell or IMAGE_NAME_PATTERN.fullmatch(cell) for cell in image_cells)
    # A class list with rows such as `0,cat` resembles a label table if the source has an image `0.png`.
    is_class_list = not (has_paths or table_split) and len(distinct_labels) == len(rows) < resolver.image_count
    has_annotations = distinct_labels or label_reader.ambiguity_error or table_split or split_column is not None
    if is_class_list or not has_annotations:
        return None

    entries = []
    missing_image_errors = []
    for row, cell in zip(rows, image_cells, strict=True):
        label = label_reader.read_label(row)
        split = table_split
        row_origin = f"{origin}, line {row.line_number},"
        if split_column is not None:
            split = _parse_split_cell(row.get_cell(split_column), header.get_cell(split_column), matcher, row_origin)
        matches = resolver.find_images(cell, table_directory, split, label)
        if len(matches) > 1:
            raise InputError(
                f"{row_origin} refers to {cell!r}, which could be {matches[0]} or {matches[1]}; use the full path"
            )
        if matches:
            entries.append(LabelEntry(matches[0], label, split))
        elif split != "none":
            missing_image_errors.append(f"{row_origin} refers to {cell!r}, which is missing")
    return LabelTable(
        origin,
        entries,
        missing_image_errors,
        label_reader.is_explicit,
        label_reader.ambiguity_error,
        label_reader.class_names,
    )


def is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    """Return whether `pairs` is a non-empty bijection."""
    return 0 < len(pairs) == len(dict(pairs)) == len({second for _, second in pairs})


def _normalize_path(path: str) -> list[str]:
    """Return the case-folded components of `path`, without the extension or the leading zeros of a numeric stem.

    Spreadsheets drop leading zeros.
    """
    *directories, file_name = normalize_unicode(path).casefold().split("/")
    stem = normalize_integer(match[1] if (match := IMAGE_NAME_PATTERN.fullmatch(file_name)) else file_name)
    return [
        *(directory for directory in directories if directory not in ("", ".")),
        stem.lstrip("0") if stem.strip("0").isdecimal() else stem,
    ]


def _normalize_header(cell: str) -> str:
    """Return only the letters of `cell`, in lowercase."""
    return re.sub(r"[\W\d_]", "", cell.casefold())


def _normalize_value(cell: str) -> str:
    return "" if _MISSING_VALUE_PATTERN.fullmatch(cell) else normalize_integer(cell)


def _find_columns(header_cells: list[str], pattern: re.Pattern[str]) -> list[int]:
    names = map(_normalize_header, header_cells)
    return [column for column, name in enumerate(names) if name and pattern.fullmatch(name)]


def _is_header(row: Row, settings: PrepareSettings) -> bool:
    if sum(map(bool, row.cells)) < 2 or any(map(IMAGE_NAME_PATTERN.fullmatch, row.cells)):
        return False
    cells = [cell for cell in row.cells if not re.search(r"\d", cell)]  # `img_1` and `class_1` are values
    if settings.image_key in cells or settings.label_key in cells:
        return True
    return bool(_find_columns(cells, _IMAGE_HEADER_PATTERN) or _find_columns(cells, _LABEL_HEADER_PATTERN))


def _is_image_reference(cell: str, resolver: ImagePathResolver) -> bool:
    return bool(cell) and bool(IMAGE_NAME_PATTERN.fullmatch(cell) or resolver.find_images(cell))


def _is_comment(row: Row, image_column: int, has_multiple_columns: bool) -> bool:
    """Return whether `row` has no image cell, is a `#` comment or a total, or is a lone cell in a wider table."""
    cell = row.get_cell(image_column)
    is_single_cell = has_multiple_columns and sum(map(bool, row.cells)) == 1
    return not cell or bool(re.match(r"#|totals?\b", cell, re.IGNORECASE)) or is_single_cell


def _resolve_column_setting(setting: str, value: str, header: Row, origin: str) -> int:
    """Return the column index for `value`, which is a header name or a 1-based column number."""
    names = [cell.casefold() for cell in header.cells]
    if value.casefold() in names:
        return names.index(value.casefold())
    if value.isdecimal() and int(value) > 0:
        return int(value) - 1
    raise InputError(
        f"{setting} is {value!r}, but the columns of {origin} are {header.cells or 'unnamed, and numbered from 1'}"
    )


def _find_image_column(
    rows: list[Row], header: Row, resolver: ImagePathResolver, settings: PrepareSettings, origin: str
) -> int | None:
    """Return the column that refers to the source's images, or `None`.

    File extensions and headers outrank the match count, because a column of row numbers can match numeric file names
    by coincidence.
    """
    sample = rows[:: max(1, len(rows) // _COLUMN_SAMPLE_ROWS)]
    priorities = {}
    for column in range(max((len(row.cells) for row in sample), default=0)):
        cells = {row.get_cell(column) for row in sample} - {""}
        matching_cells = [cell for cell in cells if resolver.find_images(cell)]
        has_extension = any(map(IMAGE_NAME_PATTERN.fullmatch, matching_cells))
        has_image_header = column in _find_columns(header.cells, _IMAGE_HEADER_PATTERN)
        has_majority_match = 2 * len(matching_cells) >= len(sample) - 1 > 0
        if has_extension or has_majority_match or (matching_cells and has_image_header and len(header.cells) > 1):
            priorities[column] = (has_extension, has_image_header, len(matching_cells))
    if priorities and settings.image_key:
        return _resolve_column_setting("image_key", settings.image_key, header, origin)
    return max(priorities, key=lambda column: priorities[column], default=None)


def _find_split_column(
    rows: list[Row], header: Row, image_column: int, matcher: SplitMatcher, settings: PrepareSettings
) -> int | None:
    for column in range(max(len(row.cells) for row in rows)):
        name = header.get_cell(column)
        if column == image_column or name == settings.label_key or _find_columns([name], _LABEL_HEADER_PATTERN):
            continue
        values = {row.get_cell(column) for row in rows} - {""}
        splits = matcher.match_siblings(values)
        if _find_columns([name], _SPLIT_HEADER_PATTERN):
            # A column named `stage` or `set` may contain labels or provenance instead, so its values must match too.
            if splits or re.match("is|split|partition", _normalize_header(name)):
                return column
        elif values and len(splits) == len(values) and len(set(splits.values())) > 1:
            return column
    return None


def _parse_split_cell(cell: str, column_name: str, matcher: SplitMatcher, row_origin: str) -> str:
    column_name = _normalize_header(column_name)
    if column_name.startswith("is"):  # a boolean column, such as `is_valid`
        split_if_true = "train" if "train" in column_name else "test" if "test" in column_name else "validation"
        flag = normalize_integer(cell).casefold()
        if flag in ("1", "true", "yes"):
            return split_if_true
        if flag in ("0", "false", "no", ""):
            return "test" if split_if_true == "train" else "train"
    elif split := matcher.match_name(cell) if cell else "train":
        return split
    raise InputError(
        f"{row_origin} has the unknown split {cell!r}; map it to a split, for example with split_names={cell}:test"
    )


def _has_fractional_numbers(cells: list[str]) -> bool:
    return any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in cells)


def _is_row_counter(cells: list[str]) -> bool:
    return len(cells) > 2 and cells in ([str(start + index) for index in range(len(cells))] for start in (0, 1))


def _is_one_hot(columns: list[list[str]]) -> bool:
    return len(columns) > 1 and all(cells.count("1") == 1 for cells in zip(*columns, strict=True))


def _match_index_and_name_columns(
    columns: list[int], values: dict[int, list[str]]
) -> tuple[int, dict[int, str]] | None:
    """If two `columns` are equivalent class indices and class names, return the index column and the name mapping."""
    for index_column, name_column in (columns, columns[::-1]):
        pairs = set(zip(values[index_column], values[name_column], strict=True)) - {("", "")}
        # No pairs means that both columns are empty, as in an unlabeled test table.
        if (not pairs or is_one_to_one(pairs)) and all(re.fullmatch("[0-9]{1,9}", index) for index, _ in pairs):
            return index_column, {int(index): normalize_unicode(name) for index, name in pairs}
    return None
