"""Find and parse class name files, and encode a source's labels as class indices."""

import ast
import itertools
import json
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainyard.data.file_tree import FileTree, list_sidecar_label_paths, normalize_unicode, read_with_size_limit
from trainyard.data.labels.tabular import decode_text, parse_delimited_rows
from trainyard.data.source import MAX_CLASSES, IndexArray
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.path import PathNotFoundError

log = logging.getLogger(__name__)

MAX_CLASS_FILE_BYTES = 4 * 2**20
_CLASS_FILE_PATTERN = re.compile(
    r"(.*[._-])?(labels|classes|categories|(class|label)[_-]?(names|map|index|list|dict)|id2label|to_name)"
    r"\.(txt|names|json|pbtxt|csv|tsv)|.*\.names",
    re.IGNORECASE,
)
_INDEX_FIRST_PATTERN = re.compile(r"(?P<index>\d{1,9})(?:\s*[:=,;|)\t]\s*|\s+-\s+|\.?\s+)(?P<name>.+)")
_INDEX_LAST_PATTERN = re.compile(r"(?P<name>.+?)(?:\s*[:=,;|\t]\s*|\s+)(?P<index>\d{1,9})")
_HEADER_PATTERN = re.compile(
    r"((class(es)?|labels?|category|categories|names?|id|index|idx|number)[\W_]*)+", re.IGNORECASE
)
_LABEL_MAP_ITEM_PATTERN = re.compile(r"\bitem\s*\{")
_INTEGER_PATTERN = re.compile(r"[0-9]{1,18}")

#: Pairs of a class index, which is `None` if the file specifies none, and a class name.
_ClassEntries = list[tuple[int | None, str]]


class ClassNames(NamedTuple):
    """The class names that a file or a dataset's metadata declares."""

    origin: str  # identifies the file in messages
    name_by_index: dict[int, str]  # sorted by index
    has_explicit_indices: bool  # False if the indices are only positions in a list


class EncodedLabels(NamedTuple):
    class_names: list[str]
    labels: IndexArray  # for each image, an index into `class_names`
    allow_empty_classes: bool = False  # whether a class may exist only to preserve the indices of the others


def find_class_names(
    tree: FileTree, settings: PrepareSettings, *, excluded_files: Collection[str] = ()
) -> ClassNames | None:
    """Parse the file in `settings.classes`, or else the shallowest class name file in `tree`, if there is one.

    Raises:
        InputError: Two files at the same depth list different classes.
    """
    if settings.classes:
        return parse_class_names(*read_referenced_file(tree, settings.classes, MAX_CLASS_FILE_BYTES))
    file_names = [
        name
        for name in tree.file_names
        if _CLASS_FILE_PATTERN.fullmatch(posixpath.basename(name)) and name not in excluded_files
    ]
    if not file_names:
        return None
    min_depth = min(name.count("/") for name in file_names)
    first, *others = (
        parse_class_names(tree.read_file(name, MAX_CLASS_FILE_BYTES), tree.format_path(name))
        for name in file_names
        if name.count("/") == min_depth
    )
    for other in others:
        if list(other.name_by_index.values()) != list(first.name_by_index.values()):
            raise InputError(f"{first.origin} and {other.origin} list different classes; set classes to one of them")
    return first


def find_sidecar_class_names(tree: FileTree) -> ClassNames | None:
    """Parse the TF-Slim `labels.txt` in the source's directory or its parent, if there is one."""
    for path in list_sidecar_label_paths(tree.source):
        if path.exists():
            with path.open() as stream:
                return parse_class_names(read_with_size_limit(stream, MAX_CLASS_FILE_BYTES, path), str(path))
    return None


def read_referenced_file(tree: FileTree, reference: str, max_bytes: int) -> tuple[bytes, str]:
    """Return the content and full path of a file that a setting refers to, searching `tree` first."""
    if name := find_file_in_tree(tree, reference):
        return tree.read_file(name, max_bytes), tree.format_path(name)
    path = parse_storage_path(reference)
    if not path.exists():
        raise PathNotFoundError(f"there is no file {path}, nor a file of that name in {tree.source}")
    with path.open() as stream:
        return read_with_size_limit(stream, max_bytes, path), str(path)


def find_file_in_tree(tree: FileTree, reference: str) -> str | None:
    """Return the shortest file name in `tree` that ends with `reference`, which may omit leading directories."""
    reference = reference.removeprefix(f"{tree.root}/").removeprefix("./")
    return min((name for name in tree.file_names if f"/{name}".endswith(f"/{reference}")), key=len, default=None)


