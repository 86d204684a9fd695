"""Runs every command, strategy and architecture on the simulated GPU, which raises if an operation mixes devices."""

import numpy as np
import pytest
import torch
from PIL import Image

from tests.fixtures import cuda_graph_networks as networks
from tests.fixtures.commands import assert_same_state
from tests.fixtures.cuda_graph_checks import disable_cuda_graphs
from trainyard.schemas.settings.registry import NETWORKS, STRATEGIES

TINY_CNN = "tests.fixtures.networks:build_tiny_cnn"
SHORT_RUN_OVERRIDES = ["steps=4", "batch_size=8", "checkpoint_every=4", "validate_every=4", "optimizer.lr=1e-3"]
#: A recipe for each architecture, and overrides that make the network small.
ARCHITECTURES = {
    "resnet": ("resnet32", ["model.depth=8", "precision=fp32"]),
    "speednet": ("speedrun", ["model.widths=24,24"]),
    "mlp": ("mlp", ["precision=fp16"]),
    "cnn": ("sample", ["model=cnn", "precision=fp32"]),
    "capsules": ("capsules", ["model.widths=8,2,2,2"]),
    "timm": ("finetune", ["model=timm/test_vit", "init.weights=", "resize=32", "augment.area=0.5"]),
    "torchvision": ("sample", ["model=torchvision/squeezenet1_1"]),
}
FEATURE_OVERRIDES = [
    ["adversary.method=nfgsm", "weight_average=0.5"],
    ["adversary.method=trades", "adversary.steps=2", "adversary.norm=l2"],
    ["augment.cutout=4", "augment.brightness=0.1", "augment.saturation=0.1", "augment.offset=0.1", "augment.gain=0.1"],
    ["freeze=*,!6.*", "histograms=true", "stream=always"],
    ["activations=recompute"],
    ["activations=offload"],
    ["shards=3"],
]


