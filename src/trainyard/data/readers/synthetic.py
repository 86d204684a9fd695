"""Generate the `sample` dataset: five shapes, solid or striped, with random colors, positions and noise."""

import numpy as np

from trainyard.data.source import ExampleSet, SourceDataset, make_index_namer
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

_SHAPE_NAMES = ("disc", "ring", "square", "cross", "triangle")
_IMAGE_SIZE = 32


def generate_sample_dataset(settings: PrepareSettings) -> SourceDataset:
    """Generate 4,000 training images and 500 test images, 32x32 RGB, from fixed seeds."""
    if settings.source:
        raise InputError("dataset=sample is generated, so source must not be set")
    classes = [f"{fill} {shape}" for fill in ("solid", "striped") for shape in _SHAPE_NAMES]
    train = _generate_examples("train", 4000, seed=1)
    test = _generate_examples("test", 500, seed=2)
    return SourceDataset(classes, train, test, synthetic=True)


def _generate_examples(split: str, image_count: int, seed: int) -> ExampleSet:
    rng = np.random.default_rng(seed)

    def sample_uniform(low: float, high: float, channels: int = 1) -> np.ndarray:
        return rng.uniform(low, high, (image_count, channels, 1, 1)).astype(np.float32)

    labels = rng.permutation(image_count) % (2 * len(_SHAPE_NAMES))
    fill_index, shape_index = np.divmod(labels.reshape(-1, 1, 1, 1), len(_SHAPE_NAMES))
    rows, columns = np.ogrid[:_IMAGE_SIZE, :_IMAGE_SIZE]
    radius = sample_uniform(7, 11)
    y = (rows.astype(np.float32) - sample_uniform(12, 20)) / radius
    x = abs(columns.astype(np.float32) - sample_uniform(12, 20)) / radius
    l2_distance = np.hypot(x, y)
    linf_distance = np.maximum(x, abs(y))
    shape_masks = [
        l2_distance < 1,
        (l2_distance < 1) & (l2_distance > 0.55),
        linf_distance < 0.85,
        (linf_distance < 1) & (np.minimum(x, abs(y)) < 0.33),
        (y < 1) & (2 * x < y + 1),
    ]
    is_stripe = (fill_index == 1) & (rows % 4 < 2)
    foreground = np.choose(shape_index, shape_masks) * np.where(is_stripe, np.float32(0.3), np.float32(1))
    noise = rng.standard_normal((image_count, 3, _IMAGE_SIZE, _IMAGE_SIZE), np.float32) * sample_uniform(0.03, 0.15)
    background_color = sample_uniform(0.05, 0.45, 3)
    foreground_color = sample_uniform(0.15, 0.6, 3)
    images = ((background_color + foreground * foreground_color + noise).clip(0, 1) * 255).astype(np.uint8)
    return ExampleSet(labels, lambda indices: images[indices], make_index_namer(split))
