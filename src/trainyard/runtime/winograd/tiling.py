"""Splits feature maps into tiles, and transforms the tiles to and from the Winograd domain.

In one dimension, a tile of m outputs of a 3-tap filter depends on m + 2 inputs, and is represented by its values at
m + 2 interpolation points. With the matrices of `TransformMatrices`, the tile's outputs are
`output_transform.T @ ((filter_transform @ taps) * (input_transform @ inputs))`. A feature map is transformed along both
axes.

The transforms operate on matrices of shape [rows, channels]. A layout such as [image, tile, point] describes the order
of the rows.
"""

import functools
import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

#: The finite interpolation points for each tile size. The last point, infinity, is implicit.
#: The points are chosen to limit the amplification of rounding errors and to make the matrices sparse.
INTERPOLATION_POINTS = {
    2: (0, 1, -1),
    3: (0, 1, -1, 2),
    4: (0, 0.625, -0.625, 1.5, -1.5),
    5: (0, 1, -1, 0.5, -0.5, 2),
    7: (0.25, -0.25, 0.625, -0.625, 1.125, -1.125, 2.25, -2.25),
}
_TRANSFORM_CACHE_SIZE = 64


class TransformMatrices(NamedTuple):
    """The one-dimensional Toom-Cook matrices of a tile size. Each matrix has one row per interpolation point."""

    input_transform: np.ndarray  # [point, tile_size + 2]
    filter_transform: np.ndarray  # [point, 3]
    output_transform: np.ndarray  # [point, tile_size]


@functools.cache
def _compute_transform_matrices(tile_size: int) -> TransformMatrices:
    points = np.array(INTERPOLATION_POINTS[tile_size], float)
    other_points = [np.delete(points, index) for index in range(len(points))]

    def build_vandermonde(column_count: int) -> np.ndarray:
        """Return the Vandermonde matrix of `points`, with a last row for the point at infinity."""
        return np.vstack([np.vander(points, column_count, increasing=True), np.eye(column_count)[-1]])

    # Each Lagrange basis polynomial is split: the inputs get its numerator, and the filter gets its denominator.
    numerators = np.vstack([*(np.append(np.poly(roots)[::-1], 0) for roots in other_points), np.poly(points)[::-1]])
    denominators = [*(np.prod(point - roots) for point, roots in zip(points, other_points, strict=True)), 1]
    return TransformMatrices(
        input_transform=numerators,
        filter_transform=build_vandermonde(3) / np.array(denominators)[:, None],
        output_transform=build_vandermonde(tile_size),
    )


class TileAxis(NamedTuple):
    """The tiling of one spatial axis of a convolution."""

    input_size: int
    padding: int
    tile_size: int  # outputs per tile

    @property
    def output_size(self) -> int:
        return self.input_size + 2 * self.padding - 2

    @property
    def tile_count(self) -> int:
        return math.ceil(self.output_size / self.tile_size)

    def compute_coefficients(self, is_input: bool) -> np.ndarray:
        """Return the coefficient of each input (or output) position at each point, as [tile, point, position]."""
        size = self.tile_size
        matrices = _compute_transform_matrices(size)
        matrix = matrices.input_transform if is_input else matrices.output_transform
        coefficients = np.zeros((self.tile_count, size + 2, self.tile_count * size + 2))
        for tile in range(self.tile_count):
            coefficients[tile, :, tile * size : tile * size + matrix.shape[1]] = matrix
        if is_input:
            return coefficients[..., self.padding : self.padding + self.input_size]
        return coefficients[..., : self.output_size]


class Tiling(NamedTuple):
    """The tiling of both spatial axes of a convolution."""

    height: TileAxis
    width: TileAxis

    @property
    def padding(self) -> tuple[int, int]:
        return self.height.padding, self.width.padding

    @property
    def tiles_per_image(self) -> int:
        return self.height.tile_count * self.width.tile_count

    @property
    def points_per_tile(self) -> int:
        return (self.height.tile_size + 2) * (self.width.tile_size + 2)

    def get_backward_tiling(self) -> Self:
        """Return the tiling of the convolution that maps the output gradient to the input gradient."""
        return type(self)(*(TileAxis(axis.output_size, 2 - axis.padding, axis.tile_size) for axis in self))

    def build_filter_transform(self) -> Tensor:
        """Return the [point, 9] matrix that transforms a flattened 3x3 filter to the Winograd domain."""
        matrices = (_compute_transform_matrices(axis.tile_size).filter_transform for axis in self)
        return torch.from_numpy(np.kron(*matrices)).float()


class CsrMatrix(NamedTuple):
    """A matrix in compressed sparse row format, whose product with a dense matrix is one `embedding_bag` call.

    One product pads, tiles, transforms and reorders in a single pass over memory. Dense operations would need four.
    """

    column_indices: np.ndarray
    values: np.ndarray
    row_offsets: np.ndarray  # the start of each row's entries, followed by the total number of entries
    column_count: int

    def repeat_diagonally(self, block_count: int) -> Self:
        """Return the block-diagonal matrix that applies this matrix to each of `block_count` consecutive images."""
        block_indices = np.arange(block_count, dtype=np.int32)[:, None]
        row_offsets = np.append(self.row_offsets[:1], self.row_offsets[1:] + block_indices * len(self.column_indices))
        column_indices = (self.column_indices + block_indices * self.column_count).ravel()
        values = np.tile(self.values, block_count)
        return type(self)(column_indices, values, row_offsets, block_count * self.column_count)

    def multiply(self, dense: Tensor) -> Tensor:
        """Return the product with `dense`, whose shape is [column_count, channels].

        For a block-diagonal matrix, `dense` may have the rows of fewer images. Only the leading blocks then apply.
        """
        row_count = (len(self.row_offsets) - 1) * len(dense) // self.column_count
        row_offsets = self.row_offsets[: row_count + 1]
        entry_count = row_offsets[-1]
        return functional.embedding_bag(
            torch.from_numpy(self.column_indices[:entry_count]),
            dense,
            torch.from_numpy(row_offsets),
            mode="sum",
            per_sample_weights=torch.from_numpy(self.values[:entry_count]).to(dense.dtype),
            include_last_offset=True,
        )