def parse_class_names(content: bytes, origin: str) -> ClassNames:
    """Parse a plain list, indexed lines, a two-column table, JSON, or a TensorFlow label map."""
    text = decode_text(content, origin).strip()
    if text.startswith(("{", "[")):
        entries = _parse_json(text, origin)
    elif _LABEL_MAP_ITEM_PATTERN.search(text):
        entries = _parse_label_map(text)
    else:
        entries = _parse_lines(text, origin)
    name_by_index = {
        position if index is None else index: normalize_unicode(name) for position, (index, name) in enumerate(entries)
    }
    if len(name_by_index) < len(entries):
        raise InputError(f"{origin} has a duplicate class index")
    has_explicit_indices = all(index is not None for index, _ in entries)
    return ClassNames(origin, dict(sorted(name_by_index.items())), has_explicit_indices)


def _parse_lines(text: str, origin: str) -> _ClassEntries:
    lines = [line.strip() for line in text.split("\n")]
    lines = [line for line in lines if line.strip(",;") and not re.match(r"#+ |sep=.$", line)]
    if lines and _HEADER_PATTERN.fullmatch(lines[0].strip('",;')):
        del lines[0]
    if len(lines) == 1:
        return [(None, name) for row in parse_delimited_rows(lines[0], origin) for name in row.cells if name]
    # Without a delimiter, numbers are indices only if they are consecutive and the names differ. For example,
    # `1 euro`, `2 euro` and `5 euro` are three names.
    has_delimiters = all(re.search(r"[:=,;|\t]", line) for line in lines)
    for pattern in (_INDEX_FIRST_PATTERN, _INDEX_LAST_PATTERN):
        matches = [pattern.fullmatch(re.sub(r'"(\d+)"', r"\1", line)) for line in lines]
        entries: _ClassEntries = [(int(match["index"]), _unquote_name(match["name"])) for match in matches if match]
        indices = sorted(index or 0 for index, _ in entries)
        is_consecutive = indices in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        if all(matches) and (has_delimiters or (is_consecutive and len({name for _, name in entries}) > 1)):
            return entries
    return [(None, _unquote_name(line)) for line in lines]


def _unquote_name(name: str) -> str:
    name = name.strip(" \t,;")
    return name[1:-1].replace('""', '"') if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'" else name


def _parse_label_map(text: str) -> _ClassEntries:
    entries: _ClassEntries = []
    for item in _LABEL_MAP_ITEM_PATTERN.split(text)[1:]:
        id_match = re.search(r"\bid\s*:\s*(\d{1,9})", item)
        names = {key: name for key, _, name in re.findall(r"""(\w*name)\s*:\s*(["'])(.*?)\2""", item)}
        if id_match and names:
            entries.append((int(id_match[1]), names.get("display_name") or next(iter(names.values()))))
    return entries


def _parse_json(text: str, origin: str) -> _ClassEntries:
    """Parse a list of names or a mapping between names and indices, written as JSON or as a Python literal."""
    try:
        is_python_literal = re.search(r"[{\[:,]\s*'|\{\s*\d", text[:100])
        document: Any = ast.literal_eval(text) if is_python_literal else json.loads(text)
        while isinstance(document, dict) and (
            keys := [key for key in ("id2label", "names", "classes", "labels") if key in document]
        ):
            document = document[keys[0]]
        if isinstance(document, list) and all(isinstance(name, str) for name in document):
            return [(None, name) for name in document]
        if all(type(index) is int for index in document.values()):
            return [(index, name) for name, index in document.items()]
        # Keras's `imagenet_class_index.json` maps each index to a WordNet ID and a name.
        return [(int(index), name if isinstance(name, str) else name[-1].strip()) for index, name in document.items()]
    except (ValueError, TypeError, AttributeError, LookupError, SyntaxError, MemoryError, RecursionError):
        raise InputError(
            f"{origin} must contain a JSON list of class names, or an object that maps between names and indices"
        ) from None


def is_integer_set(labels: Collection[str]) -> bool:
    """Return whether `labels` are distinct non-negative integers. `7` and `007` are not distinct."""
    return all(map(_INTEGER_PATTERN.fullmatch, labels)) and len(set(map(int, labels))) == len(labels)


