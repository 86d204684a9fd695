"""Stores tensors as aligned views of a flat buffer, and keeps a model's attributes bound to those views."""

import copy
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.state_dict import is_custom_buffer
from trainyard.runtime.rng import fork_rng

#: Every tensor starts at a multiple of this offset, because cuDNN's kernels use vectorized loads.
_ALIGNMENT_BYTES = 32


def pad_to_alignment(element_count: int, element_bytes: int = 4) -> int:
    """Round `element_count` up so that the next tensor in a flat buffer is aligned."""
    return element_count + -element_count % (_ALIGNMENT_BYTES // element_bytes)


def count_padded_elements(tensors: Iterable[Tensor]) -> int:
    """Return the length of the flat fp32 buffer that `create_views` needs for `tensors`."""
    return sum(pad_to_alignment(tensor.numel()) for tensor in tensors)


def count_padded_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the length of the flat uint8 buffer that `create_typed_views` needs for `tensors`."""
    return sum(pad_to_alignment(tensor.nbytes, element_bytes=1) for tensor in tensors)


def create_views(flat: Tensor, templates: Iterable[Tensor]) -> list[Tensor]:
    """Return consecutive aligned views of `flat`, with the shapes and strides of `templates`."""
    views = []
    offset = 0
    for template in templates:
        views.append(_create_view(flat[offset:], template))
        offset += pad_to_alignment(template.numel())
    return views


def create_typed_views(flat_bytes: Tensor, templates: Iterable[Tensor]) -> list[Tensor]:
    """Return consecutive aligned views of `flat_bytes`, with the dtypes, shapes and strides of `templates`."""
    views = []
    offset = 0
    for template in templates:
        views.append(_create_view(flat_bytes[offset:].view(template.dtype), template))
        offset += pad_to_alignment(template.nbytes, element_bytes=1)
    return views


def _create_view(flat: Tensor, template: Tensor) -> Tensor:
    return flat.as_strided(template.shape, torch.empty_like(template, device="meta").stride())


class TensorFlattener:
    """Copies tensors shaped like `templates` into the layout of `create_views`, with a single `torch.cat`."""

    def __init__(self, templates: Sequence[Tensor]) -> None:
        zeros = templates[0].new_zeros(_ALIGNMENT_BYTES)
        self._paddings = [zeros[: pad_to_alignment(template.numel()) - template.numel()] for template in templates]
        self._dimension_orders = [
            sorted(range(template.ndim), key=template.stride, reverse=True) for template in templates
        ]

    def flatten_into(self, tensors: Iterable[Tensor], out: Tensor) -> None:
        """Write `tensors` to `out`, and zero the padding between them."""
        chunks = []
        for tensor, dimension_order, padding in zip(tensors, self._dimension_orders, self._paddings, strict=True):
            chunks.append(tensor if tensor.ndim == 1 else tensor.permute(dimension_order).reshape(-1))
            if len(padding):
                chunks.append(padding)
        torch.cat(chunks, out=out)


class _Binding(NamedTuple):
    layer: nn.Module
    attribute: str
    qualified_name: str
    tensor: Tensor
    original_view: Tensor  # an alias of `tensor` that keeps its memory when a layer assigns to `tensor.data`


class TensorBindings:
    """Records the memory of each parameter and buffer of `model`. `persistent_names` are the state dict's keys."""

    def __init__(self, model: nn.Module, persistent_names: Collection[str]) -> None:
        self._persistent_names = persistent_names
        self._bindings = [
            _Binding(layer, attribute, f"{path}.{attribute}", tensor, tensor.detach())
            for path, layer in model.named_modules()
            for iterate_tensors in (layer.named_parameters, layer.named_buffers)
            for attribute, tensor in iterate_tensors(recurse=False, remove_duplicate=False)
        ]

    def rebind_tensors(self) -> None:
        """Convert each assignment to a parameter or buffer into an in-place update of the recorded memory.

        Raises `InputError` if an assignment changed the shape of a persistent tensor.
        """
        for binding in self._bindings:
            current = getattr(binding.layer, binding.attribute)
            if current is not binding.tensor or current.data_ptr() != binding.original_view.data_ptr():
                self._rebind_tensor(binding, current)

    @torch.no_grad()
    def _rebind_tensor(self, binding: _Binding, current: Tensor | None) -> None:
        if current is not None and current.shape == binding.original_view.shape:
            binding.original_view.copy_(current)
            binding.tensor.data = binding.original_view
            setattr(binding.layer, binding.attribute, binding.tensor)
        elif binding.qualified_name in self._persistent_names:
            raise InputError(
                f"{binding.qualified_name} changes its shape during training, so it cannot be synchronized across "
                "shards: give it a fixed shape, or register it with persistent=False if it is only a cache"
            )


def materialize_custom_buffers(model: nn.Module, pixels: Tensor) -> None:
    """Give each custom buffer of `model` the shape and dtype that it will have during training.

    A custom layer may register None or a scalar, and assign a different tensor in its first training pass. A dry run
    of a copy of `model` on `pixels` reveals that tensor. Initial values are preserved where they can be broadcast.
    """
    layers = dict(model.named_modules())
    if not any(is_custom_buffer(layer, name) for layer in layers.values() for name in _list_attributes(layer)):
        return
    try:
        with torch.no_grad(), fork_rng():
            model_copy = copy.deepcopy(model).train()
            model_copy(pixels.clone())
    except (RuntimeError, ValueError):  # the model cannot be copied, or runs only within a real training step
        return
    state_dict = model_copy.state_dict()
    for path, layer in layers.items():
        for name, assigned in model_copy.get_submodule(path).named_buffers(recurse=False):
            if f"{path}.{name}" in state_dict and is_custom_buffer(layer, name):
                setattr(layer, name, _convert_initial_value(getattr(layer, name), assigned))


def _list_attributes(layer: nn.Module) -> set[str]:
    return set(dir(layer)) - set(dir(type(layer)))


def _convert_initial_value(initial: Tensor | None, assigned: Tensor) -> Tensor:
    """Return `initial` in the shape of `assigned`, or `assigned` itself if no conversion exists."""
    if initial is None:
        return assigned
    if assigned.is_floating_point() and not initial.is_floating_point():
        initial = initial.to(assigned.dtype)
    if initial.shape == assigned.shape:
        return initial
    if initial.numel() == assigned.numel():
        return initial.reshape(assigned.shape)
    try:
        return initial.expand_as(assigned).clone()
    except RuntimeError:
        return assigned
