"""Measures how long training pauses when a third worker joins and when that worker is killed.

trainyard and torchrun both train the network in `benchmarks.instrumented`.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.harness import TRIAL_COUNT, BenchmarkContext, ResultRow
from tests.fixtures.commands import wait_for_condition
from tests.fixtures.s3_servers import find_free_ports
from trainyard.distributed.scaling import scale_job

#: Environment variables that minimize torchrun's recovery time.
_TORCHRUN_ENVIRONMENT = {
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "PET_RDZV_CONF": "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=3",
}
_METRIC_NAMES = (
    "Pause when a worker joins",
    "From a worker's start to its first step",
    "From SIGKILL to the next step",
)
_STABLE_STEP_COUNT = 20


class JobMonitor:
    """Starts training processes, and reads the timestamp and process ID that they log for each forward pass."""

    def __init__(self, pass_log_path: Path, exit_stack: ExitStack) -> None:
        self._pass_log_path = pass_log_path
        self._exit_stack = exit_stack
        pass_log_path.touch()

    def start_python(self, *arguments: object, **environment: str) -> psutil.Popen:
        """Start an interpreter that is killed when the exit stack closes."""
        environment |= {"PASS_LOG_FILE": str(self._pass_log_path), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(
            command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self._exit_stack.callback(kill_process_tree, process)
        return process

    def read_passes(self, since: float) -> list[tuple[float, int]]:
        records = (line.split() for line in self._pass_log_path.read_text().split("\n")[:-1])
        return sorted((float(timestamp), int(pid)) for timestamp, pid in records if float(timestamp) > since)

    def wait_for_workers(self, worker_count: int, since: float) -> list[tuple[float, int]]:
        """Wait until `worker_count` workers have run `_STABLE_STEP_COUNT` steps. Return the passes after `since`."""
        pass_count = _STABLE_STEP_COUNT * worker_count

        def is_stable() -> bool:
            time.sleep(0.2)
            recent_passes = self.read_passes(since)[-pass_count:]
            return len(recent_passes) == pass_count and len({pid for _, pid in recent_passes}) == worker_count

        wait_for_condition(is_stable)
        return self.read_passes(since)

    def measure_resize(self, add_worker: Callable[[], object], kill_worker: Callable[[], object]) -> list[float]:
        """Scale from two workers to three and back. Return the durations in `_METRIC_NAMES`, in seconds."""
        self.wait_for_workers(2, time.time())
        start_time = time.time()
        add_worker()
        passes = self.wait_for_workers(3, start_time)
        worker_pids = {pid for _, pid in passes[-_STABLE_STEP_COUNT:]}
        first_pass_times = [min(timestamp for timestamp, pid in passes if pid == worker) for worker in worker_pids]
        kill_time = time.time()
        kill_worker()
        return [
            _find_longest_pause(start_time, passes),
            max(first_pass_times) - start_time,
            _find_longest_pause(kill_time, self.wait_for_workers(2, kill_time)),
        ]


def _find_longest_pause(start_time: float, passes: list[tuple[float, int]]) -> float:
    timestamps = [start_time, *(timestamp for timestamp, _ in passes)]
    return max(later - earlier for earlier, later in pairwise(timestamps))


def kill_process_tree(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def find_agent(launcher: psutil.Process, worker_name: str) -> psutil.Process:
    return next(agent for agent in launcher.children() if agent.cmdline()[-1:] == [worker_name])


def _measure_torchrun(context: BenchmarkContext) -> list[float]:
    (port,) = find_free_ports(1)
    command = [
        *("-m", "torch.distributed.run", "--nnodes=1:3", "--max-restarts=10", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
        *("-m", "benchmarks.reference.ddp", "instrumented", 10**9),
    ]
    with ExitStack() as exit_stack:
        monitor = JobMonitor(context.allocate_path(), exit_stack)
        agents = [monitor.start_python(*command, **_TORCHRUN_ENVIRONMENT) for _ in range(2)]
        return monitor.measure_resize(
            lambda: agents.append(monitor.start_python(*command, **_TORCHRUN_ENVIRONMENT)),
            lambda: kill_process_tree(agents[2]),
        )


def _measure_trainyard(context: BenchmarkContext) -> list[float]:
    run_uri = str(context.allocate_path())
    flags = [f"--data={context.data_directory}", f"--out={run_uri}", "--workers=1:3", "--device=cpu", "--recipe=sample"]
    overrides = ["model=benchmarks.instrumented:build_network", "steps=1e6", "batch_size=128"]
    with ExitStack() as exit_stack:
        monitor = JobMonitor(context.allocate_path(), exit_stack)
        launcher = monitor.start_python("-m", "trainyard", "train", *flags, "--set", *overrides)
        monitor.wait_for_workers(3, since=0)
        scale_job(run_uri, 2, None)

        def kill_third_worker() -> None:
            kill_process_tree(find_agent(launcher, "worker-2"))
            scale_job(run_uri, 2, None)

        return monitor.measure_resize(lambda: scale_job(run_uri, 3, None), kill_third_worker)


def benchmark_resize(context: BenchmarkContext) -> Iterator[ResultRow]:
    trials = [(_measure_torchrun(context), _measure_trainyard(context)) for _ in range(TRIAL_COUNT)]
    for index, metric_name in enumerate(_METRIC_NAMES):
        torchrun_seconds = [durations[index] for durations, _ in trials]
        trainyard_seconds = [durations[index] for _, durations in trials]
        yield ResultRow(metric_name, "DDP under tuned torchrun", torchrun_seconds, trainyard_seconds)
