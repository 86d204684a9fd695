"""Reuse the unchanged images of a previous prepare output.

Reuse is best effort. If the previous output is missing or corrupt, the images are fetched and decoded again.
"""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import PIL
from safetensors import SafetensorError
from safetensors.numpy import load, save

from trainyard import __version__
from trainyard.data.prepared_dataset import SPLITS, PreparedDataset
from trainyard.data.source import DigestArray, IndexArray, PixelArray, compute_digest64
from trainyard.errors import InputError, TrainyardError
from trainyard.runtime.progress import track_progress
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE, VersionedDocument
from trainyard.storage.ownership import LEASE_FILE
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import prefetch_files

log = logging.getLogger(__name__)

LATEST_OUTPUTS_FILE = "latest-prepared.json"
#: More than one, because the newest output may have been deleted or may still be uploading.
_MAX_RECORDED_OUTPUTS = 3
_PREFETCH_FILE_COUNT = 2
#: The stored tensor name of each `ImageMetadata` field, in field order.
_METADATA_TENSOR_NAMES = ("keys", "digests", "shapes", "deep", "values", "clear", "inks")
_FINGERPRINT_TENSOR_NAME = "conditions"


class ImageMetadata(NamedTuple):
    """Everything that decoding determined about a dataset's images, except their pixels."""

    cache_keys: DigestArray  # from `compute_stamp_key` for a bucket, and otherwise from `compute_content_key`
    digests: DigestArray  # (N, 2): source digest and stored digest
    source_shapes: np.ndarray  # (N, 3): channels, height and width
    high_bit_depth_rows: IndexArray
    pixel_statistics: np.ndarray  # one `PixelStatistics` for each of `high_bit_depth_rows`
    transparent_rows: IndexArray
    foreground_intensities: np.ndarray  # one for each of `transparent_rows`

    def serialize(self, settings: PrepareSettings) -> bytes:
        """Return a safetensors file with these arrays and the fingerprint of `settings`."""
        tensors = dict(zip(_METADATA_TENSOR_NAMES, self, strict=True))
        return save(tensors | {_FINGERPRINT_TENSOR_NAME: _compute_fingerprint(settings)})


class _LatestOutputs(VersionedDocument):
    outputs: list[str]  # newest first


def compute_stamp_key(name: str, stamp: str) -> int:
    """Return the cache key of a bucket object from its name and change token, which requires no download."""
    return compute_digest64(b"stamp", json.dumps([name, stamp]).encode())


def compute_content_key(content: bytes | np.ndarray) -> int:
    """Return the cache key of an encoded image or a raw pixel array."""
    if isinstance(content, np.ndarray):
        return compute_digest64(f"{content.dtype.str}{content.shape}".encode(), content.tobytes())
    return compute_digest64(b"file", content)


