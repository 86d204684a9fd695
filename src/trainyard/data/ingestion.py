"""Decode, preprocess and split the images of a custom dataset, downloading each image at most once."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainyard.data.file_tree import normalize_unicode
from trainyard.data.images.decoding import (
    DecodedShape,
    PixelStatistics,
    count_channels,
    read_image,
    read_image_shape,
    translate_decode_errors,
)
from trainyard.data.images.preprocess import preprocess_image
from trainyard.data.images.preprocessing_defaults import (
    BACKGROUND_LEVELS,
    select_background,
    select_pixel_range,
    select_shape,
)
from trainyard.data.incremental import ImageMetadata, PreviousOutput, compute_content_key
from trainyard.data.labels.class_names import EncodedLabels
from trainyard.data.source import (
    MAX_CLASSES,
    DigestArray,
    ExampleSet,
    IndexArray,
    PixelArray,
    SourceDataset,
    compute_digest64,
)
from trainyard.data.splits import assign_splits
from trainyard.data.spool import Spool, SpoolSlice
from trainyard.errors import InputError
from trainyard.runtime.progress import track_progress
from trainyard.schemas.results.prepare import ExcludedImageCounts, Preprocessing
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage.path import StorageError
from trainyard.storage.reader import prefetch_files

log = logging.getLogger(__name__)

_MAX_THREADS = 8
_IMAGES_PER_TASK = 16


@dataclass(frozen=True)
class ImageManifest:
    """The labeled images that a reader discovered, one row per image, before any image is decoded.

    Attributes:
        names: The name of each image within the source.
        splits: The source's split of each image, or `train` if the source does not hold the image out.
        encoded_labels: The class names, and the class index of each image.
        fetch_image: Returns the encoded image or HWC array at a row.
        format_origin: Returns the location of the image at a row, for messages.
        is_remote: Whether each `fetch_image` call is a download.
        cache_keys: A key that changes with the image's content and is known without a fetch, or 0 if there is none.
        unlabeled_names: The images that are excluded because they have no label.
        errors: One message for each missing or unreadable file.
    """

    names: list[str]
    splits: list[str]
    encoded_labels: EncodedLabels
    fetch_image: Callable[[int], bytes | np.ndarray]
    format_origin: Callable[[int], str]
    is_remote: bool = False
    cache_keys: DigestArray | None = None
    unlabeled_names: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def ingest_images(manifest: ImageManifest, settings: PrepareSettings) -> SourceDataset:
    """Preprocess the images of `manifest`, and assign them to the train, validation and test splits.

    Raises:
        InputError: A class is empty, the images would be stored blank, or an image is unreadable and
            `settings.skip_unreadable` is not set.
    """
    class_names, labels, _ = manifest.encoded_labels
    nonempty_class_count = len(np.unique(labels))
    if not 2 <= nonempty_class_count <= len(class_names) <= MAX_CLASSES:
        actual = f"only {class_names[labels[0]]!r}" if nonempty_class_count == 1 else f"{len(class_names):,}"
        raise InputError(f"the source must have images of 2 to {MAX_CLASSES:,} classes, but has {actual}")
    with warnings.catch_warnings():
        # Pillow warns about corrupt metadata, which is harmless, and about large images, which `MAX_PIXELS` limits.
        warnings.filterwarnings("ignore", module="PIL")
        store = _ImageStore(manifest, settings)
        preprocessing = store.preprocess_images()
    rows = store.get_readable_rows()
    source_splits = [manifest.splits[row] for row in rows]
    _validate_class_coverage(manifest, rows, np.array(source_splits) == "train")
    store.validate_not_blank()

    examples = ExampleSet(
        labels,
        store.read_images,
        lambda indices: [normalize_unicode(manifest.names[row]) for row in indices],
        store.digests,
    )
    indices_by_split = assign_splits(source_splits, labels[rows], store.digests[rows], settings)
    splits = {split: examples.select_rows(rows[indices]) for split, indices in indices_by_split.items()}
    excluded_counts = ExcludedImageCounts(
        copies=len(rows) - sum(map(len, splits.values())),
        unreadable=len(manifest.errors) + len(labels) - len(rows),
        unlabelled=len(manifest.unlabeled_names),
    )
    _log_dataset_warnings(manifest, excluded_counts, splits, store.digests[rows, 0], labels[rows])
    return SourceDataset(
        class_names,
        splits["train"],
        splits["test"],
        splits["validation"],
        preprocessing=preprocessing,
        excluded_counts=excluded_counts,
        image_metadata=store.build_image_metadata().serialize(settings),
    )


class _ImageStore:
    """Preprocessed images in a spool, with their metadata in memory. Both are indexed by manifest row."""

    def __init__(self, manifest: ImageManifest, settings: PrepareSettings) -> None:
        image_count = len(manifest.names)
        self._manifest = manifest
        self._settings = settings
        self._spool = Spool()
        self._cache_keys = (
            np.zeros(image_count, np.uint64) if manifest.cache_keys is None else manifest.cache_keys.copy()
        )
        self._has_stamp_key = self._cache_keys > 0
        self._spool_offsets = np.zeros(image_count, np.int64)
        self._source_shapes = np.zeros((image_count, 3), np.int32)
        self._stored_channels = np.zeros(image_count, np.int8)  # 0 until the image is stored
        self._is_solid_color = np.zeros(image_count, bool)
        self._downloads: dict[int, SpoolSlice] = {}
        self._pixel_statistics: dict[int, PixelStatistics] = {}  # high-bit-depth images only
        self._foreground_intensities: dict[int, float] = {}  # transparent images only
        self._errors: dict[int, str] = {}
        self._stored_shape = DecodedShape(0, 0, 0)
        self.digests = np.zeros((image_count, 2), np.uint64)  # source digest and stored digest

    def preprocess_images(self) -> Preprocessing:
        """Store every readable image, and return the preprocessing that was applied.

        The pixel range and the background depend on all images. A first pass therefore uses provisional values, and
        a second pass repeats only the images for which the final values make a difference.
        """
        previous = PreviousOutput.find_compatible(self._settings)
        previous_rows = self._scan_images(previous)
        is_new = previous_rows < 0
        earlier_sizes = [(size[0], size[-1])] if (size := self._settings.preferred_image_size) else []
        if previous and not is_new.all():  # an output that shares no image is of another dataset
            earlier_sizes.append((previous.preprocessing.height, previous.preprocessing.width))
        if len(self.get_readable_rows()):
            provisional = self._select_preprocessing(earlier_sizes)
            self._decode_rows(self._exclude_unreadable(np.flatnonzero(is_new)), provisional)
        self._report_errors()  # raises if no image is readable

        if previous:
            self._restore_metadata(previous.image_metadata, previous_rows)
        if not self._pixel_statistics:
            self._settings.reject_settings("a source that has only 8-bit images", "pixel_range")
        final = self._select_preprocessing(earlier_sizes)
        if earlier_sizes and not self._settings.image_size and (final.height, final.width) not in earlier_sizes:
            log.warning(
                "the automatic image size changes from %dx%d to %dx%d to suit the images; set image_size to keep one",
                *earlier_sizes[0],
                final.height,
                final.width,
            )
        self._stored_channels[is_new & self._compute_stale_mask(provisional, final)] = 0
        if previous:
            is_reusable = ~is_new & ~self._compute_stale_mask(previous.preprocessing, final)
            self._reuse_images(previous, np.flatnonzero(is_reusable), final.channels)
        if len(stale_rows := self._exclude_unreadable(np.flatnonzero(self._stored_channels == 0))):
            self._decode_rows(stale_rows, final)
            self._report_errors()

        self._stored_shape = DecodedShape(final.channels, final.height, final.width)
        for row in np.flatnonzero((self._stored_channels > 0) & (self._stored_channels < final.channels)).tolist():
            self._expand_to_rgb(row)
        return final

    def get_readable_rows(self) -> IndexArray:
        return self._exclude_unreadable(np.arange(len(self._spool_offsets)))

    def read_images(self, rows: IndexArray) -> PixelArray:
        """Return the preprocessed NCHW images at `rows`."""
        images = np.empty((len(rows), *self._stored_shape), np.uint8)
        for image, offset in zip(images, self._spool_offsets[rows].tolist(), strict=True):
            self._spool.read_into(offset, image.data)
        return images

    def build_image_metadata(self) -> ImageMetadata:
        """Return the metadata of the readable images, for reuse by a later prepare."""
        rows = self.get_readable_rows()
        high_bit_depth_rows = np.intersect1d(rows, list(self._pixel_statistics)).astype(np.int64)
        transparent_rows = np.intersect1d(rows, list(self._foreground_intensities)).astype(np.int64)
        return ImageMetadata(
            cache_keys=self._cache_keys[rows],
            digests=self.digests[rows],
            source_shapes=self._source_shapes[rows],
            high_bit_depth_rows=rows.searchsorted(high_bit_depth_rows),
            pixel_statistics=np.array([self._pixel_statistics[row] for row in high_bit_depth_rows.tolist()], float),
            transparent_rows=rows.searchsorted(transparent_rows),
            foreground_intensities=np.array(
                [self._foreground_intensities[row] for row in transparent_rows.tolist()], float
            ),
        )

    def validate_not_blank(self) -> None:
        """Raise `InputError` if preprocessing reduced all images, or most images of a class, to a solid color."""
        rows = self.get_readable_rows()
        hint = "check the settings pixel_range, background and fit"
        if self._is_solid_color[rows].all() and len(np.unique(self.digests[rows, 1])) == 1:
            raise InputError(
                f"every image would be stored blank, in the same color; if the source images are not blank, {hint}"
            )
        rows_with_contrast = [row for row, level in self._foreground_intensities.items() if not math.isnan(level)]
        rows_with_contrast += [
            row for row, statistics in self._pixel_statistics.items() if statistics.minimum < statistics.maximum
        ]
        blanked_rows = np.intersect1d(rows_with_contrast, np.flatnonzero(self._is_solid_color)).astype(np.int64)
        class_names, labels, _ = self._manifest.encoded_labels
        blanked_counts = np.bincount(labels[blanked_rows], minlength=len(class_names))
        blanked_labels = np.flatnonzero(2 * blanked_counts > np.bincount(labels, minlength=len(class_names)))
        if len(blanked_labels) and self._stored_shape.height * self._stored_shape.width > 1:
            label = blanked_labels[0]
            raise InputError(
                f"{blanked_counts[label]} images of the class {class_names[label]!r} would be stored blank; {hint}"
            )

    def _exclude_unreadable(self, rows: IndexArray) -> IndexArray:
        return np.setdiff1d(rows, list(self._errors))

    def _select_preprocessing(self, earlier_sizes: list[tuple[int, int]]) -> Preprocessing:
        """Combine the settings with defaults derived from the image metadata collected so far."""
        settings = self._settings
        rows = self.get_readable_rows()
        fields: dict[str, Any] = select_shape(self._source_shapes[rows], settings, earlier_sizes)._asdict()
        for range_key, is_float in (("integer_range", False), ("float_range", True)):
            statistics = [image for image in self._pixel_statistics.values() if image.is_float == is_float]
            if settings.pixel_range:
                fields[range_key] = settings.pixel_range
            elif statistics:
                fields[range_key] = select_pixel_range(statistics, is_mixed=len(statistics) < len(rows))
        if settings.background:
            background = BACKGROUND_LEVELS[settings.background]
        else:
            background = select_background(self._foreground_intensities.values())
        return Preprocessing(**fields, background=background, fit=settings.fit)

    def _scan_images(self, previous: PreviousOutput | None) -> IndexArray:
        """Return each image's row in the metadata of `previous`, or -1 for a new image.

        Also read the source shapes, if the stored size must be derived from them.
        """

        def scan_image(row: int) -> None:
            content = self._fetch_image(row)
            self._cache_download(row, content)
            if not self._settings.image_size and not (previous and previous.has_key(self._cache_keys.item(row))):
                with translate_decode_errors(self._manifest.format_origin(row)):
                    self._source_shapes[row] = read_image_shape(content)

        def find_previous_rows() -> IndexArray:
            return previous.find_rows(self._cache_keys) if previous else np.full(len(self._cache_keys), -1)

        if not self._settings.image_size:
            self._process_in_parallel(np.flatnonzero(find_previous_rows() < 0), scan_image, "scan images")
        elif previous:
            self._process_in_parallel(np.flatnonzero(~self._has_stamp_key), scan_image, "scan images")
        previous_rows = find_previous_rows()
        if previous:
            is_cached = previous_rows >= 0
            self._source_shapes[is_cached] = previous.image_metadata.source_shapes[previous_rows[is_cached]]
        return previous_rows

    def _restore_metadata(self, metadata: ImageMetadata, previous_rows: IndexArray) -> None:
        """Copy the digests and statistics of the unchanged images from the previous output's `metadata`."""
        is_cached = previous_rows >= 0
        self.digests[is_cached] = metadata.digests[previous_rows[is_cached]]
        for row in np.flatnonzero(np.isin(previous_rows, metadata.high_bit_depth_rows)).tolist():
            index = metadata.high_bit_depth_rows.searchsorted(previous_rows[row])
            is_float, *bounds = metadata.pixel_statistics[index].tolist()
            self._pixel_statistics[row] = PixelStatistics(bool(is_float), *bounds)
        for row in np.flatnonzero(np.isin(previous_rows, metadata.transparent_rows)).tolist():
            index = metadata.transparent_rows.searchsorted(previous_rows[row])
            self._foreground_intensities[row] = metadata.foreground_intensities.item(index)

    def _compute_stale_mask(self, old: Preprocessing, new: Preprocessing) -> np.ndarray:
        """Return, for each image, whether its stored pixels may differ between `old` and `new`."""
        is_stale = np.full(len(self._cache_keys), (old.height, old.width) != (new.height, new.width))
        if (old.integer_range, old.float_range) != (new.integer_range, new.float_range):
            is_stale[list(self._pixel_statistics)] = True
        if old.background != new.background:
            is_stale[list(self._foreground_intensities)] = True
        return is_stale

    def _reuse_images(self, previous: PreviousOutput, rows: IndexArray, channels: int) -> None:
        # If the last color image was removed, the previous output stores the rest with three identical channels.
        previous.copy_images(
            self.digests[rows, 1], lambda index, image: self._write_image(rows[index], image[:channels])
        )
        reused_count = np.count_nonzero(self._stored_channels[rows])
        log.info(
            "%s of %s images are unchanged in %s", f"{reused_count:,}", f"{len(self._cache_keys):,}", previous.location
        )

    def _decode_rows(self, rows: IndexArray, preprocessing: Preprocessing) -> None:
        fields = preprocessing.model_dump()
        self._process_in_parallel(rows, lambda row: self._decode_row(row, fields), "decode images")

    def _decode_row(self, row: int, preprocessing: dict[str, Any]) -> None:
        content = self._fetch_image(row)
        with translate_decode_errors(self._manifest.format_origin(row)):
            decoded = read_image(content, preprocessing)
            self._source_shapes[row, 0] = channels = count_channels(decoded.image)
            # An image keeps its source channel count until the dataset's channel count is known.
            image = preprocess_image(decoded.image, preprocessing | {"channels": self._settings.channels or channels})
        self.digests[row, 0] = decoded.source_digest
        self._write_image(row, image)
        if decoded.statistics:
            self._pixel_statistics[row] = decoded.statistics
        if decoded.foreground_intensity is not None:
            self._foreground_intensities[row] = decoded.foreground_intensity
        if decoded.statistics or decoded.foreground_intensity is not None:  # the second pass may need this image
            self._cache_download(row, content)

    def _write_image(self, row: int, image: PixelArray) -> None:
        content = np.ascontiguousarray(image).data.cast("B")
        self._spool_offsets[row] = self._spool.append([content]).offset
        self._stored_channels[row] = len(image)
        self.digests[row, 1] = compute_digest64(content)
        plane_size = len(content) // len(image)
        # Comparing two pixels first avoids the full comparison for most images.
        self._is_solid_color[row] = content[0] == content[plane_size // 2] and bool((image == image[:, :1, :1]).all())

    def _expand_to_rgb(self, row: int) -> None:
        grayscale = np.empty((1, *self._stored_shape[1:]), np.uint8)
        self._spool.read_into(self._spool_offsets.item(row), grayscale.data)
        self._write_image(row, grayscale.repeat(3, 0))

    def _fetch_image(self, row: int) -> bytes | np.ndarray:
        """Return the image's source content, and derive its cache key if the manifest has none."""
        content = self._downloads[row].read() if row in self._downloads else self._manifest.fetch_image(row)
        if not self._has_stamp_key[row]:
            self._cache_keys[row] = compute_content_key(content)
        return content

    def _cache_download(self, row: int, content: bytes | np.ndarray) -> None:
        if self._manifest.is_remote and isinstance(content, bytes) and row not in self._downloads:
            self._downloads[row] = self._spool.append([content])

    def _process_in_parallel(self, rows: IndexArray, process_row: Callable[[int], None], title: str) -> None:
        """Call `process_row` for each of `rows` in a thread pool, and record per-image errors."""

        def process_batch(batch: Sequence[int]) -> int:
            for row in batch:
                try:
                    process_row(row)
                except InputError as error:
                    self._errors[row] = str(error)
                except StorageError as error:
                    # An unreadable local file affects one image. A storage outage or a full disk is fatal.
                    if self._manifest.is_remote or self._manifest.format_origin(row) not in str(error):
                        raise
                    self._errors[row] = str(error)
            return len(batch)

        thread_count = _MAX_THREADS if self._manifest.is_remote else min(_MAX_THREADS, os.cpu_count() or 1)
        batches = (rows[start : start + _IMAGES_PER_TASK].tolist() for start in range(0, len(rows), _IMAGES_PER_TASK))
        processed_count = 0
        with track_progress(title) as report_progress:
            for future in prefetch_files(process_batch, batches, thread_count):
                processed_count += future.result()
                report_progress(processed_count / len(rows), f"{processed_count:,} images")

    def _report_errors(self) -> None:
        """Raise one `InputError` that lists all unreadable images, or log them if they may be skipped."""
        errors = self._manifest.errors + [error for _, error in sorted(self._errors.items())]
        can_skip = self._settings.skip_unreadable and len(self.get_readable_rows()) > 0
        if len(errors) == 1 and not can_skip:
            raise InputError(f"{errors[0]}; fix the file, or set skip_unreadable to exclude it")
        if errors and not can_skip:
            raise InputError(
                f"{len(errors):,} images are missing or unreadable; fix the files, or set skip_unreadable to exclude "
                "them:" + "".join(f"\n  {error}" for error in errors)
            )
        for error in errors:
            log.warning("skipping: %s", error)


def _validate_class_coverage(manifest: ImageManifest, readable_rows: IndexArray, is_training: np.ndarray) -> None:
    """Raise `InputError` if a class has only held-out images, or has no readable image."""
    class_names, labels, allow_empty_classes = manifest.encoded_labels
    training_labels = labels[readable_rows[is_training]]
    unseen_class_rows = readable_rows[~np.isin(labels[readable_rows], training_labels)]
    if is_training.any() and len(unseen_class_rows):
        row = unseen_class_rows[0]
        raise InputError(
            f"{manifest.format_origin(row)} is of the class {class_names[labels[row]]!r}, which has no training images"
        )
    required_labels = np.unique(labels) if allow_empty_classes else np.arange(len(class_names))
    if len(empty_labels := np.setdiff1d(required_labels, labels[readable_rows])):
        raise InputError(
            f"the class {class_names[empty_labels[0]]!r} is empty (classes without images: {len(empty_labels)}); "
            "to allow empty classes, set classes to a file that maps each class name to an index"
        )


def _log_dataset_warnings(
    manifest: ImageManifest,
    excluded_counts: ExcludedImageCounts,
    splits: dict[str, ExampleSet],
    source_digests: DigestArray,
    labels: IndexArray,
) -> None:
    if names := manifest.unlabeled_names:
        log.warning("images excluded because they have no label: %d, such as %r", len(names), names[0])
    if excluded_counts.copies:
        log.warning("images excluded as duplicates of held-out images: %d", excluded_counts.copies)
    digest_label_pairs = np.unique(np.column_stack([source_digests, labels.astype(np.uint64)]), axis=0)
    digests = digest_label_pairs[:, 0]
    if conflict_count := len(np.unique(digests[1:][digests[1:] == digests[:-1]])):
        log.warning("images that occur in more than one class: %d", conflict_count)
    if splits["train"] and len(held_out_labels := np.setdiff1d(labels, splits["train"].labels)):
        examples = ", ".join(repr(manifest.encoded_labels.class_names[label]) for label in held_out_labels[:10])
        log.warning("classes whose images are all held out: %d, such as %s", len(held_out_labels), examples)
    if not splits["test"]:
        log.warning("there is no test split, because no class has two distinct images")
