"""Measures the fraction of training throughput that remains when a worker is killed every ten seconds.

Usage: python -m benchmarks.kills DATA [KEY=VALUE...]

The benchmark requires an idle machine with one core per worker, and takes about two and a half minutes.
"""

import itertools
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import cyclopts
import psutil

from benchmarks.elastic import find_agent, kill_process_tree
from tests.fixtures.commands import wait_for_condition

app = cyclopts.App(help=__doc__)

_PERIOD_SECONDS = 10
_WARMUP_PASS_COUNT = 20

_KillFunction = Callable[[psutil.Process], None]


def _kill_process(agent: psutil.Process) -> None:
    """Kill the training process, as a crash or the OOM killer would. The agent forks a replacement."""
    for process in agent.children():
        process.kill()


def _kill_worker(agent: psutil.Process) -> None:
    """Kill the agent's process group, as the loss of a pod would. The replacement agent must import PyTorch."""
    os.killpg(agent.pid, signal.SIGKILL)


@app.default
def measure_throughput(
    data: Path, *overrides: str, recipe: str = "resnet32", workers: int = 2, repeat_count: int = 4
) -> None:
    """Cycle one long run through periods with no fault and with each type of kill. Every kill targets the leader."""
    kill_functions: dict[str, _KillFunction | None] = {
        "no_fault": None,
        "process": _kill_process,
        "worker": _kill_worker,
    }
    periods: dict[str, list[tuple[float, float]]] = {fault_name: [] for fault_name in kill_functions}
    with tempfile.TemporaryDirectory() as scratch_directory, ExitStack() as exit_stack:
        log_path, pass_log_path = Path(scratch_directory, "log"), Path(scratch_directory, "passes")
        recipe_overrides = [
            "steps=1e6",
            "checkpoint_every=100",
            "keep=2",
            "train_on=all",
            "loss=benchmarks.instrumented:compute_loss",
            *overrides,
        ]
        flags = [f"--data={data}", f"--out={scratch_directory}/run", f"--recipe={recipe}", f"--workers={workers}"]
        launcher = psutil.Popen(
            [sys.executable, "-m", "trainyard", "train", *flags, "--set", *recipe_overrides],
            env=os.environ | {"PASS_LOG_FILE": str(pass_log_path)},
            stderr=exit_stack.enter_context(log_path.open("w")),
        )
        exit_stack.callback(kill_process_tree, launcher)
        wait_for_condition(
            lambda: launcher.poll() is not None or len(_read_unique_pass_times(pass_log_path)) >= _WARMUP_PASS_COUNT
        )
        if launcher.poll() is not None:
            sys.exit(log_path.read_text())
        workers_by_age = itertools.cycle(re.findall(r"(worker-\d+) joined", log_path.read_text()))
        for fault_name, kill_function in list(kill_functions.items()) * repeat_count:
            start_time = time.time()
            if kill_function:
                leader_name = next(workers_by_age)
                kill_function(find_agent(launcher, leader_name))
            time.sleep(_PERIOD_SECONDS)
            periods[fault_name].append((start_time, start_time + _PERIOD_SECONDS))
        pass_times = _read_unique_pass_times(pass_log_path)
    pass_counts = {
        fault_name: [sum(start <= timestamp < end for timestamp in pass_times) for start, end in periods[fault_name]]
        for fault_name in kill_functions
    }
    relative_throughput = {
        fault_name: round(sum(pass_counts[fault_name]) / sum(pass_counts["no_fault"]), 3)
        for fault_name in kill_functions
    }
    print(json.dumps({"unique_passes_per_period": pass_counts, "relative_throughput": relative_throughput}))


def _read_unique_pass_times(pass_log_path: Path) -> list[float]:
    """Return one timestamp per (step, shard) pair, so that a recomputed shard counts only once."""
    lines = pass_log_path.read_text().split("\n")[:-1] if pass_log_path.exists() else []
    return list({seed: float(timestamp) for timestamp, seed in map(str.split, lines)}.values())


if __name__ == "__main__":
    app()
