"""Applies a recipe to a dataset, to derive the model, the run's length and its checkpoint and validation schedule."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import nn

from trainyard.errors import InputError
from trainyard.models.architectures.builder import build_model, resolve_network_options
from trainyard.models.architectures.model_zoo import get_pretrained_normalization
from trainyard.models.checkpoints.layout import RunIdentity
from trainyard.models.loading.external_files import reject_tensorflow_filename
from trainyard.models.spec import ModelSpec, Shape
from trainyard.models.state_dict import select_tensors
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.settings.recipe import PRETRAINED, Recipe
from trainyard.schemas.settings.registry import MODEL_ZOO_PREFIXES, is_custom_reference
from trainyard.training.optimization.optimizer_adapter import validate_optimizer_for_any_shape
from trainyard.training.optimization.parameter_groups import freeze_parameters, group_parameters

#: `stream=auto` streams larger datasets. Streaming changes the sample order, so the limit must not depend on the host.
MAX_RESIDENT_BYTES = 2 * 2**30
#: The maximum number of points of the training curve.
CURVE_POINT_COUNT = 500
#: `train_on=all` withholds up to this many validation images, from which evaluate fits the calibration.
CALIBRATION_IMAGE_COUNT = 500

_CIFAR_PIXEL_COUNT = 32 * 32
_MIN_STEPS_PER_EPOCH = 20
_MIN_SHARD_SIZE = 8
#: If a run has at most this many checkpoints, each of them is validated.
_MAX_ALWAYS_VALIDATED_CHECKPOINTS = 20


@dataclass(frozen=True)
class TrainingPlan:
    """A resolved `recipe` and the metadata of its dataset. `smooth_shrinking` antialiases when images are downsized."""

    recipe: Recipe
    data: PrepareResult
    smooth_shrinking: bool = True
    calibration_images: int = CALIBRATION_IMAGE_COUNT

    @classmethod
    def fit_to_dataset(
        cls, recipe: Recipe, data: PrepareResult, calibration_images: int = CALIBRATION_IMAGE_COUNT
    ) -> Self:
        """Create a plan, and reduce the batch size for `data` if `recipe.shrink_batch` is set.

        A batch size tuned for CIFAR gives too few steps on a small dataset, and exhausts memory with large images.
        """
        plan = cls(recipe, data, calibration_images=calibration_images)
        if not plan.image_count:
            raise InputError(
                "the data has no training images, because each one duplicates a held-out image: "
                "remove the source's held-out directories, so that prepare creates the splits"
            )
        if not recipe.shrink_batch:
            return plan
        memory_limit = recipe.batch_size * _CIFAR_PIXEL_COUNT // math.prod(plan.model_spec.input_shape[1:])
        step_limit = plan.image_count // _MIN_STEPS_PER_EPOCH
        max_batch_size = max(min(step_limit, memory_limit), _MIN_SHARD_SIZE * plan.shard_count)
        overrides = {"batch_size": min(max_batch_size, recipe.batch_size), "shrink_batch": False}
        return replace(plan, recipe=recipe.copy_with_overrides(overrides))

    @property
    def training_splits(self) -> tuple[str, ...]:
        return ("train", "validation") if self.recipe.train_on == "all" else ("train",)

    @cached_property
    def image_count(self) -> int:
        """The number of training images, which are the first rows of the concatenated `training_splits`.

        Rows are in a random order that is stable as a dataset grows, so the withheld last rows are a representative
        sample, on which no run with an earlier version of the dataset has trained.
        """
        added_count = self.data.splits["validation"] - self.calibration_images if self.recipe.train_on == "all" else 0
        return self.data.splits["train"] + max(added_count, 0)

    @cached_property
    def step_count(self) -> int:
        return self.recipe.compute_total_steps(self.image_count)

    @property
    def steps_per_curve_point(self) -> int:
        return math.ceil(self.step_count / CURVE_POINT_COUNT)

    @property
    def shard_count(self) -> int:
        return self.recipe.shards or 1

    @property
    def has_validation_split(self) -> bool:
        """Whether the run validates: validation images exist, and the recipe trains on none of them."""
        return "validation" not in self.training_splits and self.data.splits["validation"] > 0

    @cached_property
    def model_spec(self) -> ModelSpec:
        spec = _create_model_spec(self.recipe, self.data.image_shape, self.data.classes, self.data.mean, self.data.std)
        is_downsizing = spec.resize is not None and spec.resize < max(spec.cropped_shape[1:])
        return spec.model_copy(update={"smooth": is_downsizing and self.smooth_shrinking})

    @property
    def is_streaming(self) -> bool:
        is_large = self.image_count * math.prod(self.data.image_shape) > MAX_RESIDENT_BYTES
        return self.recipe.stream == "always" or (self.recipe.stream == "auto" and is_large)

    @cached_property
    def identity(self) -> RunIdentity:
        """The run's identity, without the fingerprints of custom code and initial weights."""
        return RunIdentity(
            recipe=self.recipe.model_dump(mode="json"),
            data=self.data.data_info,
            smooth_shrinking=self.smooth_shrinking,
            calibration_images=self.calibration_images,
        )

    def get_steps_until_sync(self, step: int) -> range:
        """Return the steps from the synchronization point `step` to the next one."""
        return range(step, min(step + self.recipe.strategy.steps_per_sync, self.step_count))

    def is_checkpoint_due(self, step: int) -> bool:
        """Return whether a checkpoint is scheduled at the synchronization point `step`."""
        return self._has_interval_elapsed(step, self._checkpoint_interval)

    def is_validation_due(self, step: int) -> bool:
        """Return whether a validation is scheduled at the synchronization point `step`."""
        if not self.has_validation_split:
            return False
        # Only a validated checkpoint can be selected as the best. With `keep`, the others are deleted, so every
        # checkpoint is validated regardless of the cost.
        validates_every_checkpoint = (
            self.recipe.keep is not None
            or self.step_count <= _MAX_ALWAYS_VALIDATED_CHECKPOINTS * self._checkpoint_interval
        )
        if validates_every_checkpoint and self.is_checkpoint_due(step):
            return True
        return self._has_interval_elapsed(step, self._validation_interval)

    @cached_property
    def _checkpoint_interval(self) -> int:
        return self.recipe.compute_interval_steps(self.recipe.checkpoint_every, self.image_count)

    @cached_property
    def _validation_interval(self) -> int:
        interval = self.recipe.compute_interval_steps(self.recipe.validate_every, self.image_count)
        if self.recipe.validate_every or interval < self._checkpoint_interval:
            return interval
        return interval - interval % self._checkpoint_interval  # aligns the default interval with the checkpoints

    def _has_interval_elapsed(self, step: int, interval: int) -> bool:
        """Return whether `step` is the last step, or the first synchronization point since a multiple of `interval`.

        The workers' states are identical only at synchronization points.
        """
        return step == self.step_count or step % interval < min(step, self.recipe.strategy.steps_per_sync)


