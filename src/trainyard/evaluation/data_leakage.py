"""The held-out view of a dataset: the validation and test images that a model was not trained on."""

from typing import NamedTuple

import numpy as np

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.models.checkpoints.serialization import CheckpointMetadata
from trainyard.models.checkpoints.training_hashes import ImageHashes, match_training_hashes
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.schemas.settings.model_steps import ModelSettings

NO_TRAINING_RECORD_WARNING = (
    "The model has no complete record of its training images, so its metrics may include images that it was trained on."
)
# No setting of the prepare step changes the test split of these datasets.
_FIXED_SPLIT_DATASETS = ("cifar10", "cifar100", "smallnorb", "sample")


class HeldOutData(NamedTuple):
    #: A dataset whose test and validation splits contain no known training image.
    dataset: PreparedDataset
    #: The number of excluded images in each of those splits.
    excluded_counts: dict[str, int]
    has_training_record: bool

    @property
    def excluded_count(self) -> int:
        """The number of excluded test images."""
        return self.excluded_counts["test"]

    @property
    def warnings(self) -> list[str]:
        """The warnings for a result that has test metrics."""
        return self.list_warnings("test")

    def list_warnings(self, split: str) -> list[str]:
        """Return the warnings for a result that has metrics on `split`."""
        warnings = [] if self.has_training_record else [NO_TRAINING_RECORD_WARNING]
        if count := self.excluded_counts[split]:
            quantity = f"{count:,} of the" if self.dataset.metadata.splits[split] else f"all {count:,}"
            warnings.append(f"The model was trained on {quantity} {split} images, so they were excluded.")
        return warnings


def select_held_out_images(dataset: PreparedDataset, *models: CheckpointMetadata) -> HeldOutData:
    """Return `dataset` without the test and validation images that any of `models` records as training images.

    Every step that validates, calibrates or scores a model gets its images from this function.
    """
    held_out = dataset
    excluded_counts = {}
    for split in ("test", "validation"):
        for metadata in models:
            if len(leaked_digests := _find_leaked_digests(metadata, dataset, split)):
                held_out = held_out.exclude_images(leaked_digests, split)
        excluded_counts[split] = dataset.metadata.splits[split] - held_out.metadata.splits[split]
    return HeldOutData(held_out, excluded_counts, all(metadata.has_training_record for metadata in models))


def exclude_training_images(dataset: PreparedDataset, settings: ModelSettings, *models: LoadedModel) -> HeldOutData:
    """Return the held-out view of `dataset` for a step that scores `models` on the test split.

    Raises:
        InputError: No test image remains, or a format 1 model was trained on another custom dataset and
            `settings.assume_unseen` is False.
    """
    model_metadata = [model.checkpoint.metadata for model in models]
    for metadata in model_metadata:
        has_custom_data = metadata.data is not None and metadata.data.name not in _FIXED_SPLIT_DATASETS
        may_overlap = metadata.format == 1 and has_custom_data and not is_training_dataset(metadata, dataset)
        if may_overlap and not settings.assume_unseen:
            raise InputError(
                "the model was trained on a different dataset and has no record of its training images, which may "
                "include these test images. If you know that there is no overlap, pass --assume-unseen"
            )
    if not (total_count := dataset.metadata.splits["test"]):
        raise InputError("the data has no test images: prepare it from more images, or with a larger --test")
    held_out = select_held_out_images(dataset, *model_metadata)
    if held_out.excluded_count == total_count:
        raise InputError(f"the model was trained on all {total_count:,} test images, so none remains for evaluation")
    return held_out


def is_training_dataset(metadata: CheckpointMetadata, dataset: PreparedDataset) -> bool:
    """Return whether the run that wrote `metadata` trained on `dataset`."""
    return metadata.data is not None and metadata.data.digest == dataset.metadata.data_info.digest


def _find_leaked_digests(metadata: CheckpointMetadata, dataset: PreparedDataset, split: str) -> ImageHashes:
    """Return the digests in `split` that `metadata` records as training images."""
    if metadata.trained_on is None:
        # Without hashes, only the recipe shows that the run trained on the validation split.
        is_leaked = split == "validation" and (metadata.recipe or {}).get("train_on") == "all"
        return dataset.read_digests(split).ravel() if is_leaked else np.empty(0, np.uint64)
    digests = dataset.read_digests(split)
    leaked_digests = digests[match_training_hashes(digests, metadata.trained_on)]
    is_official_test_split = split == "test" and dataset.metadata.has_official_splits
    if len(leaked_digests) and is_official_test_split and is_training_dataset(metadata, dataset):
        # Published results use the complete official test split, even if it duplicates a few training images.
        return np.setdiff1d(leaked_digests, dataset.read_digests("train", "validation"))
    return leaked_digests
