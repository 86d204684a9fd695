"""Discover the label tables of a source, and merge them with the labels that its directories imply."""

import logging
import posixpath
import re
from collections import Counter
from typing import NamedTuple

from trainyard.data.file_tree import FileTree
from trainyard.data.labels.class_names import ClassNames, find_file_in_tree, is_integer_set, read_referenced_file
from trainyard.data.labels.label_tables import (
    ImagePathResolver,
    LabelEntry,
    LabelTable,
    is_one_to_one,
    parse_label_table,
)
from trainyard.data.labels.layout import DirectoryLabel
from trainyard.data.labels.tabular import TableParseError
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import TABLE_SUFFIXES, PrepareSettings

log = logging.getLogger(__name__)

MAX_TABLE_BYTES = 1024 * 2**20
#: Kaggle's `sample_submission.csv` contains placeholder labels, and Tiny ImageNet's `n01_boxes.txt` bounding boxes.
_IGNORED_TABLE_PATTERN = re.compile(r"submission|prediction|boxes|readme|licen[sc]e", re.IGNORECASE)
_MAX_TABLES_PER_DIRECTORY = 20  # more files than this indicate per-image captions or bounding boxes


class Annotations(NamedTuple):
    """The merged labels and splits of a source's images."""

    entries: list[LabelEntry]  # one for each combination of an image and a split that lists it
    class_names: ClassNames | None  # set if the classes have both an index and a name
    table_names: list[str]  # all tables that list images, including unused ones
    has_table_labels: bool  # whether any label comes from a table
    missing_image_errors: list[str]


def build_annotations(
    tree: FileTree, directory_labels: dict[str, DirectoryLabel], settings: PrepareSettings
) -> Annotations:
    """Merge the label tables of `tree` with `directory_labels`, which is keyed by image name.

    A table's label overrides the directory's. An image is held out if either its table or its directory holds it out.
    """
    tables_by_name = _load_tables(tree, directory_labels, settings)
    tables = _select_tables(list(tables_by_name.values()), directory_labels, settings)
    labels = _merge_table_labels(tables)
    has_table_labels = bool(labels)
    splits_by_image: dict[str, dict[str, None]] = {}  # the values are ordered sets
    for table in tables:
        for image_name, _, table_split in table.entries:
            if table_split:
                split = directory_labels[image_name].split if table_split == "train" else table_split
                splits_by_image.setdefault(image_name, {})[split] = None

    class_names = {index: name for table in tables for index, name in table.class_names.items()}
    label_pairs = {
        (directory_labels[name].label, label) for name, label in labels.items() if directory_labels[name].label
    }
    table_label_by_directory = dict(label_pairs)
    # An image that no table labels inherits the class of its directory, provided that each directory has one class.
    # This does not apply if the `labels` setting selects tables that cover class directories.
    if len(label_pairs) == len(table_label_by_directory) and not (settings.labels and label_pairs):
        for image_name, directory in directory_labels.items():
            labels.setdefault(image_name, table_label_by_directory.get(directory.label, directory.label))
    if is_one_to_one(label_pairs) and not class_names:
        labels, class_names = _convert_indices_to_names(labels, label_pairs)

    entries = [
        LabelEntry(image_name, labels.get(image_name, ""), split)
        for image_name, directory in directory_labels.items()
        for split in splits_by_image.get(image_name, [directory.split])
        if split != "none"
    ]
    # -1 marks a withheld label, unless the training split uses -1 as a class.
    if not any(entry.label == "-1" and entry.split == "train" for entry in entries):
        entries = [entry._replace(label="") if entry.label == "-1" else entry for entry in entries]
    return Annotations(
        entries=entries,
        class_names=(
            ClassNames(tables[0].origin, dict(sorted(class_names.items())), has_explicit_indices=True)
            if class_names
            else None
        ),
        table_names=list(tables_by_name),
        has_table_labels=has_table_labels,
        missing_image_errors=[error for table in tables for error in table.missing_image_errors],
    )


def _load_tables(
    tree: FileTree, directory_labels: dict[str, DirectoryLabel], settings: PrepareSettings
) -> dict[str, LabelTable]:
    """Parse the tables in `settings.labels`, or else every candidate file that lists images. Key them by name."""
    directories = {posixpath.dirname(name): directory for name, directory in directory_labels.items()}
    references = list(settings.labels)
    if not references and not settings.layout:
        references = _list_candidate_tables(tree, list(directories.values()))
    if not references:
        return {}
    resolver = ImagePathResolver(directory_labels, {path: directory.split for path, directory in directories.items()})
    tables = {}
    for reference in references:
        table_name = find_file_in_tree(tree, reference) or posixpath.basename(reference)
        content, origin = read_referenced_file(tree, reference, MAX_TABLE_BYTES)
        try:
            table = parse_label_table(content, origin, table_name, resolver, settings)
        except TableParseError:
            if settings.labels or not all(directory.label for directory in directories.values()):
                raise
            continue
        if table:
            tables[table_name] = table
        elif settings.labels:
            raise InputError(f"{origin} must have a column that refers to images in {tree.source}, and a label column")
    return tables


