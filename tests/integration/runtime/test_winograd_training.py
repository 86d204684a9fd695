"""Winograd convolution in training and evaluation, with the unpatched cost model."""

import shutil

import torch
from torch import nn

from tests.fixtures.commands import QUICK_TRAINING_OVERRIDES, load_final_checkpoint
from tests.fixtures.training_builders import build_test_trainer
from tests.fixtures.worker_groups import CPU_DEVICE, run_on_each_rank
from trainyard.evaluation.evaluator import Evaluator
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES
from trainyard.runtime.winograd import convolution
from trainyard.training.worker_group import WorkerGroup

WIDE_NETWORK_OVERRIDES = [
    "model=tests.integration.runtime.test_winograd_training:build_wide_network",
    *("precision=fp32", "batch_size=128", "shards=2", "steps=4", "checkpoint_every=2"),
]


def build_wide_network(num_classes):
    """Return a network with one convolution that is wide enough for the Winograd algorithm."""
    layers = [nn.Conv2d(3, 128, 4, 4), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes))


def test_two_workers_are_bit_identical_to_one_worker(sample_data):
    *rank_trainers, reference = [build_test_trainer(sample_data, *WIDE_NETWORK_OVERRIDES) for _ in range(3)]
    for _ in range(2):
        reference.train_step(WorkerGroup())

    def train_rank(worker_group):
        worker_group.rendezvous(None)
        for _ in range(2):
            rank_trainers[worker_group.rank].train_step(worker_group)

    run_on_each_rank(train_rank, 2)
    for trainer in rank_trainers:
        torch.testing.assert_close(trainer.state.named_tensors, reference.state.named_tensors, rtol=0, atol=0)


def test_run_is_close_to_direct_convolution_and_resumes_bit_identically(cli, sample_data, tmp_path, monkeypatch):
    def train_network(run_directory):
        overrides = [*QUICK_TRAINING_OVERRIDES, *WIDE_NETWORK_OVERRIDES]
        cli("train", data=sample_data, recipe="sample", set=overrides, out=run_directory)
        return load_final_checkpoint(run_directory).tensors

    winograd_tensors = train_network(tmp_path / "winograd")
    with monkeypatch.context() as patch:
        patch.setattr(convolution, "select_plan", lambda *_: None)
        direct_tensors = train_network(tmp_path / "direct")
    interrupted_run = shutil.copytree(tmp_path / "winograd", tmp_path / "interrupted")
    for name in ("result.json", CHECKPOINT_FILES.format_name(4)):
        (interrupted_run / name).unlink()

    torch.testing.assert_close(train_network(interrupted_run), winograd_tensors, rtol=0, atol=0)
    torch.testing.assert_close(winograd_tensors, direct_tensors, atol=1e-3, rtol=1e-3)
    assert not all(map(torch.equal, winograd_tensors.values(), direct_tensors.values()))


def test_optimized_evaluation_matches_fp32_predictions_on_near_ties():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build_wide_network(2).eval()
        images = torch.randint(256, (256, 3, 32, 32), dtype=torch.uint8)
    with torch.no_grad():
        # Move the decision boundary to the median margin, so that many images are near a tie.
        margins = (model(images / 255) @ torch.tensor([1.0, -1])).sort().values
        model[-1].bias[1] += margins[127:129].mean()
    labels = torch.arange(256) % 2
    reference = Evaluator(model, CPU_DEVICE, torch.float32, optimize_model=False)(images, labels)
    optimized = Evaluator(model, CPU_DEVICE, torch.float32, optimize_model=True)(images, labels)
    assert reference.predicted.sum() == 128
    assert torch.equal(optimized.predicted, reference.predicted)
    assert optimized.correct_count == reference.correct_count
