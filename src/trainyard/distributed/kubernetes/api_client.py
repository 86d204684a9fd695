"""A minimal Kubernetes API client that represents objects as dictionaries and retries transient failures."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tenacity
import urllib3
from kubernetes import client, config

from trainyard.distributed.kubernetes.names import get_current_pod_name
from trainyard.errors import InputError, TrainyardError
from trainyard.tls import create_tls_context

KubernetesObject = dict[str, Any]

#: How long a request is retried if the API server has never responded to this client.
INITIAL_CONNECT_TIMEOUT_SECONDS = 10
#: How long a request is retried if the API server has responded before.
OUTAGE_TIMEOUT_SECONDS = 300
_MAX_LOG_STREAM_ATTEMPTS = 100
_SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class ResourceKind:
    name: str
    api_version: str

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def api_path(self) -> str:
        return f"/apis/{self.api_version}" if self.group else "/api/v1"


POD = ResourceKind("Pod", "v1")
SECRET = ResourceKind("Secret", "v1")
CONFIG_MAP = ResourceKind("ConfigMap", "v1")
PYTORCH_JOB = ResourceKind("PyTorchJob", "kubeflow.org/v1")
TRAIN_JOB = ResourceKind("TrainJob", "trainer.kubeflow.org/v1alpha1")
WORKFLOW = ResourceKind("Workflow", "argoproj.io/v1alpha1")


class KubernetesApiError(TrainyardError):
    """A request failed. `status` is the HTTP status code, or 0 if the server did not respond."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.retryable = status in (0, 429) or status >= 500


