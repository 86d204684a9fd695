"""FGSM (Goodfellow et al., 2015), PGD (Madry et al., 2018) and Auto-PGD (Croce and Hein, 2020)."""

import torch
from torch import Tensor

from trainyard.evaluation.attacks.iterative_attack import IterativeAttack, dlr_loss
from trainyard.evaluation.attacks.runner import AttackRunner
from trainyard.evaluation.attacks.threat_model import ThreatModel

_APGD_MOMENTUM = 0.25
# Auto-PGD keeps a step size only if more than this fraction of the steps since the last review increased the loss.
_APGD_MIN_INCREASE_FRACTION = 0.75


class Pgd(IterativeAttack):
    """Projected gradient descent on cross-entropy, from a random start."""

    default_steps = 20

    @property
    def relative_step_size(self) -> float:
        """The step size in units of epsilon: 1/4, or larger if `steps` such steps could not cross the ball."""
        return max(1 / 4, 2.5 / self.steps)

    def compute_next_point(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        direction = self.threat_model.compute_ascent_direction(gradient)
        return self.project(self.point.add(direction, alpha=self.relative_step_size * self.threat_model.epsilon))


class Fgsm(Pgd):
    """One step of size epsilon from the clean image. With more steps, this is iterative FGSM."""

    default_steps = 1

    @property
    def relative_step_size(self) -> float:
        return 1 / self.steps

    def compute_initial_point(self) -> Tensor:
        return self.clean


class Apgd(IterativeAttack):
    """Auto-PGD on cross-entropy: PGD with momentum, which halves an image's step size when its loss plateaus."""

    default_steps = 100
    requires_fp32 = True  # a review counts loss increases that are far smaller than the rounding error of bf16

    def __init__(self, threat_model: ThreatModel, clean: Tensor, steps: int, generator: torch.Generator) -> None:
        super().__init__(threat_model, clean, steps, generator)
        self.review_intervals = _compute_review_intervals(steps)
        self.previous_point = self.best_point = self.point
        self.best_gradient = torch.zeros_like(clean)
        self.step_size = clean.new_full((len(clean), 1, 1, 1), 2 * threat_model.epsilon)
        self.increase_count = torch.zeros_like(self.step_size)
        self.was_halved = torch.ones_like(self.step_size, dtype=torch.bool)
        self.previous_loss = self.best_loss = self.best_loss_at_review = torch.full_like(self.step_size, -torch.inf)

    def compute_next_point(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        self._record_loss(step, loss, gradient)
        point = self.point
        if step in self.review_intervals:
            self._review_step_size(self.review_intervals[step])
            point = self.best_point.where(self.was_halved, point)
            gradient = self.best_gradient.where(self.was_halved, gradient)
        next_point = self.project(point.addcmul(self.step_size, self.threat_model.compute_ascent_direction(gradient)))
        if step:
            next_point = self.project(next_point.lerp(2 * point - self.previous_point, _APGD_MOMENTUM))
        self.previous_point = point
        return next_point

    def _record_loss(self, step: int, loss: Tensor, gradient: Tensor) -> None:
        if step:
            self.increase_count += loss > self.previous_loss
        self.previous_loss = loss
        is_best = loss > self.best_loss
        self.best_point = self.point.where(is_best, self.best_point)
        self.best_gradient = gradient.where(is_best, self.best_gradient)
        self.best_loss = loss.where(is_best, self.best_loss)

    def _review_step_size(self, interval: int) -> None:
        has_plateaued = ~self.was_halved & (self.best_loss <= self.best_loss_at_review)
        self.was_halved = has_plateaued | (self.increase_count <= _APGD_MIN_INCREASE_FRACTION * interval)
        self.step_size = (self.step_size / 2).where(self.was_halved, self.step_size)
        self.best_loss_at_review = self.best_loss
        self.increase_count.zero_()


class _TargetedApgd(Apgd):
    loss_function = dlr_loss


def _compute_review_intervals(steps: int) -> dict[int, int]:
    """Map each step at which Auto-PGD reviews its step sizes to the number of steps since the previous review."""
    interval, decrement, min_interval = (max(int(fraction * steps), 1) for fraction in (0.22, 0.03, 0.06))
    intervals = {}
    step = interval
    while step < steps:
        intervals[step] = interval
        interval = max(interval - decrement, min_interval)
        step += interval
    return intervals


def run_targeted_apgd(runner: AttackRunner, steps: int = Apgd.default_steps) -> None:
    """Run Auto-PGD on the DLR loss once for each target class, starting with the most likely one."""
    rank_count = runner.target_rank_count
    for rank in range(1, rank_count):
        runner.run(_TargetedApgd, steps, target_ranks=rank, progress_fraction=1 / (rank_count - rank))
