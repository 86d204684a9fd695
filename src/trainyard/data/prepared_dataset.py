"""Read and write the prepared dataset format.

Each split is a sequence of safetensors data files with uint8 NCHW images and int64 labels, plus one index file with
the name, digests and label of every image.
"""

import copy
import itertools
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, Self

import numpy as np
from safetensors.numpy import load, save

from trainyard.data.source import (
    DigestArray,
    ExampleSet,
    IndexArray,
    PixelArray,
    compute_image_digests,
    make_index_namer,
)
from trainyard.errors import CorruptDataError
from trainyard.runtime.progress import track_progress
from trainyard.schemas.results.prepare import INDEX_PREFIX, PrepareResult
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader, prefetch_files
from trainyard.storage.writer import ArtifactWriter

SPLITS = ("train", "validation", "test")
#: Glob patterns of all files that prepare writes.
FILE_PATTERNS = [*(f"{split}-{'[0-9]' * 5}.safetensors" for split in SPLITS), f"{INDEX_PREFIX}*.safetensors"]
#: Stores the `ImageMetadata` that a later prepare needs to reuse the images.
IMAGE_METADATA_FILE = f"{INDEX_PREFIX}source.safetensors"
DATA_FILE_BYTES = 16 * 2**20  # part of the format: readers derive each file's row range from this value
_THREAD_COUNT = 4  # copying, hashing and transfers all release the GIL

_IndexField = Literal["names", "labels", "digests"]


class DataFile(NamedTuple):
    """A data file, and the rows of its split that it stores."""

    name: str
    rows: range

    @property
    def row_slice(self) -> slice:
        return slice(self.rows.start, self.rows.stop)


