"""The collectives of one generation. Every wait is aborted as soon as the coordinator starts a new generation."""

import json
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from trainyard.distributed.elastic.coordinator import STALL_TIMEOUT_SECONDS, CoordinatorClient
from trainyard.distributed.elastic.protocol import RankAssignment
from trainyard.runtime.out_of_memory import is_out_of_memory
from trainyard.training.worker_group import MembershipChangedError, PendingTransfer, WorkerGroup

_CONNECT_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.005
_ABORT_INTERVAL_SECONDS = 0.5

#: NCCL may deadlock if two process groups are active on one GPU. Each group therefore holds this lock from before its
#: initialization until it has been aborted.
_GPU_LOCK = threading.Lock()


class AbortableProcessGroup:
    """A Gloo or NCCL process group that is initialized on a background thread, because a dead rank would block it.

    Attributes:
        rendezvous_future: Resolves to the JSON-serializable `payload` of every rank, in rank order.
        backend: The PyTorch process group. It is usable once `rendezvous_future` has resolved.
    """

    def __init__(self, host: str, assignment: RankAssignment, device: torch.device, payload: object) -> None:
        self.backend: Any = None
        self.rendezvous_future: Future[list[Any]] = Future()
        self._host = host
        self._assignment = assignment
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._cancel_event = threading.Event()
        self._closed_event = threading.Event()
        threading.Thread(target=self._run_lifecycle, args=[payload], daemon=True).start()

    def verify_work(self, work: Any) -> None:
        """Raise if the completed collective `work` failed. NCCL also reports an aborted collective as completed."""
        work.wait()
        if self._is_cuda and (error_name := self.backend.get_error().name) != "SUCCESS":
            raise MembershipChangedError(f"NCCL reports {error_name}")

    def close(self) -> None:
        """Shut the group down on a background thread, because the shutdown waits for collectives that may hang."""
        self._cancel_event.set()
        threading.Thread(target=self._destroy_backend, daemon=True).start()

    def _run_lifecycle(self, payload: object) -> None:
        with _GPU_LOCK if self._is_cuda else nullcontext():
            try:
                self.rendezvous_future.set_result(self._initialize_backend(payload))
            except Exception as error:
                self.rendezvous_future.set_exception(error)
            self._closed_event.wait()

    def _initialize_backend(self, payload: object) -> list[Any]:
        """Exchange `payload` with the other ranks, create `backend`, and return all payloads."""
        rank = self._assignment.rank
        world_size = self._assignment.world_size
        self._raise_if_canceled()
        tcp_store = distributed.TCPStore(
            self._host, self._assignment.store_port, timeout=timedelta(seconds=_CONNECT_TIMEOUT_SECONDS)
        )
        store = distributed.PrefixStore(f"generation-{self._assignment.generation}", tcp_store)
        keys = [f"payload-{peer_rank}" for peer_rank in range(world_size)]
        store.set(keys[rank], json.dumps(payload))
        # Most canceled generations end in this loop, before there is a backend to abort.
        while not store.check(keys):
            self._sleep_or_cancel()
        payloads = [json.loads(store.get(key)) for key in keys]
        timeout = timedelta(seconds=STALL_TIMEOUT_SECONDS)
        if self._is_cuda:
            torch.cuda.set_device(self._device)
            self.backend = distributed.ProcessGroupNCCL(store, rank, world_size, timeout)  # type: ignore[arg-type]
            self._warm_up_nccl()
        else:
            self.backend = distributed.ProcessGroupGloo(store, rank, world_size, timeout)
        return payloads

    def _warm_up_nccl(self) -> None:
        """Make NCCL connect, which it does lazily. On a separate stream, a missing rank blocks no other GPU work."""
        with torch.cuda.stream(torch.cuda.Stream()):
            zeros = torch.zeros(self._assignment.world_size, device=self._device)
            self._wait_for_work(self.backend.alltoall_base(zeros.clone(), zeros, [], []))
            self._wait_for_work(self.backend.broadcast(zeros, 0))

    def _wait_for_work(self, work: Any) -> None:
        while not work.is_completed():
            self._sleep_or_cancel()
        self._raise_if_canceled()
        self.verify_work(work)

    def _sleep_or_cancel(self) -> None:
        self._cancel_event.wait(_POLL_INTERVAL_SECONDS)
        self._raise_if_canceled()

    def _raise_if_canceled(self) -> None:
        if self._cancel_event.is_set():
            raise MembershipChangedError

    def _destroy_backend(self) -> None:
        try:
            while not self.rendezvous_future.done():  # the backend may be initializing, or may not exist yet
                self._abort_nccl()
                wait([self.rendezvous_future], _ABORT_INTERVAL_SECONDS)
            self._abort_nccl()
            self.backend = None
        finally:
            self._closed_event.set()

    def _abort_nccl(self) -> None:
        if self._is_cuda and self.backend is not None:
            self.backend.abort()


