"""Resolves the object store's endpoint and credentials by the rules of KFP's launcher (backend/src/v2/config)."""

import base64
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import yaml

from trainyard.distributed.kubernetes.api_client import CONFIG_MAP, SECRET, KubernetesClient, KubernetesObject
from trainyard.distributed.kubernetes.argo_workflow import ArgoWorkflow
from trainyard.distributed.kubernetes.names import get_current_pod_name
from trainyard.errors import InputError
from trainyard.schemas.settings.training import StoreSettings
from trainyard.storage.s3.config import ENDPOINT_VARIABLES, get_endpoint_variable

DEFAULT_PIPELINE_ROOT = "minio://mlpipeline/v2/artifacts"
DEFAULT_STORE_SECRET = "mlpipeline-minio-artifact"
LAUNCHER_CONFIG_MAP = "kfp-launcher"
CA_BUNDLE_VARIABLE = "AWS_CA_BUNDLE"
#: The `AWS_*` variables that the pod started with, before `configure_store_access` added any.
INITIAL_AWS_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


@dataclass(frozen=True)
class SecretReference:
    """The name of a Kubernetes secret and of its two entries that hold the credentials. Never the credentials."""

    secret_name: str
    access_key_entry: str = "accesskey"
    secret_key_entry: str = "secretkey"

    @property
    def entries_by_variable(self) -> dict[str, str]:
        return {"AWS_ACCESS_KEY_ID": self.access_key_entry, "AWS_SECRET_ACCESS_KEY": self.secret_key_entry}


@dataclass(frozen=True)
class ObjectStoreConfig:
    #: None for KFP's default store, if this process is outside the cluster and cannot resolve its address.
    endpoint: str | None
    region: str | None
    #: None if a pod gets its credentials from its environment or its service account.
    secret_reference: SecretReference | None

    @property
    def endpoint_variables(self) -> dict[str, str]:
        """The environment variables that configure the store, except for the credentials."""
        variables = dict.fromkeys(ENDPOINT_VARIABLES, self.endpoint) | {"AWS_REGION": self.region}
        if not self.secret_reference and (urlsplit(self.endpoint or "").hostname or "").endswith(".amazonaws.com"):
            variables["AWS_EC2_METADATA_DISABLED"] = "false"  # fall back to the node's IAM role, as KFP does
        return {name: value for name, value in variables.items() if value}

    def build_env_entries(self) -> list[KubernetesObject]:
        """Build the entries of a container's `env` that configure the store and refer to its credentials."""
        entries: list[KubernetesObject] = [
            {"name": name, "value": value} for name, value in self.endpoint_variables.items()
        ]
        if reference := self.secret_reference:
            for name, key in reference.entries_by_variable.items():
                entries.append(build_secret_env_entry(name, reference.secret_name, key))
        return entries

    def collect_forwarded_credentials(self, container: KubernetesObject) -> dict[str, bytes]:
        """Return this process's credentials and CA bundle that workers cannot inherit, by variable name.

        `container` is this process's container. Workers inherit those of its `env` entries that use `valueFrom`.
        """
        from trainyard.storage.s3.credentials import CREDENTIAL_VARIABLES  # imports the S3 SDK

        credentials = {}
        if not self.secret_reference:
            inherited_names = {entry["name"] for entry in container.get("env", []) if "valueFrom" in entry}
            for name in CREDENTIAL_VARIABLES:
                if name in INITIAL_AWS_VARIABLES and name not in inherited_names:
                    credentials[name] = INITIAL_AWS_VARIABLES[name].encode()
        if CA_BUNDLE_VARIABLE in INITIAL_AWS_VARIABLES and str(self.endpoint).startswith("https://"):
            credentials[CA_BUNDLE_VARIABLE] = Path(INITIAL_AWS_VARIABLES[CA_BUNDLE_VARIABLE]).read_bytes()
        return credentials


