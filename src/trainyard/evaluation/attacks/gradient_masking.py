"""Detects gradient masking, and selects the countermeasures that restore usable gradients."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.evaluation.attacks.iterative_attack import compute_input_gradient, is_zero_gradient
from trainyard.evaluation.attacks.surrogate import ModelTrace, Surrogate, SurrogateConfig
from trainyard.evaluation.attacks.threat_model import compute_l2_norm
from trainyard.models.architectures.adapters import use_torch_operators
from trainyard.runtime.cuda_graphs import HostStateSnapshot
from trainyard.runtime.out_of_memory import is_out_of_memory
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.results.evaluation import MaskingStatus

_STOCHASTIC_REPEAT_COUNT = 8
_EXTRA_DETERMINISM_CHECKS = 30
_RELATIVE_TOLERANCE = 1e-4  # smaller relative differences are floating-point error
_SATURATION_MARGIN = 50.0  # the logit margin at which the squared softmax gradient underflows in fp32
_FINITE_DIFFERENCE_STEP = 1e-3
_FINITE_DIFFERENCE_COUNT = 4
_DISCONTINUITY_THRESHOLD = 3.0  # a gradient that is merely uninformative has a relative error of sqrt(2)
_MAX_ERROR_RATIO = 0.8  # a gradient replaces another if it reduces the finite-difference error to this fraction
_NEGLIGIBLE_FRACTION = 0.01  # about the fraction of images whose outcome depends on the random seed


@dataclass
class MaskingDiagnosis:
    """The gradient masking that `diagnose_masking` detected, and the countermeasures that it selected."""

    surrogate_config: SurrogateConfig = field(default_factory=SurrogateConfig)
    #: The number of forward passes that are averaged per evaluation. It exceeds 1 for a stochastic model.
    repeat_count: int = 1
    #: The model's exact gradient is zero or missing, so a failed gradient attack is weak evidence.
    has_zero_gradient: bool = False
    #: No countermeasure restored that gradient.
    is_unrecoverable: bool = False
    #: False if autograd cannot differentiate the model at all, as with an opaque ONNX model.
    is_differentiable: bool = True
    #: The logits are discontinuous, so a short attack does not predict the result of a longer one.
    is_discontinuous: bool = False
    warnings: list[str] = field(default_factory=list)
    #: The passes that the diagnosis used, in images.
    forward_passes: int = 0
    backward_passes: int = 0

    @property
    def has_surrogate_gradient(self) -> bool:
        """Whether the surrogate can compute gradients at all."""
        return not self.surrogate_config.forward_only

    @property
    def has_reliable_gradient(self) -> bool:
        """Whether the gradient at a point predicts the logits in its neighborhood."""
        return not (self.has_zero_gradient or self.is_discontinuous) and self.repeat_count == 1


def diagnose_masking(model: nn.Module, sample: Tensor) -> MaskingDiagnosis:
    """Test `model` on the images in `sample` for the known forms of gradient masking.

    Raises:
        InputError: The model's output does not have the shape [images, classes] with at least two classes.
    """
    return _MaskingDetector(model, sample).run_checks()


class _MarginGradient(NamedTuple):
    """For each image: the two most likely classes, the margin between their logits, and the margin's gradient."""

    classes: Tensor
    margin: Tensor
    gradient: Tensor
    #: The fraction of the images that have a nonzero gradient.
    nonzero_fraction: float
    is_differentiable: bool

    @property
    def is_usable(self) -> bool:
        return self.nonzero_fraction > 0.5  # the runner detects individual images with a zero gradient


