"""Collects each shard's gradients in a flat row, and sums the rows across workers.

A large network's gradients are copied bucket by bucket during the backward pass. Two full copies therefore never
exist, and communication overlaps with computation. Every column is summed in shard order, so neither the buckets nor
the number of workers affect the result.
"""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainyard.training.flat_tensors import TensorFlattener, create_views, pad_to_alignment
from trainyard.training.state import FlatState
from trainyard.training.worker_group import PendingTransfer, WorkerGroup, sum_rows_in_order

#: Large enough to amortize the latency of a transfer. A gradient smaller than two buckets is not bucketed.
BUCKET_BYTES = 8 * 2**20
#: Enough concurrent transfers to keep the connection busy, while bounding the memory of their buffers.
_MAX_TRANSFERS_IN_FLIGHT = 3
_SCALAR_COUNT = 4


class ShardResult:
    """Named views of one flat `row`, by default a new one, that holds a shard's contribution to a step.

    The fields are sums over images, so adding the rows of several shards gives the result of their union. `row`
    follows the layout of `state.model_values`, with four scalars appended.
    """

    def __init__(self, state: FlatState, row: Tensor | None = None) -> None:
        layout = state.layout
        self.row = state.values.new_zeros(len(state.model_values) + _SCALAR_COUNT) if row is None else row
        lengths = [layout.weight_count, layout.statistic_count, layout.non_averaged_count, _SCALAR_COUNT]
        self.gradient, self.statistics_delta, self.non_averaged_buffers, self._scalars = self.row.split(lengths)
        self.loss_sum, self.correct_count, self.image_count, self.first_shard_count = self._scalars
        #: `gradient` and `statistics_delta`.
        self.averageable_values = self.row[: len(state.averageable_values)]
        #: All fields after `gradient`.
        self.non_gradient_values = self.row[layout.weight_count :]
        #: `loss_sum`, `correct_count` and `image_count`, as in a row of `FlatState.curve`.
        self.metric_sums = self._scalars[:3]

    def finalize_sums(self, loss: Tensor, correct_count: Tensor, image_count: int, *, is_first_shard: bool) -> None:
        """Store the scalars, scale `statistics_delta`, and zero the non-averaged buffers unless `is_first_shard`."""
        self.statistics_delta.mul_(image_count)
        if len(self.non_averaged_buffers) and not is_first_shard:
            self.non_averaged_buffers.zero_()
        scalars = [loss, correct_count, loss.new_full((), image_count), loss.new_full((), is_first_shard)]
        torch.stack(scalars, out=self._scalars)

    def extract_partition(self, span: slice) -> Tensor:
        """Return a copy of the row for the state partition `FlatState.copy_partition(span)`."""
        return torch.cat([self.row[span], self._scalars])


class Bucket(NamedTuple):
    """Consecutive parameters, whose gradients occupy `columns` of the flat gradient."""

    columns: slice
    parameters: list[nn.Parameter]
    flattener: TensorFlattener