def build_secret_env_entry(variable_name: str, secret_name: str, key: str) -> KubernetesObject:
    return {"name": variable_name, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": key}}}


def configure_store_access(
    cluster: KubernetesClient, uri: str, settings: StoreSettings, workflow: ArgoWorkflow | None
) -> ObjectStoreConfig:
    """Set the environment variables with which this process, running in a pod, reaches the store that holds `uri`."""
    store = resolve_store_config(uri, settings, read_launcher_config(cluster, workflow), INITIAL_AWS_VARIABLES)
    credentials = read_credentials(cluster, store.secret_reference) if store.secret_reference else {}
    os.environ.update(store.endpoint_variables | credentials)
    return store


def read_launcher_config(cluster: KubernetesClient, workflow: ArgoWorkflow | None = None) -> dict[str, str]:
    """Return the data of KFP's launcher ConfigMap, with the pipeline root of `workflow` if it has one."""
    launcher_config = (cluster.get_object(CONFIG_MAP, LAUNCHER_CONFIG_MAP) or {}).get("data") or {}
    if workflow and workflow.pipeline_root:
        launcher_config["defaultPipelineRoot"] = workflow.pipeline_root
    return launcher_config


def read_credentials(cluster: KubernetesClient, reference: SecretReference) -> dict[str, str]:
    """Return the credentials in a secret, by variable name. Raise `InputError` if the secret or an entry is missing."""
    if not (secret := cluster.get_object(SECRET, reference.secret_name)):
        raise InputError(
            f"there is no secret {reference.secret_name!r} in namespace {cluster.namespace!r}; "
            "create it, or set store_secret"
        )
    if missing_keys := [key for key in reference.entries_by_variable.values() if not secret.get("data", {}).get(key)]:
        raise InputError(f"the secret {reference.secret_name!r} has no key {missing_keys[0]!r}")
    return {name: base64.b64decode(secret["data"][key]).decode() for name, key in reference.entries_by_variable.items()}


def resolve_store_config(
    uri: str, settings: StoreSettings, launcher_config: dict[str, str], environment: dict[str, str]
) -> ObjectStoreConfig:
    """Return the configuration of the store that holds `uri`.

    `settings` takes precedence. For the endpoint and the credentials, `environment` comes next and KFP's
    `launcher_config` last. For the region, `launcher_config` comes before `environment`.
    """
    kfp_store = _resolve_kfp_store(uri, launcher_config)
    secret_reference = kfp_store.secret_reference
    if settings.store_secret:
        secret_reference = SecretReference(settings.store_secret)
    elif "AWS_ACCESS_KEY_ID" in environment:
        secret_reference = None
    return ObjectStoreConfig(
        endpoint=settings.store_endpoint or get_endpoint_variable(environment) or kfp_store.endpoint,
        region=settings.store_region or kfp_store.region or environment.get("AWS_REGION"),
        secret_reference=secret_reference,
    )


def _resolve_kfp_store(uri: str, launcher_config: dict[str, str]) -> ObjectStoreConfig:
    scheme, _, path = uri.partition("://")
    bucket, _, prefix = path.partition("/")
    pipeline_root = urlsplit(launcher_config.get("defaultPipelineRoot", ""))
    if pipeline_root.query and (pipeline_root.scheme, pipeline_root.netloc) == (scheme, bucket):
        return _parse_store_options(_lowercase_keys(dict(parse_qsl(pipeline_root.query))), None)
    provider = _lowercase_keys(yaml.safe_load(launcher_config.get("providers") or "{}")).get(scheme) or {}
    if not provider.get("default"):
        if scheme == "s3":
            return _parse_store_options({}, None)
        return ObjectStoreConfig(_detect_default_endpoint(), "minio", SecretReference(DEFAULT_STORE_SECRET))
    matching_overrides = (
        override
        for override in provider.get("overrides") or []
        if override.get("bucketname") == bucket and f"{prefix}/".startswith(override.get("keyprefix") or "")
    )
    override: dict[str, Any] = next(matching_overrides, {})
    options = provider["default"] | {key: value for key, value in override.items() if value not in ("", None)}
    credentials = options.get("credentials") or {}
    if credentials.get("fromenv") or not (reference := credentials.get("secretref")):
        return _parse_store_options(options, None)
    return _parse_store_options(
        options, SecretReference(reference["secretname"], reference["accesskeykey"], reference["secretkeykey"])
    )


def _parse_store_options(options: dict[str, Any], secret_reference: SecretReference | None) -> ObjectStoreConfig:
    endpoint = options.get("endpoint") or "s3.amazonaws.com"
    if "://" not in endpoint:
        scheme = "http" if str(options.get("disablessl")).lower() in ("true", "1") else "https"
        endpoint = f"{scheme}://{endpoint}"
    return ObjectStoreConfig(endpoint, options.get("region") or None, secret_reference)


def _lowercase_keys(value: Any) -> Any:
    """Lowercase keys recursively. Go matches JSON keys in any case, so both `Overrides` and `overrides` occur."""
    if isinstance(value, dict):
        return {str(key).lower(): _lowercase_keys(item) for key, item in value.items()}
    return list(map(_lowercase_keys, value)) if isinstance(value, list) else value


def _detect_default_endpoint() -> str | None:
    """Return the endpoint of the store that KFP installs, or None outside a pod."""
    if not get_current_pod_name():
        return None
    # KFP uses SeaweedFS from 2.15 on. Its Service has port 8333 in every version, and port 9000 only from 2.16.
    if _is_resolvable("seaweedfs.kubeflow"):
        return "http://seaweedfs.kubeflow:8333"
    return "http://minio-service.kubeflow:9000"


def _is_resolvable(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(host, None))
    except socket.gaierror:
        return False