class _MaskingDetector:
    """Builds one `MaskingDiagnosis`. Each check runs with the countermeasures that earlier checks selected."""

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        self._model = model
        self._sample = sample
        self._diagnosis = MaskingDiagnosis()

    def run_checks(self) -> MaskingDiagnosis:
        initial_rng_states = HostStateSnapshot([])
        # All passes use one implementation, so that only randomness can make their outputs differ.
        with use_torch_operators():
            repeats = [self._compute_logits(self._sample, SurrogateConfig())]
            if repeats[0].ndim != 2 or len(repeats[0]) != len(self._sample) or repeats[0].shape[1] < 2:
                raise InputError(
                    f"the model must return one logit for each of two or more classes, "
                    f"but returned shape {list(repeats[0].shape)} for {len(self._sample)} images"
                )
            trace = Surrogate(self._model, SurrogateConfig()).trace_model(self._sample)
            self._diagnosis.forward_passes += len(self._sample)
            if HostStateSnapshot([]).find_change_since(initial_rng_states):
                # A random choice among a few options may well give the same result twice.
                for _ in range(_EXTRA_DETERMINISM_CHECKS):
                    repeats.append(self._compute_logits(self._sample, SurrogateConfig()))

        # Copy everything to the host at once, because each scalar comparison below would synchronize a GPU.
        host_outputs = torch.stack([trace.outputs.float(), *repeats, *trace.layer_outputs]).cpu()
        self._check_determinism(host_outputs[0], host_outputs[1 : 1 + len(repeats)])
        self._check_saturation(host_outputs[0], host_outputs[1 + len(repeats) :])
        self._check_gradient(trace)
        return self._diagnosis

    def _check_determinism(self, outputs: Tensor, repeated_outputs: Tensor) -> None:
        # `runtime.rng.is_stochastic` would give different results. It has a tenth of this tolerance, which suits a CPU
        # but leaves less allowance for nondeterministic GPU kernels, and it repeats 16 times instead of 31, so it
        # misses more models that are only occasionally random. It also stops at the first difference and restores the
        # generators, which would change the reported pass counts and the random numbers of the later checks, and it
        # synchronizes a GPU after every repeat.
        difference = (repeated_outputs - outputs).nan_to_num(0)
        if difference.abs().max() > _RELATIVE_TOLERANCE * outputs.nan_to_num(0, 0, 0).abs().max():
            self._diagnosis.repeat_count = _STOCHASTIC_REPEAT_COUNT
            self._diagnosis.warnings.append(
                f"The model's outputs are random. Every gradient and every verification is an average of "
                f"{_STOCHASTIC_REPEAT_COUNT} passes, and a saved example may not be misclassified in every pass."
            )

    def _check_saturation(self, outputs: Tensor, layer_outputs: Tensor) -> None:
        """Detect a saturating output function or very large logits, both of which make gradients vanish."""
        are_probabilities = bool(outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < _RELATIVE_TOLERANCE)
        symptom = "The model returns probabilities" if are_probabilities else "The model squashes its logits"
        logits = outputs
        # Several candidate layers may be the members of an ensemble, and no single member represents the model.
        is_single_layer = len(layer_outputs) > 0 and bool((layer_outputs == layer_outputs[0]).all())
        if is_single_layer and _is_squashed(layer_outputs[0], outputs):
            logits = layer_outputs[0]
            self._apply_countermeasure(
                SurrogateConfig(use_last_layer=True),
                f"{symptom}, which makes its gradients vanish. The attack used the logits of its last layer.",
            )
        elif are_probabilities:
            config = SurrogateConfig(apply_log=True)
            logits = self._compute_logits(self._sample, config)
            self._apply_countermeasure(
                config, f"{symptom}, which makes its gradients vanish. The attack used their logarithms."
            )
        median_margin = float(_compute_pair_margin(logits, logits.topk(2).indices).median())
        if _SATURATION_MARGIN < median_margin < torch.inf:
            self._apply_countermeasure(
                replace(self._diagnosis.surrogate_config, temperature=median_margin),
                "The logits are so large that the cross-entropy gradient is saturated. The attack scaled them down.",
            )

    def _check_gradient(self, trace: ModelTrace) -> None:
        """Detect zero, missing or incomplete gradients, and select the least invasive countermeasure."""
        baseline = self._compute_margin_gradient(self._diagnosis.surrogate_config)
        if not baseline.is_differentiable:
            config = replace(self._diagnosis.surrogate_config, copy_saved_tensors=True)
            if (exact := self._compute_margin_gradient(config)).is_differentiable:
                self._diagnosis.surrogate_config, baseline = config, exact  # not masking, so there is no warning
        if trace.has_stop_gradient:
            baseline = self._check_stop_gradient(baseline)
        if baseline.is_usable:
            if self._diagnosis.repeat_count == 1 and (
                self._is_discontinuous(baseline) or (trace.has_rounding and self._has_rounded_branch(baseline))
            ):
                self._diagnosis.is_discontinuous = True
                self._diagnosis.warnings.append(
                    "The model's logits have discontinuities that its gradients do not show."
                )
            return
        self._diagnosis.has_zero_gradient = True
        symptom = "The model's gradients are zero or missing"
        config = self._diagnosis.surrogate_config
        for bypass, remedy in (
            (False, "The attack used a straight-through estimator for its rounding"),
            (True, "The attack's gradients bypassed its preprocessing"),
        ):
            for ignore_stop_gradient in (False, True) if trace.has_stop_gradient else (False,):
                candidate = replace(
                    config,
                    ignore_stop_gradient=ignore_stop_gradient,
                    straight_through=True,
                    bypass_preprocessing=bypass,
                )
                if self._compute_margin_gradient(candidate).nonzero_fraction > baseline.nonzero_fraction:
                    self._apply_countermeasure(candidate, f"{symptom}. {remedy}.")
                    return
        self._diagnosis.is_unrecoverable = True
        self._diagnosis.is_differentiable = baseline.is_differentiable
        self._apply_countermeasure(
            replace(config, forward_only=baseline.nonzero_fraction == 0), f"{symptom}, and could not be restored."
        )

    def _check_stop_gradient(self, baseline: _MarginGradient) -> _MarginGradient:
        """Ignore `detach` and `no_grad` if that improves on `baseline`, and return the selected gradient.

        It does not if the model uses them for its own straight-through estimator.
        """
        config = replace(self._diagnosis.surrogate_config, ignore_stop_gradient=True)
        exact = self._compute_margin_gradient(config)
        if not exact.is_usable:
            return baseline
        if baseline.is_usable:
            errors = []
            for gradient in (exact, baseline):
                with fork_rng(None, self._sample.device):  # both get the same perturbations
                    errors.append(self._compute_linearization_errors(gradient).norm())
            if not errors[0] < _MAX_ERROR_RATIO * errors[1]:
                return baseline
        self._apply_countermeasure(
            config, "The model stops its gradients with detach or no_grad. The attack differentiated through them."
        )
        return exact

    def _is_discontinuous(self, baseline: _MarginGradient) -> bool:
        """Return whether finite differences contradict the gradient's prediction.

        For a continuous model, however non-smooth, the error is no larger than the order of the predicted change.
        """
        gradient_norms = compute_l2_norm(baseline.gradient).flatten()
        expected_change = _FINITE_DIFFERENCE_STEP * gradient_norms.maximum(gradient_norms.median())
        relative_errors = self._compute_linearization_errors(baseline) / expected_change
        return bool(relative_errors.square().mean().sqrt() > _DISCONTINUITY_THRESHOLD)

    def _has_rounded_branch(self, baseline: _MarginGradient) -> bool:
        """Return whether rounding removes a part of the gradient, as it does in one branch of a residual block."""
        estimate = self._compute_margin_gradient(replace(self._diagnosis.surrogate_config, straight_through=True))
        tolerance = _RELATIVE_TOLERANCE * baseline.gradient.norm()
        return estimate.is_usable and bool((estimate.gradient - baseline.gradient).norm() > tolerance)

    def _compute_linearization_errors(self, baseline: _MarginGradient) -> Tensor:
        """Return the margin's actual change minus its predicted change, as [random perturbations, images]."""
        errors = []
        for _ in range(_FINITE_DIFFERENCE_COUNT):
            perturbed = (self._sample + _FINITE_DIFFERENCE_STEP * torch.randn_like(self._sample).sign()).clamp(0, 1)
            logits = self._compute_logits(perturbed, self._diagnosis.surrogate_config)
            actual_change = _compute_pair_margin(logits, baseline.classes) - baseline.margin
            errors.append(actual_change - (baseline.gradient * (perturbed - self._sample)).sum((1, 2, 3)))
        return torch.stack(errors)

    def _apply_countermeasure(self, config: SurrogateConfig, warning: str) -> None:
        self._diagnosis.surrogate_config = config
        self._diagnosis.warnings.append(warning)

    def _compute_logits(self, pixels: Tensor, config: SurrogateConfig) -> Tensor:
        self._diagnosis.forward_passes += len(pixels)
        return Surrogate(self._model, config)(pixels)

    @torch.enable_grad()
    def _compute_margin_gradient(self, config: SurrogateConfig) -> _MarginGradient:
        pixels = self._sample.detach().requires_grad_()
        try:
            logits = self._compute_logits(pixels, config)
            classes = logits.topk(2).indices
            margin = _compute_pair_margin(logits, classes)
            if margin.requires_grad:
                self._diagnosis.backward_passes += len(pixels)
            gradient = compute_input_gradient(margin, pixels)
        except RuntimeError as error:  # such as a conversion to NumPy, or an operation without a derivative
            if is_out_of_memory(error):
                raise
            empty = torch.empty(0)
            return _MarginGradient(empty, empty, empty, nonzero_fraction=0, is_differentiable=False)
        nonzero_fraction = 1 - float(is_zero_gradient(gradient).float().mean())
        return _MarginGradient(classes, margin.detach(), gradient, nonzero_fraction, margin.requires_grad)


