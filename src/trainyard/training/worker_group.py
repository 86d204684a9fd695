"""The interface through which training communicates with the other workers of a run."""

import threading
from collections.abc import Callable

from torch import Tensor

from trainyard.errors import TransientError

#: An asynchronous transfer. Calling it blocks until the transfer completes, and returns the received tensor.
PendingTransfer = Callable[[], Tensor]


class MembershipChangedError(Exception):
    """A worker has joined or left the group, or a connection between workers has failed."""


class StopRequestedError(TransientError):
    """The process has received SIGTERM."""

    def __init__(self) -> None:
        super().__init__("stopped by SIGTERM")


class WorkerGroup:
    """A group with a single worker. Elastic training overrides the collectives for a group whose members change."""

    rank = 0
    world_size = 1

    def __init__(self, stop_event: threading.Event | None = None) -> None:
        self._stop_event = stop_event

    @property
    def last_stored_step(self) -> int:
        """The step of the latest checkpoint that the leader is known to have stored."""
        return 0

    def get_host_address(self) -> str:
        """Return the IP address at which the other workers can reach this worker."""
        return "127.0.0.1"

    def raise_if_interrupted(self) -> None:
        """Raise if the current work must be abandoned. Call only where an exception leaves the state consistent."""
        if self._stop_event and self._stop_event.is_set():
            raise StopRequestedError

    def broadcast(self, content: bytes, source_rank: int) -> bytes:
        """Return the `content` passed by the worker with `source_rank`."""
        return content

    def get_assigned_shards(self, shard_count: int, rank: int | None = None) -> range:
        """Return the shard indices assigned to the worker with `rank`, by default this worker."""
        return get_partition_range(shard_count, self.world_size, self.rank if rank is None else rank)

    def sum_in_shard_order(self, local_rows: Tensor, shard_count: int) -> Tensor:
        """Sum one row per shard in shard order, so that rounding does not depend on the number of workers.

        `local_rows` has one row per assigned shard, and may be overwritten. Each worker sums one range of columns,
        so the traffic equals that of an all-reduce, whose summation order would vary.
        """
        local_sums = sum_rows_in_order(self.scatter_async(local_rows, shard_count)())
        return self.all_gather_async(local_sums, local_rows.shape[1])()

    def scatter_async(self, local_rows: Tensor, shard_count: int) -> PendingTransfer:
        """Start a transfer that gives each worker its range of columns from the rows of all `shard_count` shards."""
        return lambda: local_rows

    def all_gather_async(self, local_columns: Tensor, column_count: int) -> PendingTransfer:
        """Start a transfer that concatenates every worker's `local_columns` into one row of `column_count` values."""
        return lambda: local_columns


def get_partition_range(item_count: int, partition_count: int, index: int) -> range:
    """Return partition `index` of `range(item_count)`, split into contiguous ranges of nearly equal length."""
    return range(-(-item_count * index // partition_count), -(-item_count * (index + 1) // partition_count))


def sum_rows_in_order(rows: Tensor) -> Tensor:
    """Add the rows sequentially into `rows[0]`, and return that row."""
    for row in rows[1:]:
        rows[0] += row
    return rows[0]
