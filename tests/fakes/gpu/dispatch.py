"""Intercepts every ATen call to check CUDA's constraints, run the call on the CPU and label its results' device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fakes.gpu import constraints
from tests.fakes.gpu.device import get_call_site
from tests.fakes.gpu.generators import call_with_generator, is_gpu_generator
from tests.fakes.gpu.placement import (
    CPU_DEVICE,
    UNKNOWN_DEVICE,
    assign_device,
    collect_tensors,
    get_device,
    get_storage,
    is_on_gpu,
)


class GpuDispatchMode(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # skipping would import torch._dynamo, which takes seconds in each worker

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        gpu, name, kwargs = self._gpu, operation.overloadpacket.__name__, kwargs or {}
        inputs = collect_tensors([*args, *kwargs.values()])
        # A zero-dimensional CPU tensor is a valid operand on any device.
        devices = {get_device(tensor) for tensor in inputs if tensor.dim() or is_on_gpu(tensor)} - {UNKNOWN_DEVICE}
        if devices - {CPU_DEVICE}:
            if name == "copy_" and get_device(args[0]) == UNKNOWN_DEVICE:
                assign_device(args[0], get_device(args[1]))
            constraints.check_operation(gpu, name, args, kwargs, devices)
        device = gpu.target_device or _infer_result_device(name, inputs, devices)
        state = self._select_generator_state(operation, kwargs, device)
        graph = gpu.capturing_graph if device != CPU_DEVICE else None
        if graph:
            graph.prepare_operation(operation, args, kwargs, kwargs.get("generator") or state)

        result = call_with_generator(state, operation, args, kwargs)

        outputs = collect_tensors(result)
        input_storage_ids = {id(get_storage(tensor)) for tensor in _filter_strided(inputs)}
        new_tensors = [
            tensor for tensor in _filter_strided(outputs) if id(get_storage(tensor)) not in input_storage_ids
        ]
        for tensor in new_tensors:
            if device.type == "cuda" and tensor.nbytes > gpu.largest_tensor:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {tensor.nbytes} bytes")
            assign_device(tensor, device)
        if name == "lift_fresh" and not result.dim():
            assign_device(result, device)
        if graph:
            graph.record_operation(operation, args, kwargs, state, outputs, new_tensors)
        elif device.type == "cuda" and outputs and not operation.is_view and "empty" not in name:
            gpu.launches += 1
        return result

    def _select_generator_state(self, operation, kwargs, device):
        """Return the state of the GPU's default generator if `operation` samples from it, and otherwise None."""
        if (generator := kwargs.get("generator")) is not None:
            if device != UNKNOWN_DEVICE and is_gpu_generator(generator) != (device.type == "cuda"):
                raise RuntimeError(f"Expected a '{device.type}' device type for generator at {get_call_site()}")
        elif device.type == "cuda" and torch.Tag.nondeterministic_seeded in operation.tags:
            state = torch.cuda.default_generators[device.index].state
            if state.is_stuck_in_capture:
                raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
            return state
        return None


def _infer_result_device(name, inputs, devices):
    if devices:
        return max(devices, key=lambda device: device.type == "cuda")
    has_only_host_inputs = (
        inputs and name != "lift_fresh" and all(get_device(tensor) == CPU_DEVICE for tensor in inputs)
    )
    return CPU_DEVICE if has_only_host_inputs else UNKNOWN_DEVICE


def _filter_strided(tensors):
    return [tensor for tensor in tensors if tensor.layout == torch.strided]
