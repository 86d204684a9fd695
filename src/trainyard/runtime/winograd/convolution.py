"""Winograd convolution for 3x3 filters on a CPU, with `torch.conv2d` as the reference implementation.

`WinogradMode` and `enable_winograd` apply the algorithm to any network without changing its layers, hooks or state
dict. A cost model selects the tiling from the tensor shapes alone, never from timings, so that all workers round
identically.

The per-point matrix products are expressed as 1x1 convolutions, because oneDNN runs those at full speed on every x86
processor, and the BLAS library behind `torch.bmm` does not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional, grad
from torch.overrides import TorchFunctionMode

from trainyard.runtime.winograd.tiling import (
    INTERPOLATION_POINTS,
    TileAxis,
    Tiling,
    build_input_transform,
    build_output_transform,
    build_point_major_transform,
)

# The cost model's unit is the time of one multiplication in a direct convolution. The costs were fitted with AVX-512,
# where multiplications are cheapest. `benchmarks/winograd.py layers` compares the model with measurements.

#: Per multiplication in the Winograd domain.
_PRODUCT_COST = 1.25
#: Per channel and point of a tile: the cost of the memory traffic, and the cost of each term in the transform.
_MEMORY_COST, _TERM_COST = 38, 3.5
#: Per channel and point of a tile: the additional cost of converting a channels-first feature map.
_LAYOUT_CONVERSION_COST = 48
#: Per point of a transformed filter.
_FILTER_COST = 200
#: The estimated speedup below which direct convolution is used.
_MIN_SPEEDUP = 1.15
#: The threshold for the weight gradient is higher, because the model overestimates its speedup more.
_MIN_WEIGHT_GRADIENT_SPEEDUP = 1.4
#: Per axis with the largest tile size, whose rounding error of 2e-5 is ten times that of the other sizes.
_LARGEST_TILE_PENALTY = 1.08
#: The maximum height and width of a feature map, which bounds the size of the transform matrices.
_MAX_SPATIAL_SIZE = 256
#: The maximum of `in_channels * out_channels`. Transformed filters take up to nine times as much memory.
_MAX_FILTER_COUNT = 1024 * 1024

#: The number of points processed together: enough to amortize reading the filters, but small in memory.
_POINTS_PER_CHUNK = 40_000
#: The minimum batch size at which single-threaded PyTorch dispatches a 1x1 convolution to oneDNN.
_ONEDNN_MIN_BATCH_SIZE = 16

#: An exported program calls the two ATen overloads.
_CONV2D_FUNCTIONS = (torch.conv2d, torch.ops.aten.conv2d.default, torch.ops.aten.conv2d.padding)
_NAMED_PADDINGS = {"valid": (0, 0), "same": (1, 1)}


class WinogradPlan(NamedTuple):
    """How to compute one convolution and its gradients."""

    tiling: Tiling
    use_for_weight_gradient: bool  # if false, the weight gradient uses direct convolution


def is_wide_filter(weight_shape: Sequence[int]) -> bool:
    """Return whether a weight of this shape is 3x3 and has enough channels to benefit at some input size."""
    return (
        tuple(weight_shape[2:]) == (3, 3)
        and weight_shape[0] * weight_shape[1] >= 32 * (weight_shape[0] + weight_shape[1]) > 0
    )


@functools.lru_cache(1024)
def select_plan(
    input_shape: torch.Size, weight_shape: torch.Size, padding: tuple[int, int], is_channels_first: bool = False
) -> WinogradPlan | None:
    """Return the plan for an NCHW input shape and an OIHW weight shape, or None to use direct convolution."""
    tiling, speedup = find_best_tiling(input_shape, weight_shape, padding, is_channels_first)
    if (
        speedup < _MIN_SPEEDUP
        or max(input_shape[2:]) > _MAX_SPATIAL_SIZE
        or weight_shape[0] * weight_shape[1] > _MAX_FILTER_COUNT
    ):
        return None
    return WinogradPlan(tiling, use_for_weight_gradient=speedup >= _MIN_WEIGHT_GRADIENT_SPEEDUP)


def find_best_tiling(
    input_shape: Sequence[int], weight_shape: Sequence[int], padding: tuple[int, int], is_channels_first: bool = False
) -> tuple[Tiling, float]:
    """Return the best tiling for an NCHW input shape and an OIHW weight shape, and its estimated speedup.

    Larger tiles need fewer multiplications. Smaller tiles have cheaper transforms and smaller transformed filters.
    """
    image_count = input_shape[0]
    filter_count = weight_shape[0] * weight_shape[1]

    def estimate_speedup(tiling: Tiling) -> float:
        direct_cost = 9 * filter_count * image_count * tiling.height.output_size * tiling.width.output_size
        term_count = sum(axis.tile_size + 2 for axis in tiling)
        transform_cost = _MEMORY_COST + _TERM_COST * term_count + is_channels_first * _LAYOUT_CONVERSION_COST
        tile_cost = _PRODUCT_COST * filter_count + transform_cost * (weight_shape[0] + weight_shape[1])
        cost_per_point = image_count * tiling.tiles_per_image * tile_cost + _FILTER_COST * filter_count
        return direct_cost / (tiling.points_per_tile * cost_per_point)

    def compute_penalized_speedup(tiling: Tiling) -> float:
        largest_tile_axis_count = sum(axis.tile_size == max(INTERPOLATION_POINTS) for axis in tiling)
        return estimate_speedup(tiling) / _LARGEST_TILE_PENALTY**largest_tile_axis_count

    candidates = (
        Tiling(*map(TileAxis, input_shape[2:], padding, tile_sizes))
        for tile_sizes in product(INTERPOLATION_POINTS, repeat=2)
    )
    best_tiling = max(candidates, key=compute_penalized_speedup)
    return best_tiling, estimate_speedup(best_tiling)


def winograd_conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, plan: WinogradPlan) -> Tensor:
    """Convolve NCHW `images` with a 3x3 `weight` at stride 1. The result is channels-last and differentiable."""
    placeholder = _WeightGradientFunction.apply(weight, bias, (images,), plan)
    return _ConvolutionFunction.apply(images, placeholder, (weight, bias), plan.tiling)


class _ConvolutionFunction(torch.autograd.Function):
    """Computes the convolution and its input gradient, and passes the output gradient to `_WeightGradientFunction`.

    With two nodes, autograd can skip the weight gradient when an attack requests only the input gradient. Each node
    receives the other's tensors in a tuple, which autograd does not track. Like `torch.conv2d`, the nodes save only the
    input and the weight.
    """

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, _placeholder: Tensor, parameters: tuple[Tensor, Tensor | None], tiling: Tiling
    ) -> Any:
        weight, bias = parameters
        ctx.save_for_backward(weight)
        ctx.input_shape, ctx.tiling = images.shape, tiling
        return _convolve_tiles(images, weight, bias, tiling)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        (weight,) = ctx.saved_tensors
        if not ctx.needs_input_grad[0]:
            input_gradient = None
        elif torch.is_grad_enabled():  # double backward needs a differentiable implementation
            input_gradient = grad.conv2d_input(ctx.input_shape, weight, output_gradient, padding=ctx.tiling.padding)
        else:
            input_gradient = _convolve_tiles(
                output_gradient, weight.transpose(0, 1), None, ctx.tiling.get_backward_tiling(), flip_filters=True
            )
        return input_gradient, output_gradient, None, None


class _WeightGradientFunction(torch.autograd.Function):
    """Computes the weight and bias gradients. The forward pass returns only a placeholder of the output's shape."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, _bias: Tensor | None, untracked_inputs: tuple[Tensor], plan: WinogradPlan
    ) -> Any:
        (images,) = untracked_inputs
        ctx.save_for_backward(images)
        ctx.weight_shape, ctx.plan = weight.shape, plan
        return images.new_empty(()).expand(len(images), len(weight), *(axis.output_size for axis in plan.tiling))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> Any:
        (images,) = ctx.saved_tensors
        tiling = ctx.plan.tiling
        if not ctx.needs_input_grad[0]:
            weight_gradient = None
        elif torch.is_grad_enabled() or not ctx.plan.use_for_weight_gradient:
            weight_gradient = grad.conv2d_weight(images, ctx.weight_shape, output_gradient, padding=tiling.padding)
        else:
            weight_gradient = _compute_weight_gradient(images, output_gradient, tiling)
        bias_gradient = output_gradient.sum((0, 2, 3)) if ctx.needs_input_grad[1] else None
        return weight_gradient, bias_gradient, None, None


