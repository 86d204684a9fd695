"""Replays GPU work as CUDA graphs, and falls back to eager execution when a replay could give a different result.

A graph records kernel launches only. Whatever a network reads or updates on the host, such as a counter or a CPU random
number generator, would keep the value that it had during capture. `HostStateSnapshot` detects such state.
"""

import functools
import itertools
import logging
import pickle
import random
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from trainyard.runtime.rng import get_cpu_rng_states

log = logging.getLogger(__name__)

GraphCallable = Callable[[], None]

_SCALAR_TYPES = (int, float, complex, str, bytes, np.generic)
#: Snapshots do not inspect the code of these packages.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"numpy", "torch", "pydantic"}
#: Code that references one of these names may get a new value on each call without changing any observable state.
_NONDETERMINISTIC_NAMES = {
    *("default_rng", "RandomState", "Random", "SystemRandom", "Generator", "urandom", "secrets", "uuid4"),
    *("time", "time_ns", "perf_counter", "monotonic", "now"),
}
#: Snapshots skip these methods, which do not run in a forward pass.
_INITIALIZER_NAMES = {"__init__", "reset_parameters"}

#: The functions, in all pools, that currently have a captured graph.
_captured_functions: "WeakSet[_GraphedFunction]" = WeakSet()


class CudaGraphPool:
    """Creates the CUDA graphs of functions that call `networks`, whose host state is checked for changes.

    The graphs share one memory pool, so a tensor that one graph allocates must be read before another is replayed.
    """

    def __init__(self, device: torch.device, *networks: object) -> None:
        self.device = device
        self.networks = networks
        self._logged_reasons: set[str] = set()

    def wrap(self, function: GraphCallable, generators: Sequence[torch.Generator] = ()) -> GraphCallable:
        """Return a callable that runs the given function exactly once per call, as a graph replay when that is safe.

        The tensors that the function reads and writes must keep their addresses. `generators` lists the CUDA
        generators that the function samples from, other than the default generator.
        """
        return _GraphedFunction(self, function, generators) if self.device.type == "cuda" else function

    def log_eager_fallback(self, reason: str) -> None:
        """Log that a function runs eagerly. Each `reason` is logged once."""
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            log.info("running without a CUDA graph: %s", reason)


class _GraphedFunction:
    """Captures a function in a CUDA graph on the third call, and replays the graph afterward.

    The first call is a warm-up for cuDNN and for lazy initialization. The second checks that capturing is safe.
    """

    def __init__(self, pool: CudaGraphPool, function: GraphCallable, generators: Sequence[torch.Generator]) -> None:
        self._pool = pool
        self._function = function
        self._generators = generators
        self._call_count = 0
        self._is_eager = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph:
            self._graph.replay()
        elif self._is_eager or self._call_count == 0:
            self._function()
        elif self._call_count == 1:
            self._run_with_capture_checks()
        else:
            self._capture_and_replay()
        self._call_count += 1

    def _run_with_capture_checks(self) -> None:
        snapshot = HostStateSnapshot(self._pool.networks)
        with _record_synchronizations() as synchronizations:
            self._function()
        if synchronizations:
            self._fall_back_to_eager("the network synchronizes with the GPU, or copies values to it")
        self._check_host_state(snapshot)

    def _capture_and_replay(self) -> None:
        snapshot = HostStateSnapshot(self._pool.networks)
        if not (graph := self._capture_graph()):
            self._function()
            return
        graph.replay()  # this replay is correct even if the host state changed during capture
        self._check_host_state(snapshot)
        if not self._is_eager:
            self._graph = graph
            self._capture_snapshot = snapshot  # keeps the graph's input tensors alive if the network releases them
            _captured_functions.add(self)

    def _capture_graph(self) -> torch.cuda.CUDAGraph | None:
        """Capture the function without executing its kernels. On failure, fall back to eager mode and return None."""
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        generators = [torch.cuda.default_generators[self._pool.device.index], *self._generators]
        generator_states = [generator.clone_state() for generator in generators]
        pool_graphs = [other._graph for other in _captured_functions if other._pool is self._pool and other._graph]
        memory_pool = pool_graphs[0].pool() if pool_graphs else None
        try:
            # The outer context restores the stream even if ending the capture fails. The "thread_local" mode lets
            # other threads use the GPU during capture.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool=memory_pool, capture_error_mode="thread_local"),
            ):
                self._function()
        except RuntimeError as error:
            # A failed capture leaves the generator states unusable, so they are replaced. Existing graphs would keep
            # sampling from the old states and ignore later seeding, so every graph is discarded and captured again.
            for generator, state in zip(generators, generator_states, strict=True):
                generator.graphsafe_set_state(state)
            while _captured_functions:
                _captured_functions.pop()._graph = None
            self._fall_back_to_eager(str(error).partition("\n")[0])
            return None
        return graph

    def _check_host_state(self, snapshot: "HostStateSnapshot") -> None:
        if changed_path := HostStateSnapshot(self._pool.networks).find_change_since(snapshot):
            self._fall_back_to_eager(f"{changed_path} is host state that may change between calls")

    def _fall_back_to_eager(self, reason: str) -> None:
        self._is_eager = True
        self._pool.log_eager_fallback(reason)


