"""Logging to a real MLflow server, and in the format of Katib's metrics collector."""

import os
import re
import socket
import subprocess
import sys
import threading

import pytest
import requests
import yaml

import trainyard
from tests.fixtures.commands import QUICK_TRAINING_OVERRIDES, REPOSITORY_ROOT, run_command, wait_for_condition
from tests.fixtures.s3_servers import find_free_ports
from trainyard.steps import experiment_tracking
from trainyard.training.loop import TrainingSession

NETWORK = "tests.fixtures.networks:build_tiny_cnn"
MLFLOW_CLIENT_VARIABLES = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
#: The pattern with which Katib's default collector extracts a metric's name and value from a log line.
KATIB_METRIC_PATTERN = re.compile(r"([\w|-]+)\s*=\s*([+-]?\d*(?:\.\d+)?(?:[Ee][+-]?\d+)?)")


@pytest.fixture
def enable_tracking(monkeypatch):
    def set_tracking_uri(address):
        for name, value in (MLFLOW_CLIENT_VARIABLES | {"MLFLOW_TRACKING_URI": address}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(experiment_tracking, "REPORT_INTERVAL_SECONDS", 0.05)

    return set_tracking_uri


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    (port,) = find_free_ports(1)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += ["--backend-store-uri=sqlite:///runs.db", "--artifacts-destination=artifacts"]
    environment = os.environ | MLFLOW_CLIENT_VARIABLES | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log, process_group=0)

    def is_healthy():
        assert process.poll() is None, (directory / "log").read_text()
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=30).ok
        except requests.ConnectionError:
            return False

    try:
        wait_for_condition(is_healthy)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, 9)
        process.wait()


def test_single_mlflow_run_receives_settings_live_metrics_results_and_report(
    mlflow_server, enable_tracking, sample_data, tmp_path, monkeypatch
):
    enable_tracking(mlflow_server)
    monkeypatch.setattr(experiment_tracking, "FLUSH_TIMEOUT_SECONDS", 180)
    from mlflow import MlflowClient

    client = MlflowClient()

    def list_mlflow_runs():
        experiment = client.get_experiment_by_name("trainyard")
        return client.search_runs([experiment.experiment_id]) if experiment else []

    commit_result = TrainingSession.commit_result

    def commit_after_metrics_are_logged(session):
        wait_for_condition(lambda: [run for run in list_mlflow_runs() if "validation/accuracy" in run.data.metrics])
        assert list_mlflow_runs()[0].info.status == "RUNNING"
        return commit_result(session)

    monkeypatch.setattr(TrainingSession, "commit_result", commit_after_metrics_are_logged)
    data, run = sample_data, tmp_path / "run"
    evaluation_directory, attack_directory = tmp_path / "evaluation", tmp_path / "attack"
    for _ in range(2):
        train_result = trainyard.train(
            data=data, recipe="sample", set=[*QUICK_TRAINING_OVERRIDES, "title=It's `mine`"], out=run
        )
    evaluation = trainyard.evaluate(data=data, run=run, network=NETWORK, out=evaluation_directory)
    attack = trainyard.attack(
        data=data, model=evaluation_directory, network=NETWORK, attack="fgsm", limit=20, out=attack_directory
    )
    trainyard.report(evaluation=evaluation_directory, attack=attack_directory, out=tmp_path / "report")
    with pytest.raises(trainyard.InputError, match="holds another run"):
        trainyard.train(data=data, recipe="sample", set=[*QUICK_TRAINING_OVERRIDES, "seed=1"], out=run)

    (mlflow_run,) = list_mlflow_runs()
    assert (mlflow_run.info.status, mlflow_run.info.run_name) == ("FINISHED", "It's `mine`")
    assert {"optimizer.lr": "0.2", "attack.attack": "fgsm"}.items() <= mlflow_run.data.params.items()
    assert mlflow_run.data.metrics["evaluate/accuracy"] == evaluation.accuracy
    assert mlflow_run.data.metrics["attack/robust_accuracy"] == attack.results[-1].robust_accuracy
    curve = client.get_metric_history(mlflow_run.info.run_id, "validation/accuracy")
    assert [point.step for point in curve] == [4, 6, 8, 12]
    assert curve[-1].value == pytest.approx(train_result.validation_accuracy)
    (tmp_path / "downloads").mkdir()
    client.download_artifacts(mlflow_run.info.run_id, "report/report.html", str(tmp_path / "downloads"))
    assert (tmp_path / "downloads/report/report.html").read_bytes() == (tmp_path / "report/report.html").read_bytes()


def test_unreachable_server_does_not_fail_training_or_leak_password(enable_tracking, run_training, capfd):
    enable_tracking(f"http://me:SEKRET@127.0.0.1:{find_free_ports(1)[0]}")
    assert run_training().steps == 12
    stderr = capfd.readouterr().err
    assert stderr.count("MLflow could not be updated") == 1
    assert "SEKRET" not in stderr


def test_unresponsive_server_does_not_block_training(enable_tracking, run_training, monkeypatch, capfd):
    monkeypatch.setattr(experiment_tracking, "FLUSH_TIMEOUT_SECONDS", 0.1)
    existing_threads = set(threading.enumerate())
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        enable_tracking(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")
        assert run_training().steps == 12
    for thread in set(threading.enumerate()) - existing_threads:
        if thread.name == experiment_tracking.REPORTER_THREAD_NAME:
            thread.join()
    assert "MLflow did not respond" in capfd.readouterr().err


def test_example_katib_trial_logs_its_objective_metrics(sample_data, tmp_path, monkeypatch, capfd):
    spec = yaml.safe_load((REPOSITORY_ROOT / "manifests/katib/experiment.yaml").read_text())["spec"]
    (container,) = spec["trialTemplate"]["trialSpec"]["spec"]["template"]["spec"]["containers"]
    command_line = re.sub(r"\$\{trialParameters\.\w+\}", "0.1", " ".join(container["command"]))
    _, step, *flags = (
        argument
        for argument in command_line.split()
        if not argument.startswith(("--data", "--out", "--set=epochs", "--set=threads"))
    )
    monkeypatch.setenv("KATIB_TRIAL_NAME", "trial")
    result = run_command(step, *flags, data=sample_data, set=QUICK_TRAINING_OVERRIDES, out=tmp_path)

    collected_metrics = {}
    for name, value in KATIB_METRIC_PATTERN.findall(capfd.readouterr().err):
        collected_metrics.setdefault(name, []).append(value)
    objective = spec["objective"]
    assert {objective["objectiveMetricName"], *objective["additionalMetricNames"]} <= collected_metrics.keys()
    *streamed_values, final_value = map(float, collected_metrics["validation_accuracy"])
    assert len(streamed_values) == 4
    assert final_value == streamed_values[-1] == pytest.approx(result.validation_accuracy)
