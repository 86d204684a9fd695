"""The Square attack (Andriushchenko et al., 2020): a random search that changes one square window per query.

The attack uses only the logits, so gradient masking does not affect it.
"""

import math
import random
from abc import abstractmethod
from bisect import bisect_left
from functools import lru_cache
from types import EllipsisType

import torch
from torch import Tensor

from trainyard.evaluation.attacks.iterative_attack import IterativeAttack, margin_loss
from trainyard.evaluation.attacks.runner import ROW_GROUP_SIZE, AttackRunner
from trainyard.evaluation.attacks.threat_model import ThreatModel, compute_l2_norm, normalize_l2
from trainyard.runtime.device_transfer import transfer_tensor

_DEFAULT_QUERY_COUNT = 5000
# The window initially covers this fraction of the image, and its area halves after each of `_AREA_HALVING_STEPS`.
_INITIAL_AREA_FRACTION = 0.8
_AREA_HALVING_STEPS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_SPATIAL_DIMS = (-2, -1)

_Window = tuple[EllipsisType, slice, slice]


def run_square_attack(runner: AttackRunner, steps: int = _DEFAULT_QUERY_COUNT) -> None:
    """Run the attack as published, so that results are comparable with the literature. One step is one query."""
    runner.run(_LinfSquare if runner.threat_model.norm == "linf" else _L2Square, steps)


def run_accelerated_square(
    runner: AttackRunner, query_count: int, image_indices: Tensor, progress_fraction: float = 1.0
) -> Tensor:
    """Run the strongest variant for `query_count`, and return one `AttackRunner.run` outcome per image.

    If the images do not saturate the GPU, each step evaluates several proposals per image, and fewer steps are needed.
    """
    is_linf = runner.threat_model.norm == "linf"
    if len(image_indices) * _ParallelSquare.proposal_count > runner.saturation_batch_size:
        attack_class = _AcceleratedLinfSquare if is_linf else _AcceleratedL2Square
        return runner.run(attack_class, query_count, image_indices, progress_fraction=progress_fraction)
    outcomes = runner.run(
        _ParallelLinfSquare if is_linf else _ParallelL2Square,
        math.ceil(query_count / _ParallelSquare.queries_per_step),
        image_indices.repeat_interleave(_ParallelSquare.proposal_count),
        progress_fraction=progress_fraction,
    )
    return outcomes.view(-1, _ParallelSquare.proposal_count).amax(1)


