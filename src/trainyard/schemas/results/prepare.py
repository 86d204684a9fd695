"""The result of the prepare step."""

from typing import Any, Literal

from pydantic import Field

from trainyard.schemas.migrations import MigratedResult
from trainyard.storage.documents import FrozenModel, compute_json_digest

INDEX_PREFIX = "index-"


class DataInfo(FrozenModel):
    """The identity of a prepared dataset, which the results of later steps record."""

    name: str
    synthetic: bool
    digest: str


class Preprocessing(FrozenModel):
    """The operations that prepare applied to each image, in order. An export's `load_picture` reproduces them."""

    jpeg_margin: int = 2
    """A JPEG is decoded at 1/2, 1/4 or 1/8 scale if the result is this many times the longer stored dimension."""
    orientation: Literal["exif"] = "exif"
    """The image is rotated according to its EXIF orientation."""
    integer_range: tuple[float, float] = (0, 65535)
    """The values that map to 0 and 255 in an integer image of more than 8 bits."""
    float_range: tuple[float, float] = (0, 1)
    """The values that map to 0 and 255 in a floating-point image."""
    background: int = 255
    """The gray level behind transparent pixels."""
    channels: int
    height: int
    width: int
    fit: Literal["crop", "pad", "stretch"] = "crop"
    resampling: Literal["bilinear"] = "bilinear"
    """The Pillow filter, which antialiases when downscaling."""


class ExcludedImageCounts(FrozenModel):
    """The number of source images that are in no split, by cause."""

    copies: int = 0
    """Removed from the training or validation split as duplicates of a held-out image."""
    unreadable: int = 0
    """Missing or corrupt, and skipped because of `skip_unreadable`."""
    unlabelled: int = 0
    """Without a label in the source."""


def _build_default_preprocessing(fields: dict[str, Any]) -> Preprocessing:
    channels, height, width = fields["image_shape"]
    return Preprocessing(channels=channels, height=height, width=width)


class PrepareResult(MigratedResult):
    """The metadata of a prepared dataset."""

    kind: Literal["prepare"] = "prepare"
    dataset: str
    name: str = Field(default_factory=lambda fields: fields["dataset"])
    absolute_paths: dict[str, str] = Field(default_factory=dict)
    """The settings `source` and `classes` in a form that does not depend on the working directory."""
    synthetic: bool
    classes: list[str]
    splits: dict[str, int]
    """Number of images in each split."""
    class_counts: dict[str, list[int]] = Field(default_factory=dict)
    """For each split, the number of images per class. Empty if the stored result does not record them."""
    left_out: ExcludedImageCounts = Field(default_factory=ExcludedImageCounts)
    image_shape: tuple[int, int, int]
    """Channels, height and width."""
    preprocessing: Preprocessing = Field(default_factory=_build_default_preprocessing)
    mean: list[float]
    std: list[float]

    @property
    def has_official_splits(self) -> bool:
        """Whether published results use this whole test split, even test images that duplicate a training image."""
        return self.dataset in ("cifar10", "cifar100", "smallnorb")

    @property
    def data_info(self) -> DataInfo:
        """The dataset's identity. The digest covers the classes, images and labels, but not the images' file names."""
        shard_digests = {name: digest for name, digest in self.files.items() if not name.startswith(INDEX_PREFIX)}
        digest = compute_json_digest([self.classes, shard_digests])
        return DataInfo(name=self.name, synthetic=self.synthetic, digest=digest)
