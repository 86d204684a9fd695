"""Tests augmentation, class balancing and the linear probe on the simulated GPU."""

import pytest
import torch

from tests.fixtures.training_builders import build_test_trainer
from tests.integration.gpu.test_gpu_training import train_for_steps
from trainyard.runtime.cuda_graphs import CudaGraphPool
from trainyard.runtime.device import initialize_device
from trainyard.training.worker_group import WorkerGroup

BUILT_IN_AUGMENTATIONS = "augment={area: 0.5, cutout: 4, randaugment: 9, erase: 0.5, mixup: 1, cutmix: 1}"
CUSTOM_LOSS_AND_TRANSFORM = [
    "loss=tests.fixtures.networks:focal_loss",
    "augment.transform=tests.fixtures.networks:build_random_transform",
]


@pytest.mark.parametrize(
    "overrides",
    [
        [BUILT_IN_AUGMENTATIONS, "balance=scores", "label_smoothing=0.1"],
        ["balance=weights"],
        [*CUSTOM_LOSS_AND_TRANSFORM, "augment.mixup=1", "balance=scores"],
    ],
)
def test_augmented_step_is_one_graph_launch_without_sync_and_matches_eager(gpu, sample_data, monkeypatch, overrides):
    trainer = build_test_trainer(sample_data, *overrides, device=initialize_device("cuda"))
    train_for_steps(trainer, 4)
    gpu.reset_counts()
    trainer.train_step(WorkerGroup())
    assert (gpu.graph_launches, gpu.syncs.total()) == (1, 0)

    monkeypatch.setattr(CudaGraphPool, "wrap", lambda _self, function, _generators: function)
    eager_state = train_for_steps(build_test_trainer(sample_data, *overrides, device=initialize_device("cuda")), 5)
    assert torch.equal(trainer.state.values.cpu(), eager_state)


def test_linear_probe_is_fitted_on_gpu(gpu, sample_data, sample_run):
    overrides = ["model={name: resnet, depth: 8}", f"init.weights={sample_run}", "init.head=probe", "balance=scores"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainyard.training.finetuning.MAX_LINEAR_PROBE_IMAGES", 40)
        patch.setattr("trainyard.training.finetuning._LBFGS_ITERATIONS", 10)
        trainer = build_test_trainer(sample_data, *overrides, device=initialize_device("cuda"))
    logits = trainer.model.eval()(trainer.data_loader.get_first_pixels(40).to(trainer.device))
    assert (logits.argmax(1).cpu().numpy() == trainer.data_loader.labels[:40]).mean() > 0.8
