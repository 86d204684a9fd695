"""Settings of the prepare step."""

import os
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trainyard.errors import InputError
from trainyard.schemas.settings.base import (
    CommaSeparated,
    Fraction,
    Lowercase,
    NonNegativeInteger,
    Number,
    PositiveInteger,
    Settings,
    convert_path_to_str,
    require_choice,
    require_pattern,
)
from trainyard.schemas.settings.registry import DATASETS
from trainyard.storage.uri import RedactedUri

CUSTOM_DATASETS = ("folder", "tfrecord", "parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_CUSTOM_DATASET_KEYS = (
    "labels",
    "classes",
    "layout",
    "split_names",
    "image_key",
    "label_key",
    "raw_shape",
    "raw_type",
    "preferred_image_size",
    "pixel_range",
    "background",
    "skip_unreadable",
)

RawType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float16", "float32", "float64"]
_ChannelCount = Annotated[Literal[1, 3], BeforeValidator(lambda value: {"1": 1, "3": 3}.get(str(value), value))]
_ImageDimension = Annotated[PositiveInteger, Field(le=8192)]
_Layout = Annotated[
    str, require_pattern(r"(\*/)*(class(/\*)*(/split)?|split/(\*/)*class)", "levels such as split/class or */class")
]
_SplitName = Annotated[
    str, require_pattern(r".+:(train|validation|test|none)", "NAME:train, :validation, :test or :none")
]


def _parse_locations(value: object) -> object:
    """Convert one location or several to a list, without the empty strings that unset template parameters produce."""
    locations = [value] if isinstance(value, str | os.PathLike | RedactedUri) else value or []
    if not isinstance(locations, list | tuple):
        return locations
    return [convert_path_to_str(location) for location in locations if location != ""]


class PrepareSettings(Settings):
    """The source data, and how to split and preprocess it."""

    dataset: Annotated[str, Lowercase, require_choice(DATASETS)] = "cifar10"
    """`cifar10`, `cifar100`, `smallnorb`, `sample` (synthetic), or custom data as `folder`, `parquet` or `tfrecord`."""
    source: Annotated[tuple[RedactedUri, ...], BeforeValidator(_parse_locations)] = ()
    """Directory, archive, file or bucket to read. CIFAR also accepts mirror URLs, and tries the sources in order."""
    name: Annotated[str, Field(max_length=200)] | None = None
    """Name of the dataset in reports. Unset: the name of the source directory or file."""
    sha256: Annotated[str, Lowercase, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """Expected SHA-256 of a CIFAR archive. Unset: a download must be an official archive; other files are unchecked."""
    validation: Annotated[Fraction, Field(le=0.9)] = 0.1
    """Fraction of the training images to hold out for checkpoint selection, if the source has no validation split."""
    test: Annotated[Fraction, Field(gt=0, le=0.9)] = 0.1
    """Fraction of the images to hold out for testing, if the source has no test split. Small classes give more."""
    seed: NonNegativeInteger = 0
    """Random seed of the splits. Images are held out by a hash of the seed and their content."""
    image_size: Annotated[tuple[_ImageDimension, ...], CommaSeparated, Field(max_length=2)] = ()
    """Stored size in pixels, as `SIZE` or `HEIGHT,WIDTH`. Unset: the size of all images, or a square of up to 256."""
    preferred_image_size: Annotated[tuple[_ImageDimension, ...], CommaSeparated, Field(max_length=2)] = ()
    """Without `image_size`: a size to keep while it suits images of mixed sizes. A pipeline passes production's."""
    channels: _ChannelCount | None = None
    """1 for grayscale, 3 for RGB. Unset: 1 if every image is grayscale, or else 3."""
    fit: Literal["crop", "pad", "stretch"] = "crop"
    """How to fit an image of another aspect ratio: center crop, black padding, or stretching."""
    pixel_range: Annotated[tuple[Number, ...], CommaSeparated, Field(max_length=2)] = ()
    """Values that map to black and white in images of more than 8 bits, as in `0,4095`. Unset: from the data."""
    background: Literal["white", "black", "grey"] | None = None
    """Color behind transparent pixels: `white`, `black` or `grey`. Unset: the first that keeps the content visible."""
    skip_unreadable: bool = False
    """Skip missing or corrupt images instead of failing with a list of them."""
    reuse: Annotated[tuple[RedactedUri, ...], BeforeValidator(_parse_locations)] = ()
    """Earlier output to copy unchanged images from, or a directory in which prepare records its latest output."""
    labels: Annotated[tuple[str, ...], BeforeValidator(_parse_locations)] = ()
    """Tables that map file names to labels, inside or outside the source. Unset: the tables detected in the source."""
    classes: Annotated[str, BeforeValidator(convert_path_to_str)] | None = None
    """File that lists the class names in order. Unset: for numbered classes, a file such as `labels.txt`."""
    layout: _Layout | None = None
    """Meaning of each directory level, as in `split/class`, `class/split` or `*/class`. Unset: inferred."""
    split_names: Annotated[tuple[_SplitName, ...], CommaSeparated] = ()
    """Mapping of nonstandard split names, as in `fold1:train,fold2:test`. `extra:none` excludes the split `extra`."""
    image_key: str | None = None
    """Record key or column that holds the image. Unset: a conventional name, or the only one of a suitable type."""
    label_key: str | None = None
    """Record key or column that holds the label. Unset: a conventional name, or the only one of a suitable type."""
    raw_shape: Annotated[tuple[PositiveInteger, ...], CommaSeparated, Field(max_length=3)] = ()
    """Shape of raw pixels in TFRecords, as in `32,32,3`, or `3,32,32` for channels first. Unset: from each record."""
    raw_type: RawType | None = None
    """Data type of raw pixels in TFRecords. Unset: from each record, or `uint8` if no other type fits."""

    @model_validator(mode="after")
    def _validate_dataset_options(self) -> Self:
        custom_keys = [key for key in _CUSTOM_DATASET_KEYS if getattr(self, key)]
        if custom_keys and self.dataset not in CUSTOM_DATASETS:
            raise ValueError(f"{custom_keys[0]} is only for custom data, not for dataset={self.dataset}")
        if self.dataset not in (*CUSTOM_DATASETS, "smallnorb"):
            if self.image_size or self.channels:
                raise ValueError(
                    f"image_size and channels do not apply to {self.dataset}, which is stored unchanged; "
                    "the recipe key `resize` resizes images inside the model"
                )
        elif len(self.source) != 1 or self.sha256:
            raise ValueError(f"{self.dataset} needs one source, a path or a bucket, and takes no sha256")
        if any(location.is_http for location in self.reuse):
            raise ValueError("reuse takes a path or a bucket, not an HTTP URL")
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[-1]:
            raise ValueError("pixel_range needs two values, the lower one first")
        return self

    def reject_settings(self, source: str, *names: str) -> None:
        """Raise an `InputError` if any of `names` is set. `source` describes the data that they do not apply to."""
        for name in names:
            if getattr(self, name):
                raise InputError(f"{name} does not apply to {source}")
