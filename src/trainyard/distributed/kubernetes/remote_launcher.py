"""Implements `trainyard train --on kubernetes` from outside the cluster.

Workers cannot connect to a machine outside the cluster, so the launcher runs in a standalone pod, whose log this
process streams.
"""

import itertools
import json
import logging
import os
import secrets
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from urllib3.exceptions import LocationParseError
from urllib3.util import parse_url

from trainyard.distributed.elastic.protocol import WorkerConfig
from trainyard.distributed.kubernetes.api_client import POD, KubernetesClient, KubernetesObject
from trainyard.distributed.kubernetes.names import PLACEHOLDER_IMAGE, STEP_CONTAINER, derive_job_name
from trainyard.distributed.kubernetes.object_store import (
    DEFAULT_STORE_SECRET,
    ObjectStoreConfig,
    SecretReference,
    read_launcher_config,
    resolve_store_config,
)
from trainyard.distributed.kubernetes.operators import build_pytorch_job, delete_existing_objects, detect_operator
from trainyard.distributed.kubernetes.pods import (
    PodSpecBuilder,
    StartupErrorTimer,
    describe_exit,
    describe_scheduling_delay,
    describe_startup_error,
    get_terminated_state,
)
from trainyard.errors import InputError, TrainyardError
from trainyard.runtime.process import PERMANENT_FAILURE_PREFIX, raise_on_sigterm
from trainyard.runtime.progress import ERROR_PREFIX, LOG_PREFIX
from trainyard.schemas.results.training import TrainResult
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage import parse_storage_path
from trainyard.storage.s3.config import ENDPOINT_VARIABLES, get_endpoint_variable, is_loopback

log = logging.getLogger(__name__)


def launch_remote_training(
    data_uri: str, recipe: Mapping[str, Any], run_uri: str, settings: LaunchSettings
) -> TrainResult:
    """Run the train step in a launcher pod, and return its result. `recipe` holds the keywords `recipe` and `set`."""
    cluster = KubernetesClient(settings.namespace)
    detect_operator(cluster)  # fail before creating a pod if no operator is installed
    store_variables = _get_forwardable_store_variables()
    store = resolve_store_config(run_uri, settings, read_launcher_config(cluster), store_variables)
    if store.secret_reference is None and "AWS_ACCESS_KEY_ID" in os.environ and get_endpoint_variable(store_variables):
        raise InputError(
            "the credentials in this shell's environment are not sent to the cluster: "
            "set --store-secret to a secret that holds them"
        )
    keywords = settings.model_dump(exclude_unset=True) | dict(recipe)
    command = ["train", "--json", f"--data={data_uri}", f"--out={run_uri}", f"--settings={json.dumps(keywords)}"]
    manifest = PodSpecBuilder(settings, store, cluster.namespace).build_standalone_pod(
        f"{derive_job_name(parse_storage_path(run_uri))}-launcher", secrets.token_hex(8), ["-m", "trainyard", *command]
    )
    # The pod owns the job, so deleting the pod also deletes the job.
    log_lines = run_standalone_pod(cluster, manifest, settings.start_seconds)
    if "{" not in log_lines or "}" not in log_lines:
        raise TrainyardError(
            f"training has finished, but the launcher's log cannot be read; the result is in {run_uri}"
        )
    # The store may be unreachable from this machine, so the result is parsed from the pod's log.
    return TrainResult.parse_document(extract_json(log_lines), "the launcher's result")


def render_job_manifest(data_uri: str, run_uri: str, settings: LaunchSettings) -> str:
    """Return the PyTorchJob of a dry run as YAML, without contacting the cluster."""
    settings = settings.copy_with_overrides({"on": "kubernetes", "image": settings.image or PLACEHOLDER_IMAGE})
    store = ObjectStoreConfig(
        settings.store_endpoint or get_endpoint_variable(_get_forwardable_store_variables()),
        settings.store_region,
        SecretReference(settings.store_secret or DEFAULT_STORE_SECRET),
    )
    job = build_pytorch_job(
        PodSpecBuilder(settings, store, settings.namespace or ""),
        build_placeholder_worker_config(data_uri, run_uri, settings),
    )
    return yaml.safe_dump(json.loads(json.dumps(job)), sort_keys=False, width=1000)


