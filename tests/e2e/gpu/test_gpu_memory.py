"""Tests activation memory modes and out-of-memory recovery on a real GPU."""

import pytest
import torch

from tests.fixtures.commands import assert_same_state
from trainyard.training import activation_memory


@pytest.fixture
def one_gib_memory_limit():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def peak_bytes_by_mode(run_training, monkeypatch):
    """The peak memory of a run in each `activations` mode."""
    monkeypatch.setattr(activation_memory, "OFFLOAD_WINDOW_BYTES", 2**23)  # small enough to offload most activations
    peaks = {}
    for mode in ("offload", "recompute", "keep"):
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        overrides = ["model=resnet", "model.depth=20", "batch_size=256", "steps=3", "precision=fp32"]
        run_training(*overrides, f"activations={mode}", "checkpoint_every=3", "validate_every=3", out=mode)
        peaks[mode] = torch.cuda.max_memory_allocated() - initial_bytes
    return peaks


def test_offload_and_recompute_are_bit_identical_and_reduce_peak_memory(peak_bytes_by_mode, tmp_path):
    for mode in ("offload", "recompute"):
        assert_same_state(tmp_path / mode, tmp_path / "keep")
    assert max(peak_bytes_by_mode["offload"], peak_bytes_by_mode["recompute"]) < peak_bytes_by_mode["keep"]


def test_evaluate_and_attack_succeed_under_memory_limit(cli, run_training, sample_data, tmp_path, request):
    run_training("model=resnet", "model.depth=8", "model.width=8")
    flags = {"data": sample_data, "run": tmp_path / "run", "checkpoints": "latest", "precision": "fp32"}
    unlimited = cli("evaluate", **flags, out=tmp_path / "unlimited")
    request.getfixturevalue("one_gib_memory_limit")
    limited = cli("evaluate", **flags, out=tmp_path / "limited")
    attack_result = cli("attack", data=sample_data, model=tmp_path / "run", attack="fgsm", out=tmp_path / "attack")
    assert limited.accuracy == unlimited.accuracy == attack_result.clean_correct / attack_result.count
    assert attack_result.masking == "none"
