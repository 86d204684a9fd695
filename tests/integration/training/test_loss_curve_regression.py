"""The default recipe reproduces a recorded loss curve on the first 2,560 training images of CIFAR-10."""

import numpy as np
import pytest
import torch

from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.settings.parsing import parse_pairs
from trainyard.training.builder import build_trainer
from trainyard.training.data_loading.loaders import DeviceDataLoader
from trainyard.training.plan import TrainingPlan, resolve_recipe
from trainyard.training.worker_group import WorkerGroup

IMAGE_COUNT = 2560
CIFAR_RECORD_BYTES = 3073  # a label byte, followed by the pixels
#: These overrides only reduce the size of the run, so that the test takes seconds.
SMALL_RUN_OVERRIDES = ["model.widths=32,64,64", "steps=40", "batch_size=128", "precision=fp32"]
#: The mean loss over each ten steps. Uniform predictions have a loss of 2.303.
EXPECTED_LOSSES = [2.180, 1.917, 1.738, 1.645]
#: Instruction sets, thread counts and bf16 change the loss by up to 0.01. Untrained convolutions increase it by 0.47.
TOLERANCE = 0.04


def test_default_recipe_matches_recorded_loss_curve(cifar_root):
    batch_path = cifar_root / "cifar-10-batches-bin/data_batch_1.bin"
    records = np.fromfile(batch_path, np.uint8, IMAGE_COUNT * CIFAR_RECORD_BYTES).reshape(IMAGE_COUNT, -1)
    images = torch.from_numpy(records[:, 1:].copy()).view(-1, 3, 32, 32)
    labels = torch.from_numpy(records[:, 0]).long()
    metadata = PrepareResult(
        dataset="cifar10",
        synthetic=False,
        classes=list("0123456789"),
        splits={"train": IMAGE_COUNT, "validation": 0, "test": 0},
        image_shape=(3, 32, 32),
        mean=[0.491, 0.482, 0.447],
        std=[0.247, 0.243, 0.262],
    )
    plan = TrainingPlan(resolve_recipe(load_recipe("speedrun", parse_pairs(SMALL_RUN_OVERRIDES)), 1), metadata)
    trainer = build_trainer(plan, DeviceDataLoader(images, labels, plan.recipe))

    for _ in range(plan.step_count):
        trainer.train_step(WorkerGroup())

    loss_sums, _, image_counts = trainer.state.curve[: plan.step_count].view(-1, 10, 3).sum(1).T
    assert (loss_sums / image_counts).tolist() == pytest.approx(EXPECTED_LOSSES, abs=TOLERANCE)
