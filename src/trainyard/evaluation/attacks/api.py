"""Runs a named attack on a model at one or more epsilons, and schedules which images are attacked at each."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.evaluation.attacks.auto import GradientCascade
from trainyard.evaluation.attacks.gradient_masking import MaskingIndicator, get_masking_status
from trainyard.evaluation.attacks.iterative_attack import IterativeAttack
from trainyard.evaluation.attacks.minimum_norm import search_minimum_norms
from trainyard.evaluation.attacks.runner import AttackRunner, create_initial_state
from trainyard.evaluation.attacks.state import AttackState
from trainyard.evaluation.attacks.target_model import TargetModel
from trainyard.evaluation.attacks.threat_model import Norm, ThreatModel, validate_images
from trainyard.runtime.device import autocast
from trainyard.runtime.device_transfer import to_float_pixels, transfer_tensor
from trainyard.runtime.rng import fork_rng, seed_generators
from trainyard.schemas.results.evaluation import MaskingStatus
from trainyard.schemas.settings.model_steps import DEFAULT_AUTO_STEPS
from trainyard.schemas.settings.recipe import AdversarySettings
from trainyard.schemas.settings.registry import ATTACKS

AttackFunction = Callable[[AttackRunner], object]

_VALIDATION_PGD_STEPS = 10
# An attack probably succeeds on an image whose linear estimate is below this fraction of epsilon.
_LIKELY_SUCCESS_FRACTION = 0.95


@dataclass(frozen=True)
class AttackOutput:
    """The result of an attack on N images. Only the first four tensors are on the device of the images."""

    #: bool[N]: the fp32 model classifies the clean image correctly.
    clean_correct: Tensor
    #: bool[epsilons, N]: the clean image is classified correctly, and no example was found. Non-increasing in epsilon.
    robust: Tensor
    #: float32[N, C, H, W]: the example at the smallest successful epsilon, or else the clean image.
    adversarial: Tensor
    #: int64[N]: the fp32 model's prediction for `adversarial`.
    predicted: Tensor
    #: float64[N]: an upper bound on the minimum norm of an adversarial perturbation, or infinity if none was found.
    minimum_norms: Tensor
    #: bool[N]: the minimum-norm search covered the image. Otherwise its bound is the smallest successful epsilon.
    minimum_norm_searched: Tensor
    #: float32[N]: the minimum norm for the linearized model. It is infinite for a misclassified clean image, and for
    #: all images if there was no minimum-norm search.
    linear_estimates: Tensor
    #: See `create_indicator_counts`.
    masking_indicator_counts: Tensor
    #: Each detected form of gradient masking, with its countermeasure.
    warnings: list[str]
    #: The number of images in passes through the model or any copy of it.
    forward_passes: int
    backward_passes: int

    @property
    def masking(self) -> MaskingStatus:
        return get_masking_status(self.masking_indicator_counts, self.warnings)


def attack_model(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    attack: str,
    norm: Norm,
    epsilons: Sequence[float],
    steps: int | None = None,
    seed: int = 0,
    precision: str = "auto",
    minimum_norm_mask: Tensor | None = None,
    on_progress: Callable[[float], None] | None = None,
    resume_state: AttackState | None = None,
    on_checkpoint: Callable[[Callable[[], AttackState]], None] | None = None,
) -> AttackOutput:
    """Attack `model` at each of `epsilons`. The model, the images and the global generators are left unchanged.

    Args:
        model: An fp32 classifier on the device of `images`.
        images: float32[N, C, H, W], in [0, 1].
        labels: The class index of each image.
        attack: A key of `ATTACKS`.
        norm: The norm that bounds a perturbation.
        epsilons: The perturbation bounds, in ascending order.
        steps: Overrides the attack's default number of iterations or queries.
        seed: The base seed of all random sampling.
        precision: The precision of the `fast` surrogate. Verification is always in fp32.
        minimum_norm_mask: bool[N] on the host. For these images, `auto` also searches for the minimum-norm
            perturbation, if the model has gradients.
        on_progress: Called with an estimate of the completed fraction.
        resume_state: A snapshot from a call with the same arguments. The attack continues to the same output.
        on_checkpoint: Called at each resumable point, with a function that returns a snapshot of the state.

    Raises:
        InputError: An argument or the model's output is invalid, or the attack needs gradients that the model lacks.
    """
    threat_models = [ThreatModel(norm, epsilon) for epsilon in epsilons]
    _validate_arguments(images, labels, attack, epsilons, steps, resume_state)
    nonzero_threat_models = [threat_model for threat_model in threat_models if threat_model.epsilon > 0]
    attack_function = _resolve_attack(attack, steps)

    def notify_callbacks(runner: AttackRunner, fraction: float) -> None:
        if on_checkpoint:
            on_checkpoint(runner.snapshot_state)
        if on_progress:
            on_progress(fraction)

    device = images.device
    linear_estimates = torch.full(labels.shape, torch.inf)
    with _use_attack_mode(model, device, seed), closing(TargetModel(model, images, precision)) as target_model:
        initial_state = resume_state or create_initial_state(target_model, images, labels.to("cpu", torch.int64))
        state = initial_state.copy_to(device)
        target_model.restore_pass_counts(state.pass_counts)
        runner = AttackRunner(target_model, state, images, threat_models, seed, notify_callbacks)
        if attack == "auto":
            auto_steps = steps or DEFAULT_AUTO_STEPS
            search_mask = None if runner.diagnosis.is_unrecoverable else minimum_norm_mask
            progress_fraction = 1 if search_mask is None else 0.7
            _attack_largest_epsilon_first(runner, attack_function, nonzero_threat_models, auto_steps, progress_fraction)
            if search_mask is not None:
                linear_estimates = _estimate_minimum_norms(runner)
                search_minimum_norms(runner, search_mask, auto_steps)
        else:
            _attack_epsilons_independently(runner, attack_function, nonzero_threat_models)
    if on_progress:
        on_progress(1.0)

    robust = state.minimum_norms > torch.tensor(epsilons, dtype=torch.float64)[:, None]
    forward_passes, backward_passes = target_model.pass_counts
    return AttackOutput(
        clean_correct=transfer_tensor(state.clean_correct, device),
        robust=transfer_tensor(robust, device),
        adversarial=state.adversarial,
        predicted=transfer_tensor(state.predicted, device),
        minimum_norms=state.minimum_norms,
        minimum_norm_searched=state.minimum_norm_searched,
        linear_estimates=linear_estimates,
        masking_indicator_counts=runner.masking_indicator_counts,
        warnings=runner.warnings,
        forward_passes=forward_passes,
        backward_passes=backward_passes,
    )


def compute_robust_accuracy(model: nn.Module, images: Tensor, labels: Tensor, adversary: AdversarySettings) -> float:
    """Return the accuracy under PGD-10: a cheap metric for selecting checkpoints, too weak to report as robustness."""
    output = attack_model(
        model,
        to_float_pixels(images),
        labels.to(images.device),
        attack="pgd",
        norm=adversary.norm,
        epsilons=[adversary.epsilon],
        steps=_VALIDATION_PGD_STEPS,
    )
    return int(output.robust.sum()) / len(labels)


def _validate_arguments(
    images: Tensor,
    labels: Tensor,
    attack: str,
    epsilons: Sequence[float],
    steps: int | None,
    resume_state: AttackState | None,
) -> None:
    validate_images(images)
    if labels.shape != images.shape[:1]:
        raise InputError(f"there are {len(images)} images, but labels has shape {list(labels.shape)}")
    if attack not in ATTACKS:
        raise InputError(f"unknown attack {attack!r}; choose from {', '.join(ATTACKS)}")
    if not epsilons or list(epsilons) != sorted(epsilons):
        raise InputError(f"epsilons must be one or more numbers in ascending order, got {list(epsilons)}")
    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}")
    if resume_state and resume_state.adversarial.shape != images.shape:
        raise InputError(
            f"resume_state is from an attack on images of shape {list(resume_state.adversarial.shape)}, "
            f"but images has shape {list(images.shape)}"
        )


def _resolve_attack(name: str, steps: int | None) -> AttackFunction:
    """Import `ATTACKS[name]`, which is an `IterativeAttack` subclass or a function `(runner, steps=default)`."""
    attack = pkgutil.resolve_name(ATTACKS[name])
    if isinstance(attack, type) and issubclass(attack, IterativeAttack):
        return lambda runner: runner.run(attack, steps or attack.default_steps)
    return attack if steps is None else partial(attack, steps=steps)


@contextmanager
def _use_attack_mode(model: nn.Module, device: torch.device, seed: int) -> Iterator[None]:
    """Put `model` in eval mode, seed the generators, and disable autograd and autocast. Restore everything on exit."""
    # If the model is already in eval mode, any layer in training mode is part of a defense and stays in that mode.
    training_layers = [layer for layer in model.modules() if layer.training] if model.training else []
    with fork_rng(None, device), torch.inference_mode(False), torch.no_grad(), autocast(device, torch.float32):
        seed_generators(device, seed)
        for layer in training_layers:
            layer.training = False  # an exported program raises an error in `eval()`
        try:
            yield
        finally:
            for layer in training_layers:
                layer.training = True


def _attack_epsilons_independently(
    runner: AttackRunner, attack_function: AttackFunction, threat_models: Sequence[ThreatModel]
) -> None:
    """Attack all images at each epsilon, so that a published attack gives the same results as in separate runs."""
    robust_mask = runner.clean_correct
    for index, threat_model in enumerate(threat_models):
        if not robust_mask.any():
            break
        with runner.open_stage(threat_model, runner.clean_correct, 1 / (len(threat_models) - index)):
            attack_function(runner)
            if runner.diagnosis.is_discontinuous:  # only `auto` has a countermeasure
                runner.record_masking_indicator(
                    MaskingIndicator.UNRELIABLE_GRADIENT, runner.robust_mask, runner.robust_mask
                )
        robust_mask = robust_mask & runner.robust_mask


def _attack_largest_epsilon_first(
    runner: AttackRunner,
    attack_function: AttackFunction,
    threat_models: Sequence[ThreatModel],
    steps: int,
    progress_fraction: float,
) -> None:
    """Attack in descending order of epsilon, and skip the images that were robust at a larger epsilon.

    Failed attacks dominate the cost, and this order runs at most one per image. After any warning about gradient
    masking, robustness at a larger epsilon is not trusted, and no image is skipped.
    """
    successful_epsilons = _run_screening_attacks(runner, threat_models[:-1], steps)
    robust_at_larger_epsilon = torch.zeros_like(runner.clean_correct)
    for index, threat_model in enumerate(reversed(threat_models)):
        image_mask = runner.clean_correct & (successful_epsilons > threat_model.epsilon)
        if not runner.warnings:
            image_mask &= ~robust_at_larger_epsilon
        if image_mask.any():
            with runner.open_stage(threat_model, image_mask, progress_fraction / (len(threat_models) - index)):
                attack_function(runner)
            robust_at_larger_epsilon |= runner.robust_mask


def _run_screening_attacks(runner: AttackRunner, threat_models: Sequence[ThreatModel], steps: int) -> Tensor:
    """Run a short attack wherever success is likely. Return each image's first successful epsilon, or infinity."""
    successful_epsilons = torch.full(runner.clean_correct.shape, torch.inf, dtype=torch.float64)
    if not threat_models or not runner.diagnosis.has_surrogate_gradient:
        return successful_epsilons
    estimates = _estimate_minimum_norms(runner)
    for threat_model in threat_models:
        image_mask = successful_epsilons.isinf() & (estimates < _LIKELY_SUCCESS_FRACTION * threat_model.epsilon)
        with runner.open_stage(threat_model, image_mask, 0.2 / len(threat_models), is_final=False):
            GradientCascade(runner, "fast", steps).run_untargeted_round()
        successful_epsilons[image_mask & ~runner.robust_mask] = threat_model.epsilon
    return successful_epsilons


def _estimate_minimum_norms(runner: AttackRunner) -> Tensor:
    """Return each image's smaller linear estimate for its top two targets, or infinity if it is misclassified."""
    estimates = torch.full(runner.clean_correct.shape, torch.inf)
    correct_indices = runner.clean_correct.nonzero()[:, 0]
    estimates[correct_indices] = runner.compute_linear_estimates(correct_indices, target_count=2).amin(1)
    return estimates
