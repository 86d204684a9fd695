"""The pipeline steps run against real S3 servers."""

import time
from contextlib import ExitStack

import pytest

from tests.fixtures.commands import (
    QUICK_TRAINING_OVERRIDES,
    assert_same_state,
    list_checkpoint_steps,
    start_command,
    wait_for_condition,
)
from tests.fixtures.s3_servers import run_minio_server, run_seaweedfs_server

#: The result fields that depend on timing, on the date, on the output path or on the imported libraries.
NONDETERMINISTIC_FIELDS = {
    "history": {"seconds", "validation_seconds"},
    **dict.fromkeys(
        ["seconds", "images_per_second", "files", "versions", "run", "data_location", "date", "switches"], True
    ),
}
DETERMINISTIC_FILES = {"model.safetensors", "model.onnx", "adversarial.safetensors"}


def run_all_steps(cli, root):
    """Run every step with its output below `root`, and return the results."""
    data, run, evaluation, attack, export, report = (
        f"{root}/{name}" for name in ("data", "run", "evaluation", "attack", "export", "report")
    )
    overrides = ["steps=10", "batch_size=16", "checkpoint_every=5", "validate_every=10"]
    return [
        cli("prepare", dataset="sample", out=data),
        cli("train", data=data, recipe="sample", set=overrides, out=run),
        cli("evaluate", data=data, run=run, limit=100, out=evaluation),
        cli("attack", data=data, model=evaluation, attack="pgd", limit=30, out=attack),
        cli("export", model=evaluation, out=export),
        cli("report", evaluation=evaluation, attack=attack, export=export, promotion="force", out=report),
        cli("publish", export=export, report=report, to=f"{root}/stable"),
    ]


def test_every_step_produces_the_same_result_on_s3_and_on_disk(cli, bucket, tmp_path):
    for local_result, s3_result in zip(run_all_steps(cli, tmp_path), run_all_steps(cli, bucket), strict=True):
        expected_fields = local_result.model_dump(exclude=NONDETERMINISTIC_FIELDS)
        assert s3_result.model_dump(exclude=NONDETERMINISTIC_FIELDS) == expected_fields
        assert s3_result.files.keys() == local_result.files.keys()
        for name in DETERMINISTIC_FILES & local_result.files.keys():
            assert s3_result.files[name] == local_result.files[name]


@pytest.mark.slow
def test_training_recovers_from_a_30_second_store_outage(
    run_training, sample_data, tmp_path, tmp_path_factory, monkeypatch
):
    """MinIO and SeaweedFS are stopped concurrently, so that the test waits only once."""
    overrides = [
        "model=tests.fixtures.networks:build_throttled_network",
        "steps=400",
        "checkpoint_every=5",
        "validate_every=400",
    ]
    reference_run = tmp_path / "reference"
    run_training(*overrides, out=reference_run.name)
    throttle_file = tmp_path / "throttle"
    throttle_file.touch()
    monkeypatch.setenv("SLOW_WHILE", str(throttle_file))
    with ExitStack() as stack:
        runs = []
        for run_server in (run_minio_server, run_seaweedfs_server):
            server = stack.enter_context(run_server(tmp_path_factory.mktemp("store")))
            run_uri = f"{server.create_bucket(monkeypatch)}/run"
            process = start_command(
                "train", data=sample_data, recipe="sample", set=[*QUICK_TRAINING_OVERRIDES, *overrides], out=run_uri
            )
            stack.callback(process.kill)
            wait_for_condition(lambda run_uri=run_uri: list_checkpoint_steps(run_uri))
            server.stop()
            runs.append((server, run_uri, process))
        time.sleep(30)
        throttle_file.unlink()
        for server, run_uri, process in runs:
            server.start()
            server.configure_environment(monkeypatch)
            _, stderr = process.communicate(timeout=300)
            assert "is unavailable" in stderr
            assert process.returncode == 0
            assert list_checkpoint_steps(run_uri) == list_checkpoint_steps(reference_run)
            assert_same_state(reference_run, run_uri)
