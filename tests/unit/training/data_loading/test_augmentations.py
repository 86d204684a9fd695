"""Compares the built-in augmentations with timm's implementations."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment
from timm.data.mixup import Mixup
from timm.data.random_erasing import RandomErasing
from timm.loss import SoftTargetCrossEntropy
from torch.nn import functional

from tests.fixtures.training_builders import CPU, build_test_trainer
from trainyard.schemas.settings.augmentation import AugmentationSettings
from trainyard.training.data_loading import augmentations
from trainyard.training.data_loading.augmentations import OPERATIONS, ImageMixer, apply_augmentations, apply_randaugment


def create_smooth_image(channel_count):
    low_resolution = torch.rand(1, channel_count, 6, 8, generator=torch.manual_seed(0))
    return (functional.interpolate(low_resolution, (48, 64), mode="bilinear") * 200 + 20).round() / 255


def test_randaugment_operation_names_match_timm():
    assert sorted(OPERATIONS) == sorted(auto_augment.rand_augment_choices("default", increasing=True))


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_randaugment_operation_matches_timm(name, channel_count, monkeypatch):
    pixels = create_smooth_image(channel_count)
    image = Image.fromarray((pixels[0] * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy())
    options = {"img_mean": (128,) * channel_count, "interpolation": Image.Resampling.BILINEAR}
    # Pillow does not interpolate at the border of a warped image, so some pixels of geometric operations differ.
    quantile = 0.94 if name.startswith(("Rotate", "Shear", "Translate")) else 1
    for magnitude, sign in [(3, 1), (9, -1), (10, 1)]:
        monkeypatch.setattr("random.random", lambda sign=sign: 0.5 - sign / 4)
        expected = np.atleast_3d(auto_augment.AugmentOp(name, 1, magnitude, options)(image))
        actual = OPERATIONS[name](pixels, torch.full((1, 1, 1, 1), sign * magnitude / 10)).clamp(0, 1)
        errors = abs(actual[0].permute(1, 2, 0).numpy() * 255 - expected)
        assert np.quantile(errors, quantile) < 2


@pytest.mark.parametrize("image_count", [2, 47])
def test_randaugment_selects_operations_uniformly_for_any_shard_size(image_count, monkeypatch):
    # Each fake operation adds its own ID, so the output identifies the operation that was applied.
    fake_operations = {str(index): lambda pixels, _, index=index: pixels + index / 100 for index in range(1, 16)}
    monkeypatch.setattr(augmentations, "OPERATIONS", fake_operations)
    torch.manual_seed(0)
    pixels = torch.linspace(0, 0.5, image_count).view(-1, 1, 1, 1)
    operation_ids = torch.stack([100 * (apply_randaugment(pixels, 9) - pixels).flatten() for _ in range(1500)])

    assert torch.allclose(operation_ids, operation_ids.round(), atol=1e-3)  # every image keeps its index
    for image_index in (0, -1):
        frequencies = operation_ids[:, image_index].round().long().bincount() / 1500
        assert frequencies.tolist() == pytest.approx([1 / 2] + [1 / 30] * 15, abs=0.02, rel=0.1)


def test_random_erasing_matches_timm_in_frequency_and_area():
    torch.manual_seed(0)
    random.seed(0)
    pixels = torch.full((4000, 1, 32, 32), 2.0)
    actual_areas, expected_areas = (
        (erased != 2).float().mean((1, 2, 3))
        for erased in (
            apply_augmentations(pixels, AugmentationSettings(erase=0.25), 1),
            RandomErasing(0.25, device="cpu")(pixels.clone()),
        )
    )
    assert abs((actual_areas > 0).float().mean() - (expected_areas > 0).float().mean()) < 0.05
    assert abs(actual_areas[actual_areas > 0].mean() - expected_areas[expected_areas > 0].mean()) < 0.025


@pytest.mark.parametrize(("mixup", "cutmix", "probability"), [(0.8, 0, 1), (0, 1, 1), (0.2, 1, 0.5)])
def test_mixing_fractions_match_pixels_and_timm_distribution(mixup, cutmix, probability):
    torch.manual_seed(0)
    np.random.seed(0)
    image_pair = torch.tensor([1.0, 0]).view(2, 1, 1, 1).repeat(1, 1, 24, 32)
    mixer = ImageMixer(AugmentationSettings(mixup=mixup, cutmix=cutmix, mix_chance=probability), CPU)
    pixels, fractions = map(torch.stack, zip(*(mixer(image_pair) for _ in range(2000)), strict=True))
    reference = Mixup(mixup, cutmix, prob=probability, label_smoothing=0, num_classes=2)
    expected_fractions = torch.stack([reference(image_pair.clone(), torch.arange(2))[1][0, 0] for _ in range(2000)])

    assert torch.allclose(pixels.mean((2, 3, 4)), torch.stack([fractions, 1 - fractions], 1), atol=1e-5)
    for threshold in (0.2, 0.5, 0.8, 0.999):
        assert abs((fractions < threshold).float().mean() - (expected_fractions < threshold).float().mean()) < 0.05


@pytest.mark.parametrize("override", ["label_smoothing=0.1", "loss=torch.nn.functional:cross_entropy"])
def test_mixup_loss_matches_timm_soft_target_cross_entropy(sample_data, override):
    trainer = build_test_trainer(sample_data, "augment.mixup=4", override)
    labels, logits = torch.arange(4), torch.randn(4, 10)
    pixels = (labels == 0).float().view(4, 1, 1, 1)
    model_inputs = []

    def record_input(mixed_pixels):
        model_inputs.append(mixed_pixels)
        return logits

    loss_sum, _ = trainer._objective(record_input, pixels, labels, torch.zeros(1))

    fraction, smoothing = model_inputs[0][0].item(), trainer.plan.recipe.label_smoothing
    targets = fraction * functional.one_hot(labels, 10) + (1 - fraction) * functional.one_hot(labels.flip(0), 10)
    assert torch.allclose(loss_sum / 4, SoftTargetCrossEntropy()(logits, targets * (1 - smoothing) + smoothing / 10))
