"""The all-reduce and local SGD strategies, whose results do not depend on the number of workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from trainyard.training.state import FlatState
from trainyard.training.trainer import Trainer
from trainyard.training.worker_group import WorkerGroup


@contextmanager
def open_all_reduce_strategy(trainer: Trainer, group: WorkerGroup) -> Iterator[Callable[[], None]]:
    """Sum the gradients of all shards in every step."""
    yield partial(trainer.train_step, group)


@contextmanager
def open_local_sgd_strategy(trainer: Trainer, group: WorkerGroup) -> Iterator[Callable[[], None]]:
    """Train one replica per shard for `strategy.period` steps, then average the replicas and their moments."""
    yield partial(_train_and_average_replicas, trainer, group)


def _train_and_average_replicas(trainer: Trainer, group: WorkerGroup) -> None:
    state = trainer.state
    shard_count = trainer.plan.shard_count
    steps = trainer.plan.get_steps_until_sync(trainer.step)
    local_shards = group.get_assigned_shards(shard_count)
    initial_values = state.values.clone()
    deltas = initial_values.new_empty(len(local_shards), len(initial_values))
    for delta, shard in zip(deltas, local_shards, strict=True):
        try:
            for step in steps:
                group.raise_if_interrupted()
                trainer.train_local_step(step, shard)
            torch.sub(state.values, initial_values, out=delta)
        finally:
            state.values.copy_(initial_values)
        if shard > 0:
            FlatState(state.layout, delta).non_averaged_buffers.zero_()

    total = FlatState(state.layout, group.sum_in_shard_order(deltas, shard_count))
    # The non-averaged buffers come from the first replica alone, and the curve holds sums, so neither is divided.
    for field in (total.averageable_values, total.average, total.moments, total.update_count, total.drop_counts):
        field.div_(shard_count)
    state.values += total.values
    trainer.step = steps.stop
