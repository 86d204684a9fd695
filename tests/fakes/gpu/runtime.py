"""Fakes for `torch.cuda`. Operations execute immediately, so streams and events only count synchronizations."""

import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from tests.fakes.gpu.generators import DefaultGenerator
from tests.fakes.gpu.graphs import SimulatedGraph

DEVICE_NAME = "Simulated GPU"


def _do_nothing(*_, **__):
    return None


class _StreamOrEvent:
    wait = wait_stream = wait_event = staticmethod(_do_nothing)

    def __init__(self, gpu, *_, **__):
        self._gpu = gpu
        self._timestamp = 0.0

    def record(self, *_):
        self._timestamp = time.perf_counter()

    def record_event(self, event=None):
        return event or _StreamOrEvent(self._gpu)

    def elapsed_time(self, end):
        return 1000 * (end._timestamp - self._timestamp)

    def query(self):
        return True

    def synchronize(self):
        self._gpu.record_sync("synchronize")


def build_functions(gpu):
    """Return replacements for attributes of `torch.cuda`, by name."""
    generators = tuple(DefaultGenerator() for _ in range(gpu.device_count))

    def get_generator(device):
        return generators[gpu.resolve_device(device).index]

    def is_available():
        # Without NVML, the real function loads the driver, after which a forked process cannot use CUDA.
        gpu.load_driver()
        return True

    def get_capability(*_):
        return (9, 0) if gpu.supports_bf16 else (7, 5)

    def get_properties(*_):
        major, minor = get_capability()
        return SimpleNamespace(name=DEVICE_NAME, total_memory=gpu.total_memory, major=major, minor=minor)

    def manual_seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    return {
        "is_available": is_available,
        "init": gpu.initialize_context,
        "device_count": lambda: gpu.device_count,
        "current_device": lambda: gpu.resolve_device("cuda").index,
        "set_device": lambda device: setattr(gpu, "current_index", gpu.resolve_device(device).index),
        "device": lambda _: nullcontext(),
        "get_device_name": lambda *_: DEVICE_NAME,
        "get_device_capability": get_capability,
        "get_device_properties": get_properties,
        "is_bf16_supported": lambda **_: gpu.supports_bf16,
        "synchronize": lambda *_: gpu.record_sync("synchronize"),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", mode),
        "Stream": partial(_StreamOrEvent, gpu),
        "Event": partial(_StreamOrEvent, gpu),
        "current_stream": partial(_StreamOrEvent, gpu),
        "default_stream": partial(_StreamOrEvent, gpu),
        "stream": lambda _: nullcontext(),
        "CUDAGraph": type(
            "CUDAGraph", (SimulatedGraph,), {"__init__": lambda graph: SimulatedGraph.__init__(graph, gpu)}
        ),
        "graph": SimulatedGraph.capture,
        "graph_pool_handle": list,
        "is_current_stream_capturing": lambda: gpu.capturing_graph is not None,
        "default_generators": generators,
        "manual_seed": lambda seed: get_generator("cuda").manual_seed(seed),
        "manual_seed_all": manual_seed_all,
        "get_rng_state": lambda device="cuda": get_generator(device).get_state(),
        "set_rng_state": lambda state, device="cuda": get_generator(device).set_state(state),
        "mem_get_info": lambda *_: (gpu.total_memory, gpu.total_memory),
        "memory_allocated": lambda *_: 0,
        "memory_reserved": lambda *_: 0,
        "max_memory_allocated": lambda *_: 0,
        "reset_peak_memory_stats": _do_nothing,
        "empty_cache": _do_nothing,
        "set_per_process_memory_fraction": lambda fraction: setattr(
            gpu, "largest_tensor", fraction * gpu.total_memory / 8
        ),
    }
