"""Reduces the memory of activations, by offloading them to the host or by recomputing them in the backward pass."""

import functools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

log = logging.getLogger(__name__)

#: The maximum amount by which copies lag behind the forward pass, and the amount prefetched for the backward pass.
OFFLOAD_WINDOW_BYTES = 256 * 2**20
MIN_OFFLOAD_BYTES = 2**20
#: A recomputed segment holds at most 1/N of the activations. With smaller segments, more inputs would be stored.
_TARGET_SEGMENT_COUNT = 8


class ActivationOffloader:
    """Calls `model`, moves its saved activations to host memory, and prefetches them during the backward pass.

    The copies run on a separate stream. On a CPU, where streams have no effect, the same code copies synchronously.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._copy_stream = torch.get_device_module(device).Stream()

    def __call__(self, pixels: Tensor) -> Tensor:
        resident_storages = {
            StorageWeakRef(tensor.untyped_storage()) for tensor in (*self._model.parameters(), *self._model.buffers())
        }
        hooks = _OffloadHooks(self._device, self._copy_stream, resident_storages)
        with torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack):
            logits = self._model(pixels)
        hooks.finish_forward_pass()
        return logits


class _OffloadedStorage:
    """The bytes of one storage, which is copied only once regardless of how many layers save views of it."""

    def __init__(self, index: int, device_bytes: Tensor) -> None:
        self.index = index
        self.nbytes = len(device_bytes)
        self.device_bytes: Tensor | None = device_bytes
        self.host_bytes = torch.empty(self.nbytes, dtype=torch.uint8, pin_memory=device_bytes.is_cuda)
        self.copy_event: Any = None  # recorded after the most recent copy


class _OffloadedTensor(NamedTuple):
    storage: _OffloadedStorage
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _OffloadHooks:
    """The saved-tensor hooks of one pass. Autograd owns the storages, and frees each after its last use."""

    def __init__(self, device: torch.device, copy_stream: Any, resident_storages: set[StorageWeakRef]) -> None:
        self._device = device
        self._copy_stream = copy_stream
        self._resident_storages = resident_storages
        self._device_module = torch.get_device_module(device)
        self._storages_by_key = weakref.WeakValueDictionary[tuple[StorageWeakRef, int], _OffloadedStorage]()
        self._storages_in_order: list[weakref.ref[_OffloadedStorage]] = []
        self._eviction_queue: deque[_OffloadedStorage] = deque()

    def pack(self, tensor: Tensor) -> _OffloadedTensor | Tensor:
        if tensor.layout != torch.strided or tensor.device != self._device or tensor.nbytes < MIN_OFFLOAD_BYTES:
            return tensor.detach()
        untyped_storage = tensor.untyped_storage()
        storage_ref = StorageWeakRef(untyped_storage)
        if storage_ref in self._resident_storages:
            return tensor.detach()
        key = (storage_ref, tensor._version)
        if not (storage := self._storages_by_key.get(key)):
            device_bytes = torch.empty(0, dtype=torch.uint8, device=self._device).set_(untyped_storage)
            storage = self._storages_by_key[key] = _OffloadedStorage(len(self._storages_in_order), device_bytes)
            self._storages_in_order.append(weakref.ref(storage))
            self._start_copy(storage, device_bytes, storage.host_bytes)
            self._eviction_queue.append(storage)
            self._evict_oldest_storages()
        return _OffloadedTensor(storage, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def finish_forward_pass(self) -> None:
        """Leave the most recent storages on the device, because the backward pass needs them first."""
        for storage in self._eviction_queue:
            storage.copy_event.wait()
        self._eviction_queue.clear()

    def unpack(self, saved: _OffloadedTensor | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        device_bytes = self._fetch_to_device(saved.storage)
        prefetched_bytes = 0
        for reference in reversed(self._storages_in_order[: saved.storage.index]):
            if prefetched_bytes >= OFFLOAD_WINDOW_BYTES:
                break
            if storage := reference():
                prefetched_bytes += len(self._fetch_to_device(storage))
        saved.storage.copy_event.wait()
        return device_bytes.view(saved.dtype).as_strided(saved.shape, saved.strides, saved.offset)

    def _evict_oldest_storages(self) -> None:
        queue = self._eviction_queue
        while sum(storage.nbytes for storage in queue) > OFFLOAD_WINDOW_BYTES + queue[-1].nbytes:
            storage = queue.popleft()
            storage.copy_event.wait()  # delays later kernels, which may reuse the memory, without blocking the host
            storage.device_bytes = None

    def _fetch_to_device(self, storage: _OffloadedStorage) -> Tensor:
        if storage.device_bytes is None:
            storage.device_bytes = torch.empty_like(storage.host_bytes, device=self._device)
            self._start_copy(storage, storage.host_bytes, storage.device_bytes)
            # If no layer unpacks this storage, its memory must still not be reused while the copy is writing to it.
            weakref.finalize(storage, storage.copy_event.wait)
        return storage.device_bytes

    def _start_copy(self, storage: _OffloadedStorage, source: Tensor, destination: Tensor) -> None:
        self._copy_stream.wait_stream(self._device_module.current_stream())
        with self._device_module.stream(self._copy_stream):
            destination.copy_(source, non_blocking=True)
            storage.copy_event = self._device_module.Event()
            storage.copy_event.record()


@dataclass
class _ModuleTrace:
    """The observations of one module during a dry run."""

    input_versions: list[tuple[Tensor, int]]
    is_simple_call: bool  # the module was called once, without mutable arguments such as lists
    saved_bytes: int = 0

    @property
    def is_recomputable(self) -> bool:
        """Whether a second call would see the same inputs, which an in-place operation rules out."""
        return self.is_simple_call and all(tensor._version == version for tensor, version in self.input_versions)


def enable_activation_checkpointing(model: nn.Module, pixels: Tensor) -> None:
    """Modify `model` to store only the inputs of its segments, and to recompute each segment in the backward pass.

    A dry run on `pixels`, which leaves the buffers unchanged, determines the segment boundaries.
    """
    traces = _trace_modules(model, pixels)
    if not _checkpoint_module(model, traces, max_bytes=traces[model].saved_bytes // _TARGET_SEGMENT_COUNT):
        log.warning("activations=recompute has no effect, because no module of the network can safely run twice")


def _trace_modules(model: nn.Module, pixels: Tensor) -> dict[nn.Module, _ModuleTrace]:
    traces: dict[nn.Module, _ModuleTrace] = {}
    call_stack: list[_ModuleTrace] = []
    # The tensors are retained, so that no later allocation reuses their addresses.
    counted = {tensor.untyped_storage().data_ptr(): tensor for tensor in (*model.parameters(), *model.buffers())}

    def enter_module(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = [*args, *kwargs.values()]
        has_simple_inputs = all(isinstance(value, Tensor | int | float | str | None) for value in inputs)
        input_versions = [(value, value._version) for value in inputs if isinstance(value, Tensor)]
        traces[module] = _ModuleTrace(input_versions, is_simple_call=has_simple_inputs and module not in traces)
        call_stack.append(traces[module])

    def exit_module(*_: object) -> None:
        call_stack.pop()

    def count_saved_bytes(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in counted:
            counted[storage.data_ptr()] = tensor.detach()
            for trace in call_stack:
                trace.saved_bytes += storage.nbytes()

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter_module, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(exit_module))
        with _preserve_buffers([model]), torch.autograd.graph.saved_tensors_hooks(count_saved_bytes, lambda _: pixels):
            model(pixels)
    return traces


def _checkpoint_module(module: nn.Module, traces: dict[nn.Module, _ModuleTrace], max_bytes: int) -> int:
    """Split `module` into recomputed segments that save about `max_bytes` each, and return the segment count."""
    trace = traces.get(module)  # None for a container that is never called, such as a ModuleList
    children = list(module.children())
    # Among leaf modules, only max pooling benefits from recomputation: it saves an int64 index for every output.
    if trace and not (trace.saved_bytes and (children or isinstance(module, nn.MaxPool2d))):
        return 0
    if trace and trace.saved_bytes > max_bytes and type(module).forward is nn.Sequential.forward:
        return _checkpoint_sequential(module, traces, max_bytes)
    has_only_leaves = not any(list(child.children()) for child in children)
    if trace and trace.is_recomputable and (trace.saved_bytes <= max_bytes or has_only_leaves):
        module.forward = _wrap_in_checkpoint(module.forward, [module])
        return 1
    return sum(_checkpoint_module(child, traces, max_bytes) for child in children)


def _checkpoint_sequential(sequential: Any, traces: dict[nn.Module, _ModuleTrace], max_bytes: int) -> int:
    """Merge adjacent layers into segments, which is safe because only the next layer reads a layer's output."""
    segments: list[list[nn.Module]] = []
    for layer in sequential:
        trace = traces[layer]
        merged_bytes = trace.saved_bytes + sum(
            traces[other].saved_bytes for other in (segments[-1] if segments else [])
        )
        needs_splitting = trace.saved_bytes > max_bytes and bool(list(layer.children()))
        can_merge = merged_bytes <= max_bytes or not trace.is_recomputable or not trace.saved_bytes
        if segments and can_merge and not needs_splitting:
            segments[-1].append(layer)
        else:
            segments.append([layer])
    segment_count = 0
    functions = []
    for segment in segments:
        first_trace = traces[segment[0]]
        if len(segment) > 1 and first_trace.is_recomputable and first_trace.saved_bytes <= max_bytes:
            functions.append(_wrap_in_checkpoint(functools.partial(_call_in_sequence, segment), segment))
            segment_count += 1
        else:
            functions += segment
            segment_count += sum(_checkpoint_module(layer, traces, max_bytes) for layer in segment)
    sequential.forward = functools.partial(_call_in_sequence, functions)
    return segment_count


def _call_in_sequence(functions: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def _wrap_in_checkpoint(function: Callable[..., Any], modules: list[nn.Module]) -> Callable[..., Any]:
    return functools.partial(
        checkpoint, function, use_reentrant=False, context_fn=lambda: (nullcontext(), _preserve_buffers(modules))
    )


@contextmanager
def _preserve_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore the buffers of `modules` on exit, so that a repeated pass does not update BatchNorm statistics twice."""
    backups = [
        (layer, name, buffer, buffer.detach(), buffer.clone())
        for module in modules
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for layer, name, buffer, original_view, original_value in backups:
            # The layer may have assigned a new tensor to `buffer.data` or to its attribute.
            buffer.data = original_view
            setattr(layer, name, buffer)
            buffer.data.copy_(original_value)  # `.data` bypasses the version check on tensors that autograd saved
