"""Read smallNORB (LeCun, Huang and Bottou, 2004): stereo photographs of five toy categories from many viewpoints."""

import fnmatch
import io
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from trainyard.data.file_tree import FileTree
from trainyard.data.images.decoding import MAX_PIXELS
from trainyard.data.images.preprocess import preprocess_image
from trainyard.data.source import ExampleSet, IndexArray, PixelArray, SourceDataset, make_index_namer
from trainyard.errors import InputError
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.storage import parse_storage_path

_CLASS_NAMES = ["animal", "human", "airplane", "truck", "car"]
_DEFAULT_IMAGE_SIZE = 48  # half the original resolution, as in the capsule network papers
_MAGIC_BY_DTYPE = {"u1": 0x1E3D4C55, "<i4": 0x1E3D4C54}


@dataclass(frozen=True)
class _MatrixFile:
    """A smallNORB `.mat` file, which is not in MATLAB's format.

    The file contains a magic number, the rank, at least three dimension sizes, and then the values.
    """

    tree: FileTree
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    header_size: int

    @classmethod
    def open(cls, tree: FileTree, suffix: str, dtype: str, rank: int) -> Self:
        """Find the file whose name ends with `suffix` or `<suffix>.gz`, and validate its header and size."""
        names = fnmatch.filter(tree.file_names, f"*{suffix}") or fnmatch.filter(tree.file_names, f"*{suffix}.gz")
        if not names:
            raise InputError(f"{tree.source} has no file named smallnorb-...-{suffix} or {suffix}.gz")
        name = names[0]
        origin = tree.format_path(name)
        header = struct.Struct(f"<{2 + max(3, rank)}i")
        tree.cache_file(name)
        with tree.open_file(name) as stream:
            magic, actual_rank, *dimensions = header.unpack(stream.read(header.size).ljust(header.size, b"\0"))
            file_size = stream.seek(0, io.SEEK_END)
        shape = tuple(dimensions[:rank])
        if (magic, actual_rank) != (_MAGIC_BY_DTYPE[dtype], rank) or min(shape) < 1:
            raise InputError(f"{origin} has an invalid header for a smallNORB matrix of rank {rank}")
        expected_size = header.size + math.prod(shape) * np.dtype(dtype).itemsize
        if file_size != expected_size:
            raise InputError(
                f"{origin} is corrupt: it has {file_size:,} bytes, but its header implies {expected_size:,}"
            )
        return cls(tree, name, np.dtype(dtype), shape, header.size)

    @property
    def origin(self) -> str:
        return self.tree.format_path(self.name)

    def read_values(self, start: int, count: int) -> np.ndarray:
        """Return `count` values of the flattened matrix, from index `start`."""
        with self.tree.open_file(self.name) as stream:
            stream.seek(self.header_size + start * self.dtype.itemsize)
            return np.frombuffer(stream.read(count * self.dtype.itemsize), self.dtype)

    def read_image(self, row: int) -> np.ndarray:
        """Return one camera's view from an image file, of shape `(height, width)`."""
        pixel_count = math.prod(self.shape[2:])
        return self.read_values(row * pixel_count, pixel_count).reshape(self.shape[2:])


def read_smallnorb(settings: PrepareSettings) -> SourceDataset:
    """Read `dataset=smallnorb`. The two views of each stereo pair become separate examples."""
    tree = FileTree(parse_storage_path(settings.source[0]))
    size = settings.image_size or (_DEFAULT_IMAGE_SIZE,)
    preprocessing = Preprocessing(channels=settings.channels or 1, height=size[0], width=size[-1], fit=settings.fit)
    train = _read_split(tree, "training", preprocessing)
    test = _read_split(tree, "testing", preprocessing)
    return SourceDataset(_CLASS_NAMES, train, test, preprocessing=preprocessing)


def open_test_images(tree: FileTree) -> tuple[list[str], Callable[[int], bytes | np.ndarray]]:
    """Return the names of the test images, and a function that reads one by index as an HWC array."""
    image_file = _MatrixFile.open(tree, "testing-dat.mat", "u1", rank=4)
    names = make_index_namer("testing")(np.arange(math.prod(image_file.shape[:2])))
    return names, lambda row: image_file.read_image(row)[..., None]


def _read_split(tree: FileTree, split: str, preprocessing: Preprocessing) -> ExampleSet:
    image_file = _MatrixFile.open(tree, f"{split}-dat.mat", "u1", rank=4)
    label_file = _MatrixFile.open(tree, f"{split}-cat.mat", "<i4", rank=1)
    pair_count, camera_count, height, width = image_file.shape
    if label_file.shape != (pair_count,):
        raise InputError(
            f"{image_file.origin} has {pair_count:,} images, but {label_file.origin} has {label_file.shape[0]:,} labels"
        )
    if height * width > MAX_PIXELS:
        raise InputError(f"{image_file.origin} has images that exceed the limit of {MAX_PIXELS:,} pixels")
    labels = label_file.read_values(0, pair_count).astype(np.int64)
    if len(invalid_rows := np.flatnonzero((labels < 0) | (labels >= len(_CLASS_NAMES)))):
        row = invalid_rows[0]
        raise InputError(f"{label_file.origin}: image {row} has label {labels[row]}, outside 0 to 4")

    def read_images(rows: IndexArray) -> PixelArray:
        fields = preprocessing.model_dump()
        views = map(image_file.read_image, rows.tolist())
        return np.stack([preprocess_image(Image.fromarray(view), fields) for view in views])

    return ExampleSet(labels.repeat(camera_count), read_images, make_index_namer(split))
