"""The synchronous and asynchronous parameter server strategies.

Workers pull weights from the servers and push gradients back. The servers run inside the worker processes, starting
at rank 0. Between synchronization points a worker waits only for the servers. At each synchronization point every
worker copies the servers' entire state, so a server failure loses at most `strategy.period` steps.
"""

import json
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainyard.training.flat_tensors import pad_to_alignment
from trainyard.training.gradients import ShardResult
from trainyard.training.optimization.flat_optimizer import FlatOptimizer
from trainyard.training.optimization.parameter_groups import ParameterGroup
from trainyard.training.plan import TrainingPlan
from trainyard.training.rpc import RpcAddress, RpcConnection, RpcServer
from trainyard.training.state import FlatState
from trainyard.training.trainer import Trainer
from trainyard.training.worker_group import WorkerGroup, sum_rows_in_order


@contextmanager
def open_parameter_server_strategy(trainer: Trainer, group: WorkerGroup) -> Iterator[Callable[[], None]]:
    """Start the servers that this worker hosts, and connect to all servers."""
    partitions = partition_parameters(trainer.state, trainer.parameter_groups, trainer.plan.recipe.strategy.servers)
    with ExitStack() as stack:
        connections = []
        for index, partition in enumerate(partitions):
            host_rank = index % group.world_size
            encoded_address = b""
            if group.rank == host_rank:
                rpc_server = stack.enter_context(_serve_partition(trainer, partition, group.get_host_address()))
                encoded_address = json.dumps(rpc_server.address).encode()
            address = RpcAddress(*json.loads(group.broadcast(encoded_address, host_rank)))
            connections.append(stack.enter_context(closing(RpcConnection.connect(address, group.raise_if_interrupted))))
        spans = [partition.span for partition in partitions]
        yield _ParameterClient(trainer, group, connections, spans).train_until_sync


class WorkItem(NamedTuple):
    """One shard of one step, to be computed with weights that have received at least `version` updates."""

    step: int
    shard: int
    version: int


