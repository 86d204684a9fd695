"""Simulates a CUDA graph by replaying recorded ATen calls on the same memory, without the Python code between them."""

import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.fakes.gpu.generators import call_with_generator
from tests.fakes.gpu.placement import collect_tensors, get_storage, is_on_gpu

_original_autocast = torch.autocast


class SimulatedGraph:
    def __init__(self, gpu):
        self._gpu = gpu
        self._recorded_calls = []
        self._storage_backups = {}
        self._generators = {}
        self._pool = []
        self._has_valid_outputs = False

    def pool(self):
        return self._pool

    def register_generator_state(self, generator):
        self._generators[generator._cdata] = (generator, generator.get_state())

    @contextmanager
    def capture(self, pool=None, **_):
        """Record the operations in the `with` block.

        The operations execute so that their output shapes are known. Their effects are then reverted, because a real
        capture computes nothing.
        """
        gpu = self._gpu
        gpu.record_sync("the start of a capture")
        self._pool = [] if pool is None else pool
        self.register_generator_state(torch.cuda.default_generators[gpu.current_index].state)
        try:
            with gpu.override_thread_state("capturing_graph", self):
                yield
        except BaseException:
            gpu.failed_captures += 1
            for generator, _ in self._generators.values():
                generator.is_stuck_in_capture = True
            raise
        finally:
            with _disable_current_modes():
                for storage, saved_state in self._storage_backups.values():
                    if storage.nbytes() == saved_state.nbytes():
                        storage.copy_(saved_state)
                for generator, saved_state in self._generators.values():
                    generator.set_state(saved_state)
            self._storage_backups.clear()
        gpu.captures += 1
        self._pool.append(weakref.ref(self))

    def prepare_operation(self, operation, args, kwargs, generator):
        """Check that `generator` is registered, and back up each storage that `operation` will modify."""
        if generator is not None and generator._cdata not in self._generators:
            raise RuntimeError("a captured operation sampled from a generator that is not registered with its graph")
        parameters = operation._schema.arguments
        arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        for parameter in parameters:
            # BatchNorm's schema does not declare that it writes the running statistics.
            if (parameter.alias_info and parameter.alias_info.is_write) or parameter.name.startswith("running_"):
                for storage in map(get_storage, collect_tensors(arguments.get(parameter.name))):
                    if id(storage) not in self._storage_backups:
                        self._storage_backups[id(storage)] = (storage, storage.clone())

    def record_operation(self, operation, args, kwargs, state, outputs, new_tensors):
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            targets = [
                output.detach() if any(output is tensor for tensor in new_tensors) else None for output in outputs
            ]
            captured_kwargs = {name: _capture_argument(value) for name, value in kwargs.items()}
            self._recorded_calls.append((operation, _capture_argument(args), captured_kwargs, state, targets))

    def replay(self):
        self._gpu.graph_launches += 1
        with _disable_current_modes(), torch.no_grad(), _original_autocast("cpu", enabled=False):
            for operation, args, kwargs, state, targets in self._recorded_calls:
                results = collect_tensors(call_with_generator(state, operation, args, kwargs))
                for target, result in zip(targets, results, strict=False):
                    if target is not None and result.numel():
                        target.data.copy_(result)
            self._has_valid_outputs = True
            for reference in self._pool[self._pool.index(weakref.ref(self)) + 1 :]:
                if later_graph := reference():
                    later_graph._invalidate_outputs()

    def _invalidate_outputs(self):
        """Overwrite this graph's outputs, which may alias the scratch memory of an earlier graph in the same pool."""
        if self._has_valid_outputs:
            for *_, targets in self._recorded_calls:
                for target in collect_tensors(targets):
                    get_storage(target).fill_(255)
        self._has_valid_outputs = False


def _capture_argument(value):
    """Capture tensors by reference and CPU scalars by value, as a CUDA graph does."""
    if isinstance(value, Tensor):
        return value.detach() if value.dim() or is_on_gpu(value) else value.detach().clone()
    return type(value)(map(_capture_argument, value)) if type(value) in (list, tuple) else value
