"""The parts of a launch from outside the cluster that need no Kubernetes API."""

import json

import pytest
import yaml

from trainyard.distributed.kubernetes.remote_launcher import extract_json, render_job_manifest
from trainyard.schemas.settings.training import LaunchSettings


def test_result_is_extracted_with_stderr_line_at_any_index():
    result = {"kind": "train", "files": {"a": "1", "b": "2"}, "checkpoints": [1, 2]}
    lines = json.dumps(result, indent=1).splitlines()
    for index in range(len(lines) + 1):
        log_lines = [*lines[:index], "[trainyard] train_loss=0.7", *lines[index:]]
        assert json.loads(extract_json(log_lines)) == result


@pytest.mark.parametrize(
    ("endpoint", "is_forwarded"),
    [
        ("http://localhost:9000", False),
        ("http://127.0.0.1:9000", False),
        ("http://127.0.0.2:9000", False),
        ("http://[::1]:9000", False),
        ("http://store.invalid:9000", True),
    ],
)
def test_manifest_contains_shell_endpoint_unless_it_is_loopback(monkeypatch, endpoint, is_forwarded):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    job = yaml.safe_load(render_job_manifest("s3://bucket/data", "s3://bucket/run", LaunchSettings()))
    (container,) = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    assert ({"name": "AWS_ENDPOINT_URL", "value": endpoint} in container["env"]) == is_forwarded