def build_placeholder_worker_config(data_uri: str, run_uri: str, settings: LaunchSettings) -> WorkerConfig:
    """Build a `WorkerConfig` with placeholders for the values that only a running launcher has."""
    return WorkerConfig.from_settings(
        data_uri, str(parse_storage_path(run_uri)), settings, "launcher.invalid", 29400, "dry-run"
    )


def run_standalone_pod(
    cluster: KubernetesClient, manifest: KubernetesObject, start_timeout_seconds: float
) -> list[str]:
    """Run the pod `manifest` to completion, and return its log lines. The pod is always deleted afterward.

    Raises:
        TrainyardError: The pod failed, was deleted, or was still pending after `start_timeout_seconds`.
    """
    name = manifest["metadata"]["name"]
    delete_existing_objects(cluster, POD, name, lambda _: list(filter(None, [cluster.get_object(POD, name)])))
    with raise_on_sigterm():
        pod = cluster.create_object(POD, manifest)
        try:
            log.info("created pod %s in namespace %s", name, cluster.namespace)
            return _wait_for_pod_completion(cluster, name, start_timeout_seconds)
        finally:
            cluster.delete_object(POD, pod)


def _wait_for_pod_completion(cluster: KubernetesClient, name: str, start_timeout_seconds: float) -> list[str]:
    """Copy the pod's trainyard log lines to stderr until it succeeds, and return all lines of its log."""
    log_lines: list[str] = []
    startup_error_timer = StartupErrorTimer()
    start_deadline = time.monotonic() + start_timeout_seconds
    while True:
        if not (pod := cluster.get_object(POD, name)):
            raise TrainyardError(f"the pod {name} was deleted; run the same command again to resume")
        startup_error = describe_startup_error(pod)
        startup_error_timer.record_error(startup_error)
        phase = pod["status"]["phase"]
        if phase == "Pending" and time.monotonic() > start_deadline:
            raise TrainyardError(f"the pod {name} did not start: {startup_error or describe_scheduling_delay(pod)}")
        for line in itertools.islice(cluster.stream_log_lines(name, STEP_CONTAINER, follow=True), len(log_lines), None):
            log_lines.append(line)
            if line.startswith(LOG_PREFIX) and not line.startswith(LOG_PREFIX + ERROR_PREFIX):
                print(line, file=sys.stderr)
        if phase == "Succeeded":
            return log_lines
        if phase == "Failed":
            raise _build_pod_error(pod, log_lines)
        time.sleep(0.5)


def _build_pod_error(pod: KubernetesObject, log_lines: list[str]) -> TrainyardError:
    terminated_state = get_terminated_state(pod)
    termination_message = terminated_state.get("message", "").removeprefix(PERMANENT_FAILURE_PREFIX)
    error_type = InputError if terminated_state.get("exitCode") == InputError.exit_code else TrainyardError
    return error_type(termination_message or "\n".join([f"the pod failed: {describe_exit(pod)}", *log_lines[-20:]]))


def extract_json(log_lines: list[str]) -> str:
    """Return the indented JSON object in a pod's log, where lines of stderr may be interleaved with it."""
    inner_lines = log_lines[log_lines.index("{") + 1 : log_lines.index("}")]
    return "\n".join(["{", *(line for line in inner_lines if line.startswith(" ")), "}"])


def _get_forwardable_store_variables() -> dict[str, str]:
    """Return this process's endpoint and region variables, unless the endpoint is a locally forwarded port."""
    with suppress(LocationParseError):  # the S3 client reports a malformed endpoint
        if is_loopback(parse_url(get_endpoint_variable(os.environ) or "")):
            return {}
    return {name: os.environ[name] for name in (*ENDPOINT_VARIABLES, "AWS_REGION") if name in os.environ}
