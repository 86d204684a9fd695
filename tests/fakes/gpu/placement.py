"""Tracks each tensor's simulated device. The label is an attribute of the storage, so views share it."""

import torch
from torch import Tensor

OriginalTensor = torch._C.TensorBase  # provides the unpatched tensor methods
CPU_DEVICE = torch.device("cpu")
#: Labels a tensor created in PyTorch's C++ code, which sees only the CPU. Such a tensor is valid on any device.
UNKNOWN_DEVICE = torch.device("meta")


def get_storage(tensor):
    return OriginalTensor.untyped_storage(tensor)


def get_device(tensor):
    return (
        getattr(get_storage(tensor), "simulated_device", CPU_DEVICE)
        if tensor.layout == torch.strided
        else UNKNOWN_DEVICE
    )


def is_on_gpu(tensor):
    return get_device(tensor).type == "cuda"


def assign_device(tensor, device):
    if tensor.layout == torch.strided:
        get_storage(tensor).simulated_device = device
    return tensor


def is_pinned(tensor):
    return getattr(get_storage(tensor), "pinned", False)


def mark_pinned(tensor):
    get_storage(tensor).pinned = True
    return tensor


def collect_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in collect_tensors(item)]
    return []
