"""Read image files from a directory, bucket or archive, with labels from directory names or label tables."""

import functools
import logging
import posixpath
import re
from collections.abc import Callable

import numpy as np

from trainyard.data.file_tree import FileTree
from trainyard.data.images.decoding import IMAGE_NAME_PATTERN, MAX_IMAGE_BYTES, is_image
from trainyard.data.incremental import PreviousOutput, compute_stamp_key
from trainyard.data.ingestion import ImageManifest, ingest_images
from trainyard.data.labels.annotations import Annotations, build_annotations
from trainyard.data.labels.class_names import EncodedLabels, encode_labels, find_class_names, is_integer_set
from trainyard.data.labels.layout import (
    AmbiguousLayoutError,
    DirectoryLabel,
    DirectoryPath,
    SplitMatcher,
    label_directories,
)
from trainyard.data.source import SourceDataset
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import TABLE_SUFFIXES, PrepareSettings
from trainyard.storage import parse_storage_path

log = logging.getLogger(__name__)

_MAX_ARCHIVE_NESTING = 2
_METADATA_DIRECTORY_PATTERN = re.compile(r"meta(data)?|annotations?|labels|splits?|docs?", re.IGNORECASE)


def read_image_folder(settings: PrepareSettings) -> SourceDataset:
    """Read `dataset=folder`.

    If the source is a label table, the images are read from the table's directory. If the source contains Parquet
    or TFRecord files instead of images, the corresponding reader is used.
    """
    tree, settings = _open_tree(settings)
    return ingest_images(_build_manifest(tree, settings), settings)


def open_source_images(settings: PrepareSettings) -> tuple[list[str], Callable[[int], bytes | np.ndarray]]:
    """Return the names of the source's files or records, and a function that fetches one by index."""
    tree, settings = _open_tree(settings)
    if not _has_image_files(tree) and (manifest := _build_record_manifest(tree, settings)):
        return manifest.names, manifest.fetch_image
    return tree.file_names, lambda row: tree.read_file(tree.file_names[row], MAX_IMAGE_BYTES)


def _open_tree(settings: PrepareSettings) -> tuple[FileTree, PrepareSettings]:
    """Return the source's files with archives unpacked, and `settings` with `labels` set if the source is a table."""
    source = parse_storage_path(settings.source[0])
    if source.name.lower().endswith(TABLE_SUFFIXES) and source.exists() and not settings.labels:
        settings = settings.model_copy(update={"labels": (source.name,)})
        source = source.parent
    tree = FileTree(source, is_archive=not re.search(r"\.(parquet|tfrec\w*)", source.name))
    for _ in range(_MAX_ARCHIVE_NESTING):
        if not _has_image_files(tree):
            tree.unpack_archives()
    return tree, settings


def _has_image_files(tree: FileTree) -> bool:
    return sum(1 for name in tree.file_names if IMAGE_NAME_PATTERN.fullmatch(name)) >= 2


def _build_manifest(tree: FileTree, settings: PrepareSettings) -> ImageManifest:
    image_names = _list_images(tree, settings)
    if len(image_names) < 2:
        if manifest := _build_record_manifest(tree, settings):
            return manifest
        cause = f"; {tree.errors[0]}" if tree.errors else ""
        raise InputError(f"{tree.source} has no directories with images, as in cat/1.jpg or train/cat/1.jpg{cause}")
    settings.reject_settings("image files", "raw_shape", "raw_type")

    directories = {path: tuple(filter(None, path.split("/"))) for path in map(posixpath.dirname, image_names)}
    matcher = SplitMatcher.from_settings(settings)
    layout_error = None  # raised only if no table provides the labels
    try:
        label_by_directory = label_directories(directories.values(), settings.layout, matcher)
    except AmbiguousLayoutError as error:
        label_by_directory = _infer_splits_only(list(directories.values()), matcher)
        layout_error = error
    directory_labels = {name: label_by_directory[directories[posixpath.dirname(name)]] for name in image_names}

    annotations = build_annotations(tree, directory_labels, settings)
    if not annotations.has_table_labels:
        if layout_error:
            raise layout_error
        settings.reject_settings("a source that has no label table", "image_key", "label_key")
        _validate_no_empty_class_directory(tree, list(label_by_directory.values()))
    labeled_entries = [entry for entry in annotations.entries if entry.label]
    if not labeled_entries:
        raise InputError(
            f"{tree.source} has no class directories, as in cat/1.jpg or train/cat/1.jpg, and no CSV with a file "
            "column and a label column; set labels to such a file, or set layout=class if the source's directories "
            "are the classes"
        )

    recognized_files = {*image_names, *annotations.table_names}
    if ignored := [name for name in tree.file_names if name not in recognized_files]:
        log.info("files that are neither images nor label tables: %d, such as %r", len(ignored), ignored[0])
    names = [entry.image_name for entry in labeled_entries]
    return ImageManifest(
        names=names,
        splits=[entry.split or "train" for entry in labeled_entries],
        encoded_labels=_encode_image_labels([entry.label for entry in labeled_entries], tree, annotations, settings),
        fetch_image=lambda row: tree.read_file(names[row], MAX_IMAGE_BYTES),
        format_origin=lambda row: tree.format_path(names[row]),
        is_remote=tree.is_remote,
        cache_keys=np.fromiter((_compute_cache_key(tree, name) for name in names), np.uint64, len(names)),
        unlabeled_names=[entry.image_name for entry in annotations.entries if not entry.label],
        errors=tree.errors + annotations.missing_image_errors,
    )


