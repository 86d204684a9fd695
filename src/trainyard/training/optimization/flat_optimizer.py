"""Updates a flat training state with SGD, Adam, AdamW or Muon, on a worker or on a parameter server.

The update rules read their learning rate from a tensor, so a CUDA graph can capture them. They do not use
`torch.optim`, whose first optimizer imports the compiler, which takes longer than a short run on a GPU.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainyard.runtime.device_transfer import transfer_tensors
from trainyard.schemas.settings.recipe import ScheduleSettings
from trainyard.training.flat_tensors import count_padded_elements, create_views, pad_to_alignment
from trainyard.training.gradients import ShardResult
from trainyard.training.optimization.parameter_groups import ParameterGroup
from trainyard.training.plan import TrainingPlan
from trainyard.training.state import FlatState

_SCHEDULE_TABLE_STEPS = 4096
_CPU_CHUNK_LENGTH = 2**17  # elements per thread, so that a chunk stays in the cache
_GPU_CHUNK_LENGTH = 2**24  # bounds the memory of the rollback copy
_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_ADAM_BETA2 = 0.999
#: Jordan et al.'s quintic polynomial, which is steep enough at zero for three iterations to suffice.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 3


class FlatOptimizer:
    """Applies the summed result of a batch to `state`, and drops the update if the result is not finite.

    `step_fraction` is the fraction of a step that one update represents, and scales the learning rate.
    """

    def __init__(
        self, state: FlatState, groups: list[ParameterGroup], plan: TrainingPlan, step_fraction: float = 1
    ) -> None:
        self._state = state
        self._plan = plan
        self._step_fraction = step_fraction
        #: The dtype of Muon's matrix products.
        self.matmul_dtype = torch.float32
        #: The input of `apply_update`: the sum of the results of all shards.
        self.batch_result = ShardResult(state)
        self._rules = [group.rule for group in groups]
        # The current row of the schedule table. `progress` is the completed fraction of the run.
        self._schedule_row = state.values.new_zeros(len(groups) + 2)
        self._learning_rates, self._curve_index, self.progress = self._schedule_row.split([len(groups), 1, 1])
        self._chunk_length = _CPU_CHUNK_LENGTH * torch.get_num_threads() if state.values.is_cpu else _GPU_CHUNK_LENGTH
        group_slices = _split_by_group(groups, state, self.batch_result.gradient)
        self._chunks = [
            (chunk, learning_rate)
            for group_slice, learning_rate in zip(group_slices, self._learning_rates, strict=True)
            if not group_slice.group.rule.is_custom_class
            for chunk in group_slice.split_into_chunks(self._chunk_length)
        ]
        parameters: list[Tensor] = [parameter for group in groups for parameter in group.parameters.values()]
        self._gradient_views = dict(zip(parameters, create_views(self.batch_result.gradient, parameters), strict=True))
        self._step = 0
        self._get_schedule_table = functools.lru_cache(1)(self._build_schedule_table)

    @property
    def is_capturable(self) -> bool:
        """Whether `apply_update` uses only tensors at fixed addresses, so that a CUDA graph can capture it."""
        return not self._state.optimizer_adapters

    def set_step(self, step: int) -> None:
        """Load the learning rates, curve index and `progress` of `step`."""
        self._step = step
        table_index, row_index = divmod(step, _SCHEDULE_TABLE_STEPS)
        self._schedule_row.copy_(self._get_schedule_table(table_index)[row_index])

    def apply_update(self) -> None:
        """Apply one update, which overwrites the gradient. Only an optimizer adapter synchronizes with the device."""
        result = self.batch_result
        result.averageable_values.div_(result.image_count)
        norm = torch.stack([chunk.dot(chunk) for chunk in result.gradient.split(self._chunk_length)]).sum().sqrt()
        # If the squared gradient and the step size are finite, so is every value that the built-in rules compute.
        is_finite = (norm * self._learning_rates.sum() + result.statistics_delta.sum() + result.loss_sum).isfinite()
        if max_norm := self._plan.recipe.clip_norm:
            result.gradient.mul_((max_norm / (norm + _CLIP_EPSILON)).clamp(max=1))
        if self._state.optimizer_adapters and is_finite:
            is_finite.fill_(self._step_adapters())
        if not is_finite.is_cpu or is_finite:  # reading `is_finite` on a GPU would synchronize
            self._update_state(is_finite)
        self._record_metrics(is_finite)

    def _step_adapters(self) -> bool:
        """Step the optimizer classes. If any of them yields non-finite weights, roll all back and return False."""
        adapters = self._state.optimizer_adapters
        lr_multipliers = self._learning_rates.tolist()
        seed_sequence = np.random.SeedSequence([self._plan.recipe.seed, self._step], spawn_key=[0])
        seeds = seed_sequence.generate_state(len(lr_multipliers))
        finite_flags = [
            adapter.begin_step(self._gradient_views, lr_multipliers[index], int(seeds[index]))
            for index, adapter in adapters.items()
        ]
        for adapter in adapters.values():
            adapter.end_step(commit=all(finite_flags))
        return all(finite_flags)

    def _update_state(self, is_finite: Tensor) -> None:
        state = self._state
        result = self.batch_result
        state.update_count += is_finite
        with _roll_back_unless(is_finite, state.model_values[len(state.weights) :]):
            state.statistics.add_(result.statistics_delta, alpha=self._step_fraction)
            if len(buffers := state.non_averaged_buffers):
                torch.where(result.first_shard_count > 0, result.non_averaged_buffers, buffers, out=buffers)
        for chunk, learning_rate in self._chunks:
            with _roll_back_unless(is_finite, chunk.weights, chunk.moments):
                _apply_update_rule(chunk, learning_rate, state.update_count, self.matmul_dtype)
        if horizon := self._plan.recipe.weight_average * self._plan.step_count / self._step_fraction:
            # An arithmetic mean for the first `horizon` updates, and an exponential moving average afterwards.
            state.average.lerp_(state.averageable_values, is_finite / state.update_count.clamp(1, max(horizon, 1)))

    def _record_metrics(self, is_finite: Tensor) -> None:
        state = self._state
        state.curve.index_add_(0, self._curve_index.long(), self.batch_result.metric_sums.where(is_finite, 0)[None])
        total_drops, current_streak, longest_streak = state.drop_counts
        total_drops.add_(~is_finite, alpha=self._step_fraction)
        current_streak.add_(self._step_fraction).mul_(~is_finite)
        longest_streak.clamp_(min=current_streak)

    def _build_schedule_table(self, table_index: int) -> Tensor:
        """Return one row per step, on the device: each group's learning rate, the curve index and the progress."""
        plan = self._plan
        steps = table_index * _SCHEDULE_TABLE_STEPS + np.arange(_SCHEDULE_TABLE_STEPS)
        learning_rates = [
            (1 if rule.is_custom_class else rule.lr)  # an adapter multiplies by its class's learning rate
            * (plan.recipe.batch_size if rule.lr_per_image else 1)
            * self._step_fraction
            * compute_lr_multipliers(plan.recipe.schedule, steps, math.ceil(rule.until * plan.step_count))
            for rule in self._rules
        ]
        table = np.stack([*learning_rates, steps // plan.steps_per_curve_point, steps / plan.step_count], 1)
        return transfer_tensors({"table": torch.from_numpy(table).float()}, self._schedule_row.device)["table"]


def compute_lr_multipliers(schedule: ScheduleSettings, steps: np.ndarray, step_count: int) -> np.ndarray:
    """Return the fraction of the peak learning rate at each of the zero-based `steps`: zero from `step_count` on."""
    warmup_steps = round(schedule.warmup * step_count)
    progress = (steps - warmup_steps).clip(min=0) / max(step_count - warmup_steps, 1)
    match schedule.kind:
        case "constant":
            decay = np.ones_like(progress)
        case "linear":
            decay = 1 - progress
        case "cosine":
            decay = (1 + np.cos(np.pi * progress)) / 2
        case "step":
            decay = schedule.factor ** (steps[:, None] >= np.round(np.array(schedule.milestones) * step_count)).sum(1)
        case "exponential":
            decay = schedule.factor**progress
    return np.where(steps < step_count, decay * np.minimum((steps + 1) / (warmup_steps + 1), 1), 0)


@contextmanager
def _roll_back_unless(is_finite: Tensor, *tensors: Tensor) -> Iterator[None]:
    """Restore `tensors` on exit unless `is_finite`, without synchronizing. On a CPU, the caller checks beforehand."""
    backups = [] if is_finite.is_cpu else [(tensor, tensor.clone()) for tensor in tensors]
    yield
    for tensor, backup in backups:
        torch.where(is_finite, tensor, backup, out=tensor)


@dataclass(frozen=True)
class _ParameterSlice:
    """Corresponding slices of the flat weights, gradient and moments, all within one parameter group."""

    group: ParameterGroup
    weights: Tensor
    gradient: Tensor
    moments: Tensor  # one row per moment

    def split_into_chunks(self, chunk_length: int) -> list["_ParameterSlice"]:
        """Split into chunks of `chunk_length` for an elementwise rule, or into whole matrices for Muon."""
        flat_tensors = (self.weights, self.gradient, self.moments)
        if self.group.rule.name != "muon":
            splits = (flat.split(chunk_length, -1) for flat in flat_tensors)
            return [_ParameterSlice(self.group, *views) for views in zip(*splits, strict=True)]
        lengths = [pad_to_alignment(matrix.numel()) for matrix in self.group.parameters.values()]
        groups = (replace(self.group, parameters={name: matrix}) for name, matrix in self.group.parameters.items())
        return list(map(_ParameterSlice, groups, *(flat.split(lengths, -1) for flat in flat_tensors)))


def _split_by_group(groups: list[ParameterGroup], state: FlatState, gradient: Tensor) -> list[_ParameterSlice]:
    lengths = [count_padded_elements(group.parameters.values()) for group in groups]
    splits = (flat.split(lengths, -1) for flat in (state.weights, gradient, state.moments))
    return list(map(_ParameterSlice, groups, *splits))


def _apply_update_rule(
    chunk: _ParameterSlice, learning_rate: Tensor, update_count: Tensor, matmul_dtype: torch.dtype
) -> None:
    """Update `chunk` in place, using its gradient as scratch memory. `update_count` includes this update."""
    rule = chunk.group.rule
    weight_decay = rule.weight_decay if chunk.group.has_weight_decay else 0
    if weight_decay and rule.name == "adamw":
        chunk.weights.addcmul_(chunk.weights, learning_rate, value=-weight_decay)
    elif weight_decay:
        chunk.gradient.add_(chunk.weights, alpha=weight_decay)
    if rule.name == "sgd":
        chunk.weights.addcmul_(_update_momentum(chunk), learning_rate, value=-1)
    elif rule.name == "muon":
        _apply_muon(chunk, learning_rate, matmul_dtype)
    else:
        _apply_adam(chunk, learning_rate, update_count)


def _update_momentum(chunk: _ParameterSlice) -> Tensor:
    """Add the gradient to the momentum buffer, and return the update direction."""
    rule = chunk.group.rule
    velocity = torch.add(chunk.gradient, chunk.moments[0], alpha=rule.momentum, out=chunk.moments[0])
    return chunk.gradient.add_(velocity, alpha=rule.momentum) if rule.nesterov else velocity


def _apply_adam(chunk: _ParameterSlice, learning_rate: Tensor, update_count: Tensor) -> None:
    rule = chunk.group.rule
    beta1, beta2 = rule.betas or (rule.momentum, _ADAM_BETA2)
    first_moment, second_moment = chunk.moments
    first_moment.lerp_(chunk.gradient, 1 - beta1)
    second_moment.lerp_(chunk.gradient.square_(), 1 - beta2)
    denominator = torch.div(second_moment, 1 - beta2**update_count, out=chunk.gradient).sqrt_().add_(rule.eps)
    direction = torch.div(first_moment, denominator, out=denominator)
    chunk.weights.addcmul_(direction, learning_rate / (1 - beta1**update_count), value=-1)


def _apply_muon(chunk: _ParameterSlice, learning_rate: Tensor, matmul_dtype: torch.dtype) -> None:
    (matrix,) = chunk.group.parameters.values()
    weights, direction = (flat[: matrix.numel()] for flat in (chunk.weights, _update_momentum(chunk)))
    # Channels-last only permutes the columns, and orthogonalization commutes with that permutation.
    update = orthogonalize_matrix(direction.view(len(matrix), -1), matmul_dtype)
    weights.mul_(math.sqrt(len(matrix)) / weights.norm().clamp(min=1e-12))
    weights.addcmul_(update.flatten(), learning_rate, value=-1)


def orthogonalize_matrix(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Move every singular value of `matrix` toward 1, with Newton-Schulz iterations in `dtype`."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T, dtype).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    result = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result