class WorkScheduler:
    """Assigns work to whichever worker asks, and decides which gradients are applied.

    An update combines `quorum` gradients, each at most `max_staleness` updates old. If `is_synchronous`, an update
    completes a step, and the step's remaining shards are skipped. Otherwise each gradient is an update, and a shard
    whose gradient is too stale is assigned again.
    """

    def __init__(
        self, first_step: int, shard_count: int, quorum: int, max_staleness: int, *, is_synchronous: bool
    ) -> None:
        self._first_step = first_step
        self._shard_count = shard_count
        self._quorum = quorum
        self._max_staleness = max_staleness
        self._is_synchronous = is_synchronous
        self._step = first_step
        self._queue = deque((first_step, shard) for shard in range(shard_count))
        self._accepted_count = 0
        self._condition = threading.Condition()
        self._is_closed = False

    @property
    def version(self) -> int:
        """The number of updates whose gradients have all been accepted."""
        return self._accepted_count // self._quorum

    def acquire_work(self, stop_step: int) -> WorkItem | None:
        """Wait for work on a step before `stop_step`. Return None once all those steps are complete."""
        final_version = (stop_step - self._first_step) * (1 if self._is_synchronous else self._shard_count)
        with self._condition:
            while self.version < final_version:
                if self._is_closed:
                    raise ConnectionAbortedError
                if not self._queue and not self._is_synchronous and self._step + 1 < stop_step:
                    self._enqueue_next_step()
                if self._queue:
                    return WorkItem(*self._queue.popleft(), self.version)
                self._condition.wait()
            return None

    def complete_work(self, item: WorkItem) -> int | None:
        """Return the index of the update that includes the gradient of `item`, or None if the gradient is too stale."""
        with self._condition:
            self._condition.notify_all()
            update_index = self.version
            if update_index - item.version > self._max_staleness:
                if not self._is_synchronous:
                    self._queue.appendleft((item.step, item.shard))
                return None
            self._accepted_count += 1
            if self._is_synchronous and self.version > update_index:
                self._enqueue_next_step()
            return update_index

    def close(self) -> None:
        """Make waiting calls raise `ConnectionAbortedError`."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _enqueue_next_step(self) -> None:
        self._step += 1
        self._queue = deque((self._step, shard) for shard in range(self._shard_count))


@dataclass(frozen=True)
class ParameterPartition:
    """The slice of `FlatState.model_values` that one server updates, and the parameters in that slice."""

    span: slice
    groups: list[ParameterGroup]


def partition_parameters(state: FlatState, groups: list[ParameterGroup], server_count: int) -> list[ParameterPartition]:
    """Split the model into at most `server_count` partitions of similar size. The last also holds the buffers.

    No tensor is split, because Muon updates whole matrices.
    """
    groups_by_server: dict[int, dict[int, ParameterGroup]] = defaultdict(dict)
    end_offsets = {}
    offset = 0
    for group_index, group in enumerate(groups):
        for name, parameter in group.parameters.items():
            server_index = (offset + parameter.numel() // 2) * server_count // (len(state.weights) + 1)
            server_group = groups_by_server[server_index].setdefault(group_index, replace(group, parameters={}))
            server_group.parameters[name] = parameter
            offset += pad_to_alignment(parameter.numel())
            end_offsets[server_index] = offset
    boundaries = [0, *list(end_offsets.values())[:-1], len(state.model_values)]
    spans = map(slice, boundaries, boundaries[1:])
    return [
        ParameterPartition(span, list(server_groups.values()))
        for span, server_groups in zip(spans, groups_by_server.values(), strict=True)
    ]


class ParameterServer:
    """Holds and updates one partition of the state.

    Gradients may arrive in any order. They are applied in the scheduler's order, so that all servers stay consistent.
    """

    def __init__(
        self, state: FlatState, partition: ParameterPartition, plan: TrainingPlan, quorum: int, step_fraction: float
    ) -> None:
        self._state = state.copy_partition(partition.span)
        self._optimizer = FlatOptimizer(self._state, partition.groups, plan, step_fraction)
        self._quorum = quorum
        self._version = 0
        self._last_weight_delta = torch.zeros_like(self._state.weights)
        #: Rows by update index, then by step and shard.
        self._pending_rows: dict[int, dict[tuple[int, int], Tensor]] = defaultdict(dict)
        self._condition = threading.Condition()
        self._is_closed = False

    def push_gradient(self, row: Tensor, update_index: int, step: int, shard: int) -> None:
        """Store the partition's `ShardResult.row`, and apply in order each update that has reached the quorum."""
        with self._condition:
            self._pending_rows[update_index][step, shard] = row
            while len(self._pending_rows[self._version]) == self._quorum:
                self._apply_update(self._pending_rows.pop(self._version))
                self._version += 1
            self._condition.notify_all()

    def pull_weights(self, min_version: int, lookahead: int) -> Tensor:
        """Return `model_values` after at least `min_version` updates, extrapolated by `lookahead` more updates.

        Momentum makes the next updates predictable, so a gradient at the extrapolated weights is barely stale when it
        arrives. Buffers are not extrapolated.
        """
        with self._condition:
            self._wait_for_version(min_version)
            weights = self._state.weights.add(self._last_weight_delta, alpha=lookahead)
            return torch.cat([weights, self._state.statistics, self._state.non_averaged_buffers])

    def pull_state(self, min_version: int) -> Tensor:
        """Return the partition's entire flat state after at least `min_version` updates."""
        with self._condition:
            self._wait_for_version(min_version)
            return self._state.values.clone()

    def close(self) -> None:
        """Make waiting calls raise `ConnectionAbortedError`."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _apply_update(self, rows: dict[tuple[int, int], Tensor]) -> None:
        step, _ = min(rows)
        self._optimizer.set_step(step)
        self._optimizer.batch_result.row.copy_(sum_rows_in_order(torch.stack([rows[key] for key in sorted(rows)])))
        previous_weights = self._state.weights.clone()
        self._optimizer.apply_update()
        torch.sub(self._state.weights, previous_weights, out=self._last_weight_delta)

    def _wait_for_version(self, min_version: int) -> None:
        self._condition.wait_for(lambda: self._version >= min_version or self._is_closed)
        if self._is_closed:
            raise ConnectionAbortedError


@contextmanager
def _serve_partition(trainer: Trainer, partition: ParameterPartition, host: str) -> Iterator[RpcServer]:
    """Expose a parameter server and a scheduler over RPC. Workers use only the first server's scheduler."""
    plan = trainer.plan
    strategy = plan.recipe.strategy
    is_synchronous = strategy.name == "sync-servers"
    if is_synchronous:
        quorum = strategy.aggregate or plan.shard_count
        max_staleness = 0
        step_fraction = 1.0
    else:
        # Each update uses one shard of the batch, so the learning rate is scaled by the same fraction.
        quorum = 1
        max_staleness = 2 * plan.shard_count if strategy.staleness is None else strategy.staleness
        step_fraction = 1 / plan.shard_count
    server = ParameterServer(trainer.state, partition, plan, quorum, step_fraction)
    scheduler = WorkScheduler(trainer.step, plan.shard_count, quorum, max_staleness, is_synchronous=is_synchronous)
    handlers: dict[str, Callable[..., object]] = {
        "push_gradient": server.push_gradient,
        "pull_weights": server.pull_weights,
        "pull_state": server.pull_state,
        "acquire_work": scheduler.acquire_work,
        "complete_work": lambda *fields: scheduler.complete_work(WorkItem(*fields)),
        "get_version": lambda: scheduler.version,
    }
    with closing(server), closing(scheduler), closing(RpcServer(host, handlers)) as rpc_server:
        yield rpc_server


