"""Compatibility of checkpoint files with the safetensors library, and streaming of large checkpoints."""

import io
import json
import sys
import tempfile

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fixtures.commands import assert_same_state
from tests.fixtures.training_builders import build_test_session
from tests.fixtures.worker_groups import run_on_each_rank
from tests.integration.models.test_checkpoint_durability import InterruptingWorkerGroup
from trainyard.distributed.elastic import worker
from trainyard.errors import TransientError
from trainyard.models.checkpoints.serialization import _DTYPES, LazyTensorMapping, write_tensors
from trainyard.training.worker_group import MembershipChangedError


@st.composite
def generate_tensor(draw):
    dtype = draw(st.sampled_from(list(_DTYPES.values())))
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    values = torch.randint(2, shape, generator=torch.manual_seed(draw(st.integers(0, 9)))).to(dtype)
    return values.permute(draw(st.permutations(range(len(shape)))))


def summarize_tensors(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.to(torch.complex64).tolist()) for name, tensor in tensors.items()}


@given(st.dictionaries(st.text("ab/é", min_size=1), generate_tensor(), max_size=4))
def test_serialization_round_trips_with_safetensors_library(tensors):
    write_tensors(stream := io.BytesIO(), tensors, {"note": "é"})
    assert summarize_tensors(safetensors.torch.load(stream.getvalue())) == summarize_tensors(tensors)
    library_content = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    assert summarize_tensors(LazyTensorMapping(io.BytesIO(library_content))) == summarize_tensors(tensors)


@pytest.mark.parametrize(
    "invalid_fields",
    [{"shape": [2**40]}, {"shape": [-2, -1]}, {"dtype": "object"}, {"data_offsets": [0, 8]}, {"data_offsets": None}],
)
def test_inconsistent_header_is_rejected(invalid_fields):
    valid_entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": valid_entry, "b": valid_entry | {"data_offsets": [8, 16]} | invalid_fields}).encode()
    with pytest.raises(ValueError, match="does not describe"):
        LazyTensorMapping(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(16)))


@pytest.fixture
def force_disk_spooling(monkeypatch):
    """A function that makes checkpoints of every size use a temporary file."""

    def set_zero_limit():
        for module in ("models.checkpoints.serialization", "training.checkpoint_manager"):
            monkeypatch.setattr(f"trainyard.{module}.MAX_IN_MEMORY_BYTES", 0)

    return set_zero_limit


def test_large_state_is_spooled_to_disk_without_in_memory_copy(
    run_training, tmp_path, monkeypatch, force_disk_spooling
):
    run_training(out="in_memory")
    force_disk_spooling()
    monkeypatch.delattr("trainyard.training.state.TrainingState.copy_to_host_async")
    monkeypatch.setattr("trainyard.training.state._LOAD_CHUNK_BYTES", 100)
    run_training()
    (tmp_path / "run/result.json").unlink()
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    run_training()
    assert_same_state(tmp_path / "in_memory", tmp_path / "run")


def test_spool_failure_names_temporary_directory(run_training, tmp_path, monkeypatch, force_disk_spooling):
    force_disk_spooling()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(TransientError, match=r"cannot buffer a checkpoint .*missing.* set TMPDIR"):
        run_training()


def test_follower_discards_snapshots_once_leader_stored_them(sample_data, tmp_path):
    class LaggingLeaderGroup(InterruptingWorkerGroup):
        last_stored_step = 6

    follower = build_test_session(sample_data, tmp_path, "checkpoint_every=2")
    with pytest.raises(MembershipChangedError):
        follower.run_training_loop(LaggingLeaderGroup(follower, 9), lambda *_: None)
    assert [snapshot.step for snapshot in follower._checkpoints._retained_snapshots] == [8]


def test_broadcast_transfers_file_in_chunks(monkeypatch, force_disk_spooling):
    force_disk_spooling()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(worker, "_CHUNK_BYTES", 100)
    content = bytes(range(250))

    def transfer_file(worker_group):
        worker_group.rendezvous(None)
        if worker_group.rank == 0:
            worker.broadcast_file(worker_group, io.BytesIO(content))
        elif worker_group.rank == 1:
            worker.discard_file(worker_group, 0)
        else:
            with worker.receive_file(worker_group, 0) as stream:
                stream.seek(0)
                return stream.read()
        return None

    assert run_on_each_rank(transfer_file, 3)[2] == content
