"""The launcher against a mock of the Kubernetes API, for failures that are slow to reproduce on a cluster."""

import base64
import itertools
import json
import os
import re
import signal

import pytest
import yaml

from tests.fakes.kubeflow.training_operator import validate_pytorch_job
from tests.fakes.kubernetes_api import IMAGE_DIGEST, get_pod_overrides, simulate_step_pod
from tests.fixtures.commands import run_command_in_subprocess
from trainyard.distributed import supervisor
from trainyard.distributed.backends.base import JobStatus
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.kubernetes import object_store, pods
from trainyard.distributed.kubernetes.api_client import KubernetesClient
from trainyard.distributed.kubernetes.backend import KubernetesBackend
from trainyard.distributed.kubernetes.names import derive_job_name
from trainyard.distributed.kubernetes.operators import detect_operator, resize_job
from trainyard.errors import InputError, TrainyardError
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage import parse_storage_path


@pytest.fixture
def mock_api(tmp_path, monkeypatch):
    with simulate_step_pod(tmp_path, monkeypatch) as mock:
        monkeypatch.setitem(supervisor._POLL_INTERVAL_SECONDS, "kubernetes", 0.02)
        monkeypatch.setattr(pods, "STARTUP_ERROR_TIMEOUT_SECONDS", 0.1)
        yield mock


@pytest.fixture
def assert_launch_fails(mock_api, run_training, cli, bucket):
    """A function that trains on the mock cluster, and asserts that the launcher raises and deletes its job."""
    cli("prepare", dataset="sample", out=f"{bucket}/data")

    def assert_launch_fails(expected_message, **flags):
        flags = {"on": "kubernetes", "workers": "1:2", "store_secret": "keys", "start_seconds": 60} | flags
        with pytest.raises(TrainyardError, match=expected_message):
            run_training(data=f"{bucket}/data", out=f"{bucket}/run", **flags)
        assert not mock_api.jobs

    return assert_launch_fails


def build_pod_status(**container_status):
    return {"containerStatuses": [{"name": "pytorch", "state": {}} | container_status]}


def get_worker_template(pytorch_job):
    return pytorch_job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]


def start_backend(**flags):
    settings = LaunchSettings.parse({"on": "kubernetes"} | flags)
    run_directory = parse_storage_path("s3://bucket/run")
    backend = KubernetesBackend(run_directory, settings)
    backend.start(
        WorkerConfig.from_settings("s3://bucket/data", str(run_directory), settings, backend.host, 1234, "writer")
    )
    return backend


def render_dry_run_job(**flags):
    completed = run_command_in_subprocess("train", data="s3://bucket/data", dry_run=True, **flags)
    return yaml.safe_load(completed.stdout)


