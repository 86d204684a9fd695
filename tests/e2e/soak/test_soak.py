"""Injects seeded faults into the pipeline steps. `make soak` injects many more, and prints the outcome counts."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.fixtures.commands import REPOSITORY_ROOT, assert_same_state

FAULT_COUNT = int(os.environ.get("TRAINYARD_SOAK_FAULTS", "20"))
IS_FULL_RUN = FAULT_COUNT >= 100


def test_previous_result_survives_each_fault(request, tmp_path, monkeypatch):
    stores = {"disk": [str(tmp_path / "outputs"), ""]}
    for name in ("minio", "seaweedfs") if IS_FULL_RUN else ("minio",):
        stores[name] = [request.getfixturevalue(name).create_bucket(monkeypatch), os.environ["AWS_ENDPOINT_URL"]]
    # Use a new process, which is safe to fork because it has no threads from other tests.
    command = [sys.executable, "-m", "tests.e2e.soak.runner", str(FAULT_COUNT), tmp_path, json.dumps(stores)]
    assert subprocess.run(command, cwd=REPOSITORY_ROOT, check=False).returncode == 0


@pytest.mark.skipif(not IS_FULL_RUN, reason="runs only in `make soak`; the elastic tests cover a fixed event sequence")
def test_random_resizes_and_kills_leave_final_state_unchanged(start_elastic_job, uninterrupted_run, cli):
    job, rng, worker_count = start_elastic_job(workers="1:3"), random.Random(0), 3
    job.wait_for_log("workers now: 3")
    for _ in range(event_count := 20):
        time.sleep(rng.uniform(0, 0.5))
        if rng.random() < 0.5:
            job.signal_worker(f"worker-{rng.randrange(worker_count)}", rng.choice([signal.SIGKILL, signal.SIGTERM]))
            job.wait_for_log(f"left.*workers now: {worker_count - 1}")
        else:
            worker_count = rng.choice([count for count in (1, 2, 3) if count != worker_count])
            cli("scale", job.run_directory, worker_count)
        job.wait_for_log(f"workers now: {worker_count}")
        job.wait_for_progress()
    job.run_to_completion()
    assert_same_state(uninterrupted_run, job.run_directory)
    print(f"\n{event_count:4} resizes and killed workers: final state is identical")