def _list_candidate_tables(tree: FileTree, directories: list[DirectoryLabel]) -> list[str]:
    """Return the files outside the class directories whose names suggest a label table."""
    class_directories = {"/".join(directory.class_directory) for directory in directories if directory.class_directory}
    names = [name for name in tree.file_names if name.lower().endswith(TABLE_SUFFIXES)]
    counts_by_directory = Counter(map(posixpath.dirname, names))
    return [
        name
        for name in names
        if counts_by_directory[posixpath.dirname(name)] <= _MAX_TABLES_PER_DIRECTORY
        and posixpath.dirname(name) not in class_directories
        and not _IGNORED_TABLE_PATTERN.search(posixpath.basename(name))
    ]


def _select_tables(
    tables: list[LabelTable], directory_labels: dict[str, DirectoryLabel], settings: PrepareSettings
) -> list[LabelTable]:
    """Return the tables that provide labels or splits. A table that provides only splits has its labels cleared.

    If class directories or an explicit label column already label the images, a table without such a column may
    describe an unrelated attribute, such as the photographer.
    """
    explicitly_labeled = {
        entry.image_name for table in tables if table.has_explicit_label_column for entry in table.entries
    }
    selected_tables = []
    for table in tables:
        has_unlabeled_images = any(
            not directory_labels[name].label and name not in explicitly_labeled for name, _, _ in table.entries
        )
        should_use_labels = bool(settings.labels) or table.has_explicit_label_column or has_unlabeled_images
        if table.ambiguity_error and should_use_labels:
            raise InputError(table.ambiguity_error)
        label_pairs = {(directory_labels[name].label, label) for name, label, _ in table.entries}
        label_pairs = {pair for pair in label_pairs if all(pair)}
        if not settings.labels:
            _validate_label_consistency(table, label_pairs)
        if should_use_labels or (is_one_to_one(label_pairs) and is_integer_set({label for _, label in label_pairs})):
            selected_tables.append(table)
        elif any(entry.split for entry in table.entries):
            selected_tables.append(table._replace(entries=[entry._replace(label="") for entry in table.entries]))
    for table in selected_tables:
        log.info("reading %s", table.origin)
    return selected_tables


def _validate_label_consistency(table: LabelTable, label_pairs: set[tuple[str, str]]) -> None:
    """Raise `InputError` if the directories and `table` use the same class names but disagree on an image.

    Each of `label_pairs` is a directory label and a table label.
    """
    directory_names = {directory_name for directory_name, _ in label_pairs}
    is_renumbering = is_one_to_one(label_pairs) and is_integer_set(directory_names)
    conflicts = [(directory_name, label) for directory_name, label in label_pairs if directory_name != label]
    if conflicts and directory_names & {label for _, label in label_pairs} and not is_renumbering:
        directory_name, label = min(conflicts)
        raise InputError(
            f"{table.origin} assigns the label {label!r} to an image in the directory {directory_name!r}; "
            "set labels to that file to use the table, or set layout to use the directories"
        )


def _merge_table_labels(tables: list[LabelTable]) -> dict[str, str]:
    """Return the label of each image that a table labels. Raise `InputError` if an image has two labels."""
    labels: dict[str, str] = {}
    for table in tables:
        for image_name, label, _ in table.entries:
            if label and labels.setdefault(image_name, label) != label:
                raise InputError(
                    f"{table.origin} assigns the label {label!r} to {image_name}, which already has the label "
                    f"{labels[image_name]!r}; an image must have exactly one class, so fix the table, or set labels "
                    "to the tables to use"
                )
    return labels


def _convert_indices_to_names(
    labels: dict[str, str], label_pairs: set[tuple[str, str]]
) -> tuple[dict[str, str], dict[int, str]]:
    """If `label_pairs` maps between class indices and class names, in either direction, convert `labels` to names.

    Also return the name of each index, or an empty mapping if some class has no index.
    """
    for name_by_index in (dict(label_pairs), {second: first for first, second in label_pairs}):
        if is_integer_set(name_by_index) and not is_integer_set(name_by_index.values()):
            named_labels = {image_name: name_by_index.get(label, label) for image_name, label in labels.items()}
            is_complete = set(named_labels.values()) - {""} <= set(name_by_index.values())
            return named_labels, {int(index): name for index, name in name_by_index.items() if is_complete}
    return labels, {}
