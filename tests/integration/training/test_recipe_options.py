"""Recipe options for the spread loss, crops, color jitter, activation memory and histograms."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from tests.fixtures.commands import assert_same_state
from trainyard.schemas.settings.augmentation import AugmentationSettings
from trainyard.schemas.settings.recipe import Recipe
from trainyard.training.data_loading.augmentations import apply_augmentations, register_input_jitter
from trainyard.training.optimization.objective import compute_spread_loss, compute_spread_margin


def get_value_range(tensor):
    return [float(tensor.min()), float(tensor.max())]


def test_spread_loss_penalizes_only_incorrect_classes_within_margin():
    logits = torch.tensor([[0.9, 0.6, 0.1], [0.2, 0.1, 0.3]])
    loss = compute_spread_loss(logits, torch.tensor([0, 1]), torch.tensor([0.5]))
    assert loss.item() == pytest.approx(0.2**2 + 0.6**2 + 0.7**2)


def test_default_spread_margin_matches_original_schedule():
    progress = torch.tensor([0, 100_000, 200_000, 300_000]) / 500_000
    margins = compute_spread_margin(progress, *Recipe.model_fields["margin"].default)
    assert margins.tolist() == pytest.approx([0.214, 0.294, 0.595, 0.896], abs=5e-4)


@pytest.mark.parametrize("crop_fraction", [1, 0.5])
def test_random_resized_crop_respects_area_and_aspect_ratio_bounds(crop_fraction):
    torch.manual_seed(0)
    axis = (torch.arange(64) + 0.5) / 64
    coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij")).expand(300, 2, 64, 64)
    cropped = apply_augmentations(coordinates, AugmentationSettings(area=0.1), crop_fraction)
    distance = 16 / (64 * crop_fraction)  # between the indices 24 and 40, as a fraction of the model's input size
    heights, widths = (cropped[:, :, 40, 40] - cropped[:, :, 24, 24]).T / distance
    assert 0.099 < (heights * widths).min() < 0.15
    assert 0.85 < (heights * widths).max() < 1.001
    assert 0.749 < (widths / heights).min() < (widths / heights).max() < 1.334


def test_color_jitter_spans_configured_range():
    torch.manual_seed(0)
    pixels = torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1).expand(500, 3, 1, 1)
    red, green, blue = apply_augmentations(pixels, AugmentationSettings(brightness=0.1, saturation=0.5), 1).flatten(1).T
    assert get_value_range(green) == pytest.approx([0.4, 0.6], abs=0.005)
    assert get_value_range(blue - red) == pytest.approx([0.1, 0.3], abs=0.005)


def test_input_jitter_applies_offset_and_gain():
    torch.manual_seed(0)
    network = nn.Identity()
    register_input_jitter(network, AugmentationSettings(offset=2, gain=0.5))
    low, high = network(torch.tensor([-1.0, 1.0]).expand(500, 1, 1, 2)).flatten(1).T
    assert get_value_range((low + high) / 2) == pytest.approx([-2, 2], abs=0.05)
    assert get_value_range((high - low) / 2) == pytest.approx([0.5, 1.5], abs=0.05)


@pytest.mark.parametrize("override", ["activations=recompute", "activations=offload", "histograms=true"])
def test_memory_and_logging_options_do_not_change_weights(run_training, tmp_path, monkeypatch, override):
    monkeypatch.setattr("trainyard.training.activation_memory.MIN_OFFLOAD_BYTES", 1)
    base_overrides = ["model={name: resnet, depth: 8, dropout: 0.1}", "steps=5", "batch_size=4", "train_on=all"]
    base_overrides += ["augment={area: 0.5, brightness: 0.1, offset: 1}"]
    run_training(*base_overrides, out="reference")
    run_training(*base_overrides, override)
    assert_same_state(tmp_path / "reference", tmp_path / "run")


def test_histograms_are_written_to_tensorboard_at_each_checkpoint(run_training, tmp_path):
    run_training("histograms=true")
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), {"histograms": 0}).Reload()
    expected_tags = {"weights/network.0.weight", "gradients/network.6.bias", "activations/network.2"}
    assert expected_tags < set(events.Tags()["histograms"])
    logit_counts = [(event.step, event.histogram_value.num) for event in events.Histograms("scores")]
    assert logit_counts == [(4, 160), (8, 160), (12, 160)]