class ElasticWorkerGroup(WorkerGroup):
    """The ranks of one generation. A collective raises `MembershipChangedError` if it fails or the generation ends."""

    def __init__(self, client: CoordinatorClient, assignment: RankAssignment, host: str, device: torch.device) -> None:
        super().__init__(client.stop_event)
        self.rank = assignment.rank
        self.world_size = assignment.world_size
        self._client = client
        self._assignment = assignment
        self._host = host
        self._device = device
        self._process_group: AbortableProcessGroup | None = None

    def rendezvous(self, payload: Any) -> list[Any]:
        """Connect to the other ranks, and return the JSON-serializable payload of every rank, in rank order."""
        if self.world_size == 1:
            return [payload]
        self._process_group = AbortableProcessGroup(self._host, self._assignment, self._device, payload)
        future = self._process_group.rendezvous_future
        return self._wait_for_result(future.done, future.result, _CONNECT_TIMEOUT_SECONDS)

    def close(self) -> None:
        if self._process_group:
            self._process_group.close()

    @property
    def last_stored_step(self) -> int:
        return self._client.assignment.last_stored_step

    def get_host_address(self) -> str:
        """Return the address of the network interface that routes to the launcher."""
        addresses = socket.getaddrinfo(self._host, self._assignment.store_port, type=socket.SOCK_DGRAM)
        family, socket_type, _, _, launcher_address = addresses[0]
        with socket.socket(family, socket_type) as udp_socket:
            udp_socket.connect(launcher_address)  # selects a route, and sends no packet
            return udp_socket.getsockname()[0]

    def raise_if_interrupted(self) -> None:
        super().raise_if_interrupted()
        self._client.record_activity()
        if self._client.assignment.generation != self._assignment.generation:
            raise MembershipChangedError

    def scatter_async(self, local_rows: Tensor, shard_count: int) -> PendingTransfer:
        self.raise_if_interrupted()
        if self.world_size == 1:
            return super().scatter_async(local_rows, shard_count)
        column_counts = self._get_partition_sizes(local_rows.shape[1])
        local_column_count = column_counts[self.rank]
        receive_sizes = [row_count * local_column_count for row_count in self._get_partition_sizes(shard_count)]
        wait_for_columns = self._start_all_to_all(local_rows.split(column_counts, 1), receive_sizes)
        return lambda: wait_for_columns().view(shard_count, local_column_count)

    def all_gather_async(self, local_columns: Tensor, column_count: int) -> PendingTransfer:
        if self.world_size == 1:
            return super().all_gather_async(local_columns, column_count)
        return self._start_all_to_all([local_columns] * self.world_size, self._get_partition_sizes(column_count))

    def broadcast(self, content: bytes, source_rank: int) -> bytes:
        if self.world_size == 1:
            return content
        byte_count = self._broadcast_tensor(torch.tensor([len(content)]), source_rank)
        buffer = torch.frombuffer(bytearray(content or int(byte_count)), dtype=torch.uint8)
        return self._broadcast_tensor(buffer, source_rank).numpy().tobytes()

    def _get_partition_sizes(self, item_count: int) -> list[int]:
        return [len(self.get_assigned_shards(item_count, rank)) for rank in range(self.world_size)]

    def _start_all_to_all(self, send_tensors: Sequence[Tensor], receive_sizes: list[int]) -> PendingTransfer:
        """Send `send_tensors[rank]` to each rank, and receive `receive_sizes[rank]` elements from it."""
        # The buffer is never reused, because an abandoned collective may still write to it.
        receive_buffer = send_tensors[0].new_empty(sum(receive_sizes))
        send_buffer = torch.cat([tensor.flatten() for tensor in send_tensors])
        send_sizes = [tensor.numel() for tensor in send_tensors]
        return self._start_collective(
            lambda backend: backend.alltoall_base(receive_buffer, send_buffer, receive_sizes, send_sizes),
            receive_buffer,
        )

    def _broadcast_tensor(self, tensor: Tensor, source_rank: int) -> Tensor:
        tensor = tensor.to(self._device)
        return self._start_collective(lambda backend: backend.broadcast(tensor, source_rank), tensor)().cpu()

    def _start_collective(self, launch_collective: Callable[[Any], Any], output: Tensor) -> PendingTransfer:
        process_group = self._process_group
        assert process_group
        work = self._wait_for_result(lambda: True, lambda: launch_collective(process_group.backend))

        def wait_for_output() -> Tensor:
            self._wait_for_result(work.is_completed, lambda: process_group.verify_work(work))
            return output

        return wait_for_output

    def _wait_for_result(
        self,
        is_ready: Callable[[], bool],
        get_result: Callable[[], Any],
        timeout_seconds: float = STALL_TIMEOUT_SECONDS,
    ) -> Any:
        """Poll `is_ready`, then return `get_result()`. Translate backend errors to `MembershipChangedError`."""
        start_time = time.monotonic()
        try:
            while not is_ready():
                self.raise_if_interrupted()
                if (elapsed_seconds := time.monotonic() - start_time) > timeout_seconds:
                    raise MembershipChangedError(f"the other ranks did not respond within {timeout_seconds} s")
                time.sleep(min(elapsed_seconds / 16, 0.002))
            return get_result()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise MembershipChangedError(str(error).splitlines()[0]) from None
