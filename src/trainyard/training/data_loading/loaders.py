"""Samples and loads augmented batches from data in device or host memory.

A run consumes one infinite sequence of samples, the concatenation of its shuffled epochs. Each position in that
sequence has a *sample row*: the image index, the crop's top and left, the flip flag, and the cutout's center row and
column. The rows depend only on the seed and the epoch, so any worker can load any shard of any step.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainyard.data.source import IndexArray, PixelArray
from trainyard.errors import InputError
from trainyard.models.custom_code import call_factory
from trainyard.runtime.device_transfer import to_float_pixels, transfer_tensors
from trainyard.runtime.rng import fork_rng, seed_generators
from trainyard.schemas.settings.recipe import Recipe
from trainyard.training.data_loading.augmentations import apply_augmentations, create_box_mask
from trainyard.training.plan import TrainingPlan
from trainyard.training.worker_group import WorkerGroup, get_partition_range

_CPU = torch.device("cpu")
_SAMPLE_ROW_LENGTH = 6
_DRY_RUN_IMAGE_COUNT = 16
#: Noise and resampling exceed [0, 1] by less than this margin, whereas standardization exceeds it by more.
_PIXEL_RANGE_TOLERANCE = 0.5


class RandomStream(IntEnum):
    """Keys that derive independent random streams from the run's seed."""

    SAMPLE_ORDER = 0
    FLIPS = 1
    FILE_ORDER = 2
    CLASS_BALANCE = 3
    CUSTOM_TRANSFORM = 4


