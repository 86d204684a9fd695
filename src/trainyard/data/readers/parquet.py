"""Read labeled images from Parquet files in the Hugging Face Hub layout."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from trainyard.data.archive import check_unpacked_size, compute_unpacked_limit
from trainyard.data.file_tree import FileTree
from trainyard.data.images.decoding import MAX_IMAGE_BYTES
from trainyard.data.ingestion import ImageManifest, ingest_images
from trainyard.data.labels.class_names import ClassNames, encode_labels, find_class_names, is_integer_set
from trainyard.data.labels.layout import SplitMatcher, strip_split_words
from trainyard.data.labels.tabular import normalize_integer, select_record_key
from trainyard.data.source import SourceDataset
from trainyard.data.spool import Spool, SpoolSlice
from trainyard.errors import InputError
from trainyard.runtime.progress import track_progress
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path

FILE_NAME_PATTERN = re.compile(r".*\.(parquet|parq|pq)", re.IGNORECASE)
_ROWS_PER_BATCH = 64


def read_parquet(settings: PrepareSettings) -> SourceDataset:
    """Read `dataset=parquet` from one file or from a directory of shards."""
    return ingest_images(build_manifest(FileTree(parse_storage_path(settings.source[0])), settings), settings)


def build_manifest(tree: FileTree, settings: PrepareSettings) -> ImageManifest:
    """Read every Parquet file in `tree`, and spool the encoded images without decoding them."""
    settings.reject_settings("Parquet", "labels", "layout", "raw_shape", "raw_type")
    collector = _RowCollector(tree, settings)
    file_names = _list_parquet_files(tree)
    with track_progress("read Parquet files") as report_progress:
        for file_index, file_name in enumerate(file_names):
            file_split = collector.split_matcher.match_name(file_name) if len(file_names) > 1 else None
            collector.add_file(file_name, file_split or "train")
            report_progress(file_index / len(file_names), f"{len(collector.names):,} images")
    if not collector.names:
        raise InputError("; ".join([f"{tree.source} contains no labeled images", *collector.errors]))

    def fetch_image(row: int) -> bytes:
        image = collector.images[row]
        return tree.read_file(image, MAX_IMAGE_BYTES) if isinstance(image, str) else image.read()

    class_names = collector.class_names
    if settings.classes or (not class_names and is_integer_set(set(collector.labels))):
        class_names = find_class_names(tree, settings)
    return ImageManifest(
        names=collector.names,
        splits=collector.splits,
        encoded_labels=encode_labels(collector.labels, class_names),
        fetch_image=fetch_image,
        format_origin=lambda row: tree.format_path(collector.names[row]),
        unlabeled_names=collector.unlabeled_names,
        errors=tree.errors + collector.errors,
    )


def _list_parquet_files(tree: FileTree) -> list[str]:
    names = tree.file_names if len(tree.file_names) == 1 else list(filter(FILE_NAME_PATTERN.fullmatch, tree.file_names))
    if not names:
        raise InputError(f"{tree.source} has no files named like train-00000-of-00001.parquet")
    # The Hub stores each dataset configuration in a separate directory. A name with `=` is a Hive partition.
    directory_by_configuration = {
        strip_split_words(directory): directory for directory in map(posixpath.dirname, names) if "=" not in directory
    }
    if len(directory_by_configuration) > 1:
        choices = ", ".join(sorted(directory or "." for directory in directory_by_configuration.values()))
        raise InputError(f"{tree.source} contains several datasets; set source to one of its directories {choices}")
    return names


class _RowCollector:
    """Accumulates the rows of Parquet files. `names`, `splits`, `labels` and `images` are parallel lists."""

    def __init__(self, tree: FileTree, settings: PrepareSettings) -> None:
        self._tree = tree
        self._settings = settings
        self._spool = Spool()
        self.split_matcher = SplitMatcher.from_settings(settings)
        self.names: list[str] = []
        self.splits: list[str] = []
        self.labels: list[str] = []
        self.images: list[SpoolSlice | str] = []  # the embedded image, or the name of an image file in the tree
        self.unlabeled_names: list[str] = []
        self.errors: list[str] = []
        self.class_names: ClassNames | None = None

    def add_file(self, file_name: str, default_split: str) -> None:
        """Add the rows of one file. A `split` column overrides `default_split`."""
        import pyarrow as pa

        try:
            for row_index, (image, label, split_cell) in enumerate(self._iter_rows(file_name)):
                split = self.split_matcher.match_name(split_cell) or default_split
                if split != "none":
                    self._add_row(f"{file_name}#{row_index}", image, label, split)
        except (pa.ArrowException, OSError) as error:
            cause = " ".join(str(error).split())
            self.errors.append(f"{self._tree.format_path(file_name)} is corrupt or not Parquet: {cause}")

    def _add_row(self, row_name: str, image: Any, label: object, split: str) -> None:
        content, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
        name = f"{row_name} ({path})" if path else row_name
        is_missing = label in (None, "") or label != label  # NaN is not equal to itself
        is_withheld = label == -1 and (self.class_names or split != "train")  # the Hub's marker in test splits
        if is_missing or is_withheld:
            self.unlabeled_names.append(name)
        elif content is None and not (isinstance(path, str) and path in self._tree):
            self.errors.append(f"{self._tree.format_path(name)} has no image")
        else:
            self.names.append(name)
            self.splits.append(split)
            self.labels.append(normalize_integer(str(label).strip()))
            self.images.append(str(path) if content is None else self._spool.append([content]))

    def _iter_rows(self, file_name: str) -> Iterator[tuple[Any, object, str]]:
        """Yield the image, label and split cell of each row, and enforce the decompression limit."""
        import pyarrow.parquet as pq

        origin = self._tree.format_path(file_name)
        with self._tree.open_file(file_name) as stream:
            max_bytes = compute_unpacked_limit(stream)
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked_size(sum(group.total_byte_size for group in row_groups), max_bytes, origin)
            image_key, label_key = self._select_columns(file.schema_arrow, origin)
            columns = [image_key, label_key]
            if "split" in file.schema_arrow.names and "split" not in columns:
                columns.append("split")
            unpacked_bytes = 0
            for batch in file.iter_batches(_ROWS_PER_BATCH, columns=columns, use_threads=False):
                unpacked_bytes += batch.nbytes
                check_unpacked_size(unpacked_bytes, max_bytes, origin)
                for row in batch.to_pylist():
                    if isinstance(row[label_key], list | dict | bytes):
                        raise InputError(
                            f"{origin} must have one number or name per row in the column {label_key!r}; set label_key"
                        )
                    yield row[image_key], row[label_key], str(row.get("split") or "")

    def _select_columns(self, schema: Any, origin: str) -> tuple[str, str]:
        """Return the image and label column names, and record the label column's class names."""
        types = {field.name: str(field.type) for field in schema}
        binary_columns = [
            name for name, type_name in types.items() if "binary" in type_name and not type_name.startswith("list")
        ]
        image_key = select_record_key("image_key", self._settings.image_key, binary_columns, types, origin)
        if image_key not in binary_columns:
            raise InputError(
                f"{origin} has {types[image_key]} in the column {image_key!r}, not encoded images; set image_key"
            )
        names_by_column = _parse_class_label_features(schema.metadata or {})
        other_columns = [name for name in types if name not in (*binary_columns, "split", "id", "__index_level_0__")]
        label_key = select_record_key(
            "label_key", self._settings.label_key, names_by_column or other_columns, types, origin
        )
        if label_key in names_by_column:
            class_names = ClassNames(origin, dict(enumerate(names_by_column[label_key])), has_explicit_indices=True)
            if self.class_names and self.class_names.name_by_index != class_names.name_by_index:
                raise InputError(f"{origin} and {self.class_names.origin} list different classes")
            self.class_names = class_names
        return image_key, label_key


def _parse_class_label_features(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Return the class names of each column that the `datasets` library declares as a `ClassLabel`."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, feature["names"])) for name, feature in features.items() if "names" in feature}
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError):
        return {}
