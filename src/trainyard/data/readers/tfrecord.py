"""Read labeled images, encoded or raw, from TFRecord files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainyard.data.file_tree import FileTree
from trainyard.data.ingestion import ImageManifest, ingest_images
from trainyard.data.labels.class_names import (
    ClassNames,
    encode_labels,
    find_class_names,
    find_sidecar_class_names,
    is_integer_set,
)
from trainyard.data.labels.layout import SplitMatcher
from trainyard.data.readers.tf_example import (
    CorruptRecordError,
    Features,
    extract_class_name,
    extract_image,
    extract_label,
    iter_record_offsets,
    read_record,
)
from trainyard.data.source import SourceDataset
from trainyard.errors import InputError
from trainyard.runtime.progress import track_progress
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path

FILE_NAME_PATTERN = re.compile(r".*(\.(tfrecords?|tfrecs?|tfr|records?)([-_.]\d+)?|-\d+-of-\d+)(\.gz)?", re.IGNORECASE)


class _RecordLocation(NamedTuple):
    file_name: str
    record_index: int
    offset: int

    @property
    def image_name(self) -> str:
        return f"{self.file_name}#{self.record_index}"

    def format_origin(self, tree: FileTree) -> str:
        return f"{tree.format_path(self.file_name)}, record {self.record_index},"


def read_tfrecord(settings: PrepareSettings) -> SourceDataset:
    """Read `dataset=tfrecord` from one file or from a directory of shards."""
    return ingest_images(build_manifest(FileTree(parse_storage_path(settings.source[0])), settings), settings)


def build_manifest(tree: FileTree, settings: PrepareSettings) -> ImageManifest:
    """Verify every record in `tree`, and collect each record's label and offset without decoding its image."""
    settings.reject_settings("TFRecords", "labels", "layout")
    split_by_file = _assign_file_splits(tree, SplitMatcher.from_settings(settings))
    records: list[_RecordLocation] = []
    labels = []
    unlabeled_names = []
    errors = list(tree.errors)
    label_name_pairs: set[tuple[str, str | None]] = set()
    with track_progress("verify records") as report_progress:
        for file_index, (file_name, split) in enumerate(split_by_file.items()):
            for record, features in _iter_records(tree, file_name, errors):
                origin = record.format_origin(tree)
                label = _read_label(features, settings, origin, is_optional=split == "test")
                if not label:
                    unlabeled_names.append(record.image_name)
                    continue
                if not records:
                    extract_image(features, settings, origin)  # report a wrong setting once, not for every record
                records.append(record)
                labels.append(label)
                label_name_pairs.add((label, extract_class_name(features)))
                report_progress(file_index / len(split_by_file), f"{len(records):,} records")
    if not records:
        raise InputError("; ".join(errors) or f"{tree.source} contains no labeled records")

    def fetch_image(row: int) -> bytes | np.ndarray:
        origin = records[row].format_origin(tree)
        with tree.open_file(records[row].file_name) as stream:
            stream.seek(records[row].offset)
            return extract_image(read_record(stream, origin), settings, origin)

    class_names = None
    if settings.classes or is_integer_set(set(labels)):
        class_names = (
            find_class_names(tree, settings)
            or find_sidecar_class_names(tree)
            or _build_embedded_class_names(label_name_pairs, tree)
        )
    return ImageManifest(
        names=[record.image_name for record in records],
        splits=[split_by_file[record.file_name] for record in records],
        encoded_labels=encode_labels(labels, class_names, name_template="class {}"),
        fetch_image=fetch_image,
        format_origin=lambda row: records[row].format_origin(tree),
        unlabeled_names=unlabeled_names,
        errors=errors,
    )


def _assign_file_splits(tree: FileTree, matcher: SplitMatcher) -> dict[str, str]:
    """Return the split of each TFRecord file, from the last split word in its path."""
    if tree.is_single_file:
        return {tree.file_names[0]: "train"}
    splits = {
        name: matcher.match_name(name) or "train" for name in filter(FILE_NAME_PATTERN.fullmatch, tree.file_names)
    }
    if not splits:
        raise InputError(f"{tree.source} has no files named like train.tfrecord or train-00000-of-00004")
    return {name: split for name, split in splits.items() if split != "none"}


def _iter_records(tree: FileTree, file_name: str, errors: list[str]) -> Iterator[tuple[_RecordLocation, Features]]:
    """Yield the readable records of one file, and append a message to `errors` for each unreadable record."""
    tree.cache_file(file_name)
    with tree.open_file(file_name) as stream:
        for record_index, offset in enumerate(iter_record_offsets(stream)):
            record = _RecordLocation(file_name, record_index, offset)
            try:
                yield record, read_record(stream, record.format_origin(tree))
            except CorruptRecordError as error:
                errors.append(str(error))
            except InputError as error:  # the offset of the next record is unknown
                errors.append(f"{error}, so the rest of the file is unreadable")
                return


def _read_label(features: Features, settings: PrepareSettings, origin: str, *, is_optional: bool) -> str:
    """Return the record's label. If `is_optional`, return an empty string for a withheld label: absent or -1."""
    try:
        label = extract_label(features, settings, origin)
    except InputError:
        if is_optional:
            return ""
        raise
    if label.startswith("-") and label[1:].isdecimal():
        if is_optional and label == "-1":
            return ""
        raise InputError(f"{origin} has the label {label}, but integer labels must be non-negative")
    return label


def _build_embedded_class_names(label_name_pairs: set[tuple[str, str | None]], tree: FileTree) -> ClassNames | None:
    """Return the class names stored in the records, if they are consistent. Unused indices get placeholder names."""
    names = {int(label): name for label, name in label_name_pairs if name}
    if len(names) < len(label_name_pairs) or len(set(names.values())) < 2 or max(names) > 2 * len(names):
        return None
    name_by_index = {index: names.get(index, f"class {index}") for index in range(max(names) + 1)}
    return ClassNames(f"the records in {tree.source}", name_by_index, has_explicit_indices=True)
