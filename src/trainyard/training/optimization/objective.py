"""The training objective: a built-in or custom loss, with class balancing, image mixing and adversarial training."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainyard.errors import InputError
from trainyard.evaluation.attacks.threat_model import ThreatModel
from trainyard.evaluation.calibration import compute_logit_adjustment
from trainyard.models.custom_code import call_factory, import_callable
from trainyard.runtime.device_transfer import transfer_module, transfer_tensor
from trainyard.runtime.inference import ForwardFunction
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.settings.base import format_suggestion
from trainyard.schemas.settings.recipe import AdversarySettings, Recipe
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.training.data_loading.augmentations import ImageMixer
from trainyard.training.data_loading.loaders import DeviceDataLoader
from trainyard.training.plan import TrainingPlan

_DRY_RUN_IMAGE_COUNT = 4

#: Maps logits or pixels to a scalar loss.
_LossFunction = Callable[[Tensor], Tensor]


class Loss:
    """The recipe's loss function, with its class weights or logit adjustment."""

    def __init__(self, plan: TrainingPlan, data_loader: DeviceDataLoader) -> None:
        self._recipe = recipe = plan.recipe
        class_count = len(plan.data.classes)
        device = data_loader.device
        is_custom = is_custom_reference(recipe.loss)
        self.custom_function = _load_custom_loss(recipe.loss, class_count, device) if is_custom else None
        self._logit_adjustment = self._class_weights = None
        if recipe.balance == "scores":
            class_sizes = np.bincount(data_loader.labels, minlength=class_count)
            self._logit_adjustment = transfer_tensor(compute_logit_adjustment(class_sizes), device)
        if recipe.balance == "weights" or recipe.class_weights:
            class_sizes = np.bincount(data_loader.labels, minlength=class_count)
            self._class_weights = transfer_tensor(_compute_class_weights(plan, class_sizes), device)

    def __call__(self, logits: Tensor, labels: Tensor, progress: Tensor) -> Tensor:
        """Return the loss summed over the images, because the gradients of a mean would underflow in fp16.

        `progress` is the completed fraction of the run.
        """
        recipe = self._recipe
        if self._logit_adjustment is not None:
            logits = logits + self._logit_adjustment
        if self.custom_function:
            return self.custom_function(logits, labels).float() * len(labels)
        weights = None if self._class_weights is None else self._class_weights[labels]
        if recipe.loss == "spread":
            return compute_spread_loss(logits, labels, compute_spread_margin(progress, *recipe.margin), weights)
        reduction = "sum" if weights is None else "none"
        targets, smoothing = labels, recipe.label_smoothing
        if smoothing and self._logit_adjustment is not None:
            # Smooth toward the class prior. With adjusted logits, uniform smoothing would favor the rare classes.
            one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1)
            targets, smoothing = one_hot.lerp(self._logit_adjustment.softmax(0), smoothing), 0
        loss = functional.cross_entropy(logits, targets, reduction=reduction, label_smoothing=smoothing)
        return loss if weights is None else (loss * weights).sum()