class _Square(IterativeAttack):
    """The search loop that is common to both norms."""

    loss_function = margin_loss
    uses_gradient = False
    requires_fp32 = True  # one window changes the loss by far less than the rounding error of bf16
    excluded_border = 1  # in the reference implementation, a window never includes the last row or column

    def __init__(self, threat_model: ThreatModel, clean: Tensor, steps: int, generator: torch.Generator) -> None:
        self.height, self.width = clean.shape[2:]
        # All images share each step's windows. They are sampled on the host, so that slicing does not synchronize.
        self.host_rng = random.Random(generator.initial_seed())
        super().__init__(threat_model, clean, steps, generator)
        self.best_point = self.point
        self.best_loss = clean.new_full((len(clean), 1, 1, 1), -torch.inf)

    @property
    def schedule_speedup(self) -> float:
        """The factor by which the windows shrink faster than in the published schedule."""
        return 1

    def compute_next_point(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        self.update_best(self.point, loss)
        halving_count = bisect_left(_AREA_HALVING_STEPS, step * self.schedule_speedup)
        window_area = _INITIAL_AREA_FRACTION / 2**halving_count * self.height * self.width
        return self.propose_point(round(math.sqrt(window_area)))

    def update_best(self, point: Tensor, loss: Tensor) -> None:
        is_better = loss > self.best_loss
        self.best_loss = loss.where(is_better, self.best_loss)
        if point.is_cpu:  # copying only the improved rows is faster, but `nonzero` would synchronize a GPU
            rows = is_better.flatten().nonzero()[:, 0]
            self.best_point[rows] = point[rows]
        else:
            self.best_point = point.where(is_better, self.best_point)

    @abstractmethod
    def propose_point(self, window_size: int) -> Tensor:
        """Return a copy of `best_point` that is changed in a square window of about `window_size` pixels in width."""

    def clamp_window_size(self, window_size: int) -> int:
        return max(1, min(window_size, self.height, self.width))

    def sample_window(self, window_size: int) -> _Window:
        top = self.host_rng.randint(0, max(self.height - window_size - self.excluded_border, 0))
        left = self.host_rng.randint(0, max(self.width - window_size - self.excluded_border, 0))
        return ..., slice(top, top + window_size), slice(left, left + window_size)

    def sample_signs(self, width: int = 1) -> Tensor:
        """Sample values from {-1, 1}, with shape [N, C, 1, `width`]."""
        return self.clean.new_empty(*self.clean.shape[:2], 1, width).bernoulli_(generator=self.generator) * 2 - 1


class _LinfSquare(_Square):
    def compute_initial_point(self) -> Tensor:
        """Perturb the images with random vertical stripes."""
        return self.project(self.clean + self.threat_model.epsilon * self.sample_signs(self.width))

    def propose_point(self, window_size: int) -> Tensor:
        window = self.sample_window(self.clamp_window_size(window_size))
        point = self.best_point.clone()
        point[window] = (self.clean[window] + self.threat_model.epsilon * self.sample_signs()).clamp_(0, 1)
        return point


class _L2Square(_Square):
    def compute_initial_point(self) -> Tensor:
        """Perturb the images with a 5 x 5 grid of random dipole patterns."""
        tile_size = self.clamp_window_size(min(self.height, self.width) // 5)
        perturbation = torch.zeros_like(self.clean)
        for top in range(self.height % tile_size // 2, self.height - tile_size + 1, tile_size):
            for left in range(self.width % tile_size // 2, self.width - tile_size + 1, tile_size):
                perturbation[..., top : top + tile_size, left : left + tile_size] = self.sample_dipole(tile_size)
        return self.apply_at_full_norm(perturbation)

    def propose_point(self, window_size: int) -> Tensor:
        """Move the squared norm of one window, and any budget left by clamping, into a dipole in another window."""
        window_size = self.clamp_window_size(max(window_size, 3) | 1)
        destination = self.sample_window(window_size)
        source = self.sample_window(window_size)
        perturbation = self.best_point - self.clean
        unused_budget = (self.threat_model.epsilon**2 - compute_l2_norm(perturbation) ** 2).clamp_min(0)
        unused_budget_per_channel = unused_budget / perturbation.shape[1]
        pattern = self.sample_dipole(window_size) + normalize_l2(perturbation[destination], _SPATIAL_DIMS)
        pattern = normalize_l2(pattern, _SPATIAL_DIMS)
        released_budget = compute_l2_norm(perturbation[source], _SPATIAL_DIMS) ** 2
        perturbation[source] = 0
        released_budget += compute_l2_norm(perturbation[destination], _SPATIAL_DIMS) ** 2
        perturbation[destination] = pattern * (unused_budget_per_channel + released_budget).sqrt()
        return self.apply_at_full_norm(perturbation)

    def sample_dipole(self, size: int) -> Tensor:
        """Sample a dipole pattern with a random orientation, and a random sign per image and channel."""
        dipole = _create_dipole(size, self.clean.device)
        return self.sample_signs() * (dipole.T if self.host_rng.random() < 0.5 else dipole)

    def apply_at_full_norm(self, perturbation: Tensor) -> Tensor:
        """Scale `perturbation` to norm epsilon, add it to the clean images, and clamp the result to [0, 1]."""
        scale = self.threat_model.epsilon / compute_l2_norm(perturbation).clamp_min(1e-12)
        return self.clean.addcmul(perturbation, scale).clamp_(0, 1)


class _AcceleratedSquare(_Square):
    """Compresses the window schedule, so that a short run reaches the small windows.

    Such a run increases the loss more, and is a better predictor of a full-length run.
    """

    excluded_border = 0
    queries_per_step = 1

    @property
    def schedule_speedup(self) -> float:
        query_count = self.queries_per_step * self.steps
        return self.queries_per_step * float(max(_DEFAULT_QUERY_COUNT / query_count, 1) ** (2 / 3))


class _AcceleratedLinfSquare(_AcceleratedSquare, _LinfSquare):
    pass


class _AcceleratedL2Square(_AcceleratedSquare, _L2Square):
    pass


class _ParallelSquare(_AcceleratedSquare):
    """Gives each image `proposal_count` rows, which try different signs in one window and continue from the best."""

    proposal_count = ROW_GROUP_SIZE
    queries_per_step = 2  # the number of sequential queries that make the same progress as one parallel step

    def update_best(self, point: Tensor, loss: Tensor) -> None:
        best_rows = loss.nan_to_num(-torch.inf).view(-1, self.proposal_count).argmax(1)
        best_rows += torch.arange(0, len(point), self.proposal_count, device=point.device)
        rows = best_rows.repeat_interleave(self.proposal_count)
        super().update_best(point[rows], loss[rows])


class _ParallelLinfSquare(_ParallelSquare, _LinfSquare):
    pass


class _ParallelL2Square(_ParallelSquare, _L2Square):
    pass


@lru_cache(maxsize=16)
def _create_dipole(size: int, device: torch.device) -> Tensor:
    """Return a [size, size] pattern of unit L2 norm: a positive peak above a negative peak."""
    dipole = torch.cat([_create_peak(size // 2, size), -_create_peak(size - size // 2, size)])
    return transfer_tensor(normalize_l2(dipole, _SPATIAL_DIMS), device)


def _create_peak(height: int, width: int) -> Tensor:
    """Return the normalized sum of concentric rectangles, where the k-th from the center has the value 1 / k^2."""
    row_distances, column_distances = ((torch.arange(size) - size // 2).abs() for size in (height, width))
    rectangle_values = 1 / torch.arange(1, max(height, width) // 2 + 2) ** 2
    value_by_distance = rectangle_values.flip(0).cumsum(0).flip(0)
    return normalize_l2(value_by_distance[row_distances[:, None].maximum(column_distances)], _SPATIAL_DIMS)
