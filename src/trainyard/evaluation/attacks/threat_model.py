"""Defines the set of allowed perturbations, and the verifier that enforces it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from trainyard.errors import InputError
from trainyard.evaluation.attacks.state import AttackState
from trainyard.runtime.device_transfer import transfer_tensor

Norm = Literal["linf", "l2"]

_IMAGE_DIMS = (1, 2, 3)
_MIN_DIVISOR = torch.finfo(torch.float32).tiny
# A margin below this fraction of the largest absolute logit can change sign with the composition of the batch.
_RELATIVE_MARGIN_TOLERANCE = 1e-5


@dataclass(frozen=True)
class ThreatModel:
    """The images in [0, 1] within `epsilon` of a clean image. Methods take NCHW tensors, and never synchronize."""

    norm: Norm
    epsilon: float

    def __post_init__(self) -> None:
        if self.norm not in get_args(Norm):
            raise InputError(f"norm must be linf or l2, got {self.norm!r}")
        if not 0 <= self.epsilon < math.inf:
            raise InputError(f"epsilon must be finite and non-negative, got {self.epsilon}")
        if self.norm == "linf" and self.epsilon > 1:
            raise InputError(
                f"epsilon={self.epsilon:g} with norm=linf allows any image, because pixels are in [0, 1]; "
                f"did you mean {self.epsilon:g}/255?"
            )

    def project(self, adversarial: Tensor, clean: Tensor) -> Tensor:
        """Project `adversarial` onto the epsilon ball around `clean`, and clamp the result to [0, 1]."""
        perturbation = adversarial - clean
        if self.norm == "linf":
            perturbation = perturbation.clamp_(-self.epsilon, self.epsilon)
        else:
            scale = self.epsilon / compute_l2_norm(perturbation).clamp_min(_MIN_DIVISOR)
            perturbation = perturbation * scale.clamp_max(1)
        return perturbation.add_(clean).clamp_(0, 1)

    def compute_norm(self, perturbation: Tensor) -> Tensor:
        """Return the norm of each image's perturbation, with shape [N]."""
        return torch.linalg.vector_norm(perturbation, math.inf if self.norm == "linf" else 2, dim=_IMAGE_DIMS)

    def compute_dual_norm(self, gradient: Tensor) -> Tensor:
        """Return the largest increase per unit of epsilon of a linear function with `gradient`, with shape [N]."""
        return (gradient * self.compute_ascent_direction(gradient)).sum(_IMAGE_DIMS)

    def sample_perturbation(self, clean: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Sample one perturbation for each image in `clean`, uniformly from the epsilon ball."""
        if self.norm == "linf":
            return torch.empty_like(clean).uniform_(-self.epsilon, self.epsilon, generator=generator)
        direction = normalize_l2(torch.empty_like(clean).normal_(generator=generator))
        volume_fraction = clean.new_empty(len(clean), 1, 1, 1).uniform_(generator=generator)
        return direction * (self.epsilon * volume_fraction ** (1 / math.prod(clean.shape[1:])))

    def compute_ascent_direction(self, gradient: Tensor) -> Tensor:
        """Return the unit-norm direction of steepest ascent, or zero where `gradient` is zero."""
        if self.norm == "linf":
            return gradient.sign()
        # Rescale first, because the squares of a very small gradient underflow.
        return normalize_l2(gradient / gradient.abs().amax(_IMAGE_DIMS, keepdim=True).clamp_min(_MIN_DIVISOR))


class ExampleVerifier:
    """Enforces the threat model on candidates, and confirms each one on the unmodified fp32 model.

    No other code records an adversarial example in `state`, so a faulty attack or an inexact surrogate can miss an
    example but cannot report an invalid one.

    Args:
        compute_reference_logits: Returns the logits of the unmodified fp32 model, on the host.
        images: The clean images, on the device.
        labels: The labels, on the host.
        epsilons: All epsilons of the attack, in ascending order.
        state: Receives the verified examples.
    """

    def __init__(
        self,
        compute_reference_logits: Callable[[Tensor], Tensor],
        images: Tensor,
        labels: Tensor,
        epsilons: Sequence[float],
        state: AttackState,
    ) -> None:
        self._compute_reference_logits = compute_reference_logits
        self._images = images
        self._labels = labels
        self._epsilons = torch.tensor(epsilons, dtype=torch.float64)
        self._state = state

    def verify_at_epsilon(self, threat_model: ThreatModel, image_indices: Tensor, candidates: Tensor) -> Tensor:
        """Project `candidates` into `threat_model`, and return a host mask of the misclassified ones."""
        candidates = threat_model.project(candidates, self._images[self._to_device(image_indices)])
        norm_bounds = torch.full(image_indices.shape, threat_model.epsilon, dtype=torch.float64)
        return self._verify(image_indices, candidates, norm_bounds)

    def verify_at_measured_norm(self, threat_model: ThreatModel, image_indices: Tensor, candidates: Tensor) -> Tensor:
        """Clamp `candidates` to [0, 1], and return a host mask of the misclassified ones.

        `threat_model.epsilon` is ignored: an example counts at every epsilon that is at least its perturbation's norm.
        """
        candidates = candidates.clamp(0, 1)
        norms = threat_model.compute_norm(candidates - self._images[self._to_device(image_indices)])
        return self._verify(image_indices, candidates, norms.cpu().double())

    def _verify(self, image_indices: Tensor, candidates: Tensor, norm_bounds: Tensor) -> Tensor:
        logits = self._compute_reference_logits(candidates)
        labels = self._labels[image_indices]
        predicted = logits.argmax(1)
        margins = logits.amax(1) - logits.gather(1, labels[:, None])[:, 0]
        tolerances = _RELATIVE_MARGIN_TOLERANCE * logits.nan_to_num(0, 0, 0).abs().amax(1)
        is_near_tie = (margins > 0) & (margins < tolerances)
        is_misclassified = (predicted != labels) & ~is_near_tie

        rows = is_misclassified.nonzero()[:, 0]
        # Keep only the first row of each image, because assignment to a repeated index is nondeterministic.
        rows = rows[~(image_indices[rows, None] == image_indices[rows]).tril(-1).any(1)]
        state = self._state
        previous_norms = state.minimum_norms[image_indices[rows]]
        # An example replaces the stored one only if it is valid at a smaller one of the attack's epsilons.
        improved_rows = rows[
            torch.searchsorted(self._epsilons, norm_bounds[rows]) < torch.searchsorted(self._epsilons, previous_norms)
        ]
        state.adversarial[self._to_device(image_indices[improved_rows])] = candidates[self._to_device(improved_rows)]
        state.predicted[image_indices[improved_rows]] = predicted[improved_rows]
        state.minimum_norms[image_indices[rows]] = previous_norms.minimum(norm_bounds[rows])
        return is_misclassified

    def _to_device(self, indices: Tensor) -> Tensor:
        return transfer_tensor(indices, self._images.device)


def validate_images(images: Tensor) -> None:
    """Raise `InputError` unless `images` is a non-empty float32 NCHW tensor in [0, 1], the scale of epsilon."""
    if images.ndim != 4 or images.dtype != torch.float32 or not images.numel():
        raise InputError(f"images must be a non-empty float32 NCHW tensor, got {images.dtype} {list(images.shape)}")
    minimum, maximum = torch.stack(images.aminmax()).tolist()
    if not 0 <= minimum <= maximum <= 1:
        raise InputError(
            f"pixel values must be in [0, 1], got [{minimum:g}, {maximum:g}]; move normalization into the model"
        )


def compute_l2_norm(images: Tensor, dims: tuple[int, ...] = _IMAGE_DIMS) -> Tensor:
    """Return the L2 norm over `dims`, in a shape that broadcasts against `images`."""
    return torch.linalg.vector_norm(images, dim=dims, keepdim=True)


def normalize_l2(images: Tensor, dims: tuple[int, ...] = _IMAGE_DIMS) -> Tensor:
    """Scale `images` to unit L2 norm over `dims`. An all-zero image stays zero."""
    return images / compute_l2_norm(images, dims).clamp_min(1e-12)
