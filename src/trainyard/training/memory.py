"""Limits heap fragmentation for large networks, and turns out-of-memory errors into actionable messages."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainyard.errors import InputError
from trainyard.models.architectures.builder import build_model
from trainyard.runtime.allocator import release_freed_memory, set_mmap_threshold
from trainyard.runtime.out_of_memory import is_out_of_memory
from trainyard.training.plan import TrainingPlan

_MIN_SHARD_SIZE = 2
_LARGE_TENSOR_BYTES = 2**26


def build_model_for_training(plan: TrainingPlan, device: torch.device) -> nn.Sequential:
    """Build the model on the host, and tune the allocator if the model will be trained on the CPU.

    The heap retains freed memory, and a large layer's gradient often does not fit into the block that the previous
    gradient freed. If the network has such a layer, allocations of that size use mmap, including the initial weights.
    """
    if device.type != "cpu":
        return build_model(plan.model_spec)
    set_mmap_threshold(_LARGE_TENSOR_BYTES)
    max_bytes = 0
    try:
        model = build_model(plan.model_spec)
        max_bytes = max((parameter.nbytes for parameter in model.parameters() if not is_lazy(parameter)), default=0)
    finally:
        # Half the size also covers the parameter's bf16 copy.
        set_mmap_threshold(max_bytes // 2 if max_bytes >= _LARGE_TENSOR_BYTES else None)
    return model


def release_heap_if_large(weights: Tensor) -> None:
    """Return free heap pages to the OS if `weights` is a large CPU tensor.

    Call this between phases such as training and validation, or the heap retains the pages that both have used.
    """
    if weights.is_cpu and weights.nbytes >= _LARGE_TENSOR_BYTES:
        release_freed_memory()


@contextmanager
def translate_out_of_memory_errors(plan: TrainingPlan) -> Iterator[None]:
    """Convert an allocation failure into an `InputError` that lists the settings that reduce memory use.

    Unlike evaluation, training does not retry with a smaller batch, because that would change the trained model.
    """
    try:
        yield
    except RuntimeError as error:
        is_gpu_error = is_out_of_memory(error)
        if not is_gpu_error and "DefaultCPUAllocator" not in str(error):
            raise
        shard_size = -(-plan.recipe.batch_size // plan.shard_count)
        raise InputError(  # not retryable: the same settings would fail again
            f"training ran out of {'GPU ' if is_gpu_error else ''}memory, with {shard_size} images at a time. "
            f"Set one of: {'; '.join(_suggest_memory_settings(plan, shard_size))}"
        ) from None


def _suggest_memory_settings(plan: TrainingPlan, shard_size: int) -> Iterator[str]:
    recipe = plan.recipe
    if shard_size >= 2 * _MIN_SHARD_SIZE:
        yield f"shards={2 * plan.shard_count}, which splits the same batch into smaller shards"
    if recipe.activations == "keep":
        yield "activations=recompute, which is slower but gives identical results"
    if recipe.precision == "fp32":
        yield "precision=auto"
    if not plan.is_streaming:
        yield "stream=always, which keeps the dataset out of device memory"
    yield "a smaller batch_size, resize or network"
