"""Elastic training with real agents: no resize or failure may change a bit of the result."""

import functools
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.fixtures.commands import REPOSITORY_ROOT, assert_same_state, list_checkpoint_steps
from tests.fixtures.elastic_jobs import ELASTIC_OVERRIDES, assert_processes_exit
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.errors import InputError, TrainyardError
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage import parse_storage_path

#: More than one epoch, and enough throttled steps that a job outlasts the restarts of its workers.
STEP_COUNT_OVERRIDE = "steps=260"


@pytest.fixture(scope="module")
def reference_run(cli, sample_data, tmp_path_factory):
    """The directory of the uninterrupted single-process run that each job of `start_job` must reproduce."""
    run_directory = tmp_path_factory.mktemp("reference")
    cli(
        "train",
        data=sample_data,
        recipe="sample",
        set=ELASTIC_OVERRIDES,
        overrides=STEP_COUNT_OVERRIDE,
        out=run_directory,
    )
    return run_directory


@pytest.fixture
def start_job(start_elastic_job):
    return functools.partial(start_elastic_job, overrides=STEP_COUNT_OVERRIDE)


def test_three_workers_match_single_process_run(start_job, reference_run):
    job = start_job(workers=3)
    job.wait_for_log("workers now: 3")
    job.run_to_completion()
    assert_same_state(reference_run, job.run_directory)


def test_leader_failure_and_resizes_lose_no_step(start_job, reference_run, cli):
    job = start_job(workers="1:3")
    job.wait_for_log("workers now: 3")
    job.wait_for_progress()
    job.signal_worker(job.get_leader_name())
    job.wait_for_log("left.*workers now: 2")
    job.wait_for_log("workers now: 3")
    for worker_count in (2, 3, 1, 2, 1):  # more membership changes than torchrun's usual restart limit
        job.wait_for_progress()
        cli("scale", job.run_directory, worker_count)
        job.wait_for_log(f"workers now: {worker_count}")
    with pytest.raises(InputError, match="1 to 3 workers, not 4"):
        cli("scale", job.run_directory, 4)
    job.run_to_completion()
    assert_same_state(reference_run, job.run_directory)
    assert list_checkpoint_steps(job.run_directory) == list_checkpoint_steps(reference_run)
    assert "resuming" not in job.log_text


@pytest.mark.slow
def test_resizes_preserve_result_with_custom_optimizer_loss_and_transform(
    start_elastic_job, cli, sample_data, tmp_path
):
    overrides = (
        f"{STEP_COUNT_OVERRIDE} validate_every=65 clip_norm=1 "
        "optimizer.name=tests.fixtures.custom_optimizers:HeterogeneousStateOptimizer optimizer.lr=0.05 "
        "loss=tests.fixtures.networks:focal_loss balance=sampling "
        "augment.transform=tests.fixtures.networks:build_random_transform "
        "augment.mixup=1 augment.cutmix=1 augment.randaugment=9 augment.erase=0.5"
    )
    job = start_elastic_job(workers="1:3", overrides=overrides)
    job.wait_for_log("workers now: 3")
    for worker_count in (2, 3, 1):
        cli("scale", job.run_directory, worker_count)
        job.wait_for_log(f"workers now: {worker_count}")
        job.wait_for_progress()
    job.run_to_completion()
    custom_reference_run = tmp_path / "reference"
    cli(
        "train", data=sample_data, recipe="sample", set=ELASTIC_OVERRIDES, overrides=overrides, out=custom_reference_run
    )
    assert_same_state(custom_reference_run, job.run_directory)
    assert list_checkpoint_steps(job.run_directory) == list_checkpoint_steps(custom_reference_run)


def test_loss_of_all_workers_resumes_from_last_checkpoint(start_job, reference_run):
    job = start_job(workers=2)
    job.wait_for_progress()
    last_checkpoint_step = list_checkpoint_steps(job.run_directory)[-1]
    agents = job.get_agent_processes()
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):  # suspend both first, so that neither outlives the other
        for agent in agents.values():
            os.killpg(agent.pid, signal_number)
    assert int(job.wait_for_log(r"resuming from step (\d+)")[1]) >= last_checkpoint_step
    job.run_to_completion()
    assert_same_state(reference_run, job.run_directory)


