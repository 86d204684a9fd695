"""Tests on a real cluster (`make test-cluster`), with fakes of the training operator and KFP's driver and launcher.

These tests create the namespace `kubeflow`, so they need a dedicated cluster.
"""

import json
import os
import re
import subprocess
import threading
import time
from concurrent.futures import Future

import pytest
import yaml

from tests.fakes.kubeflow.argo_controller import run_workflow
from tests.fakes.kubeflow.kfp_driver import PIPELINE_ROOT, PipelineRun
from tests.fakes.kubeflow.kfp_workflow import KFP_MANIFESTS
from tests.fakes.kubeflow.training_operator import run_training_operator, validate_pytorch_job
from tests.fixtures.commands import (
    REPOSITORY_ROOT,
    assert_same_state,
    list_checkpoint_steps,
    run_command_in_subprocess,
    wait_for_condition,
)
from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.kubernetes.api_client import POD, PYTORCH_JOB, KubernetesClient
from trainyard.distributed.kubernetes.names import ROLE_LABEL, WORKER_ROLE, derive_job_name
from trainyard.distributed.kubernetes.object_store import ObjectStoreConfig, SecretReference
from trainyard.distributed.kubernetes.operators import PyTorchJobAdapter, TrainJobAdapter
from trainyard.distributed.kubernetes.pods import PodSpecBuilder
from trainyard.models.checkpoints.layout import get_artifact_run_uri
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage import parse_storage_path

pytestmark = pytest.mark.skipif(
    "TRAINYARD_TEST_KUBECONFIG" not in os.environ, reason="needs a cluster: make test-cluster"
)

IMAGE = os.environ.get("TRAINYARD_TEST_IMAGE")
STORE_CREDENTIALS = {"accesskey": "cluster-test", "secretkey": "a-key-for-cluster-tests"}
RECIPE_OVERRIDES = [
    "model=networks:build_throttled_network",
    "steps=1000",
    "batch_size=16",
    "shards=3",
    "checkpoint_every=100",
    "checkpoint_seconds=1",
]