class GradientCollector:
    """Runs backward passes that store the gradients of `parameters` in a flat buffer instead of in `.grad`."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._flattener = TensorFlattener(parameters)
        #: Empty for a small network.
        self.buckets = _create_buckets(parameters)

    def write_gradients(
        self, loss: Tensor, flat_gradient: Tensor, on_bucket_ready: Callable[[int], None] = lambda _: None
    ) -> None:
        """Overwrite `flat_gradient`, and call `on_bucket_ready` with each written bucket's index in ascending order."""
        if not self.buckets:
            self._flattener.flatten_into(self._compute_all_gradients(loss), flat_gradient)
            return
        written_indices: set[int] = set()
        next_index = 0

        def write_bucket(bucket_index: int, gradients: list[Tensor]) -> None:
            nonlocal next_index
            bucket = self.buckets[bucket_index]
            bucket.flattener.flatten_into(gradients, flat_gradient[bucket.columns])
            written_indices.add(bucket_index)
            while next_index in written_indices:
                on_bucket_ready(next_index)
                next_index += 1

        self._run_bucketed_backward(loss, write_bucket)

    def accumulate_gradients(self, loss: Tensor, flat_gradient: Tensor) -> None:
        """Add the gradient of `loss` to `flat_gradient`."""
        if not self.buckets:
            gradients = self._compute_all_gradients(loss)
            addend = torch.empty_like(flat_gradient)
            self._flattener.flatten_into(gradients, addend)
            flat_gradient += addend
            return

        def accumulate_bucket(bucket_index: int, gradients: list[Tensor]) -> None:
            bucket = self.buckets[bucket_index]
            views = create_views(flat_gradient[bucket.columns], bucket.parameters)
            for view, gradient in zip(views, gradients, strict=True):
                view += gradient

        self._run_bucketed_backward(loss, accumulate_bucket)

    def _compute_all_gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, self._parameters, materialize_grads=True)

    def _run_bucketed_backward(self, loss: Tensor, consume_bucket: Callable[[int, list[Tensor]], None]) -> None:
        """Pass each bucket's index and gradients to `consume_bucket` as soon as all of those gradients exist."""
        pending: dict[int, dict[int, Tensor]] = {index: {} for index in range(len(self.buckets))}

        def flush_bucket(bucket_index: int) -> None:
            received = pending.pop(bucket_index)
            gradients = [
                received[index] if index in received else torch.zeros_like(parameter)
                for index, parameter in enumerate(self.buckets[bucket_index].parameters)
            ]
            consume_bucket(bucket_index, gradients)

        def receive_gradient(bucket_index: int, parameter_index: int, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            parameters = self.buckets[bucket_index].parameters
            pending[bucket_index][parameter_index] = gradient
            if len(pending[bucket_index]) == len(parameters):
                flush_bucket(bucket_index)
            # Autograd retains a hook's result until the pass ends. An alias of the parameter needs no extra memory.
            return parameters[parameter_index].detach()

        with ExitStack() as hooks:
            for bucket_index, bucket in enumerate(self.buckets):
                for index, parameter in enumerate(bucket.parameters):
                    hooks.enter_context(parameter.register_hook(partial(receive_gradient, bucket_index, index)))
            torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for bucket_index in list(pending):  # buckets with a parameter that the forward pass did not use
            flush_bucket(bucket_index)


def _create_buckets(parameters: list[nn.Parameter]) -> list[Bucket]:
    """Group `parameters` from last to first, which approximates the order of the backward pass."""
    offsets = [0, *accumulate(pad_to_alignment(parameter.numel()) for parameter in parameters)]
    min_length = BUCKET_BYTES // parameters[0].element_size()
    if offsets[-1] < 2 * min_length:
        return []
    buckets = []
    stop = len(parameters)
    for start in reversed(range(len(parameters))):
        if start == 0 or offsets[stop] - offsets[start] >= min_length:
            members = parameters[start:stop]
            buckets.append(Bucket(slice(offsets[start], offsets[stop]), members, TensorFlattener(members)))
            stop = start
    return buckets


class GradientReducer:
    """Sums the results of all `shard_count` shards into `total`, on a worker that computes `local_shards`.

    In each step, call `start_step`, fill `local_results`, and call `finish_step`. To save memory, the last of
    `local_results` is `total` itself.
    """

    def __init__(
        self, state: FlatState, total: ShardResult, buckets: list[Bucket], local_shards: range, shard_count: int
    ) -> None:
        self.local_shards = local_shards
        self.local_results = [*(ShardResult(state) for _ in local_shards[:-1]), total] if local_shards else []
        self._total_row = total.row
        self._shard_count = shard_count
        unbucketed_columns = slice(len(total.gradient) if buckets else 0, len(total.row))
        self._column_ranges = [*(bucket.columns for bucket in buckets), unbucketed_columns]
        self._device_module = torch.get_device_module(total.row.device)
        self._stream = self._device_module.Stream()
        # Python hooks do not run when a CUDA graph is replayed. On a GPU, the backward pass therefore only records an
        # event for each bucket, and `finish_step` enqueues each transfer behind its event.
        uses_events = total.row.is_cuda and bool(local_shards)
        self._bucket_events = [torch.cuda.Event(external=True) for _ in buckets] if uses_events else []

    def start_step(self, group: WorkerGroup) -> None:
        """Prepare to exchange one step's results with `group`."""
        local_rows = [result.row for result in self.local_results]
        self._pipeline = _ReductionPipeline(group, local_rows, self._total_row, self._shard_count)
        self._sent_count = 0

    def mark_bucket_ready(self, bucket_index: int) -> None:
        """Release a bucket for transfer. The last local shard's backward pass calls this for each bucket in order."""
        if self._bucket_events:
            self._bucket_events[bucket_index].record()
        else:
            self._send_through(bucket_index)

    def finish_step(self) -> None:
        """Send the remaining columns on the communication stream, and make the compute stream wait for the sums."""
        compute_stream = self._device_module.current_stream()
        try:
            with self._device_module.stream(self._stream):
                for bucket_index, event in enumerate(self._bucket_events):
                    self._stream.wait_event(event)
                    self._send_through(bucket_index)
                self._stream.wait_stream(compute_stream)
                self._send_through(len(self._column_ranges) - 1)
                self._pipeline.wait_for_all()
        finally:
            compute_stream.wait_stream(self._stream)

    def _send_through(self, last_index: int) -> None:
        for columns in self._column_ranges[self._sent_count : last_index + 1]:
            self._pipeline.submit_columns(columns)
        self._sent_count = last_index + 1


class _ReductionPipeline:
    """The transfers of one step. Each chunk is scattered, summed and gathered while the next chunk is in flight."""

    def __init__(self, group: WorkerGroup, local_rows: list[Tensor], total_row: Tensor, shard_count: int) -> None:
        self._group = group
        self._local_rows = local_rows
        self._total_row = total_row
        self._shard_count = shard_count
        #: Each transfer is paired with its destination, a view of `total_row`.
        self._scatters: deque[tuple[Tensor, PendingTransfer]] = deque()
        self._gathers: deque[tuple[Tensor, PendingTransfer]] = deque()

    def submit_columns(self, columns: slice) -> None:
        """Start reducing `columns` in chunks of about `BUCKET_BYTES`, which a single large tensor can far exceed."""
        length = columns.stop - columns.start
        chunk_count = max(length * self._total_row.element_size() // BUCKET_BYTES, 1)
        for start, stop in pairwise(columns.start + length * index // chunk_count for index in range(chunk_count + 1)):
            transfer = self._group.scatter_async(self._stack_local_rows(start, stop), self._shard_count)
            self._scatters.append((self._total_row[start:stop], transfer))
            self._drain_queues(max_scatters=1, max_gathers=_MAX_TRANSFERS_IN_FLIGHT - 1)

    def wait_for_all(self) -> None:
        self._drain_queues(max_scatters=0, max_gathers=0)

    def _stack_local_rows(self, start: int, stop: int) -> Tensor:
        if len(self._local_rows) > 1:
            return torch.stack([row[start:stop] for row in self._local_rows])
        return self._total_row[None, start:stop][: len(self._local_rows)]  # zero rows or one, without a copy

    def _drain_queues(self, max_scatters: int, max_gathers: int) -> None:
        while len(self._scatters) > max_scatters:
            destination, wait_for_rows = self._scatters.popleft()
            transfer = self._group.all_gather_async(sum_rows_in_order(wait_for_rows()), len(destination))
            self._gathers.append((destination, transfer))
        while len(self._gathers) > max_gathers:
            destination, wait_for_sums = self._gathers.popleft()
            destination.copy_(wait_for_sums())