class _ParameterClient:
    """The worker side of the protocol. `connections` and `spans` have one entry per server."""

    def __init__(
        self, trainer: Trainer, group: WorkerGroup, connections: list[RpcConnection], spans: list[slice]
    ) -> None:
        self._trainer = trainer
        self._group = group
        self._connections = connections
        self._spans = spans
        self._last_staleness = 0

    def train_until_sync(self) -> None:
        """Process work items up to the next synchronization point, then copy the servers' state."""
        trainer, group = self._trainer, self._group
        state = trainer.state
        stop_step = trainer.plan.get_steps_until_sync(trainer.step).stop
        initial_values = state.model_values.clone()
        try:
            while fields := self._call_scheduler("acquire_work", stop_step):
                group.raise_if_interrupted()
                self._process_item(WorkItem(*fields))
        finally:
            state.model_values.copy_(initial_values)
        partition_values = self._call_all_servers("pull_state", self._call_scheduler("get_version"))
        # This reduction is a barrier: no worker may push again until all have pulled the state.
        group.sum_in_shard_order(initial_values.new_zeros(1, group.world_size), group.world_size)
        for span, values in zip(self._spans, partition_values, strict=True):
            state.load_partition(span, values)
        trainer.step = stop_step

    def _process_item(self, item: WorkItem) -> None:
        state = self._trainer.state
        state.model_values.copy_(torch.cat(self._call_all_servers("pull_weights", item.version, self._last_staleness)))
        result = ShardResult(state, self._trainer.compute_shard_gradient(item.step, item.shard).cpu())
        update_index = self._call_scheduler("complete_work", *item)
        if update_index is None:
            return
        self._last_staleness = update_index - item.version
        if not result.row.sum().isfinite():
            # Every server receives the loss, so all of them drop the update even if their partition is finite.
            result.loss_sum.fill_(torch.nan)
        for connection, span in zip(self._connections, self._spans, strict=True):
            connection.send(["push_gradient", update_index, item.step, item.shard], result.extract_partition(span))
        for connection in self._connections:
            connection.receive()

    def _call_all_servers(self, *request: object) -> list[Tensor]:
        for connection in self._connections:
            connection.send(request)
        return [connection.receive().tensor for connection in self._connections]

    def _call_scheduler(self, *request: object) -> Any:
        self._connections[0].send(request)
        return self._connections[0].receive().header