class PreparedDataset:
    """A reader for an output of prepare. Every file is verified against its digest when it is read."""

    def __init__(self, location: StoragePath) -> None:
        self._artifact = ArtifactReader.open(location, PrepareResult)
        self.metadata = self._artifact.result
        self._included_rows: dict[str, IndexArray] = {}  # only for splits that `exclude_images` has filtered

    def load_splits(self, *splits: str, limit: int | None = None) -> tuple[PixelArray, IndexArray]:
        """Return the concatenated NCHW images and labels of `splits`. With `limit`, read only that many images."""
        total_count = sum(self.metadata.splits[split] for split in splits)
        image_count = min(total_count, limit or total_count)
        images = np.empty((image_count, *self.metadata.image_shape), np.uint8)
        labels = np.empty(image_count, np.int64)
        offset = 0
        for split in splits:
            for chunk_images, chunk_labels in self.iter_chunks(split, stop=image_count - offset):
                images[offset : offset + len(chunk_labels)] = chunk_images
                labels[offset : offset + len(chunk_labels)] = chunk_labels
                offset += len(chunk_labels)
        return images, labels

    def iter_chunks(
        self, split: str, start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[PixelArray, IndexArray]]:
        """Yield the images and labels of rows `start:stop` of `split`, one data file at a time, with prefetching."""
        rows = self._get_rows(split)[start:stop]
        indices_by_file = {
            file: rows[slice(*np.searchsorted(rows, [file.rows.start, file.rows.stop]))] - file.rows.start
            for file in self.list_files(split)
        }
        files = [file for file, indices in indices_by_file.items() if len(indices)]
        for file, future in zip(files, prefetch_files(self.read_file, files, _THREAD_COUNT), strict=True):
            images, labels = future.result()
            indices = indices_by_file[file]
            yield (images, labels) if len(indices) == len(file.rows) else (images[indices], labels[indices])

    def read_image_names(self, split: str) -> list[str]:
        """Return the name that each image of `split` has in the source."""
        return list(self._read_index_field(split, "names"))

    def read_labels(self, *splits: str) -> IndexArray:
        """Return the concatenated labels of `splits`."""
        return np.concatenate([np.empty(0, np.int64), *(self._read_index_field(split, "labels") for split in splits)])

    def read_digests(self, *splits: str) -> DigestArray:
        """Return the source digest and stored digest of each image of `splits`, with shape `(N, 2)`.

        Two images are duplicates if either digest matches.
        """
        digests = [self._read_index_field(split, "digests") for split in splits]
        return np.concatenate([np.empty((0, 2), np.uint64), *digests])

    def read_image_metadata(self) -> bytes:
        """Return the serialized `ImageMetadata`, which only custom datasets have."""
        return self._artifact.read(IMAGE_METADATA_FILE)

    def exclude_images(self, excluded_digests: DigestArray, *splits: str) -> Self:
        """Return a view without the images of `splits` that match `excluded_digests`.

        The view's `metadata.splits` has the reduced counts, and its `metadata.data_info` is unchanged.
        """
        view = copy.copy(self)
        view._included_rows = self._included_rows | {
            split: self._get_rows(split)[~np.isin(self.read_digests(split), excluded_digests).any(1)]
            for split in splits
        }
        split_sizes = self.metadata.splits | {split: len(rows) for split, rows in view._included_rows.items()}
        view.metadata = self.metadata.model_copy(update={"splits": split_sizes})
        return view

    def list_files(self, split: str) -> list[DataFile]:
        """Return the data files of `split`. Their rows are stored rows, which `exclude_images` does not affect."""
        result = self._artifact.result
        names = [name for name in sorted(result.files) if name.startswith(f"{split}-")]
        row_ranges = _partition_rows(result.splits[split], math.prod(result.image_shape))
        if len(names) != len(row_ranges):
            raise CorruptDataError(
                f"{self._artifact.location} is corrupt: the {split} split has {len(names)} data files, "
                f"expected {len(row_ranges)}"
            )
        return list(map(DataFile, names, row_ranges))

    def read_file(self, file: DataFile) -> tuple[PixelArray, IndexArray]:
        """Return all NCHW images and labels of `file`."""
        tensors = load(self._artifact.read(file.name))
        expected_shape = (len(file.rows), *self.metadata.image_shape)
        if tensors["images"].shape != expected_shape:
            raise CorruptDataError(
                f"{self._artifact.location} is corrupt: the images in {file.name} have shape "
                f"{tensors['images'].shape}, expected {expected_shape}"
            )
        return tensors["images"], tensors["labels"]

    def _get_rows(self, split: str) -> IndexArray:
        """Return the stored rows of `split` that this view includes."""
        if split in self._included_rows:
            return self._included_rows[split]
        return np.arange(sum(len(file.rows) for file in self.list_files(split)))

    def _read_index_field(self, split: str, field: _IndexField) -> np.ndarray:
        """Return the value of `field` for each included image of `split`."""
        file_name = _get_index_file_name(split)
        if file_name not in self.metadata.files:
            return self._migrate_format_1_index(split, field)
        values = load(self._artifact.read(file_name))[field]
        if field == "names":
            values = np.array(json.loads(values.tobytes()), object)
        return values[self._get_rows(split)]

    def _migrate_format_1_index(self, split: str, field: _IndexField) -> np.ndarray:
        """Derive `field` for format 1, which has no index files.

        Names are `<split>/<row>`. Labels and digests come from the data files, and both digests are of the stored
        image.
        """
        if field == "names":
            return np.array(make_index_namer(split)(self._get_rows(split)), object)
        if field == "labels":
            return np.concatenate([np.empty(0, np.int64), *(labels.copy() for _, labels in self.iter_chunks(split))])
        digests = [compute_image_digests(images) for images, _ in self.iter_chunks(split)]
        return np.concatenate([np.empty(0, np.uint64), *digests])[:, None].repeat(2, 1)


def write_split(writer: ArtifactWriter, split: str, examples: ExampleSet, bytes_per_image: int) -> None:
    """Write the data files and the index file of `split`."""
    digests = np.empty((len(examples), 2), np.uint64) if examples.digests is None else examples.digests

    def write_data_file(file_index: int, row_range: range) -> int:
        rows = np.arange(row_range.start, row_range.stop)
        images = np.ascontiguousarray(examples.read_images(rows))
        writer.write(f"{split}-{file_index:05}.safetensors", save({"images": images, "labels": examples.labels[rows]}))
        if examples.digests is None:
            digests[rows] = compute_image_digests(images)[:, None]
        return row_range.stop

    row_ranges = _partition_rows(len(examples), bytes_per_image)
    with ThreadPoolExecutor(_THREAD_COUNT) as executor, track_progress(f"store {split}") as report_progress:
        for written_count in executor.map(write_data_file, itertools.count(), row_ranges):
            report_progress(written_count / len(examples), f"{written_count:,} images")
    names = np.frombuffer(json.dumps(examples.get_names(np.arange(len(examples)))).encode(), np.uint8)
    writer.write(_get_index_file_name(split), save({"digests": digests, "labels": examples.labels, "names": names}))


def _partition_rows(row_count: int, bytes_per_image: int) -> list[range]:
    """Return the row range of each data file."""
    rows_per_file = max(1, DATA_FILE_BYTES // bytes_per_image)
    return [range(row_count)[start : start + rows_per_file] for start in range(0, row_count, rows_per_file)]


def _get_index_file_name(split: str) -> str:
    return f"{INDEX_PREFIX}{split}.safetensors"