class _CooMatrix(NamedTuple):
    """A sparse matrix in coordinate format."""

    row_indices: np.ndarray
    column_indices: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def from_axis_coefficients(cls, coefficients: np.ndarray, row_grid: np.ndarray, column_grid: np.ndarray) -> Self:
        """Build the matrix that applies a one-dimensional transform to every line of a feature map.

        Args:
            coefficients: The transform, of shape [tile, point, position].
            row_grid: The matrix's row indices, of shape [..., tile, point]. The leading axes enumerate the lines.
            column_grid: The matrix's column indices, of shape [..., position].
        """
        tile, point, position = coefficients.nonzero()
        row_indices = row_grid[..., tile, point]
        values = np.broadcast_to(coefficients[tile, point, position], row_indices.shape)
        shape = (row_grid.size, column_grid.size)
        return cls(row_indices.ravel(), column_grid[..., position].ravel(), values.ravel(), shape)

    def transpose(self) -> Self:
        return type(self)(self.column_indices, self.row_indices, self.values, self.shape[::-1])

    def to_csr(self) -> CsrMatrix:
        order = np.argsort(self.row_indices, kind="stable")
        row_offsets = np.searchsorted(self.row_indices[order], np.arange(self.shape[0] + 1))
        return CsrMatrix(
            column_indices=self.column_indices[order].astype(np.int32),
            values=self.values[order].astype(np.float32),
            row_offsets=row_offsets.astype(np.int32),
            column_count=self.shape[1],
        )


class SeparableTransform(NamedTuple):
    """A two-dimensional transform that is applied one axis at a time, which needs far fewer nonzero entries."""

    first: CsrMatrix
    second: CsrMatrix

    def __call__(self, rows: Tensor) -> Tensor:
        return self.second.multiply(self.first.multiply(rows))


@functools.lru_cache(_TRANSFORM_CACHE_SIZE)
def build_input_transform(tiling: Tiling, max_image_count: int) -> SeparableTransform:
    """Return the transform from the input pixels of up to `max_image_count` images to [image, tile, point]."""
    vertical, horizontal = _build_axis_matrices(tiling, is_input=True)
    return SeparableTransform(
        vertical.to_csr().repeat_diagonally(max_image_count), horizontal.to_csr().repeat_diagonally(max_image_count)
    )


@functools.lru_cache(_TRANSFORM_CACHE_SIZE)
def build_output_transform(tiling: Tiling, max_image_count: int) -> SeparableTransform:
    """Return the transform from [image, tile, point] to the output pixels of up to `max_image_count` images."""
    vertical, horizontal = _build_axis_matrices(tiling, is_input=False)
    return SeparableTransform(
        horizontal.transpose().to_csr().repeat_diagonally(max_image_count),
        vertical.transpose().to_csr().repeat_diagonally(max_image_count),
    )


@functools.lru_cache(_TRANSFORM_CACHE_SIZE)
def build_point_major_transform(
    tiling: Tiling, image_count: int, padded_tile_count: int, *, is_input: bool
) -> SeparableTransform:
    """Return the transform from the input (or output) pixels of `image_count` images to [point, tile].

    The tile axis covers the tiles of all images, and is padded with zeros to `padded_tile_count`.
    """
    vertical, horizontal = _build_axis_matrices(tiling, is_input)
    tile, point = np.divmod(horizontal.row_indices, tiling.points_per_tile)
    image = np.arange(image_count)[:, None]
    point_major = _CooMatrix(
        row_indices=(point * padded_tile_count + image * tiling.tiles_per_image + tile).ravel(),
        column_indices=(image * horizontal.shape[1] + horizontal.column_indices).ravel(),
        values=np.tile(horizontal.values, image_count),
        shape=(tiling.points_per_tile * padded_tile_count, image_count * horizontal.shape[1]),
    )
    return SeparableTransform(vertical.to_csr().repeat_diagonally(image_count), point_major.to_csr())


def _build_axis_matrices(tiling: Tiling, is_input: bool) -> tuple[_CooMatrix, _CooMatrix]:
    """Return the vertical and the horizontal transform of one image.

    The vertical transform maps pixels to [vertical tile, vertical point, column]. The horizontal transform maps that
    layout to [tile, point].
    """
    vertical, horizontal = (axis.compute_coefficients(is_input) for axis in tiling)
    pixel_grid = _build_index_grid(vertical.shape[2], horizontal.shape[2])
    intermediate_grid = _build_index_grid(*vertical.shape[:2], horizontal.shape[2])
    tile_grid = _build_index_grid(len(vertical), len(horizontal), vertical.shape[1], horizontal.shape[1])
    return (
        _CooMatrix.from_axis_coefficients(vertical, intermediate_grid.transpose(2, 0, 1), pixel_grid.T),
        _CooMatrix.from_axis_coefficients(horizontal, tile_grid.swapaxes(1, 2), intermediate_grid),
    )


def _build_index_grid(*shape: int) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)