def _list_images(tree: FileTree, settings: PrepareSettings) -> list[str]:
    """Return the image files. A file without an extension is probed, unless a previous output already contains it."""
    find_previous_output = functools.cache(lambda: PreviousOutput.find_compatible(settings))

    def is_image_without_extension(name: str) -> bool:
        if "." in posixpath.basename(name) or re.search(r"-\d+-of-\d+$", name):
            return False
        if (key := _compute_cache_key(tree, name)) and (previous := find_previous_output()) and previous.has_key(key):
            return True
        tree.cache_file(name)
        with tree.open_file(name) as stream:
            return is_image(stream)

    return [name for name in tree.file_names if IMAGE_NAME_PATTERN.fullmatch(name) or is_image_without_extension(name)]


def _compute_cache_key(tree: FileTree, name: str) -> int:
    """Return the cache key of a bucket object, or 0 for a file that has no change token."""
    return compute_stamp_key(name, tree.file_stamps[name]) if name in tree.file_stamps else 0


def _build_record_manifest(tree: FileTree, settings: PrepareSettings) -> ImageManifest | None:
    """Return the manifest of the Parquet or TFRecord files in `tree`, or None if there are none."""
    from trainyard.data.readers import parquet, tfrecord

    for reader in (parquet, tfrecord):
        if any(map(reader.FILE_NAME_PATTERN.fullmatch, tree.file_names)):
            return reader.build_manifest(tree, settings)
    return None


def _infer_splits_only(directories: list[DirectoryPath], matcher: SplitMatcher) -> dict[DirectoryPath, DirectoryLabel]:
    """Assign each directory no class, and the split of its innermost path component that names a split."""
    labels = {}
    for directory in directories:
        splits = (split for name in reversed(directory) for split in matcher.match_siblings([name]).values())
        labels[directory] = DirectoryLabel(next(splits, "train"))
    return labels


def _encode_image_labels(
    labels: list[str], tree: FileTree, annotations: Annotations, settings: PrepareSettings
) -> EncodedLabels:
    distinct_labels = set(labels)
    is_numeric = all(is_integer_set([label]) for label in distinct_labels)
    if annotations.has_table_labels and is_numeric and not is_integer_set(distinct_labels):
        labels = [str(int(label)) for label in labels]  # the directory `00007` and the table label `7` are one class
        distinct_labels = set(labels)
    class_names = annotations.class_names
    if settings.classes or (is_integer_set(distinct_labels) and not class_names):
        class_names = find_class_names(tree, settings, excluded_files=annotations.table_names)
    if annotations.has_table_labels and not class_names:
        first_spellings: dict[str, str] = {}
        for label in sorted(distinct_labels):
            if len(label) > 2 and (first_spelling := first_spellings.setdefault(label.casefold(), label)) != label:
                raise InputError(
                    f"the labels {first_spelling!r} and {label!r} differ only in case; use one spelling, "
                    "or set classes to a file that lists both if they are distinct classes"
                )
    return encode_labels(labels, class_names)


def _validate_no_empty_class_directory(tree: FileTree, directory_labels: list[DirectoryLabel]) -> None:
    """Raise `InputError` for an empty class directory, because skipping it would shift all later class indices."""
    class_labels = [label for label in directory_labels if label.class_directory]
    nonempty_names = {label.class_directory[-1] for label in class_labels}
    training_parents = {"/".join(label.class_directory[:-1]) for label in class_labels if label.split == "train"}
    for parent in sorted(training_parents):
        for name in tree.list_subdirectories(parent):
            if name not in nonempty_names and not _METADATA_DIRECTORY_PATTERN.fullmatch(name):
                path = tree.format_path(posixpath.join(parent, name))
                raise InputError(f"the class {name!r} is empty: add images to {path}, or remove the directory")
