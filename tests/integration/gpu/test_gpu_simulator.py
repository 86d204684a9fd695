"""Tests that the simulated GPU raises where CUDA would, which the other tests in this directory rely on."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from tests.fakes.gpu.install import build_environment, simulate


def test_mixing_devices_raises(gpu):
    gpu_tensor = torch.ones(3, device="cuda")
    assert (gpu_tensor * torch.tensor(2.0)).device == torch.device("cuda", 0)
    with pytest.raises(RuntimeError, match="same device"):
        gpu_tensor + torch.ones(3)
    with pytest.raises(RuntimeError, match="indices"):
        torch.ones(3)[gpu_tensor.long()]
    with pytest.raises(TypeError, match="numpy"):
        gpu_tensor.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        gpu_tensor.uniform_(generator=torch.Generator())


def test_syncs_and_launches_are_counted(gpu):
    gpu_tensor = torch.ones(3).cuda()
    torch.empty(3, pin_memory=True).copy_(gpu_tensor, non_blocking=True)
    torch.empty(3).copy_(gpu_tensor, non_blocking=True)
    assert gpu.blocking_copies.total() == 2
    gpu.reset_counts()
    assert float((gpu_tensor + 1).sum()) == 6
    assert (gpu.syncs.total(), gpu.blocking_copies.total(), gpu.launches) == (1, 0, 2)


def test_graph_replays_kernels_but_not_python_code(gpu):
    total, increments, graph = torch.zeros(2, device="cuda"), iter([1, 100]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += next(increments)
        noise = torch.rand(2, device="cuda")
    assert total.tolist() == [0, 0]
    torch.cuda.manual_seed(1)
    graph.replay()
    graph.replay()
    assert total.tolist() == [2, 2]
    torch.cuda.manual_seed(1)
    assert not torch.equal(noise, torch.rand(2, device="cuda"))
    assert torch.equal(noise, torch.rand(2, device="cuda"))


def test_sync_during_capture_raises(gpu):
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda").item()
    assert gpu.failed_captures == 1


def test_batch_norm_needs_aligned_statistics(gpu):
    features = torch.ones(2, 4, 2, 2, device="cuda").contiguous(memory_format=torch.channels_last)
    flat = torch.ones(12, device="cuda")
    functional.batch_norm(features, flat[:4], flat[4:8])
    with pytest.raises(RuntimeError, match="misaligned"):
        functional.batch_norm(features, flat[:4], flat[6:10])


def test_allocation_above_limit_raises_out_of_memory(gpu):
    gpu.largest_tensor = 40
    torch.ones(10, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(11, device="cuda")


def test_simulate_restores_patched_functions():
    originals = (torch.zeros, torch.Tensor.to, torch.cuda.is_available)
    with simulate():
        assert torch.cuda.is_available()
    assert (torch.zeros, torch.Tensor.to, torch.cuda.is_available) == originals


def test_subprocess_can_use_gpu_but_its_fork_cannot():
    code = (
        "import os, torch; assert torch.accelerator.is_available() and torch.cuda.device_count() == 2\n"
        "os.wait() if os.fork() else torch.ones(1, device='cuda')"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | build_environment(device_count=2), capture_output=True
    )
    assert process.returncode == 0 and b"forked subprocess" in process.stderr
