"""Installs the simulated GPU in this process or in its child processes."""

import importlib
import json
import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

from tests.fakes.gpu import generators, runtime, tensors
from tests.fakes.gpu.device import SimulatedGpu
from tests.fakes.gpu.dispatch import GpuDispatchMode

OPTIONS_VARIABLE = "TRAINYARD_SIMULATED_GPU"


class _Autocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


@contextmanager
def simulate(**options):
    """Patch PyTorch and yield `SimulatedGpu(**options)`. Gloo replaces NCCL, and `torch.compile` only counts calls."""
    gpu = SimulatedGpu(**options)
    original_run = threading.Thread.run

    def run_with_dispatch_mode(thread):
        with GpuDispatchMode(gpu):
            original_run(thread)

    def count_compilation(function=None, **_):
        gpu.compiles += 1
        return function or (lambda decorated: decorated)

    def create_process_group(store, rank, world_size, *_):
        gpu.initialize_context()
        return distributed.ProcessGroupGloo(store, rank, world_size)

    torch_replacements = {"Generator": generators.Generator, "autocast": _Autocast, "compile": count_compilation}
    with ExitStack() as stack:
        for target, replacements in [
            (torch, tensors.build_functions(gpu) | torch_replacements),
            (torch.Tensor, tensors.build_methods(gpu)),
            (torch.cuda, runtime.build_functions(gpu)),
            (distributed, {"ProcessGroupNCCL": create_process_group}),
            (threading.Thread, {"run": run_with_dispatch_mode}),
        ]:
            stack.enter_context(mock.patch.multiple(target, create=True, **replacements))
        stack.enter_context(GpuDispatchMode(gpu))
        yield gpu


def build_environment(**options):
    """Return environment variables that make every new Python process call `simulate(**options)` at startup."""
    package_directory = Path(__file__).parent
    paths = [str(package_directory / "startup"), str(package_directory.parents[2]), os.environ.get("PYTHONPATH")]
    return {OPTIONS_VARIABLE: json.dumps(options), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.fixture
def gpu():
    # Dynamo caches PyTorch's functions on import. Import it first, so that later tests see the unpatched functions.
    importlib.import_module("torch._dynamo")
    with simulate() as simulated_gpu:
        yield simulated_gpu
