"""Initializes a model from pretrained weights, and optionally fits its head with a linear probe."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from trainyard.errors import InputError
from trainyard.evaluation.calibration import compute_logit_adjustment
from trainyard.models.architectures.builder import build_model, infer_class_count
from trainyard.models.architectures.model_zoo import download_pretrained_weights
from trainyard.models.checkpoints.serialization import Checkpoint, CheckpointMetadata
from trainyard.models.loading.external_files import align_tensor_names
from trainyard.models.loading.loader import generate_class_names, read_checkpoint_or_state_dict
from trainyard.models.spec import ModelSpec
from trainyard.models.state_dict import NETWORK_PREFIX, get_state_tensors, select_tensors
from trainyard.runtime.device import autocast, resolve_compute_dtype
from trainyard.runtime.device_transfer import to_float_pixels
from trainyard.runtime.progress import track_progress
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.settings.recipe import PRETRAINED, InitSettings, Recipe
from trainyard.storage import parse_storage_path
from trainyard.training.data_loading.loaders import DeviceDataLoader
from trainyard.training.plan import TrainingPlan

log = logging.getLogger(__name__)

MAX_LINEAR_PROBE_IMAGES = 10_000
_PROBE_BATCH_SIZES = {"cpu": 16, "cuda": 128}
_PROBE_L2_PENALTY = 0.01  # relative to the summed loss, for features with unit norm
_LBFGS_ITERATIONS = 100
_IGNORED_TENSOR_PATTERN = re.compile(r"\.aux|num_batches_tracked$", re.IGNORECASE)  # auxiliary heads and counters


@dataclass(frozen=True)
class InitialWeights:
    """The tensors that `init.weights` references. `metadata` is None unless trainyard wrote them."""

    tensors: dict[str, Tensor]
    digest: str
    metadata: CheckpointMetadata | None = None


def read_initial_weights(spec: ModelSpec, recipe: Recipe) -> InitialWeights | None:
    """Read or download the recipe's `init.weights`. Return None if the recipe has none."""
    settings = recipe.init
    if not settings.weights:
        return None
    source = (
        download_pretrained_weights(spec.network, spec.input_shape)
        if settings.weights == PRETRAINED
        else read_checkpoint_or_state_dict(parse_storage_path(settings.weights), settings.step)
    )
    if isinstance(source, Checkpoint):
        return InitialWeights(source.model_tensors, source.digest, source.metadata)
    return InitialWeights(source, Checkpoint(CheckpointMetadata(model=spec), source).digest)


def restore_initial_weights(model: nn.Module, weights: InitialWeights, spec: ModelSpec, recipe: Recipe) -> None:
    """Copy the tensors that `init.restore` selects from `weights` into `model`, except a head for different classes.

    Raises `InputError` if any other selected tensor is missing, unexpected, or has a different shape.
    """
    settings = recipe.init
    model_tensors = get_state_tensors(model)
    matches = select_tensors(model_tensors, settings.restore, "init.restore")
    source_tensors = _map_to_model_names(weights, model)
    source_classes = weights.metadata.model.classes if weights.metadata and weights.metadata.data else None

    def find_incompatible(names: Iterable[str]) -> list[str]:
        return sorted(
            name
            for name in names
            if name not in source_tensors or source_tensors[name].shape != model_tensors[name].shape
        )

    selected_names = {
        name
        for name in matches
        if name.startswith(NETWORK_PREFIX) and (name in source_tensors or not name.endswith("num_batches_tracked"))
    }
    has_different_classes = source_classes not in (None, spec.classes)
    head_names: set[str] = set()
    if has_different_classes or find_incompatible(selected_names):
        head_names = _find_head_tensor_names(model_tensors, spec)
        if selected_names & head_names and (has_different_classes or find_incompatible(head_names)):
            log.info("initializing a new head for %d classes: %s", len(spec.classes), ", ".join(sorted(head_names)))
            selected_names -= head_names
    if incompatible := find_incompatible(selected_names):
        raise InputError(
            f"{len(incompatible)} of the network's tensors are missing from init.weights={settings.weights} or have a "
            f"different shape: {', '.join(incompatible[:3])}. To initialize them randomly, exclude them, as in "
            f"init.restore='!{incompatible[0].removeprefix(NETWORK_PREFIX)}'"
        )
    if settings.weights != PRETRAINED:
        is_head_missing = not head_names <= source_tensors.keys()
        _reject_unexpected_tensors(model, source_tensors, settings, is_head_missing=is_head_missing)
    if not recipe.mean:  # the weights expect the normalization statistics with which they were trained
        preprocessing_names = {name for name in model_tensors if not name.startswith(NETWORK_PREFIX)}
        selected_names |= preprocessing_names.difference(find_incompatible(preprocessing_names))
    for name in selected_names:
        model_tensors[name].copy_(source_tensors[name])
    log.info(
        "restored %d of %d tensors from init.weights=%s", len(selected_names), len(model_tensors), settings.weights
    )


def _map_to_model_names(weights: InitialWeights, model: nn.Module) -> dict[str, Tensor]:
    if weights.metadata:
        return weights.tensors
    try:
        tensors = align_tensor_names(weights.tensors, get_state_tensors(model.get_submodule("network")))
    except InputError:
        raise InputError(
            "init.weights contains several networks, or layers outside the network: "
            "save only the state_dict() of the network to fine-tune"
        ) from None
    return {NETWORK_PREFIX + name: tensor for name, tensor in tensors.items()}


