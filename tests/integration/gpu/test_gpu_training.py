"""Tests the launch and sync counts of training on the simulated GPU, and its equivalence to eager execution."""

import pytest
import torch

from tests.fakes.gpu.install import build_environment, simulate
from tests.fixtures import cuda_graph_networks as networks
from tests.fixtures.commands import REPOSITORY_ROOT, assert_same_state, load_final_checkpoint
from tests.fixtures.training_builders import build_test_session, build_test_trainer
from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES
from trainyard.runtime.cuda_graphs import CudaGraphPool
from trainyard.runtime.device import initialize_device
from trainyard.training import step_executor
from trainyard.training.worker_group import WorkerGroup

RESNET = "model={name: resnet, depth: 8}"


def train_for_steps(trainer, step_count=5):
    """Run `step_count` training steps, and return the flat training state on the CPU."""
    for _ in range(step_count):
        trainer.train_step(WorkerGroup())
    return trainer.state.values.cpu()


@pytest.mark.parametrize("overrides", [[], ["weight_average=0.5", "freeze=1.bias"]])
def test_every_tensor_is_aligned_for_cudnn(gpu, sample_data, overrides):
    """Without padding, three channels and ten classes would misalign the tensors that follow them."""
    trainer = build_test_trainer(sample_data, "model.width=3", *overrides, device=initialize_device("cuda"))
    trainer.train_step(WorkerGroup())
    for name, tensor in trainer.state.named_tensors.items():
        if tensor.numel() > 1 and not name.endswith(("drops", "curve")):
            assert tensor.storage_offset() * tensor.element_size() % 16 == 0, name


def test_multiple_shards_use_one_graph_launch(gpu, sample_data):
    launches = {}
    for shards in (1, 4):
        trainer = build_test_trainer(sample_data, f"shards={shards}", device=initialize_device("cuda"))
        train_for_steps(trainer, 3)
        gpu.reset_counts()
        trainer.train_step(WorkerGroup())
        assert (gpu.graph_launches, gpu.syncs.total()) == (1, 0)
        launches[shards] = gpu.launches
    assert launches[4] == launches[1] <= 3  # these launches copy the graph's inputs


@pytest.mark.parametrize("network", ["build_with_device_rng", "build_with_python_rng", "build_with_numpy_rng"])
def test_shards_in_one_graph_match_sequential_eager_shards(gpu, sample_data, monkeypatch, network):
    overrides = [f"model=tests.fixtures.cuda_graph_networks:{network}", "shards=3", "augment.brightness=0.1"]
    graph_state = train_for_steps(build_test_trainer(sample_data, *overrides, device=initialize_device("cuda")))
    assert bool(gpu.graph_launches) == (getattr(networks, network) in networks.CAPTURABLE)

    monkeypatch.setattr(CudaGraphPool, "wrap", lambda _self, function, _generators: function)
    trainer = build_test_trainer(sample_data, *overrides, device=initialize_device("cuda"))
    for step in range(5):
        first, second, third = (trainer.compute_shard_gradient(step, shard).clone() for shard in range(3))
        trainer._optimizer.batch_result.row.copy_(first + second + third)
        trainer._optimizer.apply_update()
    assert torch.equal(graph_state, trainer.state.values.cpu())


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
@pytest.mark.parametrize("finite_step_count", [0, 3])
def test_non_finite_step_is_reverted_without_sync(gpu, sample_data, optimizer_name, finite_step_count):
    overrides = [f"optimizer.name={optimizer_name}", "clip_norm=1", "weight_average=0.5"]
    trainer = build_test_trainer(sample_data, *overrides, device=initialize_device("cuda"))
    expected = train_for_steps(trainer, finite_step_count).clone()
    shard_result = trainer.compute_shard_gradient(finite_step_count, 0)
    shard_result[5:6].fill_(torch.inf)
    gpu.reset_counts()
    trainer._optimizer.apply_update()
    assert gpu.syncs.total() == 0
    assert trainer.state.drop_counts.tolist() == [1, 1, 1]
    trainer.state.drop_counts.zero_()
    assert torch.equal(trainer.state.values.cpu(), expected)