def run_kubectl(*arguments, manifest=None):
    process = subprocess.run(
        ["kubectl", "--namespace=kubeflow", *arguments], input=manifest, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def cluster(real_data_directory):
    """Set up a namespace like single-user KFP's, with minimal permissions and the `restricted` Pod Security level."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", os.environ["TRAINYARD_TEST_KUBECONFIG"])
        run_kubectl("apply", "--server-side", "-f", real_data_directory / "cluster/crds")
        run_kubectl("create", "namespace", "kubeflow")
        run_kubectl("label", "namespace", "kubeflow", "pod-security.kubernetes.io/enforce=restricted")
        run_kubectl("create", "serviceaccount", "pipeline-runner")
        run_kubectl("apply", "-f", "-", manifest="".join(map(json.dumps, KFP_MANIFESTS)))
        run_kubectl("apply", "-k", REPOSITORY_ROOT / "manifests/single-user")
        literals = (f"--from-literal={key}={value}" for key, value in STORE_CREDENTIALS.items())
        run_kubectl("create", "secret", "generic", "mlpipeline-minio-artifact", *literals)
        store_manifest = run_kubectl("kustomize", REPOSITORY_ROOT / "manifests/dev-store")
        if image := os.environ.get("TRAINYARD_TEST_STORE_IMAGE"):
            store_manifest = re.sub(r"image: \S+", f"image: {image}", store_manifest)
        run_kubectl("apply", "-f", "-", manifest=store_manifest)
        # As in KFP 2.15, where this Service has no port 9000.
        run_kubectl("expose", "service", "trainyard-store", "--name=seaweedfs", "--port=8333", "--target-port=9000")
        run_kubectl("rollout", "status", "deployment/trainyard-store", "--timeout=180s")
        port_forward_command = ["kubectl", "--namespace=kubeflow", "port-forward", "service/trainyard-store", ":9000"]
        with (
            subprocess.Popen(port_forward_command, stdout=subprocess.PIPE, text=True) as tunnel,
            run_training_operator(KubernetesClient("kubeflow")),
        ):
            patch.setenv("AWS_ENDPOINT_URL", f"http://{tunnel.stdout.readline().split()[2]}")
            patch.setenv("AWS_ACCESS_KEY_ID", STORE_CREDENTIALS["accesskey"])
            patch.setenv("AWS_SECRET_ACCESS_KEY", STORE_CREDENTIALS["secretkey"])
            threading.Thread(target=tunnel.stdout.read, daemon=True).start()
            yield KubernetesClient("kubeflow")
            tunnel.kill()


def run_in_background(function):
    future = Future()

    def resolve_future():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def test_manifests_pass_strict_server_validation(cluster):
    strict_apply = ["apply", "--dry-run=server", "--validate=strict"]
    for directory in ("single-user", "profile", "dev-store"):
        assert run_kubectl(*strict_apply, "-k", REPOSITORY_ROOT / "manifests" / directory)
    assert run_kubectl(*strict_apply, "-f", REPOSITORY_ROOT / "pipelines/train_and_audit.argo.yaml")
    scheduling_flags = {
        "gpus": 2,
        "node_selector": "pool=a",
        "tolerations": "gpu,x=y:NoExecute",
        "pull_secrets": "p",
        "queue": "q",
    }
    for flags in ({}, scheduling_flags):
        settings = LaunchSettings.parse({"image": IMAGE, "workers": "2:4", "on": "kubernetes", **flags})
        worker_config = WorkerConfig.from_settings(
            "s3://bucket/data", "s3://bucket/run", settings, "192.0.2.1", 1234, "writer"
        )
        pod_builder = PodSpecBuilder(
            settings, ObjectStoreConfig("http://store:9000", None, SecretReference("keys")), "kubeflow"
        )
        (pytorch_job,) = PyTorchJobAdapter(cluster).build_manifests(pod_builder, worker_config)
        validate_pytorch_job(pytorch_job)
        for job in (pytorch_job, *TrainJobAdapter(cluster).build_manifests(pod_builder, worker_config)):
            assert run_kubectl(*strict_apply, "-f", "-", manifest=json.dumps(job))


def test_doctor_passes_healthy_cluster_and_reports_each_failure(cluster):
    healthy = run_command_in_subprocess("doctor", namespace="kubeflow", root=PIPELINE_ROOT, image=IMAGE)
    assert (healthy.returncode, healthy.stdout.count("ok  ")) == (0, 5), healthy.stdout + healthy.stderr
    assert f"a pod of {IMAGE} wrote" in healthy.stdout
    unhealthy = run_command_in_subprocess(
        "doctor", namespace="kubeflow", root=PIPELINE_ROOT, service_account="default", store_secret="absent"
    )
    assert unhealthy.returncode == 1
    assert "default may not create pytorchjobs" in unhealthy.stdout
    assert "MISSING  job: Kubernetes refused (403)" in unhealthy.stdout
    assert "there is no secret 'absent'" in unhealthy.stdout


def test_invalid_input_is_not_retried(cluster):
    pipeline_path = REPOSITORY_ROOT / "pipelines/train_and_audit.yaml"
    with pytest.raises(AssertionError, match=r"(?s)preflight failed at attempt 1:.*must be an s3:// or minio://"):
        PipelineRun(cluster, pipeline_path, "invalid", image=IMAGE, publish_to="/models").run_tasks()


def test_interrupted_pipeline_produces_same_weights_as_uninterrupted_run(cluster, cli):
    # The test image throttles training while this file exists.
    (throttle_file := parse_storage_path("s3://trainyard/brake")).write(b"")
    parameters = {"dataset": "sample", "recipe": "sample", "max_workers": 3, "cpu": 0.2, "memory": "1Gi"}
    overrides = " ".join([*RECIPE_OVERRIDES, "attack.limit=20", "attack.attack=pgd", "launch.frozen_seconds=10"])
    pipeline_path = REPOSITORY_ROOT / "pipelines/train_and_audit.yaml"
    repository_uri = "minio://trainyard/published"
    run = PipelineRun(
        cluster, pipeline_path, "interrupted", image=IMAGE, overrides=overrides, publish_to=repository_uri, **parameters
    )
    run_future = run_in_background(run.run_tasks)
    run_uri = get_artifact_run_uri(run.get_artifact_uri("train", "run"))
    job = derive_job_name(run_uri)
    read_line_counts = {}

    def wait_for_log(retry_index, pattern):
        def find_matching_line():
            assert not run_future.done(), (run_future.result(), run.logs)
            time.sleep(0.3)
            lines = list(cluster.stream_log_lines(run.get_pod_name("train", retry_index), "main"))
            unread_indices = range(read_line_counts.get(retry_index, 0), len(lines))
            return next((index + 1 for index in unread_indices if re.search(pattern, lines[index])), None)

        read_line_counts[retry_index] = wait_for_condition(find_matching_line, 300)

    def get_worker_uids():
        return {pod["metadata"]["uid"] for pod in cluster.list_objects(POD, ROLE_LABEL, WORKER_ROLE)}

    wait_for_log(0, "tensorboard --logdir s3://trainyard/")
    wait_for_log(0, "workers now: 3")
    run_kubectl("delete", "pod", f"{job}-worker-0", "--grace-period=0", "--force")
    wait_for_log(0, "worker-0 left")
    wait_for_log(0, "workers now: 3")
    for count in (1, 2):
        cli("scale", job, count, namespace="kubeflow")
        wait_for_log(0, f"workers now: {count}")
    wait_for_log(0, r"step \d+/1,000")

    # KFP's Terminate, like an eviction, fails the task's pod without deleting it, so the workers must delete the job.
    retry_may_start = threading.Event()
    run.before_retry = retry_may_start.wait
    run_kubectl("patch", "pod", run.get_pod_name("train"), "--patch", '{"spec": {"activeDeadlineSeconds": 1}}')
    wait_for_condition(lambda: not get_worker_uids() and not cluster.get_object(PYTORCH_JOB, job))
    retry_may_start.set()
    wait_for_log(1, r"worker-\d \| resuming from step")

    # A deleted pod is retried immediately, and the new job replaces the old job.
    old_worker_uids = get_worker_uids()
    run_kubectl("delete", "pod", run.get_pod_name("train", 1))
    wait_for_log(2, "created PyTorchJob")
    assert not old_worker_uids & get_worker_uids()
    throttle_file.delete()
    run_future.result(900)
    wait_for_condition(lambda: not get_worker_uids() and not cluster.get_object(PYTORCH_JOB, job))

    assert {"model.onnx", "report.html"} <= set(parse_storage_path(f"{repository_uri}/model/1").list_files())
    assert list(parse_storage_path(run.get_artifact_uri("train", "run")).list_files()) == ["run-link.json"]
    assert run.outputs["evaluate"]["artifacts"]["metrics"]["artifacts"][0]["metadata"]["accuracy"] > 0.15
    assert not any(STORE_CREDENTIALS["secretkey"] in text for text in [*run.logs.values(), json.dumps(run.outputs)])

    flags = {"on": "kubernetes", "image": IMAGE, "namespace": "kubeflow", "cpu": 0.2, "memory": "1Gi", "json": True}
    uninterrupted = run_command_in_subprocess(
        "train",
        data=run.get_artifact_uri("prepare", "data"),
        recipe="sample",
        set=RECIPE_OVERRIDES,
        out="minio://trainyard/uninterrupted",
        **flags,
    )
    assert uninterrupted.returncode == 0, uninterrupted.stderr
    assert json.loads(uninterrupted.stdout)["checkpoints"] == list_checkpoint_steps(run_uri)
    assert_same_state("minio://trainyard/uninterrupted", run_uri)


def test_argo_template_trains_example_network(cluster):
    """A fake controller runs the template's containers as pods, because Argo is not installed."""
    template = yaml.safe_load((REPOSITORY_ROOT / "pipelines/train_and_audit.argo.yaml").read_text())
    parameters = {"image": IMAGE, "root": "s3://trainyard/argo/", "store_endpoint": "http://trainyard-store:9000"}
    parameters |= {"dataset": "sample", "recipe": "/opt/mine/recipe.yaml", "cpu": "0.2", "memory": "1Gi"}
    run_workflow(cluster, template, parameters | {"overrides": "steps=4 attack.limit=10 evaluate.checkpoints=latest"})
    assert b"My own network" in parse_storage_path("s3://trainyard/argo/test/report/report.html").read()
