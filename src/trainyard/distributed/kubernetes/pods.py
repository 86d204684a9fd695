"""Builds pod manifests, and interprets the status of pods. Nothing in this module calls the Kubernetes API."""

import base64
import time
from dataclasses import dataclass, field

from trainyard.distributed.kubernetes.api_client import KubernetesObject
from trainyard.distributed.kubernetes.names import (
    LAUNCHER_ROLE,
    POD_NAME_VARIABLE,
    ROLE_LABEL,
    SERVICE_ACCOUNT,
    STEP_CONTAINER,
    WORKER_ROLE,
    WRITER_LABEL,
)
from trainyard.distributed.kubernetes.object_store import CA_BUNDLE_VARIABLE, ObjectStoreConfig, build_secret_env_entry
from trainyard.errors import InputError, TrainyardError
from trainyard.schemas.settings.pipeline import DEFAULT_CPU_REQUEST, DEFAULT_MEMORY_REQUEST, format_millicores
from trainyard.schemas.settings.training import LaunchSettings

POD_NAME_ENV_ENTRY = {"name": POD_NAME_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
#: An image pull or container creation error that persists for this long is treated as permanent.
STARTUP_ERROR_TIMEOUT_SECONDS = 90

_DISABLE_ISTIO_SIDECAR = {"sidecar.istio.io/inject": "false"}
_POD_SECURITY_CONTEXT = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_CONTAINER_SECURITY_CONTEXT = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_CA_DIRECTORY = "/etc/trainyard"
_IMAGE_PULL_ERRORS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CONTAINER_CREATION_ERRORS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}


@dataclass(frozen=True)
class PodSpecBuilder:
    settings: LaunchSettings
    store: ObjectStoreConfig
    namespace: str
    #: The pod from which new pods inherit their image, service account, pull secrets and credential references.
    launcher_pod: KubernetesObject | None = None
    #: Credentials and certificates of the launcher that no existing secret holds. Workers get them from `build_secret`.
    forwarded_credentials: dict[str, bytes] = field(default_factory=dict, repr=False)

    def build_secret(self, writer_id: str) -> KubernetesObject:
        """Build the secret that holds `forwarded_credentials` for the workers of the launcher `writer_id`."""
        data = {name: base64.b64encode(content).decode() for name, content in self.forwarded_credentials.items()}
        metadata: KubernetesObject = {"name": _format_secret_name(writer_id), "labels": {WRITER_LABEL: writer_id}}
        if self.launcher_pod:
            metadata |= build_owner_metadata(self.launcher_pod)
        return {"metadata": metadata, "data": data}

    def build_worker_pod(self, labels: dict[str, str], python_arguments: list[str]) -> KubernetesObject:
        """Build the pod template of a job's workers. `labels` must include `WRITER_LABEL`."""
        settings = self.settings
        secret_name = _format_secret_name(labels[WRITER_LABEL])
        limits = {"memory": settings.memory}
        if settings.gpus:
            limits["nvidia.com/gpu"] = str(settings.gpus)
        container = self._build_container("pytorch", python_arguments)
        container["resources"] = {"requests": {"cpu": format_millicores(settings.cpu), **limits}, "limits": limits}
        container["volumeMounts"] = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
        volumes: list[KubernetesObject] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
        for name in self.forwarded_credentials:
            if name == CA_BUNDLE_VARIABLE:
                items = [{"key": name, "path": "ca.crt"}]
                volumes.append({"name": "store-ca", "secret": {"secretName": secret_name, "items": items}})
                container["volumeMounts"].append({"name": "store-ca", "mountPath": _CA_DIRECTORY, "readOnly": True})
                container["env"].append({"name": name, "value": f"{_CA_DIRECTORY}/ca.crt"})
            else:
                container["env"].append(build_secret_env_entry(name, secret_name, key=name))
        pod = self._build_pod(labels | {ROLE_LABEL: WORKER_ROLE}, container)
        pod["spec"] |= {
            "nodeSelector": settings.node_labels,
            "tolerations": settings.toleration_specs,
            "volumes": volumes,
        }
        return pod

    def build_standalone_pod(self, name: str, token: str, python_arguments: list[str]) -> KubernetesObject:
        """Build a pod that runs Python once, in the same environment as a pipeline step.

        `token` is a unique label value, by which a retried creation request recognizes the pod.
        """
        container = self._build_container(STEP_CONTAINER, python_arguments)
        container["resources"] = {"requests": {"cpu": DEFAULT_CPU_REQUEST, "memory": DEFAULT_MEMORY_REQUEST}}
        pod = self._build_pod({ROLE_LABEL: LAUNCHER_ROLE, WRITER_LABEL: token}, container)
        pod["metadata"]["name"] = name
        pod["spec"]["restartPolicy"] = "Never"
        return {"apiVersion": "v1", "kind": "Pod", **pod}

    def _build_pod(self, labels: dict[str, str], container: KubernetesObject) -> KubernetesObject:
        launcher_spec = self.launcher_pod["spec"] if self.launcher_pod else {}
        service_account = self.settings.service_account or launcher_spec.get("serviceAccountName", SERVICE_ACCOUNT)
        pull_secrets = [
            *self.settings.pull_secrets,
            *(secret["name"] for secret in launcher_spec.get("imagePullSecrets", [])),
        ]
        return {
            "metadata": {"labels": labels | _DISABLE_ISTIO_SIDECAR, "annotations": dict(_DISABLE_ISTIO_SIDECAR)},
            "spec": {
                "serviceAccountName": service_account,
                "imagePullSecrets": [{"name": name} for name in dict.fromkeys(pull_secrets)],
                "securityContext": _POD_SECURITY_CONTEXT,
                "containers": [container],
            },
        }

    def _build_container(self, name: str, python_arguments: list[str]) -> KubernetesObject:
        launcher_container = get_step_container(self.launcher_pod) if self.launcher_pod else {}
        inherited_entries = [
            entry
            for entry in launcher_container.get("env", [])
            if entry["name"].startswith("AWS_") and "valueFrom" in entry
        ]
        environment = {
            entry["name"]: entry for entry in [*inherited_entries, *self.store.build_env_entries(), POD_NAME_ENV_ENTRY]
        }
        return {
            "name": name,
            "image": self._resolve_image(launcher_container.get("image")),
            # Escape `$`, because Kubernetes would expand `$(NAME)` in user input, possibly to a credential.
            "command": ["python3", *(argument.replace("$", "$$") for argument in python_arguments)],
            "env": [entry for variable, entry in environment.items() if variable not in self.forwarded_credentials],
            "securityContext": _CONTAINER_SECURITY_CONTEXT,
        }

    def _resolve_image(self, launcher_image: str | None) -> str:
        """Return the `image` setting, or else `launcher_image`.

        The launcher's image is pinned by digest, because another node may have an older image with the same tag.
        """
        requested_image = self.settings.image
        if self.launcher_pod and launcher_image and requested_image in (None, launcher_image):
            digest = get_image_digest(self.launcher_pod)
            return f"{launcher_image}@{digest}" if digest and "@" not in launcher_image else launcher_image
        if not requested_image:
            raise InputError("the workers have no container image: set --image")
        return requested_image