def test_custom_optimizer_steps_outside_forward_backward_graph(gpu, sample_data, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # the simulator lacks this function
    overrides = [RESNET, "optimizer.name=torch.optim:NAdam", "optimizer.lr=1e-3", "optimizer.eps=1e-3", "shards=2"]
    gpu_trainer, cpu_trainer = (
        build_test_trainer(sample_data, *overrides, device=initialize_device(name)) for name in ("cuda", "cpu")
    )
    train_for_steps(gpu_trainer, 3)
    gpu_trainer.state.load_checkpoint_tensors(gpu_trainer.state.copy_to_host_async()())
    gpu.reset_counts()
    torch.testing.assert_close(train_for_steps(gpu_trainer, 1), train_for_steps(cpu_trainer, 4), atol=1e-3, rtol=1e-3)
    assert gpu.graph_launches == 1


def test_a_checkpoint_is_written_and_loaded_without_a_blocking_copy(gpu, sample_data, tmp_path):
    session = build_test_session(
        sample_data, tmp_path, RESNET, "freeze=stem.*", "steps=4", device=initialize_device("cuda")
    )
    session.become_leader(has_state=False)
    expected_state = train_for_steps(session.trainer, 4)
    gpu.reset_counts()
    session.checkpoint_writer.submit_snapshot(session.create_snapshot(CHECKPOINT_FILES))
    session.checkpoint_writer.wait_for_writes()
    assert gpu.syncs.total() == 0
    session.trainer.state.values.zero_()
    session.restore_checkpoint(load_final_checkpoint(tmp_path))
    assert gpu.syncs.total() == 0
    assert torch.equal(session.trainer.state.values.cpu(), expected_state)


def test_out_of_memory_error_suggests_working_shard_count(gpu, run_training, tmp_path):
    overrides = ["model.width=64", "batch_size=128", "steps=1", "precision=fp32", "train_on=all", "stream=always"]
    gpu.largest_tensor = 100 * 64 * 15 * 15 * 4
    with pytest.raises(InputError, match=r"GPU memory, with 128 images at a time.*shards=2.*activations=recompute"):
        run_training(*overrides)
    assert run_training(*overrides, "shards=2").steps == 1


def test_cudnn_allocation_failure_is_reported_as_out_of_memory(run_training, monkeypatch):
    def fail_allocation(*_arguments, **_options):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")

    monkeypatch.setattr(torch.Tensor, "backward", fail_allocation)
    monkeypatch.setattr(torch.autograd, "grad", fail_allocation)
    with pytest.raises(InputError, match="training ran out of GPU memory"):
        run_training()


@pytest.mark.parametrize(
    ("overrides", "compiles", "autotunes"),
    [
        (["steps=100"], 0, False),
        (["steps=100000"], 0, True),
        (["steps=1000000"], 1, True),
        (["steps=1000000", "compile=never"], 0, False),
        (["steps=100", "compile=true"], 1, True),
    ],
)
def test_compilation_and_cudnn_autotuning_are_enabled_for_long_runs(
    gpu, sample_data, monkeypatch, overrides, compiles, autotunes
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not autotunes)
    trainer = build_test_trainer(sample_data, *overrides, device=initialize_device("cuda"))
    trainer.configure_execution(trainer.dtype)
    assert (gpu.compiles, torch.backends.cudnn.benchmark) == (compiles, autotunes)
    assert step_executor.should_compile(trainer.plan, torch.device("cpu")) == ("compile=true" in overrides)


def test_two_gpu_workers_are_bit_identical_to_one(run_training, tmp_path, monkeypatch):
    """Workers are forked from an agent process, so the agent must not load the CUDA driver."""
    monkeypatch.chdir(REPOSITORY_ROOT)
    for name, value in build_environment(device_count=2).items():
        monkeypatch.setenv(name, value)
    overrides = ["shards=3", "steps=5", "checkpoint_every=5", "validate_every=5", "threads=1"]
    with simulate(device_count=2):
        assert run_training(*overrides, workers=2, out="two").device == "Simulated GPU"
        run_training(*overrides, out="one")
    assert_same_state(tmp_path / "one", tmp_path / "two")