def encode_labels(
    labels: Sequence[str], class_names: ClassNames | None = None, *, name_template: str = ""
) -> EncodedLabels:
    """Assign an index to each class, and convert `labels` to these indices.

    Args:
        labels: The label of each image, as spelled in the source.
        class_names: The declared classes, which determine the order. Without them, dense integer labels keep their
            values and other labels are sorted.
        name_template: A format string such as `class {}` that names integer labels. If set, integer labels are logit
            indices and keep their values even if they are sparse.
    """
    distinct_labels = set(labels)
    is_integer = is_integer_set(distinct_labels)
    if class_names:
        if is_integer and not distinct_labels <= set(class_names.name_by_index.values()):
            index_by_label, allow_empty_classes = _map_integer_labels(distinct_labels, class_names)
        else:
            index_by_label = _map_named_labels(distinct_labels, class_names)
            allow_empty_classes = True
        names = _disambiguate_names(class_names)
    elif is_integer and (name_template or max(map(int, distinct_labels), default=0) <= 2 * len(distinct_labels)):
        index_by_label = {label: int(label) for label in distinct_labels}
        max_index = max(index_by_label.values(), default=-1)
        if max_index >= MAX_CLASSES:
            raise InputError(f"the source has the label {max_index}, outside 0 to {MAX_CLASSES - 1:,}")
        spellings = {} if name_template else {index: label for label, index in index_by_label.items()}
        names = [spellings.get(index, (name_template or "{}").format(index)) for index in range(max_index + 1)]
        allow_empty_classes = True
    else:
        names = _sort_class_names(distinct_labels)
        index_by_label = {name: index for index, name in enumerate(names)}
        allow_empty_classes = False
    return EncodedLabels(names, np.array([index_by_label[label] for label in labels], np.int64), allow_empty_classes)


def _sort_class_names(names: set[str]) -> list[str]:
    """Sort numerically if all names have a form such as `-1`, `3_cat` or `class_3`, and otherwise lexicographically.

    Names that are consecutive integers from 0 come first, so that they keep their values as indices.
    """
    consecutive_names = list(itertools.takewhile(names.__contains__, map(str, itertools.count())))
    if len(consecutive_names) > 1 and "-1" not in names:
        return consecutive_names + _sort_class_names(names - set(consecutive_names))
    matches = [match for name in names if (match := re.fullmatch(r"(\D*?)((?:^-)?[0-9]{1,18})(.*)", name))]
    if len(matches) < len(names) or len({match[1] for match in matches}) > 1:
        return sorted(names)
    return [match[0] for match in sorted(matches, key=lambda match: (int(match[2]), match[0]))]


def _map_integer_labels(labels: set[str], class_names: ClassNames) -> tuple[dict[str, int], bool]:
    """Return the position in `class_names` of each integer label, and whether empty classes are allowed."""
    values = set(map(int, labels))
    # ImageNet's TFRecords are 1-based, and reserve 0 for an unnamed background class.
    offset = int(not class_names.has_explicit_indices and 0 not in values and len(class_names.name_by_index) in values)
    position_by_value = {index + offset: position for position, index in enumerate(class_names.name_by_index)}
    if unknown_values := values - position_by_value.keys():
        raise InputError(
            f"the source has the label {min(unknown_values)}, but {class_names.origin} lists {len(position_by_value)} "
            "classes, none with that index; fix that file, or set classes to another file"
        )
    log.info("using the class names in %s", class_names.origin)
    # In a plain list, a name without images may be a spurious line that shifts all later indices.
    empty_names = [name for index, name in class_names.name_by_index.items() if index + offset not in values]
    allow_empty_classes = class_names.has_explicit_indices or all(
        re.search("background|unused", name, re.IGNORECASE) for name in empty_names
    )
    return {label: position_by_value[int(label)] for label in labels}, allow_empty_classes


def _map_named_labels(labels: set[str], class_names: ClassNames) -> dict[str, int]:
    """Return the position of each name in `class_names`, which must include all `labels`."""
    position_by_name = {name: position for position, name in enumerate(class_names.name_by_index.values())}
    if unknown_labels := labels - position_by_name.keys():
        raise InputError(f"the source has the class {min(unknown_labels)!r}, which {class_names.origin} does not list")
    return position_by_name


def _disambiguate_names(class_names: ClassNames) -> list[str]:
    """Append the class index to each duplicate name. For example, ImageNet has two classes named `crane`."""
    name_counts = Counter(class_names.name_by_index.values())
    return [
        name if name_counts[name] == 1 else f"{name} ({index})" for index, name in class_names.name_by_index.items()
    ]
