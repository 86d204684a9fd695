"""Initializing and aborting process groups, against a fake NCCL that hangs as the real one does without a rank."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from tests.fakes.gpu.install import gpu  # noqa: F401 - a fixture
from tests.fixtures.worker_groups import LOOPBACK_HOST, start_rendezvous_store
from trainyard.distributed.elastic.protocol import RankAssignment
from trainyard.distributed.elastic.worker_group import AbortableProcessGroup
from trainyard.training.worker_group import MembershipChangedError

TIMEOUT_SECONDS = 60


@pytest.fixture
def fake_nccl(gpu, monkeypatch):  # noqa: F811
    state = SimpleNamespace(created_backends=SimpleQueue(), active_backends=set(), max_active_count=0, should_hang=True)

    class FakeProcessGroupNCCL:
        def __init__(self, *_):
            self.abort_event = threading.Event()
            state.active_backends.add(self)
            state.max_active_count = max(state.max_active_count, len(state.active_backends))
            state.created_backends.put(self)

        def alltoall_base(self, *_):
            if state.should_hang:
                self.abort_event.wait()
            return SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

        broadcast = alltoall_base

        def abort(self):
            state.active_backends.discard(self)
            self.abort_event.set()

        def get_error(self):
            return SimpleNamespace(name="COMM_ERROR" if self.abort_event.is_set() else "SUCCESS")

    with monkeypatch.context() as patch:
        patch.setattr(distributed, "ProcessGroupNCCL", FakeProcessGroupNCCL)
        yield state


def create_process_group(store, generation, world_size=1):
    assignment = RankAssignment(generation=generation, world_size=world_size, store_port=store.port)
    return AbortableProcessGroup(LOOPBACK_HOST, assignment, torch.device("cuda", 0), None)


def test_initializing_backend_is_aborted_before_next_one_is_created(fake_nccl):
    store = start_rendezvous_store()
    for generation in (1, 2, 3):
        process_group = create_process_group(store, generation)
        backend = fake_nccl.created_backends.get(timeout=TIMEOUT_SECONDS)
        process_group.close()
    assert backend.abort_event.wait(TIMEOUT_SECONDS)
    assert isinstance(process_group.rendezvous_future.exception(TIMEOUT_SECONDS), MembershipChangedError)
    assert fake_nccl.max_active_count == 1


def test_backend_is_not_created_until_all_ranks_arrive(fake_nccl):
    store = start_rendezvous_store()
    process_group = create_process_group(store, generation=1, world_size=2)
    store.wait(["generation-1/payload-0"])
    process_group.close()
    assert isinstance(process_group.rendezvous_future.exception(TIMEOUT_SECONDS), MembershipChangedError)
    assert fake_nccl.created_backends.empty()


def test_aborted_collective_raises_although_reported_as_completed(fake_nccl):
    fake_nccl.should_hang = False
    store = start_rendezvous_store()
    process_group = create_process_group(store, generation=1)
    process_group.rendezvous_future.result(TIMEOUT_SECONDS)
    work = process_group.backend.alltoall_base()
    process_group.backend.abort()
    with pytest.raises(MembershipChangedError, match="COMM_ERROR"):
        process_group.verify_work(work)
    process_group.close()
