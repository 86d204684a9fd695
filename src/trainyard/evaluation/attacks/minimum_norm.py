"""Searches for the minimum-norm adversarial perturbation of each image.

A perturbation is a unit direction times a norm. Each step moves the direction toward the gradient, as a fixed-epsilon
attack would, and multiplies the norm by the ratio of the required margin increase to the achieved one. The update does
not depend on the gradient's magnitude, so a surrogate gradient works as well as an exact one.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from trainyard.evaluation.attacks.iterative_attack import compute_cosine_step_size
from trainyard.evaluation.attacks.runner import AttackRunner
from trainyard.evaluation.attacks.target_model import SurrogateMode
from trainyard.evaluation.attacks.threat_model import ThreatModel, normalize_l2
from trainyard.runtime.device_transfer import transfer_tensor

_MAX_TARGETS_PER_IMAGE = 3
_MAX_ESTIMATE_RATIO = 1.3  # a target whose linear estimate is within this factor of the smallest may be the nearest
_ROUND_STEP_FRACTIONS = (0.05, 0.1, 0.2, 0.4)  # the length of each round, as a fraction of `steps`
_CONVERGENCE_RATIO = 0.98  # an image has converged when a round changes its norm by less than this factor
_RELATIVE_TOLERANCE = 0.002
_MAX_LINE_SEARCH_STEPS = 20
_MIN_NORM = 1e-8


class _Perturbations(NamedTuple):
    """One perturbation per row, `norms * directions`. Only `directions` is on the device."""

    image_indices: Tensor
    target_ranks: Tensor
    norms: Tensor
    directions: Tensor

    def select_rows(self, rows: Tensor) -> Self:
        directions = self.directions[transfer_tensor(rows, self.directions.device)]
        return type(self)(self.image_indices[rows], self.target_ranks[rows], self.norms[rows], directions)


def search_minimum_norms(runner: AttackRunner, image_mask: Tensor, steps: int) -> None:
    """Search the images in `image_mask`, except those that were finished before the attack was resumed."""
    runner.mark_minimum_norm_searched((image_mask & ~runner.clean_correct).nonzero()[:, 0])  # their minimum norm is 0
    chunks = (image_mask & ~runner.minimum_norm_searched).nonzero()[:, 0].split(2 * runner.batch_size)
    for chunk_index, image_indices in enumerate(filter(len, chunks)):
        runner.reseed_generators(f"smallest {int(image_indices[0])}")
        _search_chunk(runner, image_indices, "fp32", steps)
        if runner.is_gradient_masked:
            _search_chunk(runner, image_indices, "bypass", steps)
        runner.mark_minimum_norm_searched(image_indices)
        runner.report_progress(1 / (len(chunks) - chunk_index))


def _search_chunk(runner: AttackRunner, image_indices: Tensor, surrogate_mode: SurrogateMode, steps: int) -> None:
    first_round_steps, *later_round_steps = (max(math.ceil(fraction * steps), 2) for fraction in _ROUND_STEP_FRACTIONS)
    best = _select_smallest_per_image(
        _optimize_perturbations(
            runner,
            _initialize_perturbations(runner, image_indices),
            surrogate_mode,
            first_round_steps,
            warm_start=False,
        )
    )
    rows = torch.arange(len(image_indices))
    for round_steps in later_round_steps:
        if not len(rows):
            break
        previous = best.select_rows(rows)
        current = _optimize_perturbations(runner, previous, surrogate_mode, round_steps, warm_start=True)
        improved = (current.norms < previous.norms).nonzero()[:, 0]
        best.norms[rows[improved]] = current.norms[improved]
        best.directions[transfer_tensor(rows[improved], runner.device)] = current.select_rows(improved).directions
        # A large change in either direction shows that the norm has not converged.
        rows = rows[(current.norms / previous.norms).log().abs() > -math.log(_CONVERGENCE_RATIO)]
    _run_line_search(runner, best)


def _initialize_perturbations(runner: AttackRunner, image_indices: Tensor) -> _Perturbations:
    """Create rows for the targets of each image that are nearest under a linear approximation."""
    estimates = runner.compute_linear_estimates(image_indices).clamp(_MIN_NORM, _get_max_norm(runner) / 2)
    norms, estimate_columns = estimates.sort(stable=True)
    is_near = norms <= _MAX_ESTIMATE_RATIO * norms[:, :1]
    rows, columns = is_near[:, :_MAX_TARGETS_PER_IMAGE].nonzero().unbind(1)
    directions = torch.zeros_like(runner.get_clean_images(image_indices[rows]))
    target_ranks = estimate_columns[rows, columns] + 1  # the estimates start at rank 1
    return _Perturbations(image_indices[rows], target_ranks, norms[rows, columns], directions)


def _select_smallest_per_image(perturbations: _Perturbations) -> _Perturbations:
    order = perturbations.norms.argsort(stable=True)
    order = order[perturbations.image_indices[order].argsort(stable=True)]
    row_counts = perturbations.image_indices[order].unique_consecutive(return_counts=True)[1]
    return perturbations.select_rows(order[row_counts.cumsum(0) - row_counts])


def _optimize_perturbations(
    runner: AttackRunner, initial: _Perturbations, surrogate_mode: SurrogateMode, steps: int, warm_start: bool
) -> _Perturbations:
    """Run one round of `steps` updates, with a single device synchronization at the end."""
    unit_ball = ThreatModel(runner.threat_model.norm, 1)
    clean = runner.get_clean_images(initial.image_indices)
    labels, targets = runner.get_labels_and_targets(initial.image_indices, initial.target_ranks)
    clean_margins = runner.clean_margins[initial.image_indices, initial.target_ranks]
    required_gain = transfer_tensor(-clean_margins, runner.device).view(-1, 1, 1, 1)
    norms = transfer_tensor(initial.norms, runner.device).view(-1, 1, 1, 1)
    directions = initial.directions
    velocity = torch.zeros_like(clean)
    for step in range(steps + 1):
        points = clean.addcmul(norms, directions).clamp_(0, 1)
        evaluation = runner.evaluate_margins(points, labels, targets, surrogate_mode, compute_gradient=step < steps)
        if step or warm_start:
            gain = (evaluation.loss.view_as(norms) + required_gain).clamp_min(1e-20)
            norms = (norms * (required_gain / gain).nan_to_num(1).clamp(0.5, 2)).clamp_max(_get_max_norm(runner))
        if step == steps:
            break
        step_size = compute_cosine_step_size(unit_ball.norm, step, steps) / (2 if warm_start else 1)
        if unit_ball.norm == "linf":
            velocity = evaluation.gradient.add_(velocity, alpha=0.5)
            directions = directions.add(unit_ball.compute_ascent_direction(velocity), alpha=step_size).clamp_(-1, 1)
        else:
            directions = directions.add(unit_ball.compute_ascent_direction(evaluation.gradient), alpha=step_size)
            # Clamp the components that would leave [0, 1]. Renormalizing moves their norm to the other pixels.
            directions = normalize_l2(normalize_l2(directions).clamp(-clean / norms, (1 - clean) / norms))
    return initial._replace(norms=norms.flatten().cpu().clamp_min(_MIN_NORM), directions=directions)


def _run_line_search(runner: AttackRunner, perturbations: _Perturbations) -> None:
    """Verify norms along each direction: bracket the decision boundary with growing factors, and then bisect."""
    norms = perturbations.norms * (1 + _RELATIVE_TOLERANCE / 2)
    lower_bounds = torch.zeros_like(norms)
    upper_bounds = torch.full_like(norms, torch.inf)
    rows = torch.arange(len(norms))
    for step in range(_MAX_LINE_SEARCH_STEPS):
        active = perturbations._replace(norms=norms).select_rows(rows)
        offsets = transfer_tensor(active.norms, runner.device).view(-1, 1, 1, 1) * active.directions
        candidates = runner.get_clean_images(active.image_indices) + offsets
        is_misclassified = runner.verify_at_measured_norm(active.image_indices, candidates)
        upper_bounds[rows[is_misclassified]] = active.norms[is_misclassified]
        lower_bounds[rows[~is_misclassified]] = active.norms[~is_misclassified]

        factor = min(1 + _RELATIVE_TOLERANCE * 3**step, 4)
        midpoints = (lower_bounds * upper_bounds).sqrt()
        norms = torch.where(lower_bounds == 0, upper_bounds / factor, (lower_bounds * factor).minimum(midpoints))
        is_bracket_wide = upper_bounds > lower_bounds * (1 + 1.01 * _RELATIVE_TOLERANCE)
        rows = (is_bracket_wide & (lower_bounds < _get_max_norm(runner))).nonzero()[:, 0]
        if not len(rows):
            return


def _get_max_norm(runner: AttackRunner) -> float:
    """Return the largest possible distance between two images."""
    return 1 if runner.threat_model.norm == "linf" else math.sqrt(runner.image_shape.numel())