def _compute_pair_margin(logits: Tensor, class_pairs: Tensor) -> Tensor:
    """Return the logit of the first class minus the logit of the second class, for `class_pairs` [N, 2]."""
    first, second = logits.gather(1, class_pairs).unbind(1)
    return first - second


def _is_squashed(logits: Tensor, outputs: Tensor) -> bool:
    """Return whether `outputs` is a monotonic but nonlinear function of `logits`, with the same predictions."""
    per_image_increments = outputs.gather(1, logits.argsort(1)).diff()
    global_increments = outputs.flatten()[logits.flatten().argsort()].diff()
    # Monotonicity within each of a few images is weak evidence, so it counts only if some outputs have saturated.
    has_saturated = (per_image_increments == 0).any() or (outputs == 0).any()
    if not (global_increments.min() >= 0 or (per_image_increments.min() >= 0 and has_saturated)):
        return False
    logits, outputs = (values - values.mean(1, keepdim=True) for values in (logits, outputs))
    return bool((logits / logits.norm() - outputs / outputs.norm()).norm() > 100 * _RELATIVE_TOLERANCE)


class MaskingIndicator(IntEnum):
    """Evidence that images are reported as robust only because of masking. The values index stored counts."""

    #: An image is robust, and the attack had no reliable gradient for the model.
    UNRELIABLE_GRADIENT = 0
    #: An image is robust, and the attack encountered a zero gradient for that image.
    ZERO_GRADIENT = 1
    #: The Square attack succeeded on an image after the surrogate's gradient had failed.
    GRADIENT_FREE_SUCCESS = 2


def create_indicator_counts() -> Tensor:
    """Return zeros with one row per `MaskingIndicator`: the affected and the eligible image count.

    The counts of several attacks can be summed.
    """
    return torch.zeros(len(MaskingIndicator), 2, dtype=torch.int64)


def get_masking_status(indicator_counts: Tensor, warnings: list[str]) -> MaskingStatus:
    """Return `unresolved` if an indicator is not negligible, and otherwise `overcome` if there are `warnings`."""
    affected_counts, eligible_counts = indicator_counts.unbind(1)
    if (affected_counts > _NEGLIGIBLE_FRACTION * eligible_counts).any():
        return "unresolved"
    return "overcome" if warnings else "none"
