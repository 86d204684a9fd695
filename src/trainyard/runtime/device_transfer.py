"""Copies tensors to a GPU asynchronously from pinned memory. A plain `Tensor.to` would synchronize for each tensor."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

_ALIGNMENT_BYTES = 16  # sufficient for every dtype and for cuDNN


def transfer_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the CPU tensor `tensor` on `device`, without blocking the host."""
    return tensor if device.type == "cpu" else tensor.contiguous().pin_memory().to(device, non_blocking=True)


def transfer_tensors[Key](tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
    """Return `tensors` on `device`. Dense CPU tensors go to a GPU in one copy, as contiguous views of one buffer."""
    host_tensors = {key: tensor for key, tensor in tensors.items() if tensor.is_cpu and tensor.layout == torch.strided}
    if device.type == "cpu" or not host_tensors:
        return {key: tensor.to(device) for key, tensor in tensors.items()}
    offsets = [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGNMENT_BYTES for tensor in host_tensors.values())]

    def create_views(buffer: Tensor) -> dict[Key, Tensor]:
        return {
            key: buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for (key, tensor), offset in zip(host_tensors.items(), offsets, strict=False)
        }

    pinned_buffer = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=True)
    for key, view in create_views(pinned_buffer).items():
        view.copy_(host_tensors[key].detach())
    device_tensors = create_views(pinned_buffer.to(device, non_blocking=True))
    return {key: device_tensors.get(key, tensor).to(device) for key, tensor in tensors.items()}


def transfer_module[Network: nn.Module](network: Network, device: torch.device) -> Network:
    """Move `network` to `device` in place, like `network.to(device)`, but with one asynchronous host-to-device copy."""
    if device.type == "cuda":
        host_tensors = {tensor: tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_cpu}
        for tensor, device_tensor in transfer_tensors(host_tensors, device).items():
            tensor.data = torch.empty_like(tensor, device=device).copy_(device_tensor)
    return network.to(device)


def to_float_pixels(images: Tensor) -> Tensor:
    """Convert uint8 `images` to fp32 in [0, 1]. Floating-point images are returned unchanged."""
    return images if images.is_floating_point() else images.float().div_(255)
