"""Select one stored shape, pixel range and background for all images of a dataset."""

from collections.abc import Collection, Iterable

import numpy as np

from trainyard.data.images.decoding import DecodedShape, PixelStatistics
from trainyard.errors import InputError
from trainyard.schemas.settings.prepare import PrepareSettings

BACKGROUND_LEVELS = {"white": 255, "black": 0, "grey": 128}

_MAX_NATIVE_SIZE = 512
_MAX_DEFAULT_SIZE = 256
#: An earlier size is unsuitable if all images except `_OUTLIER_FRACTION` are larger, or smaller, by this ratio.
_MAX_SIZE_RATIO = 1.5
_OUTLIER_FRACTION = 0.1
_STANDARD_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
_MIN_GRAY_LEVELS = 24  # 12-bit data on a 16-bit scale would span only 16 levels
_MIN_CONTRAST = 32


def select_shape(
    source_shapes: np.ndarray, settings: PrepareSettings, earlier_sizes: Iterable[tuple[int, int]]
) -> DecodedShape:
    """Return the stored shape for images with the `(N, 3)` CHW `source_shapes`.

    Without `settings.image_size`, images of one common size up to 512 keep that size. Mixed images get the first of
    `earlier_sizes` that still suits them, or else a square of the median shorter dimension, at most 256.
    """
    channels = settings.channels or int(source_shapes[:, 0].max())
    if settings.image_size:
        return DecodedShape(channels, settings.image_size[0], settings.image_size[-1])
    sizes = source_shapes[:, 1:]
    if (sizes == sizes[0]).all() and sizes.max() <= _MAX_NATIVE_SIZE:
        return DecodedShape(channels, *sizes[0].tolist())
    square_sizes = np.sort(sizes.min(1)).clip(max=_MAX_DEFAULT_SIZE)
    lower_bound = np.quantile(square_sizes, _OUTLIER_FRACTION) / _MAX_SIZE_RATIO
    upper_bounds = np.quantile(sizes, 1 - _OUTLIER_FRACTION, axis=0) * _MAX_SIZE_RATIO
    suitable_sizes = (size for size in earlier_sizes if lower_bound <= min(size) and (upper_bounds >= size).all())
    median_size = square_sizes.item(len(sizes) // 2)
    return DecodedShape(channels, *next(suitable_sizes, (median_size, median_size)))


def select_pixel_range(statistics: Collection[PixelStatistics], *, is_mixed: bool) -> tuple[float, float]:
    """Return the values that map to black and white, for images that are either all float or all integer.

    A standard range such as 0-4095 stays constant as the dataset grows. It is selected if the values span at least
    half of it, or if the dataset `is_mixed` with images of another data type, whose brightness these must match.

    Raises:
        InputError: Outliers would compress most values into fewer than `_MIN_GRAY_LEVELS` levels.
    """
    minimum = min(image.minimum for image in statistics)
    maximum = max(image.maximum for image in statistics)
    is_float = any(image.is_float for image in statistics)
    white_levels = (1, *_STANDARD_WHITE_LEVELS) if is_float else _STANDARD_WHITE_LEVELS
    white_level = next((level for level in white_levels if minimum >= 0 and maximum <= level), None)
    if white_level and (is_mixed or minimum == maximum or 2 * (maximum - minimum) >= white_level):
        low = 0.0
        high = float(white_level)
    else:
        low = minimum
        high = maximum if maximum > minimum else minimum + max(1, abs(minimum))

    inlier_low = np.quantile([image.percentile_1 for image in statistics], 0.1, method="higher")
    inlier_high = np.quantile([image.percentile_99 for image in statistics], 0.9, method="lower")
    has_outliers = 4 * (inlier_high - inlier_low) < maximum - minimum
    if has_outliers and 0 < 255 * (inlier_high - inlier_low) / (high - low) < _MIN_GRAY_LEVELS:
        raise InputError(
            f"most pixel values are from {inlier_low:g} to {inlier_high:g}, but outliers range from {minimum:g} to "
            f"{maximum:g}, which would make the images almost blank. Set pixel_range={inlier_low:g},{inlier_high:g} "
            f"to clip the outliers, or pixel_range={low:g},{high:g} to keep them"
        )
    return low, high


def select_background(foreground_intensities: Collection[float]) -> int:
    """Return the first of `BACKGROUND_LEVELS` that minimizes the number of low-contrast transparent images."""
    return min(
        BACKGROUND_LEVELS.values(),
        key=lambda level: sum(abs(intensity - level) < _MIN_CONTRAST for intensity in foreground_intensities),
    )
