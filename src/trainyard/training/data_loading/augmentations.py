"""Batched image augmentations that run on the device.

All functions take float pixels in [0, 1] with shape (N, C, H, W). Like dropout, they sample from the default generator,
which is seeded per step and shard. No tensor shape depends on a random value, so a CUDA graph can capture them.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainyard.runtime.device_transfer import transfer_tensor
from trainyard.schemas.settings.augmentation import AugmentationSettings

_MAX_CROP_ASPECT_RATIO = 4 / 3
_ERASE_AREA_RANGE = (0.02, 1 / 3)
_MAX_ERASE_ASPECT_RATIO = 1 / 0.3
_MIXING_TABLE_LENGTH = 2**14
_MAGNITUDE_STD = 0.5
_FILL_GRAY = 128 / 255

#: A RandAugment operation. Takes pixels, and signed strengths in [-1, 1] with shape (N, 1, 1, 1).
Operation = Callable[[Tensor, Tensor], Tensor]


def apply_augmentations(pixels: Tensor, settings: AugmentationSettings, crop_fraction: float) -> Tensor:
    """Apply the random resized crop, color jitter, RandAugment and random erasing that `settings` enables.

    `crop_fraction` is the fraction of the height and width that the model's center crop keeps.
    """
    if settings.area < 1:
        pixels = _apply_random_resized_crop(pixels, settings.area, crop_fraction)
    if settings.brightness:
        pixels = pixels + _sample_per_image(pixels, settings.brightness)
    if settings.saturation:
        pixels = pixels + _sample_per_image(pixels, settings.saturation) * (pixels - pixels.mean(1, keepdim=True))
    if settings.brightness or settings.saturation:
        pixels = pixels.clamp(0, 1)
    for _ in range(settings.operations if settings.randaugment else 0):
        pixels = apply_randaugment(pixels, settings.randaugment)
    return _apply_random_erasing(pixels, settings.erase) if settings.erase else pixels


def register_input_jitter(network: nn.Module, settings: AugmentationSettings) -> None:
    """Add a random gain and offset to the input of `network`, after the standardization that would cancel them."""

    def apply_jitter(_network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (images,) = inputs
        contrast_change = _sample_per_image(images, settings.gain) * (images - images.mean((2, 3), keepdim=True))
        return images + contrast_change + _sample_per_image(images, settings.offset)

    if settings.gain or settings.offset:
        network.register_forward_pre_hook(apply_jitter)


def create_box_mask(corners: Tensor, sizes: Tensor, images: Tensor) -> Tensor:
    """Return an (N, 1, H, W) mask for `images`, from rows of (top, left) `corners` and (height, width) `sizes`."""
    axis_masks = []
    for start, size, length in zip(corners.T, sizes.T, images.shape[2:], strict=True):
        offset = torch.arange(length, device=images.device) - start[:, None]
        axis_masks.append((offset >= 0) & (offset < size[:, None]))
    row_mask, column_mask = axis_masks
    return row_mask[:, None, :, None] & column_mask[:, None, None, :]


def _sample_per_image(images: Tensor, bound: float) -> Tensor:
    """Sample uniformly from [-bound, bound], with shape (N, 1, 1, 1)."""
    return images.new_empty(len(images), 1, 1, 1).uniform_(-bound, bound)


def _apply_random_resized_crop(pixels: Tensor, min_area: float, crop_fraction: float) -> Tensor:
    """Resize a random box of each image to fill the region that the model's center crop keeps."""
    area = pixels.new_empty(len(pixels), 1).uniform_(min_area, 1)
    aspect_ratio = _sample_per_image(pixels, math.log(_MAX_CROP_ASPECT_RATIO)).view(-1, 1).exp()
    sizes = torch.cat([area * aspect_ratio, area / aspect_ratio], 1).sqrt().clamp(max=1)
    centers = (1 - sizes) * torch.empty_like(sizes).uniform_(-1, 1)
    transforms = torch.cat([torch.diag_embed(sizes / crop_fraction), centers[..., None]], 2)
    grid = functional.affine_grid(transforms, list(pixels.shape), align_corners=False)
    return functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def _apply_random_erasing(pixels: Tensor, probability: float) -> Tensor:
    """Fill a random box with noise that has about the mean and variance of photos (Zhong et al., arXiv 1708.04896)."""
    image_count, _, height, width = pixels.shape
    area = pixels.new_empty(image_count).uniform_(*_ERASE_AREA_RANGE) * height * width
    aspect_ratio = _sample_per_image(pixels, math.log(_MAX_ERASE_ASPECT_RATIO)).flatten().exp()
    box_heights = (area * aspect_ratio).sqrt().clamp(max=height)
    box_widths = (area / aspect_ratio).sqrt().clamp(max=width)
    sizes = torch.stack([box_heights, box_widths], 1).round()
    max_corners = torch.stack([height - sizes[:, 0], width - sizes[:, 1]], 1)
    corners = (torch.rand_like(max_corners) * (max_corners + 1)).floor()
    is_erased = torch.rand_like(area)[:, None] < probability
    noise = pixels.new_empty(1, *pixels.shape[1:]).normal_(0.5, 0.25).clamp_(0, 1)
    return torch.where(create_box_mask(corners, sizes * is_erased, pixels), noise, pixels)