@contextmanager
def _record_synchronizations() -> Iterator[list[str]]:
    """Yield a list that collects this thread's synchronizations with the GPU, any of which would fail a capture."""
    synchronizations: list[str] = []
    thread = threading.current_thread()
    original_showwarning = warnings.showwarning
    original_debug_mode = torch.cuda.get_sync_debug_mode()

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if "synchronizing CUDA operation" not in str(message):
            original_showwarning(message, *args, **kwargs)
        elif threading.current_thread() is thread:
            synchronizations.append(str(message))

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = handle_warning
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield synchronizations
        finally:
            torch.cuda.set_sync_debug_mode(original_debug_mode)


class HostStateSnapshot:
    """Fingerprints of the global CPU generators and of all host state that is reachable from `networks`.

    The traversal follows attributes, container items, and the globals and closure variables that non-library code
    references.
    """

    def __init__(self, networks: Iterable[object]) -> None:
        self._fingerprints = get_cpu_rng_states()
        # These references prevent the reuse of an `id`, and keep alive every tensor that a graph reads.
        self._visited: dict[int, object] = {}
        queue = deque((type(network).__name__, network) for network in networks)
        while queue:
            path, value = queue.popleft()
            if isinstance(value, _SCALAR_TYPES):
                self._fingerprints[path] = repr(value)  # `repr`, because NaN does not equal itself
            elif id(value) not in self._visited:
                self._visited[id(value)] = value
                self._fingerprints[path] = _compute_fingerprint(value)
                queue.extend((f"{path}.{name}", child) for name, child in _get_children(value) if not _is_empty(child))

    def find_change_since(self, earlier: "HostStateSnapshot") -> str | None:
        """Return the attribute path of a value that differs from the snapshot `earlier`, or None if none differs."""
        paths = self._fingerprints | earlier._fingerprints
        return next((path for path in paths if self._fingerprints.get(path) != earlier._fingerprints.get(path)), None)


def _is_empty(value: object) -> bool:
    """Return whether a snapshot can skip `value`.

    Most attributes of a module are empty hook dictionaries. One that gains an entry appears as a new path.
    """
    return value is None or (isinstance(value, dict | set) and not value)


def _compute_fingerprint(value: object) -> object:
    """Return a token that compares equal across snapshots if `value`, excluding its children, is unchanged.

    A new `object()` equals nothing, and so marks a value that must always count as changed.
    """
    match value:
        case Tensor() if value.is_cpu and value.layout == torch.strided:
            return hash(value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        case Tensor():
            return value.data_ptr()  # a replay reads the current content at this address
        case np.ndarray():
            return hash(value.tobytes())
        case torch.Generator():
            return value.get_state().numpy().tobytes()
        case random.SystemRandom():
            return object()
        case random.Random() | np.random.Generator() | np.random.RandomState():
            return pickle.dumps(value)
        case itertools.count():
            return repr(value)
        case Iterator():
            return object()  # an iterator's position cannot be inspected
        case FunctionType() if not _is_library_module(value.__module__):
            if _NONDETERMINISTIC_NAMES & _get_referenced_names(value.__code__):
                return object()
    return type(value)


def _get_children(value: object) -> Iterable[tuple[object, object]]:
    """Return a (name, object) pair for each object that `value` references directly."""
    match value:
        case dict():
            return list(value.items())
        case list() | tuple() | set() | frozenset() | deque():
            return list(enumerate(value))
        case MethodType():
            return [("self", value.__self__), ("function", value.__func__)]
        case functools.partial():
            return [("function", value.func), ("arguments", value.args), ("keywords", value.keywords)]
        case staticmethod() | classmethod():
            return [("function", value.__func__)]
        case property():
            return [("getter", value.fget)]
        case FunctionType():
            return _iter_function_references(value)
        case type() if not _is_library_module(value.__module__):
            members = [(name, member) for name, member in vars(value).items() if name not in _INITIALIZER_NAMES]
            return [*members, *((base.__name__, base) for base in value.__bases__)]
        case Tensor() | type() | ModuleType():
            return []
    if isinstance(value, nn.Module | SimpleNamespace) or not _is_library_module(type(value).__module__):
        slots = [(name, getattr(value, name, None)) for name in getattr(value, "__slots__", ())]
        return [*getattr(value, "__dict__", {}).items(), *slots, ("class", type(value))]
    return []


def _iter_function_references(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the wrapped function, defaults, attributes, closure variables and globals of `function`, with names."""
    if wrapped := getattr(function, "__wrapped__", None):
        yield "wrapped", wrapped
    if _is_library_module(function.__module__):
        return
    yield "defaults", function.__defaults__
    yield from vars(function).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # an empty cell has no `cell_contents`
            yield name, cell.cell_contents
    names = sorted(_get_referenced_names(function.__code__))
    for name in filter(function.__globals__.__contains__, names):
        value = function.__globals__[name]
        yield name, value
        if isinstance(value, ModuleType) and not _is_library_module(value.__name__):
            yield from ((f"{name}.{member}", vars(value)[member]) for member in names if member in vars(value))


@functools.cache
def _get_referenced_names(code: CodeType) -> frozenset[str]:
    """Return the global and attribute names that `code` and its nested functions reference."""
    nested_names = [_get_referenced_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*nested_names)


def _is_library_module(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARY_PACKAGES
