"""Class balancing by resampling, loss weights and logit adjustment."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

from tests.fixtures.training_builders import build_test_trainer, load_batch_at
from trainyard.data import prepared_dataset
from trainyard.errors import InputError
from trainyard.training.data_loading.loaders import sample_balanced_repeat_counts
from trainyard.training.finetuning import fit_logistic_regression
from trainyard.training.optimization.objective import Loss

CLASS_SIZES = {"common": 90, "medium": 24, "rare": 6}


@pytest.fixture
def imbalanced_data(cli, tmp_path, monkeypatch):
    """A prepared dataset with `CLASS_SIZES` training images, in files of seven images."""
    monkeypatch.setattr(prepared_dataset, "DATA_FILE_BYTES", 7 * 3 * 8 * 8)
    rng = np.random.default_rng(0)
    for split, class_sizes in {"train": CLASS_SIZES, "test": dict.fromkeys(CLASS_SIZES, 1)}.items():
        for class_name, image_count in class_sizes.items():
            directory = tmp_path / "images" / split / class_name
            directory.mkdir(parents=True)
            for index in range(image_count):
                Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(directory / f"{index}.png")
    cli("prepare", dataset="folder", source=tmp_path / "images", validation=0, out=tmp_path / "data")
    return tmp_path / "data"


@given(st.lists(st.integers(0, 6), min_size=1, max_size=200), st.integers(0, 99))
def test_repeat_counts_are_balanced_across_and_within_classes(labels, seed):
    labels = np.array(labels)
    repeat_counts = sample_balanced_repeat_counts(labels, np.random.default_rng(seed))
    counts_by_class = [repeat_counts[labels == label] for label in set(labels)]
    assert repeat_counts.sum() == len(labels)
    assert np.ptp([sum(counts) for counts in counts_by_class]) <= 1
    assert max(map(np.ptp, counts_by_class)) <= 1


@pytest.mark.parametrize("loader_override", ["stream=never", "stream=always", "augment.transform=torch.nn:Identity"])
def test_balanced_sampling_equalizes_classes_and_covers_all_images(imbalanced_data, loader_override):
    overrides = ["model=mlp", "balance=sampling", "augment={pad: 0, flip: none}", loader_override]
    loader, other_loader = (build_test_trainer(imbalanced_data, *overrides).data_loader for _ in range(2))
    batches = [load_batch_at(loader, start, start + 15) for start in range(0, 20 * 120, 15)]
    pixels, labels = map(torch.cat, zip(*batches, strict=True))
    assert {tuple(epoch_labels.bincount().tolist()) for epoch_labels in labels.split(120)} == {(40, 40, 40)}
    assert len(pixels.unique(dim=0)) == 120
    assert torch.equal(load_batch_at(other_loader, 235, 245)[0], pixels[235:245])


@pytest.mark.parametrize(
    ("overrides", "expected_weights"),
    [
        (["balance=weights"], [40 / 90, 40 / 24, 40 / 6]),
        (["balance=weights", "stream=always"], [40 / 90, 40 / 24, 40 / 6]),
        (["class_weights={rare: 21}"], [0.5, 0.5, 10.5]),
        (["class_weights.rare=4", "balance=sampling"], [0.5, 0.5, 2]),
    ],
)
def test_weighted_loss_matches_torch_with_unit_mean_weights(imbalanced_data, overrides, expected_weights):
    logits, labels = torch.randn(6, 3), torch.arange(6) % 3
    trainer = build_test_trainer(imbalanced_data, "model=mlp", *overrides)
    loss = Loss(trainer.plan, trainer.data_loader)(logits, labels, torch.zeros(1))
    expected = functional.cross_entropy(logits, labels, torch.tensor(expected_weights), reduction="sum")
    assert torch.allclose(loss, expected)


@pytest.mark.parametrize(
    "override", ["label_smoothing=0", "label_smoothing=0.2", "loss=torch.nn.functional:cross_entropy"]
)
def test_logit_adjustment_makes_uniform_logits_stationary(imbalanced_data, override):
    trainer = build_test_trainer(imbalanced_data, "model=mlp", "balance=scores", override)
    logits = torch.zeros(3, requires_grad=True)
    labels = torch.from_numpy(trainer.data_loader.labels)
    Loss(trainer.plan, trainer.data_loader)(logits.expand(120, 3), labels, torch.zeros(1)).backward()
    assert logits.grad.abs().max() < 1e-4


@pytest.mark.parametrize(("balance_classes", "expected"), [(False, [0.75, 0.25]), (True, [0.5, 0.5])])
def test_linear_probe_learns_class_prior_unless_balanced(balance_classes, expected):
    labels = (torch.arange(80) < 20).long()
    _, bias = fit_logistic_regression(torch.ones(80, 2), labels, 2, balance_classes=balance_classes)
    assert bias.softmax(0).tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("override", "message"),
    [("class_weights.rar=2", "no class 'rar': did you mean 'rare'"), ("class_weights=balanced", "balance=weights")],
)
def test_invalid_class_weights_are_rejected_with_suggestion(imbalanced_data, override, message):
    with pytest.raises(InputError, match=message):
        build_test_trainer(imbalanced_data, "model=mlp", override)