@pytest.fixture(scope="module")
def small_dataset(cli, tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("small-dataset"), np.random.default_rng(0)
    for index in range(40):
        (class_directory := directory / f"images/{'test' if index < 6 else 'train'}/{index % 3}").mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(class_directory / f"{index}.png")
    cli("prepare", dataset="folder", source=directory / "images", out=directory / "data")
    return directory / "data"


@pytest.fixture
def train_and_compare_with_eager(cli, gpu, small_dataset, tmp_path):
    """A function that trains without and then with CUDA graphs, and asserts that the final states are identical.

    The function returns the directory of the second run. The counters of `gpu` then cover only that run.
    """

    def train(recipe, overrides):
        flags = {"data": small_dataset, "recipe": recipe, "set": [*SHORT_RUN_OVERRIDES, *overrides]}
        with disable_cuda_graphs():
            cli("train", **flags, out=tmp_path / "eager")
        gpu.reset_counts()
        cli("train", **flags, out=tmp_path / "run")
        assert gpu.failed_captures == 0
        assert_same_state(tmp_path / "run", tmp_path / "eager")
        return tmp_path / "run"

    return train


def test_architecture_table_covers_every_registered_network():
    assert ARCHITECTURES.keys() >= NETWORKS.keys()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_architecture_is_trained_evaluated_and_attacked_with_graphs(
    cli, gpu, train_and_compare_with_eager, small_dataset, tmp_path, architecture
):
    run = train_and_compare_with_eager(*ARCHITECTURES[architecture])
    assert gpu.graph_launches >= 2
    evaluation = cli("evaluate", data=small_dataset, run=run, out=tmp_path / "evaluation")
    gpu.reset_counts()
    output = cli("attack", data=small_dataset, model=run, attack="pgd", steps=4, out=tmp_path / "attack")
    assert output.clean_correct / output.count == evaluation.accuracy
    assert (gpu.captures > 0, gpu.failed_captures) == (output.clean_correct > 0, 0)
    assert gpu.syncs.total() <= 40


@pytest.mark.parametrize("overrides", FEATURE_OVERRIDES, ids=lambda overrides: overrides[0])
def test_training_feature_with_graphs_matches_eager(train_and_compare_with_eager, overrides):
    train_and_compare_with_eager("sample", [f"model={TINY_CNN}", "precision=fp32", *overrides])


@pytest.mark.parametrize("build_network", networks.CAPTURABLE + networks.HOST_DEPENDENT)
def test_training_stochastic_or_stateful_network_matches_eager(gpu, train_and_compare_with_eager, build_network):
    train_and_compare_with_eager(
        "sample", [f"model=tests.fixtures.cuda_graph_networks:{build_network.__name__}", "steps=8"]
    )
    assert (gpu.graph_launches > 0) == (build_network in networks.CAPTURABLE)


def test_training_falls_back_to_eager_after_failed_capture(gpu, run_training, tmp_path):
    overrides = ["model=tests.fixtures.cuda_graph_networks:build_with_sync_during_capture", "shards=2", "steps=6"]
    run_training(*overrides, out="failed")
    assert gpu.failed_captures == 1
    with disable_cuda_graphs():
        run_training(*overrides, out="eager")
    assert_same_state(tmp_path / "failed", tmp_path / "eager")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_with_graphs_matches_eager(gpu, train_and_compare_with_eager, strategy):
    train_and_compare_with_eager("sample", [f"model={TINY_CNN}", f"strategy={strategy}", "shards=2"])
    assert gpu.graph_launches > 0


@pytest.mark.parametrize("shards", [1, 2])
def test_training_step_does_not_sync(cli, gpu, small_dataset, tmp_path, shards, monkeypatch):
    # Disable progress polling, which would make the sync count depend on elapsed time.
    monkeypatch.setattr("trainyard.training.loop._PROGRESS_POLL_SECONDS", float("inf"))

    def count_syncs(steps):
        gpu.reset_counts()
        step_overrides = [f"{key}={steps}" for key in ("steps", "checkpoint_every", "validate_every")]
        overrides = [*SHORT_RUN_OVERRIDES, f"model={TINY_CNN}", f"shards={shards}", *step_overrides]
        cli("train", data=small_dataset, recipe="sample", set=overrides, out=tmp_path / str(steps))
        return gpu.syncs.total()

    assert count_syncs(106) - count_syncs(6) <= 10


def test_evaluate_loads_checkpoints_with_bounded_blocking_copies(cli, gpu, sample_data, sample_run, tmp_path):
    def count_blocking_copies(checkpoints):
        gpu.reset_counts()
        cli("evaluate", data=sample_data, run=sample_run, checkpoints=checkpoints, limit=16, out=tmp_path / checkpoints)
        return sum(
            count
            for call_site, count in gpu.blocking_copies.items()
            if not call_site.startswith("evaluation/evaluator.py")
        )

    assert count_blocking_copies("latest") <= 8
    assert count_blocking_copies("all") <= 8


def test_out_of_memory_does_not_change_evaluation(cli, gpu, sample_data, sample_run, tmp_path):
    flags = {"data": sample_data, "run": sample_run, "checkpoints": "latest", "limit": 100, "precision": "fp32"}
    unlimited = cli("evaluate", **flags, out=tmp_path / "unlimited")
    gpu.largest_tensor = 30 * 16 * 32 * 32 * 4
    assert cli("evaluate", **flags, out=tmp_path / "limited").confusion == unlimited.confusion


def test_replay_compare_and_profile_run_on_gpu(cli, gpu, sample_data, sample_evaluation, sample_attack, tmp_path):
    replay_result = cli(
        "attack", data=sample_data, model=sample_evaluation, replay=sample_attack, out=tmp_path / "replay"
    )
    comparison = cli(
        "compare", data=sample_data, evaluations=sample_evaluation, attacks=sample_attack, out=tmp_path / "comparison"
    )
    assert comparison.transfer == [[replay_result.results[-1].robust_accuracy]]
    assert gpu.launches > 0
    profile = cli(
        "profile",
        data=sample_data,
        recipe="sample",
        set=[*SHORT_RUN_OVERRIDES, f"model={TINY_CNN}"],
        out=tmp_path / "profile",
    )
    assert profile.device == torch.cuda.get_device_name()
    assert gpu.failed_captures == 0


def test_export_and_publish_of_gpu_trained_model_launch_no_kernels(cli, gpu, small_dataset, tmp_path):
    run, evaluation, export, report = (tmp_path / name for name in ("run", "evaluation", "export", "report"))
    cli("train", data=small_dataset, recipe="sample", set=[*SHORT_RUN_OVERRIDES, "model=mlp"], out=run)
    cli("evaluate", data=small_dataset, run=run, out=evaluation)
    gpu.reset_counts()
    assert not cli("export", model=evaluation, out=export).left_out
    cli("report", evaluation=evaluation, export=export, promotion="force", out=report)
    cli("gate", report=report)
    cli("publish", export=export, report=report, to=tmp_path / "stable")
    assert gpu.launches == 0
