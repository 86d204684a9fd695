"""Rules for which operations CUDA rejects, and which operations synchronize with the host."""

import torch

from tests.fakes.gpu.device import get_call_site
from tests.fakes.gpu.placement import CPU_DEVICE, collect_tensors, get_device, is_on_gpu, is_pinned

_SYNCHRONIZING_OPERATIONS = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "_linalg_check_errors"),
    *("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_INDEXING_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_BATCH_NORM_OPERATIONS = {
    "batch_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
}
_CUDNN_ALIGNMENT_BYTES = 16


def check_operation(gpu, name, args, kwargs, devices):
    """Validate the ATen operation `name`, which has at least one GPU tensor, and record any synchronization."""
    if name in ("copy_", "_foreach_copy_"):
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        for target, source in zip(collect_tensors(args[0]), collect_tensors(args[1]), strict=True):
            _check_copy(gpu, target, source, non_blocking)
    elif name in _INDEXING_OPERATIONS:
        _check_indexing(gpu, name, args)
    elif len(devices) > 1 and name != "set_":
        device_names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found {device_names} at {get_call_site()}"
        )
    if name in _SYNCHRONIZING_OPERATIONS:
        gpu.record_sync(name)
    if name in _BATCH_NORM_OPERATIONS:
        _check_alignment(args)


def _check_copy(gpu, target, source, non_blocking):
    """Record a synchronization for a host-device copy, unless it is non-blocking and the host memory is pinned."""
    for tensor in (target, source):
        if (
            get_device(tensor) == CPU_DEVICE
            and (is_on_gpu(target) or is_on_gpu(source))
            and not (non_blocking and is_pinned(tensor))
        ):
            gpu.record_sync("a copy", is_copy=True)


def _check_indexing(gpu, name, args):
    indices = collect_tensors(args[1])
    if get_device(args[0]) == CPU_DEVICE:
        raise RuntimeError(f"indices should be on the CPU, as the indexed tensor is, at {get_call_site()}")
    is_write = name != "index"
    if is_write and args[2].dim() and get_device(args[2]) == CPU_DEVICE:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but values are on the CPU at {get_call_site()}"
        )
    has_mask = any(index.dtype == torch.bool for index in indices)
    has_host_value = is_write and not is_on_gpu(args[2])
    # Assigning a host scalar through a mask is an asynchronous masked fill. A mask or host scalar alone synchronizes.
    if has_mask != has_host_value or any(get_device(index) == CPU_DEVICE for index in indices):
        gpu.record_sync(name)


def _check_alignment(args):
    """Require the 16-byte alignment of cuDNN's channels-last BatchNorm, which PyTorch does not use for bf16."""
    features = args[0]
    if features.dim() != 4 or features.dtype == torch.bfloat16:
        return
    if features.is_contiguous(memory_format=torch.channels_last):
        for tensor in collect_tensors(args):
            if tensor.storage_offset() * tensor.element_size() % _CUDNN_ALIGNMENT_BYTES:
                raise RuntimeError(f"CUDA error: misaligned address, in BatchNorm at {get_call_site()}")
