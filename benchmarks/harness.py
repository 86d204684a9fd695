"""Shared benchmark code: subprocess execution, timing, interleaved trials and result table rows."""

import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.storage import parse_storage_path

TRIAL_COUNT = int(os.environ.get("TRIALS", "3"))
#: Interpreter arguments that run the plain PyTorch reference implementations.
PLAIN_PYTORCH = ("-m", "benchmarks.reference.plain_pytorch")


@dataclass(frozen=True)
class ResultRow:
    """One Markdown table row that compares trainyard with a reference implementation, with one value per trial."""

    workload: str
    reference_name: str
    reference_values: list[float]
    trainyard_values: list[float]
    #: The unit of the values if they are counts, or empty if they are durations in seconds.
    unit: str = ""

    def __str__(self) -> str:
        ratio = statistics.median(self.reference_values) / statistics.median(self.trainyard_values)
        cells = [_format_values(values, self.unit) for values in (self.reference_values, self.trainyard_values)]
        return f"| {self.workload} | {self.reference_name} | {' | '.join(cells)} | {ratio:.2f}x |"


def _format_values(values: list[float], count_unit: str) -> str:
    if count_unit:
        return f"{statistics.median(values):,.0f} {count_unit}"
    scale, unit = (1000, "ms") if max(values) < 1 else (1, "s") if max(values) < 900 else (1 / 60, "min")
    median, minimum, maximum = (f"{scale * statistic(values):.3g}" for statistic in (statistics.median, min, max))
    return f"{median} {unit} " + (f"({minimum} to {maximum})" if len(values) > 1 else "(one run)")


def compare_interleaved(
    workload: str, reference_name: str, measure_reference: Callable[[], float], measure_trainyard: Callable[[], float]
) -> ResultRow:
    """Alternate the two measurements `TRIAL_COUNT` times, so that changes in machine load affect both equally."""
    pairs = [(measure_reference(), measure_trainyard()) for _ in range(TRIAL_COUNT)]
    reference_values, trainyard_values = zip(*pairs, strict=True)
    return ResultRow(workload, reference_name, list(reference_values), list(trainyard_values))


def run_python(*arguments: object, **environment: str) -> str:
    """Run a new interpreter and return its stdout. Exit with its stderr if it fails."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{process.stderr}")
    return process.stdout


def time_call(function: Callable[..., Any], *args: object, **kwargs: object) -> tuple[float, Any]:
    """Call `function` and return the elapsed wall time in seconds and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_wall_time(function: Callable[..., object], *args: object) -> float:
    return time_call(function, *args)[0]


def get_child_cpu_time() -> float:
    """Return the total user and system CPU seconds of all child processes that have been waited for."""
    times = os.times()
    return times.children_user + times.children_system


def get_optional_variable(name: str) -> str:
    """Return the environment variable `name`. If it is unset, print a notice and return an empty string."""
    if not (value := os.environ.get(name, "")):
        print(f"{name} is not set, so the benchmarks that require it are skipped", file=sys.stderr)
    return value


def describe_hardware() -> str:
    cpu_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return ", ".join(
        [
            *cpu_names,
            f"{torch.get_num_threads()} threads",
            gpu_name,
            f"torch {torch.__version__}",
            f"{TRIAL_COUNT} trials",
        ]
    )


class BenchmarkContext:
    """Runs trainyard commands in a scratch directory, and caches the prepared form of the dataset at `source`."""

    def __init__(self, source: str, scratch_directory: Path, dataset: str = "cifar10") -> None:
        self.source = source
        self.scratch_directory = scratch_directory
        self._dataset = dataset
        self._path_counter = itertools.count()

    def allocate_path(self) -> Path:
        """Return an unused path in the scratch directory, without creating it."""
        return self.scratch_directory / str(next(self._path_counter))

    def run_trainyard(self, *arguments: object, out: object = None) -> Any:
        """Run a trainyard command in a new process and return its JSON result. `out` defaults to an unused path."""
        return json.loads(run_python("-m", "trainyard", *arguments, f"--out={out or self.allocate_path()}", "--json"))

    @functools.cached_property
    def data_directory(self) -> Path:
        """The prepared dataset. It has no validation split, because the reference implementations do not validate."""
        directory = self.allocate_path()
        self.run_trainyard(
            "prepare", f"--dataset={self._dataset}", f"--source={self.source}", "--validation=0", out=directory
        )
        return directory

    @functools.cached_property
    def npz_path(self) -> Path:
        """The prepared dataset as an `.npz` file, which the reference implementations read."""
        dataset = PreparedDataset(parse_storage_path(self.data_directory))
        train_images, train_labels = dataset.load_splits("train")
        test_images, test_labels = dataset.load_splits("test")
        path = self.scratch_directory / "cifar.npz"
        np.savez(path, train=train_images, train_labels=train_labels, test=test_images, test_labels=test_labels)
        return path

    def train_one_step(self, *overrides: str) -> Path:
        """Return the directory of a one-step run, from which a reference implementation can load the same network."""
        run_directory = self.allocate_path()
        overrides = ("steps=1", "batch_size=2", "optimizer.lr=1e-4", *overrides)
        self.run_trainyard(
            "train", f"--data={self.data_directory}", "--recipe=resnet32", "--set", *overrides, out=run_directory
        )
        return run_directory

    def measure_step_time(self, step_count: int, *arguments: object) -> float:
        """Return the mean seconds per step of `trainyard train`, including checkpoints, logging and the first step."""
        result = self.run_trainyard(
            "train", f"--data={self.data_directory}", "--recipe=resnet32", f"--set=steps={step_count}", *arguments
        )
        return result["seconds"] / step_count
