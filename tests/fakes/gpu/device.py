"""Holds the state and the event counters of the simulated GPU."""

import math
import os
import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

_INTERNAL_DIRECTORIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class SimulatedGpu:
    """`device_count` identical GPUs. A test may change any attribute at any time."""

    def __init__(self, device_count=1, supports_bf16=True, total_memory=80 * 2**30):
        self.device_count = device_count
        self.supports_bf16 = supports_bf16
        #: The memory capacity that the GPU reports, in bytes.
        self.total_memory = total_memory
        #: Allocating a tensor of more than this many bytes raises `torch.OutOfMemoryError`.
        self.largest_tensor = math.inf
        self.current_index = 0
        self.sync_debug_mode = 0
        self._thread_state = threading.local()
        self._driver_pid = None
        self.reset_counts()

    def reset_counts(self):
        #: The main thread's host-device synchronizations, by call site.
        self.syncs = Counter()
        #: The subset of `syncs` that were copies to or from the host.
        self.blocking_copies = Counter()
        #: The number of kernels launched outside a CUDA graph.
        self.launches = 0
        self.graph_launches = 0
        self.captures = 0
        self.failed_captures = 0
        self.compiles = 0

    def resolve_device(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return device
        self.initialize_context()
        index = self.current_index if device.index is None else device.index
        if index >= self.device_count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def load_driver(self):
        self._driver_pid = self._driver_pid or os.getpid()

    def initialize_context(self):
        """Raise `RuntimeError` if a parent process loaded the driver before forking this process."""
        self.load_driver()
        if self._driver_pid != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    @property
    def capturing_graph(self):
        """The graph that this thread is capturing, or None."""
        return getattr(self._thread_state, "capturing_graph", None)

    @property
    def target_device(self):
        """The device that this thread requested for new tensors, or None."""
        return getattr(self._thread_state, "target_device", None)

    @contextmanager
    def override_thread_state(self, name, value):
        previous_value = getattr(self, name)
        setattr(self._thread_state, name, value)
        try:
            yield
        finally:
            setattr(self._thread_state, name, previous_value)

    def record_sync(self, reason, is_copy=False):
        """Count a host-device synchronization. Raise `RuntimeError` during graph capture, as CUDA does."""
        if self.capturing_graph:
            raise RuntimeError(f"operation not permitted when stream is capturing: {reason} at {get_call_site()}")
        if self.sync_debug_mode in (1, "warn"):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        if threading.current_thread() is threading.main_thread():
            self.syncs[get_call_site()] += 1
            if is_copy:
                self.blocking_copies[get_call_site()] += 1


def get_call_site():
    """Return `directory/file.py:line` of the innermost stack frame outside PyTorch and the simulator."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL_DIRECTORIES):
        frame = frame.f_back
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
