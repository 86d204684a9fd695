"""Assign images to the train, validation and test splits."""

import logging

import numpy as np

from trainyard.data.source import DigestArray, ExampleSet, IndexArray, compute_digest64
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

log = logging.getLogger(__name__)

#: The number of images that each held-out split takes from every class that is large enough.
MIN_CLASS_COUNTS = {"test": 5, "validation": 3}
#: To reach that number, a split takes up to this fraction of a class, or up to its own fraction if that is larger.
_SMALL_CLASS_FRACTION = 0.25


def assign_splits(
    source_splits: list[str], labels: IndexArray, digests: DigestArray, settings: PrepareSettings
) -> dict[str, IndexArray]:
    """Return the shuffled rows of each split, creating any held-out split that the source does not have.

    Once a class has `MIN_CLASS_COUNTS` held-out images, adding images never moves one of its training images to
    another split. Duplicates across splits are kept only in the first of test, validation and train that has them.

    Args:
        source_splits: The split of each image in the source.
        labels: The class indices, of shape `(N,)`.
        digests: The source digest and stored digest of each image, of shape `(N, 2)`.
        settings: Provides `seed` and the `validation` and `test` fractions.
    """
    splits = np.array(source_splits, "U10")
    if "train" not in source_splits:
        raise InputError(f"the source has no training images, only {' and '.join(sorted(set(source_splits)))} images")
    if "test" not in source_splits:
        splits[splits == "validation"] = "test"  # the convention for ImageNet
    _exclude_duplicates(splits, digests)
    if "train" not in splits:
        log.warning("every training image duplicates a held-out image, so this dataset supports only evaluation")

    source_digests = digests[:, 0]
    for split, fraction in (("test", settings.test), ("validation", settings.validation)):
        rows = np.flatnonzero(splits == "train")
        if fraction and len(rows) and split not in splits:
            splits[rows[_select_held_out(split, fraction, labels[rows], source_digests[rows], settings.seed)]] = split
    _exclude_duplicates(splits, digests)

    # Shuffle, because sources are often sorted by class and `--limit` selects the first images.
    order = np.lexsort((labels, _hash_to_unit_interval(source_digests, settings.seed, b"order")))
    return {split: order[splits[order] == split] for split in ("train", "validation", "test")}


def split_stratified(examples: ExampleSet, fraction: float, seed: int) -> tuple[ExampleSet, ExampleSet]:
    """Hold out `fraction` of each class, but never a whole class. Return the shuffled remaining and held-out sets.

    The assignment depends on row positions, so use this only for datasets that never change, such as CIFAR.
    """
    examples = examples.shuffle_rows(seed)
    is_held_out = np.zeros(len(examples), bool)
    for label in np.unique(examples.labels):
        class_rows = np.flatnonzero(examples.labels == label)
        held_out_count = max(round(fraction * len(class_rows)), fraction > 0)
        is_held_out[class_rows[: min(held_out_count, len(class_rows) - 1)]] = True
    return examples.select_rows(np.flatnonzero(~is_held_out)), examples.select_rows(np.flatnonzero(is_held_out))


def _select_held_out(split: str, fraction: float, labels: IndexArray, digests: DigestArray, seed: int) -> np.ndarray:
    """Return a mask of the images whose hash is below `fraction`, or is among the lowest of their class.

    A new image can only raise the rank of the others, so a constant minimum count never selects an image that it
    did not select before. Duplicates are counted once and selected together, and each class keeps one image.
    """
    hashes = _hash_to_unit_interval(digests, seed, split.encode())
    order = np.lexsort((hashes, labels))
    is_duplicate = (np.diff(labels[order]) == 0) & (np.diff(digests[order]) == 0)
    rows = order[np.append(True, ~is_duplicate)]  # the distinct images, sorted by class and then by hash
    class_sizes = np.bincount(labels[rows])
    ranks = np.arange(len(rows)) - (class_sizes.cumsum() - class_sizes)[labels[rows]]
    min_counts = (class_sizes * max(fraction, _SMALL_CLASS_FRACTION)).astype(int).clip(max=MIN_CLASS_COUNTS[split])
    is_eligible = ~np.isin(digests[rows], digests[rows[ranks == class_sizes[labels[rows]] - 1]])
    is_selected = is_eligible & ((hashes[rows] < fraction) | (ranks < min_counts[labels[rows]]))
    if split == "test" and not is_selected.any():  # evaluation needs a test image, even if every class is tiny
        is_selected = is_eligible & (ranks == 0)
    return np.isin(digests, digests[rows[is_selected]])


def _hash_to_unit_interval(digests: DigestArray, seed: int, salt: bytes) -> np.ndarray:
    """Map each digest to a uniform float in [0, 1). SplitMix64 is inlined so that no library update can change it."""
    state = digests ^ np.uint64(compute_digest64(salt, str(seed).encode()))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return (state >> np.uint64(11)) / 2.0**53


def _exclude_duplicates(splits: np.ndarray, digests: DigestArray) -> None:
    """Set `splits` to the empty string for each image that also occurs in a higher-priority split."""
    for split, lower_priority_splits in (("test", ["train", "validation"]), ("validation", ["train"])):
        splits[np.isin(splits, lower_priority_splits) & np.isin(digests, digests[splits == split]).any(1)] = ""
