"""Builds the data loader and the trainer for a training plan."""

import math

import torch

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.data.source import IndexArray, PixelArray
from trainyard.models.architectures.builder import validate_model_shapes
from trainyard.runtime.device_transfer import transfer_module
from trainyard.runtime.rng import seed_generators
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.training.data_loading.loaders import DeviceDataLoader, HostDataLoader
from trainyard.training.data_loading.streaming import StreamingDataLoader
from trainyard.training.finetuning import InitialWeights, fit_linear_probe, restore_initial_weights
from trainyard.training.flat_tensors import materialize_custom_buffers
from trainyard.training.memory import build_model_for_training
from trainyard.training.optimization.objective import Loss
from trainyard.training.plan import TrainingPlan
from trainyard.training.trainer import Trainer

#: The number of pixel values passed to a network's `fit_to` method, for data-dependent initialization.
_INITIALIZATION_VALUE_COUNT = 2**22
_DRY_RUN_IMAGE_COUNT = 32


def create_data_loader(plan: TrainingPlan, dataset: PreparedDataset, device: torch.device) -> DeviceDataLoader:
    """Create a loader that streams the training splits of `dataset`, or one that holds them in memory."""
    if plan.is_streaming:
        return StreamingDataLoader(dataset, plan, device)
    images, labels = dataset.load_splits(*plan.training_splits)
    return create_in_memory_loader(images[: plan.image_count], labels[: plan.image_count], plan, device)


def create_in_memory_loader(
    images: PixelArray, labels: IndexArray, plan: TrainingPlan, device: torch.device
) -> DeviceDataLoader:
    """Create a loader that holds the data on `device`, or on the host if the recipe has a custom transform."""
    if plan.recipe.augment.transform:
        return HostDataLoader(images, labels, plan, device)
    return DeviceDataLoader(torch.from_numpy(images).to(device), torch.from_numpy(labels).to(device), plan.recipe)


def build_trainer(
    plan: TrainingPlan, data_loader: DeviceDataLoader, initial_weights: InitialWeights | None = None
) -> Trainer:
    """Build and initialize the model of `plan`, and return a trainer on the device of `data_loader`."""
    recipe = plan.recipe
    device = data_loader.device
    if recipe.threads:
        torch.set_num_threads(recipe.threads)
    loss = Loss(plan, data_loader)  # first, so that an invalid loss fails before the slow linear probe
    seed_generators(device, recipe.seed)
    model = build_model_for_training(plan, device)
    validate_model_shapes(model, plan.data.image_shape, len(plan.data.classes))
    if fit_to := getattr(model.network, "fit_to", None):
        image_count = _INITIALIZATION_VALUE_COUNT // math.prod(plan.data.image_shape) + 1
        preprocessing = model[:-1]
        fit_to(preprocessing(data_loader.get_first_pixels(image_count)))
    if is_custom_reference(recipe.model.name):
        materialize_custom_buffers(model, data_loader.get_first_pixels(_DRY_RUN_IMAGE_COUNT))
    if initial_weights:
        restore_initial_weights(model, initial_weights, plan.model_spec, recipe)
        if recipe.init.head == "probe":
            fit_linear_probe(transfer_module(model, device).eval(), data_loader, plan)
            model.cpu()
    return Trainer(plan, model, data_loader, loss)