def test_stopped_operator_is_reported_and_job_manifest_is_valid(mock_api, assert_launch_fails):
    assert_launch_fails("training operator is not running", start_seconds=0.3)
    job = mock_api.created_objects[0]
    validate_pytorch_job(job)
    assert job["metadata"]["ownerReferences"] == [
        {"apiVersion": "v1", "kind": "Pod", "name": "step", "uid": "step-uid"}
    ]
    assert job["spec"]["runPolicy"]["activeDeadlineSeconds"] > 0
    pod = get_worker_template(job)
    container = pod["spec"]["containers"][0]
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert pod["metadata"]["annotations"]["sidecar.istio.io/inject"] == "false"
    assert pod["spec"]["volumes"] == [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
    assert container["volumeMounts"][0]["mountPath"] == "/dev/shm"
    assert container["image"] == f"me/ty:1@{IMAGE_DIGEST}"
    assert pod["spec"]["serviceAccountName"] == "default-editor"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
    assert "hunter2" not in json.dumps(job)
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in json.dumps(job)


def test_missing_crd_is_reported(mock_api, assert_launch_fails):
    mock_api.served_resources = set()
    assert_launch_fails("neither the PyTorchJob nor the TrainJob CRD")


def test_forbidden_request_suggests_doctor(mock_api, assert_launch_fails):
    mock_api.rejects_creation = True
    assert_launch_fails(r"refused \(403\): pytorchjobs is forbidden.*trainyard doctor")


def test_image_pull_error_is_reported(mock_api, assert_launch_fails):
    mock_api.get_worker_status = lambda: build_pod_status(state={"waiting": {"reason": "ImagePullBackOff"}})
    assert_launch_fails("the image me/ty:1 cannot be pulled")


def test_unschedulable_pod_is_reported(mock_api, assert_launch_fails):
    mock_api.get_worker_status = lambda: {
        "conditions": [{"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}]
    }
    assert_launch_fails("asks for cpu=2, fits on no node: Insufficient nvidia.com/gpu", start_seconds=0.3)


def test_out_of_memory_is_reported_despite_transient_api_errors(mock_api, assert_launch_fails, capsys):
    mock_api.fails_intermittently = True
    terminated_state = {"reason": "OOMKilled", "exitCode": 137}
    mock_api.get_worker_status = lambda: build_pod_status(
        containerID="current", lastState={"terminated": terminated_state | {"containerID": str(mock_api.request_count)}}
    )
    assert_launch_fails("ran out of memory")
    assert "worker-0 | Traceback: the worker's last log line" in capsys.readouterr().err


def test_succeeded_job_without_result_file_is_an_error(mock_api, assert_launch_fails):
    mock_api.job_status = {"conditions": [{"type": "Succeeded", "status": "True"}]}
    assert_launch_fails("is marked as succeeded, but the run has no result.json")


def test_terminated_workflow_deletes_job_without_running_workers(mock_api, assert_launch_fails):
    mock_api.objects["workflows", "run"] = {
        "metadata": {"name": "run"},
        "spec": {"templates": [], "activeDeadlineSeconds": 0},
    }
    assert_launch_fails("the run was terminated")


def test_timeout_deletes_job(assert_launch_fails):
    assert_launch_fails("did not finish within", timeout_seconds=0.2)


def test_run_time_accumulates_across_preemptions(assert_launch_fails, monkeypatch):
    is_queued = itertools.cycle([False, True])
    monkeypatch.setattr(KubernetesBackend, "poll_status", lambda _: JobStatus(is_queued=next(is_queued)))
    assert_launch_fails("did not finish within", timeout_seconds=0.5)


def test_queued_job_does_not_time_out_and_sigterm_deletes_it(mock_api, assert_launch_fails):
    poll_counter = itertools.count(1)

    def send_sigterm_on_tenth_poll():
        if next(poll_counter) == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return {}

    mock_api.get_worker_status = send_sigterm_on_tenth_poll
    assert_launch_fails("stopped by SIGTERM", queue="research", start_seconds=0.01, timeout_seconds=0.01)
    assert mock_api.created_objects[0]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"


def test_retry_replaces_previous_job(mock_api, assert_launch_fails, bucket):
    name = derive_job_name(f"{bucket}/run")
    mock_api.objects["pytorchjobs", name] = {"metadata": {"name": name, "uid": "previous", "labels": {}}}
    assert_launch_fails("did not finish", timeout_seconds=0.1)
    assert_launch_fails("did not finish", timeout_seconds=0.1)
    assert mock_api.created_objects[0]["metadata"]["name"] == mock_api.created_objects[1]["metadata"]["name"]


@pytest.mark.parametrize("trainer_version", ["2.1", "2.2"])
def test_train_jobs_are_resized_and_replaced_on_failure(mock_api, trainer_version):
    mock_api.served_resources = {"trainjobs"}
    mock_api.trainer_version = trainer_version
    backend = start_backend(workers="2:4", store_secret="keys")
    name = derive_job_name("s3://bucket/run")

    def get_node_counts():
        return [job["spec"]["trainer"]["numNodes"] for job in detect_operator(KubernetesClient()).find_jobs(name)]

    assert get_node_counts() == [2, 1, 1]
    assert get_pod_overrides(mock_api.jobs[0])["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    for worker_count, expected_node_counts in [(2, [2]), (3, [2, 1])]:
        resize_job(KubernetesClient(), name, worker_count)
        assert get_node_counts() == expected_node_counts
    with pytest.raises(InputError, match="2 to 4 workers"):
        resize_job(KubernetesClient(), name, 5)

    failed_job = mock_api.jobs[0]
    failed_job["status"] = {"conditions": [{"type": "Failed", "status": "True"}]}
    backend.poll_status()
    assert get_node_counts() == [2, 1]
    assert failed_job not in mock_api.jobs
    backend.stop()
    assert not mock_api.jobs


def test_launcher_credentials_and_ca_bundle_are_forwarded_through_a_secret(mock_api, tmp_path, monkeypatch):
    bundle_path = tmp_path / "bundle.crt"
    bundle_path.write_text("a certificate")
    credentials = {"AWS_ACCESS_KEY_ID": "from-envFrom", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    variables = credentials | {"AWS_CA_BUNDLE": str(bundle_path), "AWS_ENDPOINT_URL": "https://store.invalid"}
    for name, value in variables.items():
        monkeypatch.setitem(object_store.INITIAL_AWS_VARIABLES, name, value)
    start_backend()

    secret, job = mock_api.created_objects
    secret_values = {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
    assert secret_values == credentials | {"AWS_CA_BUNDLE": "a certificate"}
    assert secret["metadata"]["ownerReferences"] == job["metadata"]["ownerReferences"]
    pod_spec = get_worker_template(job)["spec"]
    container = pod_spec["containers"][0]
    environment = {entry["name"]: entry for entry in container["env"]}
    for name in credentials:
        assert environment[name]["valueFrom"] == {"secretKeyRef": {"name": secret["metadata"]["name"], "key": name}}
    assert environment["AWS_CA_BUNDLE"]["value"] == f"{container['volumeMounts'][1]['mountPath']}/ca.crt"
    assert pod_spec["volumes"][1]["secret"]["secretName"] == secret["metadata"]["name"]
    assert "hunter2" not in json.dumps(job)


def test_job_name_and_labels_are_valid_for_any_user_input():
    job = render_dry_run_job(out=f"s3://bucket/Ünï çode <b>/{'x' * 300}", set="title=A: b\nkind: Pod")
    validate_pytorch_job(job)
    for value in [job["metadata"]["name"], *job["metadata"]["labels"].values()]:
        assert re.fullmatch("[a-z0-9-]{1,63}", value)


def test_dry_run_needs_neither_cluster_nor_store():
    job = render_dry_run_job(
        out="s3://bucket/$(HOME)", on="kubernetes", workers="2:4", gpus=2, image="me/ty:1", tolerations="gpu:NoSchedule"
    )
    validate_pytorch_job(job)
    pod_spec = get_worker_template(job)["spec"]
    assert pod_spec["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == job["spec"]["nprocPerNode"] == "2"
    assert pod_spec["tolerations"] == [{"key": "gpu", "effect": "NoSchedule", "operator": "Exists"}]
    assert "bucket/$$(HOME)" in pod_spec["containers"][0]["command"][-1]