def resolve_recipe(recipe: Recipe, default_shard_count: int) -> Recipe:
    """Fill in the network options, shard count and normalization. Raise `InputError` if no dataset could work."""
    name = recipe.model.name
    weights = recipe.init.weights
    is_model_zoo_network = name.startswith(MODEL_ZOO_PREFIXES)
    model_settings = {"name": name, **resolve_network_options(name, recipe.model.model_extra or {})}
    overrides: dict[str, object] = {"model": model_settings, "shards": recipe.shards or default_shard_count}
    if weights:
        reject_tensorflow_filename(weights)
    if weights == PRETRAINED and not is_model_zoo_network:
        raise InputError(
            f"init.weights={PRETRAINED} requires a timm or torchvision network, but model.name is {name}. "
            "To train from scratch, choose a recipe without initial weights, such as resnet32 or timm"
        )
    if weights == PRETRAINED or (weights and is_model_zoo_network and "." in name):
        mean, std = get_pretrained_normalization(name)
        if recipe.standardise == "channel" and not recipe.mean:
            overrides |= {"mean": mean, "std": std}
    recipe = recipe.copy_with_overrides(overrides)
    for rule in recipe.optimizer.custom_class_rules:
        validate_optimizer_for_any_shape(rule)
    has_patterns = recipe.freeze or recipe.optimizer.groups or recipe.init.restore != ("*",)
    if not is_custom_reference(name) and (has_patterns or recipe.optimizer.custom_class_rules):
        _validate_parameter_selection(recipe)
    return recipe


def build_placeholder_model(recipe: Recipe) -> nn.Module:
    """Build the recipe's model for placeholder data. A built-in network's tensor names do not depend on the data."""
    size = 224 if recipe.model.name.startswith(MODEL_ZOO_PREFIXES) else 32
    spec = _create_model_spec(recipe, (3, size, size), classes=["a", "b"], mean=[0.0], std=[1.0])
    with torch.random.fork_rng(devices=[]):
        return build_model(spec.model_copy(update={"crop": 1}))


def _validate_parameter_selection(recipe: Recipe) -> None:
    model = build_placeholder_model(recipe)
    select_tensors(model.state_dict(), recipe.init.restore, "init.restore")
    freeze_parameters(model, recipe)
    group_parameters(model, recipe.optimizer)


def _create_model_spec(
    recipe: Recipe, image_shape: Shape, classes: list[str], mean: list[float], std: list[float]
) -> ModelSpec:
    return ModelSpec(
        network=recipe.model.name,
        options=recipe.model.model_extra,
        image_shape=image_shape,
        classes=classes,
        standardise=recipe.standardise,
        mean=recipe.mean or tuple(mean),
        std=recipe.std or tuple(std),
        crop=recipe.crop,
        resize=recipe.resize,
    )
