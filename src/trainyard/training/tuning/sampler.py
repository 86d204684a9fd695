"""Samples the trials of a search with Optuna, and plans the rungs of successive halving."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from trainyard.schemas.settings.training import SearchRange
from trainyard.training.tuning.search_space import SearchSpace, TrialParameters

#: Independent of the `parallel` setting, so that the size of the cluster does not affect the result.
_MIN_TRIALS_PER_BATCH = 6
_MAX_TRIAL_BATCH_COUNT = 4
_MAX_DUPLICATE_SAMPLES = 100

_REDUCTION_FACTOR = 4
_MIN_FINAL_TRIAL_COUNT = 2
#: A shorter run is a poor predictor of a full-length run.
_MIN_RUNG_STEPS = 10


class TrialSampler:
    """Proposes distinct trials in batches.

    If the trial count covers every combination, the whole grid is one batch. Otherwise the first batch is random, and
    each later one is sampled with TPE from the results so far.
    """

    def __init__(self, space: SearchSpace, requested_trial_count: int | None, seed: int) -> None:
        self.trial_count = space.resolve_trial_count(requested_trial_count)
        self._space = space
        self._is_grid = self.trial_count == space.combination_count
        self._distributions = {key: self._create_distribution(key) for key in space.dimensions}
        self._proposed_parameters: list[TrialParameters] = []
        self._pending_trials: list[optuna.Trial] = []

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed %= 2**32
        sampler: optuna.samplers.BaseSampler
        if self._is_grid:
            self._trials_per_batch = self.trial_count
            indices = {key: list(range(len(dimension))) for key, dimension in space.dimensions.items()}
            sampler = optuna.samplers.GridSampler(indices, seed=seed)
        else:
            self._trials_per_batch = max(_MIN_TRIALS_PER_BATCH, math.ceil(self.trial_count / _MAX_TRIAL_BATCH_COUNT))
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=self._trials_per_batch)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def propose_batches(self) -> Iterator[list[TrialParameters]]:
        """Yield batches until `trial_count` is reached, or sampling yields only duplicates of earlier trials.

        Call `report_metrics` after each batch.
        """
        while batch := self._sample_batch():
            yield batch

    def report_metrics(self, metrics: list[float | None]) -> None:
        """Record the validation metric of each trial of the last batch. None means divergence, and counts as 0."""
        if not self._is_grid:
            for trial, metric in zip(self._pending_trials, metrics, strict=True):
                self._study.tell(trial, metric or 0)
        self._pending_trials = []

    def _sample_batch(self) -> list[TrialParameters]:
        batch_trial_count = min(self._trials_per_batch, self.trial_count - len(self._proposed_parameters))
        batch: list[TrialParameters] = []
        duplicate_count = 0
        while len(batch) < batch_trial_count and duplicate_count < _MAX_DUPLICATE_SAMPLES:
            trial = self._study.ask(self._distributions)
            parameters = {key: self._decode_sample(key, trial.params[key]) for key in self._distributions}
            if parameters in self._proposed_parameters:
                self._study.tell(trial, state=TrialState.FAIL)
                duplicate_count += 1
                continue
            self._proposed_parameters.append(parameters)
            self._pending_trials.append(trial)
            batch.append(parameters)
        return batch

    def _create_distribution(self, key: str) -> BaseDistribution:
        dimension = self._space.dimensions[key]
        if not isinstance(dimension, SearchRange):
            return CategoricalDistribution(range(len(dimension)))  # indices, because a value may be a list
        low, high = dimension
        is_log_scale = 0 < 10 * low <= high
        if self._space.is_integer_parameter(key):
            return IntDistribution(int(low), int(high), log=is_log_scale)
        return FloatDistribution(low, high, log=is_log_scale)

    def _decode_sample(self, key: str, sample: float) -> object:
        """Convert a `sample` of the distribution of `key` to the value that the recipe gets."""
        dimension = self._space.dimensions[key]
        if not isinstance(dimension, SearchRange):
            return dimension[int(sample)]
        if isinstance(sample, int):
            return sample
        rounded = float(f"{sample:.3g}")  # three significant digits are easy to read and to copy into a recipe
        return rounded if dimension.low <= rounded <= dimension.high else sample


class Rung(NamedTuple):
    trial_count: int
    #: The fraction of its full step count that each trial trains for.
    step_fraction: float


def plan_rungs(trial_count: int, min_full_steps: int) -> list[Rung]:
    """Plan successive halving: each rung trains the best quarter of the previous rung's trials four times as long.

    The last rung has the full length. `min_full_steps` is the full step count of the shortest trial.

    Every rung trains from the start, with the whole learning rate schedule scaled to its length. A truncated run would
    end at a high learning rate, where the settings with the best final result have the worst metric.
    """
    trial_counts = [trial_count]
    while trial_counts[-1] >= _REDUCTION_FACTOR * _MIN_FINAL_TRIAL_COUNT or (
        len(trial_counts) == 1 and trial_count > _MIN_FINAL_TRIAL_COUNT
    ):
        if min_full_steps // _REDUCTION_FACTOR ** len(trial_counts) < _MIN_RUNG_STEPS:
            break
        trial_counts.append(max(trial_counts[-1] // _REDUCTION_FACTOR, _MIN_FINAL_TRIAL_COUNT))
    last_index = len(trial_counts) - 1
    return [Rung(count, _REDUCTION_FACTOR ** (index - last_index)) for index, count in enumerate(trial_counts)]