class DeviceDataLoader:
    """Loads batches from uint8 `images` of shape (N, C, H, W) and their `labels`, both on the training device."""

    def __init__(self, images: Tensor, labels: Tensor, recipe: Recipe) -> None:
        self.device = images.device
        self._device_images = images
        self._device_labels = labels
        self._image_count = len(labels)
        self._sample_table_device = images.device
        self._augmentation = recipe.augment
        self._crop_fraction = recipe.crop
        self._seed = recipe.seed
        self._is_balanced = recipe.balance == "sampling"
        self._get_epoch_rows = functools.lru_cache(2)(self._sample_epoch_rows)

    @functools.cached_property
    def labels(self) -> IndexArray:
        """The labels of all training images."""
        return self._device_labels.cpu().numpy()

    def share_files_with(self, group: WorkerGroup) -> AbstractContextManager[None]:
        """Return a context in which data files are read through `group`. Every worker of the group must enter it."""
        return nullcontext()

    def get_first_pixels(self, image_count: int) -> Tensor:
        """Return the first `image_count` images without augmentation, as float pixels on the CPU."""
        return to_float_pixels(torch.cat([images.cpu() for images, _ in self.iter_chunks(image_count)]))

    def iter_chunks(self, image_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the first `image_count` uint8 images and their labels, in chunks."""
        yield self._device_images[:image_count], self._device_labels[:image_count]

    def get_sample_rows(self, start: int, stop: int) -> Tensor:
        """Return the sample rows of the positions from `start` to `stop`, on the device."""
        epoch_length = self._image_count
        chunks = []
        for epoch in range(start // epoch_length, (stop - 1) // epoch_length + 1):
            offset = epoch * epoch_length
            chunks.append(self._get_epoch_rows(epoch)[max(start - offset, 0) : stop - offset])
        return torch.cat(chunks)

    def load_batch(self, sample_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return augmented pixels in [0, 1] and labels. A CUDA graph can capture this method."""
        settings = self._augmentation
        indices, top, left, is_flipped, cutout_row, cutout_column = sample_rows.unbind(1)
        images = self._device_images.index_select(0, indices)
        height, width = images.shape[2:]
        if settings.pad:
            padded = functional.pad(
                images, [settings.pad] * 4, "constant" if settings.pad_mode == "zeros" else "reflect"
            )
            all_crops = padded.unfold(2, height, 1).unfold(3, width, 1)
            images = all_crops[torch.arange(len(indices), device=indices.device), :, top, left]
        if settings.flip != "none":
            images = torch.where(is_flipped.bool().view(-1, 1, 1, 1), images.flip(3), images)
        if cutout_size := settings.cutout:
            centers = torch.stack([cutout_row, cutout_column], 1)
            mask = create_box_mask(centers - cutout_size // 2, torch.full_like(centers, cutout_size), images)
            images = images.masked_fill(mask, 128)
        pixels = apply_augmentations(to_float_pixels(images), settings, self._crop_fraction)
        return pixels, self._device_labels.index_select(0, indices)

    def _sample_epoch_rows(self, epoch: int) -> Tensor:
        count = self._image_count
        height, width = self._device_images.shape[2:]
        rng = np.random.default_rng([self._seed, RandomStream.SAMPLE_ORDER, epoch])
        indices = self._shuffle_indices(rng, epoch)
        offset_count = 2 * self._augmentation.pad + 1
        upper_bounds = [offset_count, offset_count, 2, height, width]
        top, left, is_flipped, *cutout_center = rng.integers(upper_bounds, size=(count, 5)).T
        if self._augmentation.flip == "alternate":
            initial_flips = np.random.default_rng([self._seed, RandomStream.FLIPS]).integers(2, size=count)
            is_flipped = (initial_flips[indices] + epoch) % 2
        table = torch.from_numpy(np.stack([indices, top, left, is_flipped, *cutout_center], 1))
        return transfer_tensors({"table": table}, self._sample_table_device)["table"]

    def _shuffle_indices(self, rng: np.random.Generator, epoch: int) -> IndexArray:
        return rng.permutation(np.arange(self._image_count).repeat(self._compute_repeat_counts(epoch)))

    def _compute_repeat_counts(self, epoch: int) -> IndexArray:
        """Return how many times each image occurs in `epoch`."""
        if not self._is_balanced:
            return np.ones(self._image_count, np.int64)
        rng = np.random.default_rng([self._seed, RandomStream.CLASS_BALANCE, epoch])
        return sample_balanced_repeat_counts(self.labels, rng)


def sample_balanced_repeat_counts(labels: IndexArray, rng: np.random.Generator) -> IndexArray:
    """Return a repeat count for each image, by systematic resampling. The counts sum to `len(labels)`.

    The totals of any two classes differ by at most one, as do the counts of any two images of one class.
    """
    order = np.lexsort([rng.random(len(labels)), labels])
    cumulative_weights = np.cumsum(1 / np.bincount(labels)[labels[order]])
    points = (np.arange(len(labels)) + rng.random()) / len(labels) * cumulative_weights[-1]
    return np.bincount(order[np.searchsorted(cumulative_weights[:-1], points, "right")], minlength=len(labels))


class ShardSampler:
    """Provides each shard's sample rows and random generators, which depend only on the seed, step and shard.

    `load_shards` runs on the host before each step. `activate_shard` can run within a CUDA graph of several shards.
    """

    def __init__(self, plan: TrainingPlan, data_loader: DeviceDataLoader) -> None:
        self._plan = plan
        self._data_loader = data_loader
        self._device = data_loader.device
        self._rows = torch.zeros(plan.recipe.batch_size, _SAMPLE_ROW_LENGTH, dtype=torch.int64, device=self._device)
        generator_count = plan.shard_count if self._device.type == "cuda" else 0
        #: One per loaded shard, because a CUDA graph can switch generators but cannot reseed one.
        self.generators = [torch.Generator(self._device) for _ in range(generator_count)]
        self._seeds: list[int] = []
        self._row_offsets = [0]

    def get_shard_sizes(self, shards: range) -> tuple[int, ...]:
        """Return the number of images in each of `shards`."""
        return tuple(len(self._get_batch_range(shard)) for shard in shards)

    def load_shards(self, step: int, shards: range) -> None:
        """Copy the sample rows of `shards` into a fixed buffer, and seed the shards' generators."""
        recipe = self._plan.recipe
        start = step * recipe.batch_size + self._get_batch_range(shards[0]).start
        self._row_offsets = [0, *accumulate(self.get_shard_sizes(shards))]
        row_count = self._row_offsets[-1]
        self._rows[:row_count] = self._data_loader.get_sample_rows(start, start + row_count)
        self._seeds = [int(np.random.SeedSequence([recipe.seed, step, shard]).generate_state(1)[0]) for shard in shards]
        if self.generators:
            for generator, seed in zip(self.generators, self._seeds, strict=False):
                generator.manual_seed(seed)
            # The last `activate_shard` leaves the host generators in this same state, unless the network samples from
            # them. `CudaGraphPool` compares the two states, and falls back to eager execution if they differ.
            seed_generators(_CPU, self._seeds[-1])

    @contextmanager
    def activate_shard(self, local_index: int) -> Iterator[Tensor]:
        """Yield the sample rows of the loaded shard at `local_index`, with the default generators seeded for it."""
        seed_generators(_CPU, self._seeds[local_index])
        rows = self._rows[self._row_offsets[local_index] : self._row_offsets[local_index + 1]]
        if not self.generators:
            yield rows
            return
        default_generator = torch.cuda.default_generators[self._device.index]
        previous_state = default_generator.graphsafe_get_state()
        default_generator.graphsafe_set_state(self.generators[local_index])
        try:
            yield rows
        finally:
            default_generator.graphsafe_set_state(previous_state)

    def _get_batch_range(self, shard: int) -> range:
        return get_partition_range(self._plan.recipe.batch_size, self._plan.shard_count, shard)


class StagingDataLoader(DeviceDataLoader, ABC):
    """Assembles each batch on the host. `get_sample_rows` copies the batch into a staging buffer on the device."""

    def __init__(self, image_count: int, plan: TrainingPlan, device: torch.device) -> None:
        batch_size = plan.recipe.batch_size
        images = torch.zeros(batch_size, *plan.data.image_shape, dtype=torch.uint8, device=device)
        super().__init__(images, torch.zeros(batch_size, dtype=torch.int64, device=device), plan.recipe)
        self._image_count = image_count
        self._sample_table_device = _CPU
        reference = plan.recipe.augment.transform
        self._transform = CustomTransform(reference, self.get_first_pixels(_DRY_RUN_IMAGE_COUNT)) if reference else None

    @abstractmethod
    def _fetch_images(self, indices: IndexArray, start: int) -> tuple[PixelArray, IndexArray]:
        """Return copies of the images and labels at `indices`, the first of which has sequence position `start`."""

    def get_sample_rows(self, start: int, stop: int) -> Tensor:
        """Stage the images of these positions, and return sample rows that index the staging buffer."""
        rows = super().get_sample_rows(start, stop)
        images, labels = map(torch.from_numpy, self._fetch_images(rows[:, 0].numpy(), start))
        if self._transform:
            for position, image in enumerate(images, start):
                seed_sequence = np.random.SeedSequence([self._seed, RandomStream.CUSTOM_TRANSFORM, position])
                image.copy_(self._transform(image, int(seed_sequence.generate_state(1)[0])))
        rows[:, 0] = torch.arange(len(rows))
        batch = transfer_tensors({"images": images, "labels": labels, "rows": rows}, self.device)
        self._device_images[: len(rows)].copy_(batch["images"])
        self._device_labels[: len(rows)].copy_(batch["labels"])
        return batch["rows"]


class HostDataLoader(StagingDataLoader):
    """Keeps all images in host memory, where a custom transform can process them."""

    def __init__(self, images: PixelArray, labels: IndexArray, plan: TrainingPlan, device: torch.device) -> None:
        self._host_images = images
        self.labels = labels
        super().__init__(len(labels), plan, device)

    def iter_chunks(self, image_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        yield torch.from_numpy(self._host_images[:image_count]), torch.from_numpy(self.labels[:image_count])

    def _fetch_images(self, indices: IndexArray, start: int) -> tuple[PixelArray, IndexArray]:
        return self._host_images[indices], self.labels[indices]


class CustomTransform:
    """Applies the transform that `augment.transform` references to one image at a time, on the host.

    The constructor dry-runs the transform on `example_pixels`, so an invalid one raises `InputError` before training.
    """

    def __init__(self, reference: str, example_pixels: Tensor) -> None:
        self._setting = f"augment.transform={reference}"
        images = example_pixels.mul(255).round().byte()
        with fork_rng():
            transform = call_factory(reference, {}, image_shape=tuple(images.shape[1:]))
            if not callable(transform):
                raise InputError(f"{self._setting} returned {type(transform).__name__}, not a callable transform")
            self._transform = transform
            self._validate_outputs(images)

    def __call__(self, image: Tensor, seed: int) -> Tensor:
        """Transform a uint8 `image` of shape (C, H, W) into another one, with the global generators set to `seed`."""
        result = self._apply_transform(image, seed)
        return result.clamp(0, 1).mul(255).round().byte() if result.is_floating_point() else result

    def _apply_transform(self, image: Tensor, seed: int) -> Tensor:
        seed_generators(_CPU, seed)
        try:
            result = self._transform(image.clone())
        except Exception as error:  # custom code can raise any exception
            raise InputError(
                f"{self._setting} failed on a uint8 tensor of shape {tuple(image.shape)}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not isinstance(result, Tensor) or not (result.is_floating_point() or result.dtype == torch.uint8):
            actual_type = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"{self._setting} returned {actual_type}; expected a uint8 tensor, or floats in [0, 1]")
        if result.shape != image.shape:
            raise InputError(
                f"{self._setting} changed the image shape from {tuple(image.shape)} to {tuple(result.shape)}. Preserve "
                "the shape, which the factory receives as `image_shape`, and set the network's input size with `resize`"
            )
        return result

    def _validate_outputs(self, images: Tensor) -> None:
        outputs, repeated_outputs = (
            [self._apply_transform(image, seed) for seed, image in enumerate(images)] for _ in range(2)
        )
        float_outputs = (output for output in outputs if output.is_floating_point())
        if not all(((output - 0.5).abs() < 0.5 + _PIXEL_RANGE_TOLERANCE).all() for output in float_outputs):
            raise InputError(
                f"{self._setting} returned floats outside [0, 1]. Remove Normalize: the model standardizes its input"
            )
        if not all(map(torch.equal, outputs, repeated_outputs)):
            raise InputError(
                f"{self._setting} returned different results for the same seed, so the run could not be reproduced or "
                "resumed. The transform must be stateless, and use only the global generators of torch, numpy.random "
                "and random"
            )