class ImageMixer:
    """Mixup (Zhang et al., arXiv 1710.09412) and CutMix (Yun et al., arXiv 1905.04899), with one ratio per shard.

    Each image is mixed with the image at the same index of the reversed shard.
    """

    def __init__(self, settings: AugmentationSettings, device: torch.device) -> None:
        self._settings = settings
        # The ratios are precomputed, because the device can index a table of any distribution without the host.
        rng = np.random.default_rng(0)
        cutmix_probability = bool(settings.cutmix) / (bool(settings.cutmix) + bool(settings.mixup))
        is_cutmix = rng.random(_MIXING_TABLE_LENGTH) < cutmix_probability
        alphas = np.where(is_cutmix, settings.cutmix, settings.mixup)
        ratios = rng.beta(alphas, alphas) * (rng.random(_MIXING_TABLE_LENGTH) < settings.mix_chance)
        table = np.stack([ratios * ~is_cutmix, ratios * is_cutmix], 1)
        self._ratio_table = transfer_tensor(torch.from_numpy(table).float(), device)

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixed pixels, and the fraction of each mixed image that comes from the original image."""
        table_index = torch.randint(_MIXING_TABLE_LENGTH, (1,), device=pixels.device)
        mixup_ratio, cutmix_ratio = self._ratio_table[table_index][0]
        partner_weight = mixup_ratio
        if self._settings.cutmix:
            image_size = torch.stack([pixels.new_full((1,), length) for length in pixels.shape[2:]], 1)
            box_size = (image_size * cutmix_ratio.sqrt()).floor()
            center = (image_size * torch.rand_like(image_size)).floor()
            partner_weight = mixup_ratio + create_box_mask(center - (box_size / 2).floor(), box_size, pixels)
        return pixels.lerp(pixels.flip(0), partner_weight), 1 - partner_weight.mean()


def apply_randaugment(pixels: Tensor, magnitude: float) -> Tensor:
    """Apply one random operation to each image with probability 0.5 (Cubuk et al., arXiv 1909.13719).

    timm and torchvision select an operation per image on the host. Here each operation has a fixed number of slots,
    and images are assigned to the slots at random. Shapes are therefore static, and no image is transformed twice.
    """
    image_count = len(pixels)
    slots_per_operation = math.ceil(image_count / (2 * len(OPERATIONS)))
    slot_count = slots_per_operation * len(OPERATIONS)
    # An index of `image_count` or more marks an empty slot.
    image_indices = pixels.new_empty(2 * slot_count).uniform_().argsort(stable=True)[:slot_count]
    magnitudes = pixels.new_empty(slot_count, 1, 1, 1).normal_(magnitude, _MAGNITUDE_STD).clamp_(0, 10) / 10
    strengths = magnitudes.where(torch.rand_like(magnitudes) < 0.5, -magnitudes)
    selected = pixels.index_select(0, image_indices.clamp(max=image_count - 1))
    calls = zip(
        OPERATIONS.values(), selected.split(slots_per_operation), strengths.split(slots_per_operation), strict=True
    )
    transformed = torch.cat([operation(images, strength) for operation, images, strength in calls]).clamp_(0, 1)
    output = torch.cat([pixels, pixels[:1]])  # the extra image receives the results of the empty slots
    return output.index_copy_(0, image_indices.clamp(max=image_count), transformed)[:image_count]


def _quantize_pixels(pixels: Tensor) -> Tensor:
    return (pixels * 255).round()


def _compute_luminance(pixels: Tensor) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _extrapolate_from(baseline: Tensor, pixels: Tensor, strength: Tensor) -> Tensor:
    return pixels + 0.9 * strength * (pixels - baseline)


def _apply_autocontrast(pixels: Tensor, _strength: Tensor) -> Tensor:
    low, high = pixels.amin((2, 3), keepdim=True), pixels.amax((2, 3), keepdim=True)
    return torch.where(high > low, (pixels - low) / (high - low), pixels)


def _equalize_histogram(pixels: Tensor, _strength: Tensor) -> Tensor:
    levels = _quantize_pixels(pixels).long().flatten(2)
    # Integer addition is associative, so this scatter is deterministic on a GPU.
    histogram = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    pixels_per_level = (levels.shape[2] - histogram.gather(2, levels.amax(2, keepdim=True))) // 255
    lookup_table = (histogram.cumsum(2) - histogram + pixels_per_level // 2) // pixels_per_level.clamp(min=1)
    return torch.where(pixels_per_level > 0, lookup_table.gather(2, levels), levels).view(pixels.shape) / 255


def _apply_posterize(pixels: Tensor, strength: Tensor) -> Tensor:
    bin_width = torch.exp2(4 + (4 * strength.abs()).floor())
    return (_quantize_pixels(pixels) / bin_width).floor() * bin_width / 255


def _apply_solarize(pixels: Tensor, strength: Tensor) -> Tensor:
    return pixels.where(_quantize_pixels(pixels) < 256 - (256 * strength.abs()).floor(), 1 - pixels)


def _apply_solarize_add(pixels: Tensor, strength: Tensor) -> Tensor:
    return pixels + (_quantize_pixels(pixels) < 128) * (110 * strength.abs()).floor() / 255


def _adjust_saturation(pixels: Tensor, strength: Tensor) -> Tensor:
    return _extrapolate_from(_compute_luminance(pixels), pixels, strength)


def _adjust_contrast(pixels: Tensor, strength: Tensor) -> Tensor:
    return _extrapolate_from(_compute_luminance(pixels).mean((2, 3), keepdim=True), pixels, strength)


def _adjust_sharpness(pixels: Tensor, strength: Tensor) -> Tensor:
    """Extrapolate from the output of Pillow's smoothing filter, which leaves the border pixels unchanged."""
    if min(pixels.shape[2:]) < 3:
        return pixels
    sums = pixels[:, :, :-2] + pixels[:, :, 1:-1] + pixels[:, :, 2:]
    smoothed = pixels.clone()
    smoothed[..., 1:-1, 1:-1] = (sums[..., :-2] + sums[..., 1:-1] + sums[..., 2:] + 4 * pixels[..., 1:-1, 1:-1]) / 13
    return _extrapolate_from(smoothed, pixels, strength)


