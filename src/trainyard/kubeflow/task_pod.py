"""The Kubernetes pod in which a task runs on a cluster."""

import base64
import functools
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from trainyard.distributed.kubernetes.api_client import (
    POD,
    SECRET,
    KubernetesApiError,
    KubernetesClient,
    KubernetesObject,
)
from trainyard.distributed.kubernetes.argo_workflow import RUN_ID_LABEL, ArgoWorkflow
from trainyard.distributed.kubernetes.names import MLFLOW_SECRET
from trainyard.distributed.kubernetes.object_store import ObjectStoreConfig, configure_store_access
from trainyard.distributed.kubernetes.pods import (
    PodSpecBuilder,
    build_owner_metadata,
    describe_startup_error,
    get_container_status,
    get_image_digest,
    get_step_container,
)
from trainyard.errors import InputError, TrainyardError, TransientError
from trainyard.kubeflow.task_cache import CACHE_DIRECTORY_NAME
from trainyard.kubeflow.task_config import TaskConfig
from trainyard.kubeflow.task_reporting import LogForwardingHandler, get_log_annotation_key
from trainyard.schemas.settings.training import LaunchSettings, StoreSettings
from trainyard.steps.base import PodInfo
from trainyard.steps.fingerprints import fingerprint_installation
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath

log = logging.getLogger(__name__)

_IMAGE_PULL_TIMEOUT_SECONDS = 900
_IMAGE_STATUS_TIMEOUT_SECONDS = 60
_MIN_KFP_VERSION_FOR_LOOPS = (2, 14)


