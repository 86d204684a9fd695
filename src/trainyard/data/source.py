"""The types that a dataset reader returns, and the content digests that identify images."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainyard.schemas.results.prepare import ExcludedImageCounts, Preprocessing

MAX_CLASSES = 100_000

PixelArray = NDArray[np.uint8]
IndexArray = NDArray[np.int64]
#: SHA-256 digests truncated to 64 bits. The probability of any collision among ten million images is 1 in 400,000.
DigestArray = NDArray[np.uint64]


@dataclass(frozen=True)
class ExampleSet:
    """Labels in memory and images on demand, so that a large dataset never has to fit in memory.

    Attributes:
        labels: The class indices, of shape `(N,)`.
        read_images: Returns the NCHW images at the requested rows.
        get_names: Returns the names of the images at the requested rows.
        digests: The source digest and stored digest of each image, of shape `(N, 2)`. `None` means that the images
            are stored unchanged, so `write_split` computes the digests.
    """

    labels: IndexArray
    read_images: Callable[[IndexArray], PixelArray]
    get_names: Callable[[IndexArray], list[str]]
    digests: DigestArray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, rows: IndexArray) -> Self:
        """Return a lazy view of the examples at `rows`, in that order."""
        return type(self)(
            self.labels[rows],
            lambda indices: self.read_images(rows[indices]),
            lambda indices: self.get_names(rows[indices]),
            None if self.digests is None else self.digests[rows],
        )

    def shuffle_rows(self, seed: int) -> Self:
        """Return a lazy view of all examples, in a random order that `seed` determines."""
        return self.select_rows(np.random.default_rng(seed).permutation(len(self)))


@dataclass(frozen=True)
class SourceDataset:
    """The return value of a dataset reader."""

    classes: list[str]
    train: ExampleSet
    test: ExampleSet
    validation: ExampleSet | None = None  # None: prepare holds out a validation split from `train`
    synthetic: bool = False
    allow_empty_classes: bool = False
    preprocessing: Preprocessing | None = None  # None: the images are stored unchanged
    excluded_counts: ExcludedImageCounts = field(default_factory=ExcludedImageCounts)
    image_metadata: bytes | None = None  # a serialized `ImageMetadata`, which lets a later prepare reuse the images


def make_index_namer(split: str) -> Callable[[IndexArray], list[str]]:
    """Return a `get_names` function that names each image `<split>/<row>`, for sources without file names."""
    return lambda rows: [f"{split}/{row}" for row in rows.tolist()]


def compute_digest64(*parts: bytes | memoryview) -> int:
    """Return the first 64 bits of the SHA-256 of the concatenated `parts`, as a little-endian integer."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8], "little")


def compute_image_digests(images: PixelArray) -> DigestArray:
    """Return `compute_digest64` of each image in a batch, with less overhead per image."""
    hashes = b"".join([hashlib.sha256(image).digest() for image in np.ascontiguousarray(images)])
    return np.frombuffer(hashes, "<u8")[::4]