def _create_warp(map_to_source: Callable[[Tensor, Tensor, Tensor, int, int], tuple[Tensor, Tensor]]) -> Operation:
    """Create a geometric operation from `map_to_source(x, y, strength, width, height)`.

    That function maps output coordinates to input coordinates, both in pixels from the top left corner.
    """

    def warp_images(pixels: Tensor, strength: Tensor) -> Tensor:
        height, width = pixels.shape[2:]
        x, y = (torch.arange(0.5, length, device=pixels.device) for length in (width, height))
        x, y = map_to_source(x, y[:, None], strength[:, 0], width, height)
        grid = torch.stack(torch.broadcast_tensors(x * (2 / width) - 1, y * (2 / height) - 1), -1)
        return functional.grid_sample(pixels - _FILL_GRAY, grid, align_corners=False) + _FILL_GRAY

    return warp_images


def _rotate_coordinates(x: Tensor, y: Tensor, strength: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    angle = math.radians(30) * strength
    x, y = x - width / 2, y - height / 2
    return x * angle.cos() - y * angle.sin() + width / 2, x * angle.sin() + y * angle.cos() + height / 2


#: The RandAugment operations, with timm's names and strengths.
OPERATIONS: dict[str, Operation] = {
    "AutoContrast": _apply_autocontrast,
    "Equalize": _equalize_histogram,
    "Invert": lambda pixels, _: 1 - pixels,
    "PosterizeIncreasing": _apply_posterize,
    "SolarizeIncreasing": _apply_solarize,
    "SolarizeAdd": _apply_solarize_add,
    "ColorIncreasing": _adjust_saturation,
    "ContrastIncreasing": _adjust_contrast,
    "BrightnessIncreasing": lambda pixels, strength: pixels * (1 + 0.9 * strength),
    "SharpnessIncreasing": _adjust_sharpness,
    "Rotate": _create_warp(_rotate_coordinates),
    "ShearX": _create_warp(lambda x, y, strength, _width, _height: (x + 0.3 * strength * y, y)),
    "ShearY": _create_warp(lambda x, y, strength, _width, _height: (x, y + 0.3 * strength * x)),
    "TranslateXRel": _create_warp(lambda x, y, strength, width, _height: (x + 0.45 * strength * width, y)),
    "TranslateYRel": _create_warp(lambda x, y, strength, _width, height: (x, y + 0.45 * strength * height)),
}
