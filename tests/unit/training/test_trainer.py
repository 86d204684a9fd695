"""Compares the training step, schedules and data loader with reference implementations in plain PyTorch."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.fixtures.training_builders import CPU, load_batch_at
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.settings.parsing import parse_pairs
from trainyard.schemas.settings.recipe import ScheduleSettings
from trainyard.storage import parse_storage_path
from trainyard.training.builder import build_trainer, create_data_loader
from trainyard.training.data_loading.loaders import DeviceDataLoader
from trainyard.training.optimization import flat_optimizer
from trainyard.training.optimization.flat_optimizer import compute_lr_multipliers, orthogonalize_matrix
from trainyard.training.plan import TrainingPlan, resolve_recipe
from trainyard.training.worker_group import WorkerGroup

MODEL_WITHOUT_BATCH_NORM = "model=tests.fixtures.networks:ContiguousOnlyNetwork"


def build_constant_lr_trainer(data_directory, *overrides):
    dataset = PreparedDataset(parse_storage_path(data_directory))
    overrides = ["precision=fp32", "batch_size=8", "schedule.kind=constant", "schedule.warmup=0", *overrides]
    plan = TrainingPlan(resolve_recipe(load_recipe("sample", parse_pairs(overrides)), 1), dataset.metadata)
    return build_trainer(plan, create_data_loader(plan, dataset, CPU))


def exclude_vectors_from_decay(parameters):
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0},
    ]


#: Factories of the equivalent torch.optim optimizer, by recipe overrides.
REFERENCE_OPTIMIZERS = {
    "optimizer.nesterov=false": lambda params: torch.optim.SGD(params, 0.01, momentum=0.9, weight_decay=0.1),
    "optimizer.nesterov=true": lambda params: torch.optim.SGD(
        params, 0.01, momentum=0.9, weight_decay=0.1, nesterov=True
    ),
    f"optimizer.name=adam {MODEL_WITHOUT_BATCH_NORM}": lambda params: torch.optim.Adam(params, 0.01, weight_decay=0.1),
    f"optimizer.name=adamw {MODEL_WITHOUT_BATCH_NORM}": lambda params: torch.optim.AdamW(
        params, 0.01, weight_decay=0.1
    ),
    "optimizer.name=adamw optimizer.betas=0.8,0.95 optimizer.eps=1e-3 optimizer.decay=weights": lambda params: (
        torch.optim.AdamW(exclude_vectors_from_decay(params), 0.01, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1)
    ),
}


@pytest.mark.parametrize("clip_norm", [None, 0.05])
@pytest.mark.parametrize("overrides", REFERENCE_OPTIMIZERS)
def test_update_rule_matches_torch_optim(sample_data, monkeypatch, overrides, clip_norm):
    monkeypatch.setattr(flat_optimizer, "_CPU_CHUNK_LENGTH", 1000)
    base_overrides = ["optimizer.lr=0.01", "optimizer.weight_decay=0.1", "optimizer.decay=all"]
    base_overrides += [f"clip_norm={clip_norm or ''}", "steps=5", "schedule.kind=cosine"]
    trainer = build_constant_lr_trainer(sample_data, *base_overrides, *overrides.split())
    reference = copy.deepcopy(trainer.model)
    optimizer = REFERENCE_OPTIMIZERS[overrides](list(reference.parameters()))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for step in range(5):
        pixels, labels = load_batch_at(trainer.data_loader, 8 * step, 8 * step + 8)
        optimizer.zero_grad()
        functional.cross_entropy(reference(pixels), labels).backward()
        if clip_norm:
            assert torch.nn.utils.clip_grad_norm_(reference.parameters(), clip_norm) > clip_norm
        optimizer.step()
        scheduler.step()
        trainer.train_step(WorkerGroup())
    torch.testing.assert_close(trainer.model.state_dict(), reference.state_dict(), atol=2e-4, rtol=1e-3)


def test_muon_matches_torch_optim_on_renormalized_weights(sample_data):
    """The comparison is loose: torch.optim.Muon computes in bf16, does not fix the norm, and takes only matrices."""
    trainer = build_constant_lr_trainer(
        sample_data,
        "model={name: mlp, hidden: 24}",
        "optimizer={name: muon, weight_decay: 0}",
        "optimizer.groups.biases={match: '*.bias', lr: 1e-30}",
    )
    reference = copy.deepcopy(trainer.model)
    actual_matrices = [parameter for parameter in trainer.model.parameters() if parameter.ndim == 2]
    expected_matrices = [parameter for parameter in reference.parameters() if parameter.ndim == 2]
    optimizer = torch.optim.Muon(expected_matrices, 0.2, weight_decay=0, momentum=0.9, nesterov=True, ns_steps=3)
    for step in range(3):
        pixels, labels = load_batch_at(trainer.data_loader, 8 * step, 8 * step + 8)
        optimizer.zero_grad()
        functional.cross_entropy(reference(pixels), labels).backward()
        for matrix in expected_matrices:
            matrix.data *= len(matrix) ** 0.5 / matrix.data.norm()
        initial_matrices = [matrix.detach().clone() for matrix in expected_matrices]
        optimizer.step()
        trainer.train_step(WorkerGroup())
        for actual, expected, initial in zip(actual_matrices, expected_matrices, initial_matrices, strict=True):
            assert (actual - expected).norm() < 0.1 * (expected - initial).norm()
            expected.data.copy_(actual)


def test_gradient_below_clip_norm_is_unchanged(sample_data):
    unclipped = build_constant_lr_trainer(sample_data)
    clipped = build_constant_lr_trainer(sample_data, "clip_norm=1000")
    for trainer in (unclipped, clipped):
        trainer.train_step(WorkerGroup())
    assert torch.equal(unclipped.state.values, clipped.state.values)


def test_uneven_shards_match_unsharded_batch_without_batch_norm(sample_data):
    unsharded, sharded = (
        build_constant_lr_trainer(sample_data, MODEL_WITHOUT_BATCH_NORM, f"shards={count}") for count in (1, 3)
    )
    for trainer in (unsharded, sharded) * 2:
        trainer.train_step(WorkerGroup())
    torch.testing.assert_close(sharded.model.state_dict(), unsharded.model.state_dict())


def test_checkpoint_tensors_hold_averaged_weights(sample_data):
    trainer = build_constant_lr_trainer(sample_data, "steps=4", "weight_average=1")
    state_dicts = []
    for _ in range(4):
        trainer.train_step(WorkerGroup())
        state_dicts.append(copy.deepcopy(trainer.model.state_dict()))
    for name in ("network.stem.weight", "network.bn.running_var"):
        expected = torch.stack([state_dict[name] for state_dict in state_dicts]).mean(0)
        torch.testing.assert_close(trainer.state.named_tensors[name], expected)


@pytest.mark.parametrize("shape", [(16, 144), (64, 24)])
def test_orthogonalization_moves_singular_values_close_to_one(shape):
    matrix = torch.randn(shape, generator=torch.manual_seed(0))
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(matrix, torch.float32))
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.3


def test_step_schedule_milestones_scale_with_run_length():
    schedule = load_recipe("resnet32").schedule
    multipliers = compute_lr_multipliers(schedule, np.array([0, 39_999, 40_000, 60_000, 80_000]), 90_000)
    assert multipliers == pytest.approx([1, 1, 0.1, 0.01, 0.001])
    assert compute_lr_multipliers(schedule, np.array([39, 40, 80]), 90) == pytest.approx([1, 0.1, 0.001])


@given(
    st.sampled_from(["constant", "linear", "cosine", "step", "exponential"]), st.integers(1, 300), st.floats(0, 0.99)
)
def test_lr_multiplier_is_positive_until_last_step(kind, step_count, warmup):
    schedule = ScheduleSettings(kind=kind, warmup=warmup)
    multipliers = compute_lr_multipliers(schedule, np.arange(step_count + 1), step_count)
    assert ((multipliers[:-1] > 0) & (multipliers[:-1] <= 1)).all()
    assert multipliers[-1] == 0


def create_random_loader(image_count, *overrides):
    """Return a loader over random images whose labels are their indices, and those images."""
    images = torch.randint(1, 256, (image_count, 3, 8, 8), dtype=torch.uint8, generator=torch.manual_seed(0))
    return DeviceDataLoader(images, torch.arange(image_count), load_recipe("sample", parse_pairs(overrides))), images


@given(st.integers(1, 40), st.integers(1, 100))
def test_epoch_contains_each_image_once_for_any_batch_size(image_count, batch_size):
    loader, _ = create_random_loader(image_count)
    batches = [loader.get_sample_rows(start, start + batch_size) for start in range(0, 2 * image_count, batch_size)]
    rows = torch.cat(batches)[: 2 * image_count]
    assert torch.equal(rows, loader.get_sample_rows(0, 2 * image_count))
    first_epoch, second_epoch = rows[:, 0].view(2, image_count).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(image_count))


@pytest.mark.parametrize(("pad_mode", "torch_pad_mode"), [("zeros", "constant"), ("reflect", "reflect")])
def test_crops_and_flips_match_tensor_slicing(pad_mode, torch_pad_mode):
    loader, images = create_random_loader(30, f"augment.pad_mode={pad_mode}")
    rows = loader.get_sample_rows(0, 30)
    for pixels, label, (index, top, left, is_flipped, *_) in zip(*loader.load_batch(rows), rows.tolist(), strict=True):
        expected = functional.pad(images[index] / 255, [2] * 4, torch_pad_mode)[:, top : top + 8, left : left + 8]
        assert label == index
        assert torch.equal(pixels, expected.flip(2) if is_flipped else expected)


def test_alternating_flip_inverts_each_image_between_epochs():
    loader, _ = create_random_loader(30, "augment.flip=alternate")
    first_flips, second_flips = (rows[rows[:, 0].argsort(), 3] for rows in loader.get_sample_rows(0, 60).split(30))
    assert (first_flips != second_flips).all()
    assert 0 < first_flips.sum() < 30
