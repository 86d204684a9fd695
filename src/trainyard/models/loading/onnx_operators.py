"""PyTorch implementations of the ONNX operators that image classifiers use.

Each operator takes a node's inputs as positional arguments and its attributes as keyword arguments. The operators are
used only to compute gradients, and only after they have reproduced ONNX Runtime's logits for the graph.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Attributes = dict[str, Any]
Operator = Callable[..., Any]
IntSequence = list[int] | tuple[int, ...]

#: By `onnx.TensorProto.DataType`. Every other type is computed in fp32.
_INTEGER_DTYPES = {
    2: torch.uint8,
    3: torch.int8,
    5: torch.int16,
    6: torch.int32,
    9: torch.bool,
    **dict.fromkeys((4, 7, 12, 13), torch.int64),
}
#: The operators that have no attributes, and a PyTorch function of the same name.
_SAME_NAME_OPERATORS = (
    "Add Sub Mul Pow Neg Abs Where Sqrt Reciprocal Exp Log Erf Sin Cos Greater Less IsNaN Round Floor Ceil Sign"
)


def _ignore_attributes(function: Operator) -> Operator:
    return lambda *inputs, **_: function(*inputs)


def _to_int_list(value: Tensor | IntSequence | None) -> list[int]:
    """Convert an argument that is a list attribute in older opsets and a tensor input in newer opsets."""
    return value.flatten().tolist() if isinstance(value, Tensor) else list(value or [])


def _resolve_padding(
    x: Tensor, kernel: IntSequence, strides: IntSequence, pads: IntSequence = (), auto_pad: str = "", **_: Any
) -> IntSequence:
    """Return the top, left, bottom and right padding."""
    if not auto_pad.startswith("SAME"):
        return pads or (0, 0, 0, 0)
    totals = [
        max((math.ceil(size / stride) - 1) * stride + kernel_size - size, 0)
        for size, kernel_size, stride in zip(x.shape[2:], kernel, strides, strict=True)
    ]
    smaller_pads = [total // 2 for total in totals]
    larger_pads = [total - total // 2 for total in totals]
    return [*smaller_pads, *larger_pads] if auto_pad == "SAME_UPPER" else [*larger_pads, *smaller_pads]


def _apply_asymmetric_padding(x: Tensor, pads: IntSequence, value: float = 0) -> tuple[Tensor, Any]:
    """Pad `x` if `pads` is asymmetric. Return the tensor and the symmetric padding that the layer must apply."""
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=value), 0


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, strides: IntSequence = (1, 1), **attributes: Any
) -> Tensor:
    x, padding = _apply_asymmetric_padding(x, _resolve_padding(x, weight.shape[2:], strides, **attributes))
    return functional.conv2d(
        x, weight, bias, strides, padding, attributes.get("dilations", 1), attributes.get("group", 1)
    )


def _max_pool(
    x: Tensor, *, kernel_shape: IntSequence, strides: IntSequence = (1, 1), ceil_mode: int = 0, **attributes: Any
) -> Tensor:
    x, padding = _apply_asymmetric_padding(x, _resolve_padding(x, kernel_shape, strides, **attributes), -math.inf)
    return functional.max_pool2d(
        x, kernel_shape, strides, padding, attributes.get("dilations", 1), ceil_mode=bool(ceil_mode)
    )


def _average_pool(x: Tensor, *, kernel_shape: IntSequence, strides: IntSequence = (1, 1), **attributes: Any) -> Tensor:
    x, padding = _apply_asymmetric_padding(x, _resolve_padding(x, kernel_shape, strides, **attributes))
    ceil_mode, count_include_pad = bool(attributes.get("ceil_mode")), bool(attributes.get("count_include_pad"))
    return functional.avg_pool2d(x, kernel_shape, strides, padding, ceil_mode, count_include_pad)


def _batch_norm(x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    scale, shift, mean, variance = parameters
    return functional.batch_norm(x, mean, variance, scale, shift, eps=epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, shift: Any = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, shift, epsilon)


def _instance_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.instance_norm(x, weight=scale, bias=shift, eps=epsilon)


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, **attributes: Any
) -> Tensor:
    product = alpha * (a.T if attributes.get("transA") else a) @ (b.T if attributes.get("transB") else b)
    return product if c is None else product + beta * c


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _clip(x: Tensor, minimum: Any = None, maximum: Any = None, **attributes: Any) -> Tensor:
    return x.clamp(attributes.get("min", minimum), attributes.get("max", maximum))


def _wrap_reduction(function: Operator) -> Operator:
    def reduce(x: Tensor, axes: Tensor | IntSequence | None = None, *, keepdims: int = 1, **_: Any) -> Tensor:
        return function(x, dim=_to_int_list(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduce


def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0, **_: Any) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(_to_int_list(shape))])


def _squeeze(x: Tensor, axes: Tensor | IntSequence | None = None, **_: Any) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(_to_int_list(axes))


def _unsqueeze(x: Tensor, axes: Tensor | IntSequence, **_: Any) -> Tensor:
    rank = x.ndim + len(_to_int_list(axes))
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in _to_int_list(axes)), x)


def _split(x: Tensor, split: Tensor | IntSequence | None = None, *, axis: int = 0, output_count: int, **_: Any) -> Any:
    return x.chunk(output_count, axis) if split is None else x.split(_to_int_list(split), axis)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None, **_: Any) -> Tensor:
    axis_count = len(_to_int_list(starts))
    slices = map(slice, _to_int_list(starts), _to_int_list(ends), _to_int_list(steps) or [1] * axis_count)
    for axis, axis_slice in zip(_to_int_list(axes) or range(axis_count), slices, strict=True):
        indices = range(x.shape[axis])[axis_slice]  # clamps an open end, which ONNX encodes as INT64_MAX
        if indices.step < 0:  # PyTorch supports only positive steps
            last_index = x.shape[axis] - 1
            x, indices = x.flip(axis), range(last_index - indices.start, last_index - indices.stop, -indices.step)
        x = x[(slice(None),) * (axis % x.ndim) + (slice(indices.start, indices.stop, indices.step),)]
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0, **_: Any) -> Tensor:
    index: list[Any] = [slice(None)] * x.ndim
    index[axis] = indices.long()
    return x[tuple(index)]


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none", **_: Any
) -> Tensor:
    scatter = x.scatter_add if reduction == "add" else x.scatter
    return scatter(axis, indices.to(x.device, torch.int64), updates)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", **_: Any) -> Tensor:
    return x.index_put(indices.long().unbind(-1), updates, accumulate=reduction == "add")


def _pad(x: Tensor, pads: Any, value: Any = None, *, mode: str = "constant", **_: Any) -> Tensor:
    start_pads = _to_int_list(pads)[: x.ndim]
    end_pads = _to_int_list(pads)[x.ndim :]
    torch_pads = [size for pair in zip(start_pads[::-1], end_pads[::-1], strict=True) for size in pair]
    if mode == "constant":
        return functional.pad(x, torch_pads, value=0 if value is None else float(value))
    return functional.pad(x, torch_pads[:4], {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode])


def _resize(
    x: Tensor, _roi: Any, scales: Any, sizes: Any = None, *, mode: str = "nearest", **attributes: Any
) -> Tensor:
    output_size = _to_int_list(sizes)[-2:] or [
        int(size * scale) for size, scale in zip(x.shape[2:], scales[-2:], strict=True)
    ]
    if mode == "nearest":
        return functional.interpolate(x, output_size)
    align_corners = attributes.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(
        x, output_size, None, f"bi{mode}", align_corners, antialias=bool(attributes.get("antialias"))
    )


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, **_: Any) -> Tensor:
    is_hot = indices[..., None] == torch.arange(int(depth), device=indices.device)
    return torch.where(is_hot.movedim(-1, axis), values[1], values[0])


def _constant_of_shape(shape: Tensor, *, value: Tensor | None = None, **_: Any) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(_to_int_list(shape))


OPERATORS: dict[str, Operator] = {
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x, **_: x.mean((2, 3), keepdim=True),
    "GlobalMaxPool": lambda x, **_: x.amax((2, 3), keepdim=True),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "Gemm": _gemm,
    "MatMul": _ignore_attributes(torch.matmul),
    "Resize": _resize,
    # Activations
    "Relu": _ignore_attributes(torch.relu),
    "LeakyRelu": lambda x, alpha=0.01, **_: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope, **_: x.where(x >= 0, slope * x),
    "Elu": lambda x, alpha=1.0, **_: functional.elu(x, alpha),
    "Gelu": lambda x, approximate="none", **_: functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5, **_: (alpha * x + beta).clamp(0, 1),
    "HardSwish": _ignore_attributes(functional.hardswish),
    "Mish": _ignore_attributes(functional.mish),
    "Selu": _ignore_attributes(functional.selu),
    "Softplus": _ignore_attributes(functional.softplus),
    "Sigmoid": _ignore_attributes(torch.sigmoid),
    "Tanh": _ignore_attributes(torch.tanh),
    "Softmax": lambda x, axis=-1, **_: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1, **_: x.log_softmax(axis),
    "Clip": _clip,
    # Arithmetic
    **{name: _ignore_attributes(getattr(torch, name.lower())) for name in _SAME_NAME_OPERATORS.split()},
    "Div": _ignore_attributes(_divide),
    "Equal": _ignore_attributes(torch.eq),
    "GreaterOrEqual": _ignore_attributes(torch.ge),
    "LessOrEqual": _ignore_attributes(torch.le),
    "Not": _ignore_attributes(torch.logical_not),
    "And": _ignore_attributes(torch.logical_and),
    "Or": _ignore_attributes(torch.logical_or),
    "Xor": _ignore_attributes(torch.logical_xor),
    "BitwiseAnd": _ignore_attributes(torch.bitwise_and),
    "BitwiseOr": _ignore_attributes(torch.bitwise_or),
    "BitShift": lambda x, count, direction, **_: x << count if direction == "LEFT" else x >> count,
    "Mod": _ignore_attributes(torch.remainder),
    "Max": lambda *inputs, **_: functools.reduce(torch.maximum, inputs),
    "Min": lambda *inputs, **_: functools.reduce(torch.minimum, inputs),
    "Sum": lambda *inputs, **_: functools.reduce(torch.add, inputs),
    "ReduceMean": _wrap_reduction(torch.mean),
    "ReduceSum": _wrap_reduction(torch.sum),
    "ReduceMax": _wrap_reduction(torch.amax),
    "ReduceLogSumExp": _wrap_reduction(torch.logsumexp),
    "ReduceMin": _wrap_reduction(torch.amin),
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "OneHot": _one_hot,
    "ReduceL2": _wrap_reduction(torch.linalg.vector_norm),
    # Shapes
    "Identity": lambda x, **_: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": lambda x, to, **_: x.to(_INTEGER_DTYPES.get(to, torch.float32)),
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Shape": lambda x, start=0, end=None, **_: torch.tensor(x.shape[start:end]),
    "ConstantOfShape": _constant_of_shape,
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1, **_: x.reshape(math.prod(x.shape[:axis]), -1),
    "Transpose": lambda x, perm, **_: x.permute(perm),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape, **_: x.expand(torch.broadcast_shapes(x.shape, tuple(_to_int_list(shape)))),
    "Concat": lambda *inputs, axis, **_: torch.cat(inputs, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0, **_: x.gather(axis, indices.to(x.device, torch.int64)),
    "GatherND": lambda x, indices, **_: x[indices.long().unbind(-1)],
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Range": lambda *bounds, **_: torch.arange(*(bound.item() for bound in bounds), device=bounds[0].device),
    "Tile": lambda x, repeats, **_: x.repeat(_to_int_list(repeats)),
    "Pad": _pad,
}
