"""Defines the base class of iterative attacks, and the per-image losses that they maximize."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import ClassVar

import torch
from torch import Tensor

from trainyard.evaluation.attacks.threat_model import Norm, ThreatModel
from trainyard.runtime.device_transfer import transfer_tensor

#: Maps `(logits[N, classes], labels[N], targets[N])` to `loss[N]`. A target equal to the label means untargeted.
LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def margin_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the target's logit minus the label's logit. A positive margin implies misclassification."""
    return _mask_non_target_logits(logits, labels, targets).amax(1) - _gather_logits(logits, labels)


def log_odds_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the log-odds against the label, which equals the margin in the targeted case.

    Cross-entropy is the softplus of this loss. Both gradients have the same direction, but this one cannot underflow.
    """
    return _mask_non_target_logits(logits, labels, targets).logsumexp(1) - _gather_logits(logits, labels)


def dlr_loss(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """Return the targeted difference of logits ratio (DLR), or the margin if there are fewer than four classes."""
    if logits.shape[1] < 4:
        return margin_loss(logits, labels, targets)
    first, _, third, fourth = logits.topk(4).values.unbind(1)
    return margin_loss(logits, labels, targets) / (first - (third + fourth) / 2 + 1e-12)


def _gather_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


def _mask_non_target_logits(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    classes = torch.arange(logits.shape[1], device=logits.device)
    labels = labels[:, None]
    targets = targets[:, None]
    is_target = torch.where(targets == labels, classes != labels, classes == targets)
    return logits.masked_fill(~is_target, -torch.inf)


def compute_input_gradient(loss: Tensor, pixels: Tensor) -> Tensor:
    """Return the gradient of the per-image `loss` with respect to `pixels`, with zero where it is undefined."""
    if not loss.requires_grad:
        return torch.zeros_like(pixels)
    # A mean instead of the sum could make the gradients underflow. The graph is retained because one forward pass may
    # serve several losses, which a compiled model allows only if no call has ever freed its graph.
    return torch.autograd.grad(loss.sum(), pixels, retain_graph=True, materialize_grads=True)[0].nan_to_num(0, 0, 0)


def is_zero_gradient(gradient: Tensor) -> Tensor:
    """Return a mask of the images whose gradient is zero at every pixel."""
    rows = gradient.flatten(1)
    return (rows.amax(1) == 0) & (rows.amin(1) == 0)


def compute_cosine_step_size(norm: Norm, step: int, steps: int) -> float:
    """Return a step size, in units of epsilon, that decays to zero so that an attack of any length converges."""
    step_size = 1 + math.cos(math.pi * step / steps)
    # Most of an L2 step points out of the ball and is removed by the projection.
    return step_size if norm == "linf" else 2 * step_size


class IterativeAttack(ABC):
    """An update rule for a batch of images. `AttackRunner` supplies the loop, the gradients and the verification.

    Every tensor attribute must have one row per image, because the runner removes the rows of misclassified images
    between steps.
    """

    loss_function: ClassVar[LossFunction] = log_odds_loss
    #: The number of steps if the class is registered in `ATTACKS` and the `steps` setting is unset.
    default_steps: ClassVar[int] = 20
    #: If False, `compute_next_point` receives an empty gradient.
    uses_gradient: ClassVar[bool] = True
    #: If True, the loss and the gradient are never computed in low precision.
    requires_fp32: ClassVar[bool] = False

    def __init__(self, threat_model: ThreatModel, clean: Tensor, steps: int, generator: torch.Generator) -> None:
        self.threat_model = threat_model
        self.clean = clean
        self.steps = steps
        self.generator = generator
        #: The current iterate, with the shape of `clean`.
        self.point = self.compute_initial_point()

    def compute_initial_point(self) -> Tensor:
        """Return the first iterate. The default is a uniform sample from the epsilon ball."""
        return self.project(self.clean + self.threat_model.sample_perturbation(self.clean, self.generator))

    @abstractmethod
    def compute_next_point(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        """Return the next iterate, from the `loss` [N, 1, 1, 1] and the `gradient` [N, C, H, W] at `self.point`."""

    def project(self, point: Tensor) -> Tensor:
        """Project `point` into the threat model around `self.clean`."""
        return self.threat_model.project(point, self.clean)

    def keep_rows(self, rows: Tensor) -> None:
        """Reduce every tensor attribute to `rows`, which are ascending indices on the host."""
        rows = transfer_tensor(rows, self.clean.device)
        vars(self).update({name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)})


class BatchedAttacks:
    """Attacks of several classes that share each model call. `attack_classes` has one entry per row of `clean`.

    The first class determines the loss function and the precision for all rows.
    """

    def __init__(
        self,
        attack_classes: Sequence[type[IterativeAttack]],
        threat_model: ThreatModel,
        clean: Tensor,
        steps: int,
        generator: torch.Generator,
    ) -> None:
        self.loss_function = attack_classes[0].loss_function
        self.uses_gradient = attack_classes[0].uses_gradient
        self.requires_fp32 = attack_classes[0].requires_fp32
        self.steps = steps
        self._attacks: list[IterativeAttack] = []
        start = 0
        for attack_class, group in groupby(attack_classes):
            stop = start + len(list(group))
            self._attacks.append(attack_class(threat_model, clean[start:stop], steps, generator))
            start = stop

    def concatenate_points(self) -> Tensor:
        points = [attack.point for attack in self._attacks]
        return points[0] if len(points) == 1 else torch.cat(points)

    def update_points(self, step: int, loss: Tensor, gradient: Tensor) -> None:
        for attack, rows in self._list_row_slices():
            attack.point = attack.compute_next_point(step, loss[rows].view(-1, 1, 1, 1), gradient[rows])

    def keep_rows(self, row_mask: Tensor) -> None:
        """Remove the rows where the host tensor `row_mask` is False."""
        for attack, rows in self._list_row_slices():
            attack.keep_rows(row_mask[rows].nonzero()[:, 0])
        self._attacks = [attack for attack in self._attacks if len(attack.point)]

    def _list_row_slices(self) -> list[tuple[IterativeAttack, slice]]:
        row_slices = []
        start = 0
        for attack in self._attacks:
            stop = start + len(attack.point)
            row_slices.append((attack, slice(start, stop)))
            start = stop
        return row_slices