class TaskPod:
    """The current pod. Constructing it also sets the retry policy of the run's Argo Workflow."""

    def __init__(self) -> None:
        self._cluster = KubernetesClient()
        if not (pod := self._cluster.get_current_pod()):
            raise TrainyardError("the task's artifacts are in an object store, but the task is not running in a pod")
        self._pod = pod
        self._workflow = ArgoWorkflow.from_pod(self._cluster, pod)
        if self._workflow:
            self._workflow.set_retry_policy()

    @property
    def info(self) -> PodInfo:
        return PodInfo(
            container_image=get_step_container(self._pod)["image"],
            namespace=self._cluster.namespace,
            run_id=self._pod["metadata"].get("labels", {}).get(RUN_ID_LABEL, ""),
        )

    @property
    def image_digest(self) -> str:
        return get_image_digest(self._pod)

    def get_cache_directory(self, output_uri: str) -> StoragePath:
        """Return the cache directory. It is next to the run directories, where a profile's credentials may write."""
        return parse_storage_path(output_uri.partition(f"/{self.info.run_id}/")[0]) / CACHE_DIRECTORY_NAME

    def start_log_forwarding(self) -> None:
        if self._workflow:
            key = get_log_annotation_key(self._pod["metadata"]["name"])
            handler = LogForwardingHandler(functools.partial(self._workflow.set_annotation, key))
            logging.getLogger("trainyard").addHandler(handler)

    def skip_task(self, task_name: str) -> None:
        if self._workflow:
            self._workflow.skip_task(task_name)

    def connect_object_store(self, uri: str, settings: Mapping[str, str]) -> None:
        """Configure credentials for the object store of `uri`. KFP does not pass any to the task's process."""
        configure_store_access(self._cluster, uri, StoreSettings.parse(settings), self._workflow)

    def configure_mlflow(self) -> None:
        """Load the `MLFLOW_*` variables from a secret, which serves every run and keeps passwords out of parameters."""
        with suppress(TrainyardError):  # The service account may lack permission to read secrets.
            data = (self._cluster.get_object(SECRET, MLFLOW_SECRET) or {}).get("data") or {}
            for name, value in data.items():
                if name.startswith("MLFLOW_"):
                    os.environ.setdefault(name, base64.b64decode(value).decode().strip())

    def verify_installation(self, config: TaskConfig) -> None:
        """Raise `TransientError` if this pod's code differs from preflight's, so that stale code is never cached."""
        expected = config.installation_fingerprint
        if expected and expected != fingerprint_installation(config.networks):
            with self.verify_image_is_current():
                raise TransientError(
                    "this pod's image is not the one that preflight ran on: specify the image by its digest"
                )

    def verify_loop_support(self) -> None:
        """Raise `InputError` if KFP is too old to collect a loop's outputs. KFP would only fail after all training."""
        images = " ".join(container["image"] for container in self._pod["spec"].get("initContainers", []))
        version = re.search(r"launcher:(\d+)\.(\d+)", images)
        if version and (int(version[1]), int(version[2])) < _MIN_KFP_VERSION_FOR_LOOPS:
            raise InputError(
                "this pipeline collects the outputs of a loop, which needs KFP 2.14 or later, "
                f"but the cluster runs {version[1]}.{version[2]}"
            )

    @contextmanager
    def verify_image_is_current(self) -> Iterator[None]:
        """Make the node pull this pod's image tag while the block runs. Raise `TransientError` if the digest changes.

        A node pulls a tag only if it has no image with that name, so it can run a stale image after a push. The
        pipelines do not set `imagePullPolicy: Always`, because that fails on clusters whose images are side-loaded.
        """
        self._wait_for_image_status()
        container = get_step_container(self._pod)
        running_digest = self.image_digest
        may_be_stale = running_digest and "@" not in container["image"] and container.get("imagePullPolicy") != "Always"
        if not may_be_stale or not (pull_pod := self._create_pull_pod()):
            yield
            return
        try:
            yield
        finally:  # Also check after an error, which the stale code may have caused.
            pulled_digest = self._wait_for_pulled_digest(pull_pod)
            if pulled_digest and pulled_digest != running_digest:
                raise TransientError(
                    f"this node held an older {container['image']}, and has now pulled the current image"
                )

    def _wait_for_image_status(self) -> None:
        """Wait until the kubelet reports this pod's image ID, which happens shortly after the container starts."""
        deadline = time.monotonic() + _IMAGE_STATUS_TIMEOUT_SECONDS
        while not get_container_status(self._pod).get("imageID") and time.monotonic() < deadline:
            time.sleep(0.1)
            self._pod = self._cluster.get_current_pod() or self._pod

    def _create_pull_pod(self) -> KubernetesObject | None:
        """Create a pod that pulls this pod's image tag on the same node. Return None if the API rejects it."""
        token = secrets.token_hex(6)
        spec = self._pod["spec"]
        store = ObjectStoreConfig(None, None, None)
        builder = PodSpecBuilder(LaunchSettings(), store, self._cluster.namespace, self._pod)
        manifest = builder.build_standalone_pod(f"trainyard-pull-{token}", token, ["-c", ""])
        manifest["metadata"] |= build_owner_metadata(self._pod)
        manifest["spec"] |= {"nodeName": spec["nodeName"], "tolerations": spec.get("tolerations", [])}
        manifest["spec"]["containers"][0] |= {
            "image": get_step_container(self._pod)["image"],
            "imagePullPolicy": "Always",
            "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}},
        }
        try:
            return self._cluster.create_object(POD, manifest)
        except KubernetesApiError as error:
            log.warning("cannot verify that the image tag is current, so specify the image by its digest: %s", error)
            return None

    def _wait_for_pulled_digest(self, pull_pod: KubernetesObject) -> str:
        """Return the digest that `pull_pod` pulled, or "" if the pull failed. Always deletes `pull_pod`."""
        deadline = time.monotonic() + _IMAGE_PULL_TIMEOUT_SECONDS
        try:
            while (pod := self._cluster.get_object(POD, pull_pod["metadata"]["name"])) and time.monotonic() < deadline:
                digest = get_image_digest(pod)
                if digest or describe_startup_error(pod) or pod["status"]["phase"] in ("Succeeded", "Failed"):
                    return digest
                time.sleep(0.2)
            return ""
        finally:
            self._cluster.delete_object(POD, pull_pod)
