"""Fakes for the functions and methods that take a device, so that no CUDA device reaches PyTorch's C++ code."""

import functools

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from tests.fakes.gpu.device import get_call_site
from tests.fakes.gpu.placement import (
    CPU_DEVICE,
    OriginalTensor,
    assign_device,
    collect_tensors,
    get_device,
    is_on_gpu,
    is_pinned,
    mark_pinned,
)

_FACTORY_FUNCTIONS = [
    *("arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "tensor", "zeros"),
    *("rand", "randint", "randn", "randperm"),
]
_LIKE_FUNCTIONS = [f"{name}_like" for name in ("empty", "full", "ones", "rand", "randint", "randn", "zeros")]
_FACTORY_METHODS = ["new_empty", "new_full", "new_ones", "new_zeros"]


def build_functions(gpu):
    """Return replacements for attributes of `torch`, by name."""
    factories = {name: _wrap_factory(gpu, getattr(torch, name), CPU_DEVICE) for name in _FACTORY_FUNCTIONS}
    factories |= {name: _wrap_factory(gpu, getattr(torch, name), None) for name in _LIKE_FUNCTIONS}
    original_as_tensor = torch.as_tensor

    def as_tensor(data, dtype=None, device=None):
        tensor = original_as_tensor(data, dtype=dtype)
        if not isinstance(data, Tensor):
            assign_device(tensor, CPU_DEVICE)
        return tensor if device is None else tensor.to(device)

    return factories | {"as_tensor": as_tensor}


def build_methods(gpu):
    """Return replacements for attributes of `Tensor`, by name."""

    def to(tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = args[0].device
        options = {"dtype": dtype or tensor.dtype, "memory_format": memory_format or torch.preserve_format}
        if device is None or (target_device := gpu.resolve_device(device)) == tensor.device:
            return OriginalTensor.to(tensor, copy=copy, **options)
        if target_device.type == "meta":
            return OriginalTensor.to(tensor, target_device, **options)
        if not (non_blocking and (is_on_gpu(tensor) or is_pinned(tensor))):
            gpu.record_sync("a transfer", is_copy=True)
        with gpu.override_thread_state("target_device", target_device):
            moved = assign_device(OriginalTensor.to(tensor, copy=True, **options), target_device)
        return mark_pinned(moved) if non_blocking and target_device == CPU_DEVICE else moved

    def numpy(tensor, *, force=False):
        if is_on_gpu(tensor) and not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy, at {get_call_site()}")
        return OriginalTensor.numpy(tensor.cpu(), force=force)

    def tolist(tensor):
        if is_on_gpu(tensor):
            gpu.record_sync("tolist")
        with _disable_current_modes():
            return OriginalTensor.tolist(tensor)

    def deepcopy(tensor, memo):
        if id(tensor) not in memo:
            copied = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            memo[id(tensor)] = nn.Buffer(copied) if isinstance(tensor, nn.Buffer) else copied
        return memo[id(tensor)]

    def new_tensor(tensor, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device)

    return {name: _wrap_factory(gpu, getattr(OriginalTensor, name), None) for name in _FACTORY_METHODS} | {
        "device": property(
            lambda tensor: get_device(tensor) if is_on_gpu(tensor) else OriginalTensor.device.__get__(tensor)
        ),
        "is_cuda": property(is_on_gpu),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "to": to,
        "cpu": lambda tensor: to(tensor, "cpu"),
        "cuda": lambda tensor, device=None, **options: to(
            tensor, gpu.resolve_device("cuda" if device is None else device), **options
        ),
        "pin_memory": lambda tensor: tensor if is_pinned(tensor) else mark_pinned(tensor.clone()),
        "is_pinned": is_pinned,
        "record_stream": lambda *_: None,
        "numpy": numpy,
        "tolist": tolist,
        "new_tensor": new_tensor,
        "__deepcopy__": deepcopy,
    }


def _wrap_factory(gpu, factory, default_device):
    """Make `factory` accept simulated devices. If `default_device` is None, the result inherits its input's device."""

    @functools.wraps(factory)
    def create_tensor(*args, device=None, pin_memory=False, **kwargs):
        if device is None and (default_device is None or "out" in kwargs):
            tensor = factory(*args, **kwargs)
        elif (target_device := gpu.resolve_device(default_device if device is None else device)).type == "meta":
            return factory(*args, device=device, **kwargs)
        else:
            if factory.__name__ == "tensor" and (
                target_device != CPU_DEVICE or any(map(is_on_gpu, collect_tensors(args)))
            ):
                gpu.record_sync("a transfer", is_copy=True)
            with gpu.override_thread_state("target_device", target_device):
                tensor = assign_device(factory(*args, **kwargs), target_device)
        return mark_pinned(tensor) if pin_memory else tensor

    return create_tensor
