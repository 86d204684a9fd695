"""Local workers: their listening ports, shutdown, precision and scaling, and the coordinator's failure handling."""

import json
import os
import socket

import psutil
import pytest

from tests.fixtures.commands import REPOSITORY_ROOT, assert_same_state, load_final_checkpoint, wait_for_condition
from tests.fixtures.elastic_jobs import assert_processes_exit
from trainyard.distributed import scaling
from trainyard.distributed.backends.local import LocalBackend
from trainyard.distributed.elastic.coordinator import MAX_CONSECUTIVE_FAILURES, Coordinator
from trainyard.distributed.elastic.protocol import WorkerConfig, WorkerFailure, WorkerStatus
from trainyard.distributed.scaling import ScaleRequest, scale_job
from trainyard.errors import InputError
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage import parse_storage_path

#: A sitecustomize module with which worker-0 prefers bf16, and every other worker prefers fp32.
MIXED_HARDWARE_SITECUSTOMIZE = """
import sys
if sys.orig_argv[-1].startswith("worker-"):
    from trainyard.runtime import device as device_module
    resolve_original = device_module.resolve_compute_dtype
    preferred_precision = "bf16" if sys.orig_argv[-1] == "worker-0" else "fp32"
    device_module.resolve_compute_dtype = lambda device, precision="auto": resolve_original(
        device, preferred_precision if precision == "auto" else precision
    )
"""


def test_workers_listen_on_loopback_save_on_sigterm_and_clean_up(start_elastic_job, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    job = start_elastic_job(workers=2, overrides="checkpoint_every=1000 checkpoint_seconds=1000")
    reached_step = int(job.wait_for_log(r"step (\d+)/600")[1])
    processes = [psutil.Process(job.process.pid), *job.get_descendant_processes()]
    connections = [connection for process in processes for connection in process.net_connections()]
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {"127.0.0.1"}

    for agent in job.get_agent_processes().values():  # as when their pods are evicted
        agent.terminate()
    resumed_step = int(job.wait_for_log(r"resuming from step (\d+)")[1])
    assert resumed_step >= reached_step > 0

    wait_for_condition(lambda: int(job.wait_for_log(r"step (\d+)/600")[1]) > resumed_step)
    processes += job.get_descendant_processes()
    job.process.terminate()
    assert job.process.wait(120) == 1
    assert load_final_checkpoint(job.run_directory).metadata.step > resumed_step
    assert "SIGTERM" in (job.run_directory / "failure.txt").read_text()
    assert "signal" not in job.log_text
    assert_processes_exit(processes)
    assert not list(temporary_directory.iterdir())
    assert not (job.run_directory / "workers.txt").exists()


def test_workers_on_mixed_hardware_use_one_precision(run_training, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(MIXED_HARDWARE_SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.chdir(REPOSITORY_ROOT)
    assert run_training("shards=2", "threads=1", workers=2).precision == "float32"
    assert json.loads((tmp_path / "run/run.json").read_text())["precision"] == "fp32"
    run_training("shards=2", "threads=1", "precision=fp32", out="reference")
    assert_same_state(tmp_path / "reference", tmp_path / "run")


@pytest.fixture
def coordinator():
    return Coordinator("127.0.0.1", writer_id="job", min_workers=1, heartbeat_timeout_seconds=60)


@pytest.mark.parametrize("is_stopping", [True, False])
def test_disconnection_counts_as_crash_unless_worker_is_stopping(coordinator, is_stopping):
    status = WorkerStatus(writer_id="job", name="worker-1", is_ready=True, is_stopping=is_stopping)
    for _ in range(MAX_CONSECUTIVE_FAILURES):
        with socket.create_connection(("127.0.0.1", coordinator.port)) as connection:
            connection.sendall(status.model_dump_json().encode() + b"\n")
            wait_for_condition(lambda: coordinator.worker_count)
        wait_for_condition(lambda: not coordinator.worker_count)
    assert (coordinator.error is None) == is_stopping


def test_retryable_worker_failure_makes_job_error_retryable(coordinator):
    failure = WorkerFailure(message="the store is unavailable", exit_code=1, is_retryable=True)
    status = WorkerStatus(writer_id="job", name="worker-0", failure=failure)
    with socket.create_connection(("127.0.0.1", coordinator.port)) as connection:
        connection.sendall(status.model_dump_json().encode() + b"\n")
        assert coordinator.end_event.wait(60)
    assert coordinator.error.retryable


def start_backend_with_stub_agents(run_directory, writer_id, monkeypatch):
    settings = LaunchSettings(workers="1:2", device="cpu")
    monkeypatch.setattr(WorkerConfig, "python_arguments", ["-c", ""])
    backend = LocalBackend(run_directory, settings)
    backend.start(WorkerConfig.from_settings("data", str(run_directory), settings, backend.host, 0, writer_id))
    return backend


def test_stopping_superseded_launcher_keeps_scale_request_of_newer_launcher(tmp_path, monkeypatch):
    run_directory = parse_storage_path(tmp_path)
    older_backend = start_backend_with_stub_agents(run_directory, "older", monkeypatch)
    newer_backend = start_backend_with_stub_agents(run_directory, "newer", monkeypatch)
    monkeypatch.setattr(scaling.time, "sleep", lambda _: (older_backend.stop(), newer_backend.poll_status()))
    scale_job(str(tmp_path), 1, None)
    monkeypatch.undo()
    assert ScaleRequest.read(run_directory) == ScaleRequest(
        writer_id="newer", min_workers=1, max_workers=2, worker_count=1, is_acknowledged=True
    )
    newer_backend.stop()
    assert run_directory.list_files() == {}


def test_scale_fails_if_launcher_does_not_acknowledge(tmp_path, monkeypatch):
    stored_request = {"writer": "killed", "least": 1, "most": 2, "workers": 2, "accepted": True}
    (tmp_path / "workers.txt").write_text(json.dumps(stored_request))
    monkeypatch.setattr(scaling, "ACKNOWLEDGMENT_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(InputError, match="did not acknowledge"):
        scale_job(str(tmp_path), 2, None)
    rewritten_request = json.loads((tmp_path / "workers.txt").read_text())
    assert rewritten_request.items() >= (stored_request | {"accepted": False}).items()