def _reject_unexpected_tensors(
    model: nn.Module, source_tensors: dict[str, Tensor], settings: InitSettings, *, is_head_missing: bool
) -> None:
    """Raise `InputError` if `init.restore` selects source tensors that `model` lacks, apart from a renamed head.

    The weights of a deeper network contain every tensor name of a shallower one, but are incompatible with it.
    """
    model_names = {*get_state_tensors(model), *(name for name, _ in model.named_buffers())}
    unexpected_names = sorted(
        name
        for name in select_tensors({*model_names, *source_tensors}, settings.restore, "init.restore") - model_names
        if name.startswith(NETWORK_PREFIX) and not _IGNORED_TENSOR_PATTERN.search(name)
    )
    is_renamed_head = is_head_missing and len({name.rpartition(".")[0] for name in unexpected_names}) == 1
    if unexpected_names and not is_renamed_head:
        raise InputError(
            f"init.weights={settings.weights} belongs to a different network: {len(unexpected_names)} of its tensors "
            f"do not exist in this network ({', '.join(unexpected_names[:3])}). Set model.name to the matching "
            "network, or select the tensors to restore with init.restore"
        )


def _find_head_tensor_names(model_tensors: dict[str, Tensor], spec: ModelSpec) -> set[str]:
    """Return the names of the tensors whose shape changes when the model is built with one more class."""
    with fork_rng():
        variant = build_model(spec.model_copy(update={"classes": generate_class_names(len(spec.classes) + 1)}))
        if any(is_lazy(parameter) for parameter in variant.parameters()):
            infer_class_count(variant, spec.image_shape)
    variant_shapes = {name: tensor.shape for name, tensor in get_state_tensors(variant).items()}
    return {name for name, tensor in model_tensors.items() if variant_shapes.get(name) != tensor.shape}


def fit_linear_probe(model: nn.Module, data_loader: DeviceDataLoader, plan: TrainingPlan) -> None:
    """Fit the last layer of `model`, which is in evaluation mode on the loader's device, to its input features.

    A linear probe needs one forward pass over the images, and reaches most of the accuracy of full fine-tuning.
    Training then starts with small gradients, which preserve the pretrained features (Kumar et al., arXiv 2202.10054).
    """
    head = _find_output_layer(model, data_loader.get_first_pixels(2).to(data_loader.device))
    if not head:
        log.info("skipping the linear probe, because the network does not end in a single linear layer")
        return
    features, labels = _extract_features(model, head, data_loader, plan)
    weight, bias = fit_logistic_regression(
        features, labels, len(plan.data.classes), balance_classes=plan.recipe.has_class_balancing
    )
    with torch.no_grad():
        head.weight.copy_(weight)
        head.bias.copy_(bias)


@torch.no_grad()
def _find_output_layer(model: nn.Module, pixels: Tensor) -> nn.Linear | None:
    """Return the linear layer whose output equals the logits, if one exists."""
    outputs: dict[nn.Linear, Tensor] = {}
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer.bias is not None]
    hooks = [
        layer.register_forward_hook(lambda module, _, output: outputs.update({module: output})) for layer in layers
    ]
    with fork_rng(device=pixels.device):
        logits = model(pixels)
    for hook in hooks:
        hook.remove()
    return next((layer for layer, output in outputs.items() if torch.equal(output, logits)), None)


@torch.no_grad()
def _extract_features(
    model: nn.Module, head: nn.Linear, data_loader: DeviceDataLoader, plan: TrainingPlan
) -> tuple[Tensor, Tensor]:
    """Return the inputs of `head` for the first training images, and those images' labels."""
    device = data_loader.device
    image_count = min(plan.image_count, MAX_LINEAR_PROBE_IMAGES)
    features: list[Tensor] = []
    label_chunks: list[Tensor] = []
    with (
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].to(torch.float32, copy=True))),
        autocast(device, resolve_compute_dtype(device, plan.recipe.precision)),
        fork_rng(device=device),
        track_progress("linear probe") as report_progress,
    ):
        for images, labels in data_loader.iter_chunks(image_count):
            label_chunks.append(labels)
            for batch in images.tensor_split(max(len(images) // _PROBE_BATCH_SIZES[device.type], 1)):
                model(to_float_pixels(batch.to(device)))
                processed_count = sum(map(len, features))
                report_progress(processed_count / image_count, f"{processed_count:,} images")
    return torch.cat(features), torch.cat(label_chunks).to(device)


def fit_logistic_regression(
    features: Tensor, labels: Tensor, class_count: int, *, balance_classes: bool
) -> tuple[Tensor, Tensor]:
    """Fit an L2-regularized linear classifier to `features` of shape (N, D), and return its weight and bias."""
    mean = features.mean(0)
    rms_norm = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-12)
    inputs = functional.pad((features - mean) / rms_norm, (0, 1), value=1)  # the appended column provides the bias
    class_sizes = labels.cpu().bincount(minlength=class_count).numpy()
    logit_adjustment = compute_logit_adjustment(class_sizes).to(features.device) if balance_classes else 0
    coefficients = inputs.new_zeros(class_count, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [coefficients], max_iter=_LBFGS_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss_sum = functional.cross_entropy(inputs @ coefficients.T + logit_adjustment, labels, reduction="sum")
        loss = (loss_sum + _PROBE_L2_PENALTY / 2 * coefficients.square().sum()) / len(labels)
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    weight = coefficients.detach()[:, :-1] / rms_norm
    return weight, coefficients.detach()[:, -1] - weight @ mean