class PreviousOutput:
    """A prepare output whose library versions and image settings match those of the current run."""

    def __init__(self, location: StoragePath, dataset: PreparedDataset, image_metadata: ImageMetadata) -> None:
        self.location = location
        self.image_metadata = image_metadata
        self.preprocessing = dataset.metadata.preprocessing
        self._dataset = dataset
        self._key_order = np.argsort(image_metadata.cache_keys)
        self._sorted_keys = image_metadata.cache_keys[self._key_order]

    @classmethod
    def find_compatible(cls, settings: PrepareSettings) -> Self | None:
        """Return the first compatible output among the `settings.reuse` paths and the outputs recorded in them."""
        for reuse_path in map(parse_storage_path, settings.reuse):
            for location in (reuse_path, *_read_latest_outputs(reuse_path)):
                with _suppress_reuse_errors(location):
                    if not (location / RESULT_FILE).exists():
                        continue
                    dataset = PreparedDataset(location)
                    tensors = load(dataset.read_image_metadata())
                    if np.array_equal(tensors[_FINGERPRINT_TENSOR_NAME], _compute_fingerprint(settings)):
                        image_metadata = ImageMetadata(*(tensors[name] for name in _METADATA_TENSOR_NAMES))
                        return cls(location, dataset, image_metadata)
                    log.info("not reusing %s, which was prepared with different settings or versions", location)
        return None

    def find_rows(self, cache_keys: DigestArray) -> IndexArray:
        """Return the row in `image_metadata` of each cache key, or -1 for an unknown key."""
        positions = self._sorted_keys[:-1].searchsorted(cache_keys)
        return np.where(self._sorted_keys[positions] == cache_keys, self._key_order[positions], -1)

    def has_key(self, cache_key: int) -> bool:
        return self._sorted_keys.item(self._sorted_keys[:-1].searchsorted(np.uint64(cache_key))) == cache_key

    def copy_images(self, stored_digests: DigestArray, write_image: Callable[[int, PixelArray], None]) -> None:
        """Call `write_image(index, image)` once for each index of `stored_digests` whose image is readable."""
        order = np.argsort(stored_digests)
        sorted_digests = stored_digests[order]
        copied_count = 0
        with track_progress("reuse images") as report_progress:
            for file_digests, images in self._iter_files_containing(sorted_digests):
                starts = np.searchsorted(sorted_digests, file_digests, "left").tolist()
                stops = np.searchsorted(sorted_digests, file_digests, "right").tolist()
                for image, start, stop in zip(images, starts, stops, strict=True):
                    if start < stop and order[start] >= 0:
                        for index in order[start:stop].tolist():
                            write_image(index, image)
                        copied_count += stop - start
                        order[start] = -1  # mark the digest as copied, so that duplicates are skipped
                report_progress(copied_count / len(stored_digests), f"{copied_count:,} images")

    def _iter_files_containing(self, requested_digests: DigestArray) -> Iterator[tuple[DigestArray, PixelArray]]:
        """Yield the stored digests and images of each data file that contains a requested image.

        A corrupt file is skipped. A storage outage ends the iteration.
        """
        with _suppress_reuse_errors(self.location):
            for split in SPLITS:
                digests = self._dataset.read_digests(split)[:, 1]
                is_requested = np.isin(digests, requested_digests)
                files = [file for file in self._dataset.list_files(split) if is_requested[file.row_slice].any()]
                futures = prefetch_files(self._dataset.read_file, files, _PREFETCH_FILE_COUNT)
                for file, future in zip(files, futures, strict=True):
                    with _suppress_reuse_errors(self.location, InputError):
                        yield digests[file.row_slice], future.result()[0]


def record_latest_output(cache_directory: StoragePath, output: StoragePath) -> None:
    """Record `output` in `cache_directory` for the next prepare, unless `cache_directory` is itself an output."""
    if output.is_local and not cache_directory.is_local:  # a pod's local disk is deleted with the pod
        return
    try:
        if not any((cache_directory / name).exists() for name in (RESULT_FILE, LEASE_FILE)):
            older_outputs = [path for path in _read_latest_outputs(cache_directory) if path != output]
            document = _LatestOutputs(outputs=[str(path) for path in (output, *older_outputs)][:_MAX_RECORDED_OUTPUTS])
            (cache_directory / LATEST_OUTPUTS_FILE).write(document.model_dump_json(indent=1).encode())
    except TrainyardError as error:
        log.warning("cannot record this output for reuse by the next prepare: %s", error)


def _read_latest_outputs(cache_directory: StoragePath) -> list[StoragePath]:
    try:
        document = _LatestOutputs.parse_document((cache_directory / LATEST_OUTPUTS_FILE).read(), cache_directory)
        return [parse_storage_path(output) for output in document.outputs[:_MAX_RECORDED_OUTPUTS]]
    except TrainyardError:
        return []


def _compute_fingerprint(settings: PrepareSettings) -> np.ndarray:
    """Serialize the inputs that affect the stored pixels, other than the `Preprocessing` in the result."""
    inputs = [__version__, PIL.__version__, settings.image_size, settings.channels, settings.fit]
    return np.frombuffer(json.dumps(inputs).encode(), np.uint8)


@contextmanager
def _suppress_reuse_errors(location: StoragePath, error_type: type[TrainyardError] = TrainyardError) -> Iterator[None]:
    try:
        yield
    except (error_type, SafetensorError, LookupError) as error:
        log.info("cannot reuse all of %s: %s", location, error)