def _convolve_tiles(
    images: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling, flip_filters: bool = False
) -> Tensor:
    """Compute the convolution without autograd. `flip_filters` rotates each filter by 180 degrees."""
    out_channels, in_channels = weight.shape[:2]
    filter_transform = tiling.build_filter_transform()
    if flip_filters:
        filter_transform = filter_transform.flip(1)
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    filters = _view_as_nchw((filter_transform.to(weight.dtype) @ taps).view(-1, 1, in_channels))

    output_shape = (len(images), out_channels, tiling.height.output_size, tiling.width.output_size)
    output = torch.empty(output_shape, dtype=images.dtype, memory_format=torch.channels_last)
    chunk_size = _get_images_per_chunk(tiling)
    chunks = zip(_split_batch(images, chunk_size), _split_batch(output, chunk_size), strict=True)
    for input_chunk, output_chunk in chunks:
        tile_count = len(input_chunk) * tiling.tiles_per_image
        transformed_inputs = build_input_transform(tiling, chunk_size)(_flatten_pixels(input_chunk))
        # Dilation does not affect a 1x1 filter, but makes PyTorch dispatch even a batch of one to oneDNN.
        products = functional.conv2d(
            _view_as_nchw(transformed_inputs.view(1, tile_count, -1)),
            filters,
            dilation=2,
            groups=tiling.points_per_tile,
        )
        output_rows = _flatten_pixels(output_chunk)
        result_rows = build_output_transform(tiling, chunk_size)(_flatten_pixels(products).view(-1, out_channels))
        if bias is None:
            output_rows.copy_(result_rows)
        else:
            torch.add(result_rows, bias, out=output_rows)
    return output


