"""The prepare step: read a source, split it, and write it in the prepared format."""

import logging
import math
import pkgutil
import re
from typing import Any

import numpy as np

from trainyard.data.prepared_dataset import FILE_PATTERNS, IMAGE_METADATA_FILE, write_split
from trainyard.data.source import ExampleSet, SourceDataset
from trainyard.data.splits import split_stratified
from trainyard.errors import InputError
from trainyard.schemas.results.prepare import PrepareResult, Preprocessing
from trainyard.schemas.settings.prepare import CUSTOM_DATASETS, PrepareSettings
from trainyard.schemas.settings.registry import DATASETS
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.uri import RedactedUri
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)

_STATISTICS_SAMPLE_BYTES = 16 * 2**20
#: Matches a shard suffix and up to two extensions, as in `-00000-of-00004.tfrecord.gz`.
_FILE_SUFFIX_PATTERN = re.compile(r"(-\d+-of-\d+)?(\.[a-z][a-z0-9]{1,8}){0,2}$")


def prepare_dataset(output_directory: StoragePath, settings: PrepareSettings) -> PrepareResult:
    """Write the dataset that `settings` specifies to `out`.

    Unchanged images are reused from `settings.reuse`, or from the existing content of `out`.
    """
    with ArtifactWriter(output_directory, "prepare", FILE_PATTERNS) as writer:
        reader_settings = settings.model_copy(
            update={"reuse": (*settings.reuse, RedactedUri.parse(str(output_directory)))}
        )
        source: SourceDataset = pkgutil.resolve_name(DATASETS[settings.dataset])(reader_settings)
        split_fields = write_splits(writer, _build_splits(source, settings), len(source.classes))
        channels, height, width = split_fields["image_shape"]
        if source.image_metadata:
            writer.write(IMAGE_METADATA_FILE, source.image_metadata)
        result = writer.commit(
            PrepareResult(
                settings=settings.model_dump(mode="json"),
                dataset=settings.dataset,
                name=settings.name or _derive_dataset_name(settings),
                absolute_paths=_resolve_paths(settings) if source.preprocessing else {},
                synthetic=source.synthetic,
                classes=source.classes,
                left_out=source.excluded_counts,
                preprocessing=source.preprocessing or Preprocessing(channels=channels, height=height, width=width),
                **split_fields,
            )
        )
    if source.image_metadata:
        from trainyard.data.incremental import record_latest_output

        for cache_directory in settings.reuse:
            record_latest_output(parse_storage_path(cache_directory), output_directory)
    return result


def write_splits(writer: ArtifactWriter, splits: dict[str, ExampleSet], class_count: int) -> dict[str, Any]:
    """Write the files of `splits`, and return the fields of `PrepareResult` that describe them."""
    reference_split = splits["train"] or splits["test"]
    image_shape = reference_split.read_images(np.arange(1)).shape[1:]
    bytes_per_image = math.prod(image_shape)
    mean, std = _compute_channel_statistics(reference_split, _STATISTICS_SAMPLE_BYTES // bytes_per_image)
    for split, examples in splits.items():
        write_split(writer, split, examples, bytes_per_image)
    return {
        "splits": {split: len(examples) for split, examples in splits.items()},
        "class_counts": {
            split: np.bincount(examples.labels, minlength=class_count).tolist() for split, examples in splits.items()
        },
        "image_shape": image_shape,
        "mean": mean,
        "std": std,
    }


def _build_splits(source: SourceDataset, settings: PrepareSettings) -> dict[str, ExampleSet]:
    """Return all three splits, holding out a stratified validation split if `source` has none."""
    if source.validation is not None:
        return {"train": source.train, "validation": source.validation, "test": source.test}
    train, validation = split_stratified(source.train, settings.validation, settings.seed)
    if empty_labels := sorted(set(range(len(source.classes))) - set(train.labels.tolist())):
        class_name = source.classes[empty_labels[0]]
        message = f"the class {class_name!r} is empty (classes without training images: {len(empty_labels)})"
        if not source.allow_empty_classes:
            raise InputError(message)
        log.warning("%s", message)
    return {"train": train, "validation": validation, "test": source.test}


def _resolve_paths(settings: PrepareSettings) -> dict[str, str]:
    """Return the absolute `source`, and the absolute `classes` unless that path is relative to the source."""
    paths = {"source": parse_storage_path(settings.source[0])}
    if settings.classes and (classes := parse_storage_path(settings.classes)).exists():
        paths["classes"] = classes
    return {name: str(path) for name, path in paths.items()}


def _derive_dataset_name(settings: PrepareSettings) -> str:
    """Name a custom dataset after the last non-generic component of its path: `pets` for `pets/data.zip`."""
    if settings.dataset not in CUSTOM_DATASETS:
        return settings.dataset
    from trainyard.data.file_tree import normalize_unicode
    from trainyard.data.labels.layout import strip_split_words

    components = str(parse_storage_path(settings.source[0])).split("/")[-2:]
    stems = [_FILE_SUFFIX_PATTERN.sub("", normalize_unicode(component)) for component in reversed(components)]
    return next((stem for stem in stems if strip_split_words(stem) not in ("", "labels", "metadata")), stems[0])


def _compute_channel_statistics(shuffled: ExampleSet, max_image_count: int) -> tuple[list[float], list[float]]:
    """Return the per-channel mean and standard deviation of the first images of `shuffled`, on a 0-1 scale.

    The sums are exact integers, so the result is identical on every machine.
    """
    images = shuffled.read_images(np.arange(min(len(shuffled), max(max_image_count, 1))))
    values_per_channel = images.size // images.shape[1]
    mean = images.sum((0, 2, 3), np.int64) / values_per_channel
    variance = np.square(images, dtype=np.uint16).sum((0, 2, 3), np.int64) / values_per_channel - mean**2
    return (mean / 255).tolist(), (np.sqrt(variance.clip(min=1)) / 255).tolist()