class Objective:
    """Runs the forward passes of one shard, with the recipe's mixup, CutMix and adversary."""

    def __init__(self, recipe: Recipe, loss: Loss, device: torch.device) -> None:
        self._adversary = recipe.adversary
        self._loss = loss
        self._mixer = ImageMixer(recipe.augment, device) if recipe.augment.mixup or recipe.augment.cutmix else None

    def __call__(
        self, forward: ForwardFunction, pixels: Tensor, labels: Tensor, progress: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the number of correct predictions, without synchronizing with the device."""
        if self._mixer:
            pixels, original_fraction = self._mixer(pixels)
            partner_labels = labels.flip(0)

        def compute_loss(logits: Tensor) -> Tensor:
            loss = self._loss(logits, labels, progress)
            if self._mixer:
                return torch.lerp(self._loss(logits, partner_labels, progress), loss, original_fraction)
            return loss

        adversary = self._adversary
        if adversary and adversary.method == "trades":
            logits = forward(pixels)
            loss = _compute_trades_loss(forward, pixels, logits, compute_loss, adversary)
        else:
            if adversary:
                attack = _run_noisy_fgsm if adversary.method == "nfgsm" else _run_pgd
                pixels = attack(lambda perturbed: compute_loss(forward(perturbed)), pixels, adversary)
            logits = forward(pixels)
            loss = compute_loss(logits)
        dominant_labels = labels.where(original_fraction >= 0.5, partner_labels) if self._mixer else labels
        return loss, (logits.argmax(1) == dominant_labels).sum()


def compute_spread_loss(logits: Tensor, labels: Tensor, margin: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum the squared violations of `margin` between the true class and each other class (Hinton et al., 2018)."""
    violations = (margin - (logits.gather(1, labels[:, None]) - logits)).relu()
    squares = violations.scatter(1, labels[:, None], 0).square()
    return (squares if weights is None else squares * weights[:, None]).sum()


def compute_spread_margin(progress: Tensor, min_margin: float, max_margin: float) -> Tensor:
    """Return the margin at `progress`. Over 500,000 steps, this is the original's sigmoid(step / 50,000 - 4)."""
    return min_margin + (max_margin - min_margin) * torch.sigmoid(10 * progress - 4)


def _compute_class_weights(plan: TrainingPlan, class_sizes: np.ndarray) -> Tensor:
    """Return class weights whose mean over the sampled images is 1, which preserves the effective learning rate."""
    recipe = plan.recipe
    if unknown_class := min(recipe.class_weights.keys() - set(plan.data.classes), default=None):
        suggestion = format_suggestion(unknown_class, plan.data.classes)
        raise InputError(f"class_weights: there is no class {unknown_class!r}: {suggestion:.200}")
    weights = np.array([recipe.class_weights.get(name, 1.0) for name in plan.data.classes])
    if recipe.balance == "weights":
        weights /= class_sizes.clip(min=1)
    sampling_frequencies = class_sizes > 0 if recipe.balance == "sampling" else class_sizes
    return torch.from_numpy(weights / np.average(weights, weights=sampling_frequencies)).float()


def _load_custom_loss(reference: str, class_count: int, device: torch.device) -> Callable[..., Tensor]:
    """Import the loss and dry-run it, so that an invalid loss raises `InputError` before training starts."""
    imported = import_callable(reference)
    with fork_rng(device=device):
        loss = call_factory(reference, {}, num_classes=class_count) if inspect.isclass(imported) else imported
    if not callable(loss):
        raise InputError(f"loss={reference} must be a callable that takes logits and labels")
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise InputError(f"loss={reference} has parameters, which would not be trained: move them into the network")
        transfer_module(loss, device)
    logits = torch.linspace(0.1, 0.9, _DRY_RUN_IMAGE_COUNT * class_count, device=device)
    logits = logits.view(-1, class_count).requires_grad_()

    def evaluate_loss() -> Tensor:
        with fork_rng(device=device):
            return loss(logits.clone(), torch.arange(_DRY_RUN_IMAGE_COUNT, device=device) % class_count)

    try:
        first_result, second_result = evaluate_loss(), evaluate_loss()
    except Exception as error:  # custom code can raise any exception
        raise InputError(
            f"loss={reference} failed on logits of shape {tuple(logits.shape)} and integer class labels: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not isinstance(first_result, Tensor) or first_result.dim() or not first_result.requires_grad:
        raise InputError(f"loss={reference} must return the mean loss, as a differentiable scalar tensor")
    if not torch.allclose(first_result, second_result, equal_nan=True):
        raise InputError(
            f"loss={reference} returned different values for the same batch. "
            "The loss must be stateless, so that a run can be resumed"
        )
    return loss


def _compute_trades_loss(
    forward: ForwardFunction, pixels: Tensor, logits: Tensor, compute_loss: _LossFunction, adversary: AdversarySettings
) -> Tensor:
    """Add the KL divergence between clean and adversarial predictions to the clean loss.

    See Zhang et al., arXiv 1901.08573.
    """
    clean_log_probabilities = logits.log_softmax(1)

    def compute_divergence(perturbed: Tensor, target: Tensor) -> Tensor:
        return functional.kl_div(forward(perturbed).log_softmax(1), target, reduction="sum", log_target=True)

    adversarial = _run_pgd(
        lambda perturbed: compute_divergence(perturbed, clean_log_probabilities.detach()), pixels, adversary
    )
    return compute_loss(logits) + adversary.beta * compute_divergence(adversarial, clean_log_probabilities)


def _run_noisy_fgsm(compute_loss: _LossFunction, pixels: Tensor, adversary: AdversarySettings) -> Tensor:
    """Run N-FGSM, whose strong noise and lack of projection prevent catastrophic overfitting.

    See de Jorge et al., arXiv 2202.01181.
    """
    threat_model = ThreatModel(adversary.norm, adversary.epsilon)
    noisy = (pixels + 2 * threat_model.sample_perturbation(pixels)).clamp_(0, 1)
    direction = threat_model.compute_ascent_direction(_compute_input_gradient(compute_loss, noisy))
    return (noisy + adversary.epsilon * direction).clamp_(0, 1)


def _run_pgd(compute_loss: _LossFunction, pixels: Tensor, adversary: AdversarySettings) -> Tensor:
    threat_model = ThreatModel(adversary.norm, adversary.epsilon)
    step_size = adversary.epsilon * min(2.5 / adversary.steps, 1.25)  # enough to cross the epsilon ball from any start
    perturbed = threat_model.project(pixels + threat_model.sample_perturbation(pixels), pixels)
    for _ in range(adversary.steps):
        direction = threat_model.compute_ascent_direction(_compute_input_gradient(compute_loss, perturbed))
        perturbed = threat_model.project(perturbed + step_size * direction, pixels)
    return perturbed


def _compute_input_gradient(compute_loss: _LossFunction, pixels: Tensor) -> Tensor:
    pixels = pixels.detach().requires_grad_()
    return torch.autograd.grad(compute_loss(pixels), pixels)[0]