def _format_secret_name(writer_id: str) -> str:
    return f"trainyard-{writer_id[:12]}"


def build_owner_metadata(pod: KubernetesObject) -> KubernetesObject:
    """Build the metadata that makes Kubernetes garbage-collect an object when `pod` is deleted."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    return {"ownerReferences": [owner]}


def get_step_container(pod: KubernetesObject) -> KubernetesObject:
    """Return the container of `pod` that is named `STEP_CONTAINER`, or an empty dictionary."""
    return next((container for container in pod["spec"]["containers"] if container["name"] == STEP_CONTAINER), {})


def _get_primary_container(pod: KubernetesObject) -> KubernetesObject:
    """Return the container that runs trainyard. It is the first one, except that Argo lists its sidecar first."""
    return get_step_container(pod) or pod["spec"]["containers"][0]


def get_container_status(pod: KubernetesObject) -> KubernetesObject:
    """Return the status of the container that runs trainyard, or an empty dictionary until the kubelet reports one."""
    name = _get_primary_container(pod)["name"]
    return next((status for status in pod["status"].get("containerStatuses", []) if status["name"] == name), {})


def get_terminated_state(pod: KubernetesObject) -> KubernetesObject:
    """Return the container's latest `terminated` state, even after a restart, or an empty dictionary."""
    status = get_container_status(pod)
    return status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated") or {}


def get_image_digest(pod: KubernetesObject) -> str:
    """Return the registry digest of the running image, or an empty string if the image was not pulled from one."""
    repository, _, digest = get_container_status(pod).get("imageID", "").rpartition("@")
    image_name = _get_primary_container(pod)["image"].rpartition("/")[2].partition("@")[0].partition(":")[0]
    return digest if repository.rpartition("/")[2] == image_name else ""


def describe_startup_error(pod: KubernetesObject) -> str:
    """Describe the image pull or container creation error of `pod`, or return an empty string."""
    waiting_state = get_container_status(pod).get("state", {}).get("waiting", {})
    if waiting_state.get("reason") in _IMAGE_PULL_ERRORS:
        return (
            f"the image {_get_primary_container(pod)['image']} cannot be pulled: check that it was pushed under that "
            "name, and set launch.pull_secrets if the registry is private"
        )
    if waiting_state.get("reason") in _CONTAINER_CREATION_ERRORS:
        return f"the container cannot be started: {waiting_state.get('message', waiting_state['reason'])}"
    return ""


def describe_scheduling_delay(pod: KubernetesObject) -> str:
    """Describe why `pod` cannot be scheduled, or return an empty string."""
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            requests = _get_primary_container(pod).get("resources", {}).get("requests", {})
            request_text = " ".join(f"{name}={amount}" for name, amount in requests.items())
            reason = condition.get("message", "the scheduler reports no reason").partition(" preemption:")[0]
            return f"{pod['metadata']['name']}, which asks for {request_text}, fits on no node: {reason}"
    return ""


def describe_exit(pod: KubernetesObject) -> str:
    """Describe why the container of `pod` terminated."""
    terminated_state = get_terminated_state(pod)
    if not terminated_state:
        return pod["status"].get("message", "the pod was evicted")
    if terminated_state.get("reason") == "OOMKilled":
        limit = _get_primary_container(pod).get("resources", {}).get("limits", {}).get("memory", "the node's memory")
        return f"the container ran out of memory (limit: {limit}); increase memory, or increase shards to shrink each"
    return f"exit code {terminated_state['exitCode']}"


class StartupErrorTimer:
    """Detects a startup error that persists for `STARTUP_ERROR_TIMEOUT_SECONDS`."""

    def __init__(self) -> None:
        self._last_healthy_time = time.monotonic()

    def record_error(self, message: str) -> None:
        """Record one poll's error `message`, which is empty if there is none. Raise once the timeout has expired."""
        if not message:
            self._last_healthy_time = time.monotonic()
        elif time.monotonic() - self._last_healthy_time > STARTUP_ERROR_TIMEOUT_SECONDS:
            raise TrainyardError(message)