def _compute_weight_gradient(images: Tensor, output_gradient: Tensor, tiling: Tiling) -> Tensor:
    """Accumulate the gradient of the transformed filters at each point, and transform it back to 3x3 filters."""
    out_channels, in_channels = output_gradient.shape[1], images.shape[1]
    point_gradients = images.new_empty(tiling.points_per_tile, out_channels, in_channels, 1, 1)
    chunk_size = 2 * _get_images_per_chunk(tiling)  # larger chunks, because each point needs a separate call
    chunks = zip(_split_batch(images, chunk_size), _split_batch(output_gradient, chunk_size), strict=True)
    for chunk_index, (input_chunk, gradient_chunk) in enumerate(chunks):
        # The tiles are arranged as a batch of `_ONEDNN_MIN_BATCH_SIZE` rows.
        image_count = len(input_chunk)
        row_length = math.ceil(image_count * tiling.tiles_per_image / _ONEDNN_MIN_BATCH_SIZE)
        padded_tile_count = _ONEDNN_MIN_BATCH_SIZE * row_length
        shape = (tiling.points_per_tile, _ONEDNN_MIN_BATCH_SIZE, row_length, -1)
        input_transform = build_point_major_transform(tiling, image_count, padded_tile_count, is_input=True)
        transformed_inputs = input_transform(_flatten_pixels(input_chunk)).view(shape)
        gradient_transform = build_point_major_transform(tiling, image_count, padded_tile_count, is_input=False)
        transformed_gradients = gradient_transform(_flatten_pixels(gradient_chunk)).view(shape)
        for total, inputs, gradients in zip(point_gradients, transformed_inputs, transformed_gradients, strict=True):
            accumulate = total.add_ if chunk_index else total.copy_
            accumulate(grad.conv2d_weight(_view_as_nchw(inputs), total.shape, _view_as_nchw(gradients)))
    taps = tiling.build_filter_transform().T.to(point_gradients.dtype) @ point_gradients.flatten(1)
    return taps.view(3, 3, out_channels, in_channels).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _get_images_per_chunk(tiling: Tiling) -> int:
    return max(_POINTS_PER_CHUNK // (tiling.tiles_per_image * tiling.points_per_tile), 1)


def _split_batch(batch: Tensor, max_chunk_size: int) -> tuple[Tensor, ...]:
    """Split `batch` along its first dimension into chunks of nearly equal size."""
    return batch.tensor_split(math.ceil(len(batch) / max_chunk_size))


def _flatten_pixels(feature_maps: Tensor) -> Tensor:
    """Reshape [N, C, H, W] to [N * H * W, C]. The result is a view if `feature_maps` is channels-last."""
    return feature_maps.permute(0, 2, 3, 1).contiguous().view(-1, feature_maps.shape[1])


def _view_as_nchw(rows: Tensor) -> Tensor:
    """View [N, W, C] as a channels-last tensor of shape [N, C, 1, W]."""
    return rows.unsqueeze(1).permute(0, 3, 1, 2)


class WinogradMode(TorchFunctionMode):
    """A context in which each fp32 CPU convolution uses the Winograd algorithm if the cost model predicts a speedup.

    GPU convolutions are unchanged, because cuDNN selects their algorithm.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONV2D_FUNCTIONS and (result := _try_winograd_conv2d(*args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def enable_winograd(model: nn.Module) -> None:
    """Make each wide layer of `model` run in `WinogradMode`, for training.

    Each layer enters the mode itself, so the mode also applies when activation checkpointing recomputes the layer.
    """
    for layer in filter(_is_wide_layer, model.modules()):
        layer.forward = functools.partial(_forward_with_winograd, layer.forward)


def has_wide_layers(model: nn.Module) -> bool:
    """Return whether `model` has a CPU layer whose filters satisfy `is_wide_filter`."""
    return any(map(_is_wide_layer, model.modules()))


def _is_wide_layer(layer: nn.Module) -> bool:
    tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    if isinstance(layer, nn.Conv2d):  # the weight may be computed by a parametrization, so its shape is derived
        shapes: list[Sequence[int]] = [(layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size)]
    else:  # a custom layer may call `conv2d` with any of its tensors
        shapes = [tensor.shape for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    return all(tensor.is_cpu for tensor in tensors) and any(map(is_wide_filter, shapes))


def _forward_with_winograd(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # the compiler optimizes the layout of direct convolutions and fuses them
        return forward(*args, **kwargs)
    with WinogradMode():
        return forward(*args, **kwargs)


def _try_winograd_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor | None:
    """Compute `torch.conv2d` with the Winograd algorithm, or return None if that is unsupported or not faster.

    Invalid arguments also return None, so that `torch.conv2d` raises its usual error.
    """
    if not is_wide_filter(weight.shape) or input.ndim != 4 or input.shape[1] != weight.shape[1]:
        return None
    if groups != 1 or _to_pair(stride) != (1, 1) or _to_pair(dilation) != (1, 1) or torch.is_autocast_enabled("cpu"):
        return None
    paddings = _NAMED_PADDINGS[padding] if isinstance(padding, str) else _to_pair(padding)
    if not {*paddings} <= {0, 1, 2}:
        return None
    if not all(_is_supported_tensor(tensor) for tensor in (input, weight, bias) if tensor is not None):
        return None
    if any(size + 2 * axis_padding < 3 for size, axis_padding in zip(input.shape[2:], paddings, strict=True)):
        return None
    is_channels_first = input.stride(1) != 1 and weight.stride(1) != 1
    if not (plan := select_plan(input.shape, weight.shape, paddings, is_channels_first)):
        return None
    output = winograd_conv2d(input, weight, bias, plan)
    return output.contiguous() if is_channels_first else output


def _is_supported_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a dense fp32 CPU tensor, and is neither a subclass nor wrapped by `vmap` or `grad`."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32 and torch.func.debug_unwrap(tensor) is tensor


def _to_pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)