@pytest.mark.slow
def test_unresponsive_leader_is_replaced(start_job, reference_run):
    job = start_job(workers=2, frozen_seconds=8)
    job.wait_for_progress()
    job.signal_worker(job.get_leader_name(), signal.SIGSTOP)
    job.wait_for_log("sent no heartbeat")
    job.wait_for_progress()
    job.wait_for_log("joined.*workers now: 2")
    job.run_to_completion()
    assert_same_state(reference_run, job.run_directory)


def test_workers_exit_with_their_launcher_and_next_launcher_resumes(start_job, reference_run):
    first_job = start_job(workers=2)
    first_job.wait_for_progress()
    descendants = first_job.get_descendant_processes()
    first_job.process.kill()
    assert_processes_exit(descendants)
    second_job = start_job(workers=1)
    second_job.wait_for_log("resuming from step")
    second_job.run_to_completion()
    assert_same_state(reference_run, second_job.run_directory)


def test_retry_resumes_while_workers_of_killed_launcher_are_alive(start_job, reference_run):
    first_job = start_job(workers=2)
    first_job.wait_for_progress()
    descendants = first_job.get_descendant_processes()
    # Running agents would kill their processes immediately. Suspending all of them simulates an unreachable node.
    for process in [*first_job.get_agent_processes().values(), *descendants]:
        process.suspend()
    try:
        first_job.process.kill()
        second_job = start_job(workers=1)
        second_job.wait_for_log("resuming from step")
    finally:
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.resume()
    assert_processes_exit(descendants)
    second_job.run_to_completion()
    assert_same_state(reference_run, second_job.run_directory)
    assert list_checkpoint_steps(second_job.run_directory) == list_checkpoint_steps(reference_run)


def test_second_writer_stops_running_job(start_job, reference_run, sample_data, cli, monkeypatch):
    job = start_job(workers=2)
    job.wait_for_progress()
    monkeypatch.delenv("SLOW_WHILE")
    cli(
        "train",
        data=sample_data,
        recipe="sample",
        set=ELASTIC_OVERRIDES,
        overrides=STEP_COUNT_OVERRIDE,
        out=job.run_directory,
    )
    assert job.process.wait(120) == 1
    assert "another process has started writing" in job.log_text
    assert (job.run_directory / "result.json").exists()
    assert_same_state(reference_run, job.run_directory)


@pytest.mark.parametrize(
    ("network_builder", "expected_message"),
    [
        pytest.param("build_raising_network", "(?s)Traceback.*a bug in the user's network", id="exception"),
        pytest.param("build_exiting_network", "reported no error", id="silent_exit"),
    ],
)
def test_crash_loop_fails_job(run_training, tmp_path, monkeypatch, network_builder, expected_message):
    monkeypatch.chdir(REPOSITORY_ROOT)
    with pytest.raises(TrainyardError, match=expected_message):
        run_training(f"model=tests.fixtures.networks:{network_builder}", workers=2)
    assert not (tmp_path / "run/result.json").exists()


def test_shard_count_defaults_to_max_workers_and_is_kept_on_resume(run_training, tmp_path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    assert run_training(workers="1:2").settings["shards"] == 2
    (tmp_path / "run/result.json").unlink()
    assert run_training().settings["shards"] == 2


def test_worker_started_after_completion_writes_nothing(reference_run, sample_data):
    initial_files = parse_storage_path(reference_run).list_files()
    with socket.socket() as reserved_socket:  # bound but not listening, like the port of a launcher that has exited
        reserved_socket.bind(("127.0.0.1", 0))
        config = WorkerConfig.from_settings(
            str(sample_data), str(reference_run), LaunchSettings(), *reserved_socket.getsockname(), "late"
        )
        assert subprocess.run([sys.executable, *config.python_arguments], check=False).returncode == 0
    assert parse_storage_path(reference_run).list_files() == initial_files