class KubernetesClient:
    """A client for one namespace: by default that of the current pod, or of the current kubeconfig context."""

    def __init__(self, namespace: str | None = None) -> None:
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(configuration)
                default_namespace = (_SERVICE_ACCOUNT_DIRECTORY / "namespace").read_text("utf-8")
            else:
                kubeconfig_path = os.environ.get("KUBECONFIG")
                config.load_kube_config(kubeconfig_path, client_configuration=configuration)
                _, current_context = config.list_kube_config_contexts(kubeconfig_path)
                default_namespace = current_context["context"].get("namespace", "default")
        except config.ConfigException as error:
            raise InputError(f"no cluster is configured; set KUBECONFIG ({error})") from None
        configuration.retries = False
        configuration.connection_pool_maxsize = 64
        self.namespace: str = namespace or default_namespace
        self._client = client.ApiClient(configuration)
        pool_options = self._client.rest_client.pool_manager.connection_pool_kw
        pool_options["ssl_context"] = create_tls_context(pool_options["cert_reqs"])
        self._has_server_responded = False

    def get_object(self, kind: ResourceKind, name: str) -> KubernetesObject | None:
        return self.send_request("GET", self._build_path(kind, name), missing_ok=True)

    def list_objects(self, kind: ResourceKind, label: str, value: str) -> list[KubernetesObject]:
        return self.send_request("GET", self._build_path(kind), query={"labelSelector": f"{label}={value}"})["items"]

    def create_object(self, kind: ResourceKind, body: KubernetesObject) -> KubernetesObject:
        """Create `body`, and return the stored object."""
        try:
            return self.send_request("POST", self._build_path(kind), body, query={"fieldValidation": "Strict"})
        except KubernetesApiError as error:
            # A conflict with an object that has the same labels means that an earlier attempt succeeded, but its
            # response was lost.
            existing = self.get_object(kind, body["metadata"]["name"]) if error.status == 409 else None
            if existing and body["metadata"]["labels"].items() <= existing["metadata"].get("labels", {}).items():
                return existing
            raise

    def dry_run_create(self, kind: ResourceKind, body: KubernetesObject, user: str) -> None:
        """Run the server's validation and admission on `body` as `user`, without storing the object."""
        query = {"fieldValidation": "Strict", "dryRun": "All"}
        self.send_request("POST", self._build_path(kind), body, query=query, headers={"Impersonate-User": user})

    def patch_object(self, kind: ResourceKind, name: str, changes: KubernetesObject) -> None:
        """Apply `changes` as a JSON merge patch."""
        self.send_request("PATCH", self._build_path(kind, name), changes)

    def delete_object(self, kind: ResourceKind, manifest: KubernetesObject, **options: object) -> None:
        """Delete an object if it still exists. A UID precondition protects a newer object of the same name."""
        body = {"preconditions": {"uid": manifest["metadata"]["uid"]}, "propagationPolicy": "Background", **options}
        try:
            self.send_request("DELETE", self._build_path(kind, manifest["metadata"]["name"]), body, missing_ok=True)
        except KubernetesApiError as error:
            if error.status != 409:
                raise

    def supports_kind(self, kind: ResourceKind) -> bool:
        """Return whether the cluster serves `kind`. This uses the discovery API, which needs no permissions."""
        discovery = self.send_request("GET", kind.api_path, missing_ok=True) or {"resources": []}
        return any(resource["name"] == kind.plural for resource in discovery["resources"])

    def has_spec_field(self, kind: ResourceKind, name: str) -> bool:
        """Return whether the cluster's OpenAPI schema for `kind` has `spec.<name>`. This needs no permissions."""
        schemas = self.send_request("GET", f"/openapi/v3{kind.api_path}")["components"]["schemas"]
        schema = next(schema for title, schema in schemas.items() if title.endswith(f".{kind.name}"))
        return name in schema["properties"]["spec"]["properties"]

    def get_current_pod(self) -> KubernetesObject | None:
        return self.get_object(POD, name) if (name := get_current_pod_name()) else None

    def stream_log_lines(self, pod: str, container: str, *, follow: bool = False) -> Iterator[str]:
        """Yield a container's log lines, or none if it has not started. An interrupted stream is resumed."""
        path = f"{self._build_path(POD, pod)}/log"
        query = {"container": container, "follow": str(follow).lower()}
        line_count = 0
        with suppress(client.ApiException, urllib3.exceptions.HTTPError):
            for attempt in _create_retry_policy(tenacity.stop_after_attempt(_MAX_LOG_STREAM_ATTEMPTS)):
                with attempt:
                    response = self._call_api("GET", path, None, query, read_timeout_seconds=None)
                    for line in itertools.islice(response, line_count, None):
                        line_count += 1
                        yield line.decode(errors="replace").rstrip("\n")

    def send_request(
        self, method: str, path: str, body: KubernetesObject | None = None, *, missing_ok: bool = False, **extras: Any
    ) -> Any:
        """Send a request, optionally with a `query` and `headers`, and return the parsed response.

        With `missing_ok`, status 404 returns None. Any other failure that retries do not resolve raises
        `KubernetesApiError`.
        """
        timeout_seconds = OUTAGE_TIMEOUT_SECONDS if self._has_server_responded else INITIAL_CONNECT_TIMEOUT_SECONDS
        retry_policy = _create_retry_policy(tenacity.stop_before_delay(timeout_seconds))
        try:
            response = json.loads(retry_policy(lambda: self._call_api(method, path, body, **extras).data))
        except client.ApiException as error:
            if not (missing_ok and error.status == 404):
                raise KubernetesApiError(error.status, _format_api_error(error)) from None
            response = None
        except urllib3.exceptions.HTTPError as error:
            raise KubernetesApiError(0, f"the Kubernetes API is unreachable: {error}") from None
        self._has_server_responded = True
        return response

    def _call_api(
        self,
        method: str,
        path: str,
        body: KubernetesObject | None,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
        read_timeout_seconds: int | None = 30,
    ) -> Any:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return self._client.call_api(
            path,
            method,
            query_params=list((query or {}).items()),
            header_params={"Content-Type": content_type, **(headers or {})},
            body=body,
            auth_settings=["BearerToken"],
            _return_http_data_only=True,
            _preload_content=False,
            _request_timeout=(5, read_timeout_seconds),
        )

    def _build_path(self, kind: ResourceKind, name: str = "") -> str:
        collection_path = f"{kind.api_path}/namespaces/{quote(self.namespace, '')}/{kind.plural}"
        return f"{collection_path}/{quote(name, '')}" if name else collection_path


def _create_retry_policy(stop: tenacity.stop.stop_base) -> tenacity.Retrying:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=stop,
        wait=tenacity.wait_exponential(0.1, max=5),
        reraise=True,
    )


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, client.ApiException):
        return error.status == 429 or error.status >= 500
    return isinstance(error, urllib3.exceptions.HTTPError)


def _format_api_error(error: client.ApiException) -> str:
    message = error.reason
    with suppress(ValueError, LookupError, TypeError):
        message = json.loads(error.body)["message"]
    if error.status == 403:
        return f"Kubernetes refused (403): {message}. Run `trainyard doctor` to list the missing permissions"
    return f"Kubernetes returned status {error.status}: {message}"
