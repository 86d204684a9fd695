"""Implements `trainyard doctor`, which checks a cluster's prerequisites and prints the fix for each failed check."""

import functools
import os
import secrets
from typing import NamedTuple

from trainyard.distributed.kubernetes.api_client import (
    CONFIG_MAP,
    POD,
    SECRET,
    WORKFLOW,
    KubernetesClient,
    ResourceKind,
)
from trainyard.distributed.kubernetes.names import PLACEHOLDER_IMAGE, SERVICE_ACCOUNT
from trainyard.distributed.kubernetes.object_store import (
    DEFAULT_PIPELINE_ROOT,
    LAUNCHER_CONFIG_MAP,
    ObjectStoreConfig,
    read_credentials,
    read_launcher_config,
    resolve_store_config,
)
from trainyard.distributed.kubernetes.operators import detect_operator
from trainyard.distributed.kubernetes.pods import PodSpecBuilder
from trainyard.distributed.kubernetes.remote_launcher import build_placeholder_worker_config, run_standalone_pod
from trainyard.errors import TrainyardError
from trainyard.kubeflow.store_probe import probe_store
from trainyard.schemas.settings.training import DoctorSettings, LaunchSettings
from trainyard.storage.path import StorageError
from trainyard.storage.s3.config import get_endpoint_variable

#: The service accounts that runs use: on a single-user installation, in a profile, and outside a pipeline.
_DEFAULT_SERVICE_ACCOUNTS = ("pipeline-runner", "default-editor", SERVICE_ACCOUNT)
_POD_START_TIMEOUT_SECONDS = 900  # the node may have to pull the image


def check_cluster(settings: DoctorSettings) -> None:
    """Run every check and print one line for each. Raise `TrainyardError` if any has failed."""
    cluster = KubernetesClient(settings.namespace)
    cluster.send_request("GET", "/version")  # report an unreachable cluster once, and not for every check
    checker = _ClusterChecker(cluster, settings)
    checks = {
        "CRD": checker.check_crd,
        "permissions": checker.check_permissions,
        "job": checker.check_job_admission,
        "secret": checker.check_secret,
        "store": checker.check_store_access,
    }
    failure_count = 0
    for name, run_check in checks.items():
        try:
            print(f"ok       {name}: {run_check()}", flush=True)
        except TrainyardError as error:
            failure_count += 1
            print(f"MISSING  {name}: {error}", flush=True)
    if failure_count:
        raise TrainyardError(f"{failure_count} of {len(checks)} checks failed in namespace {cluster.namespace!r}")


class _Permission(NamedTuple):
    verb: str
    kind: ResourceKind
    subresource: str = ""
    object_name: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {'/'.join(filter(None, [self.kind.plural, self.subresource, self.object_name]))}"


class _ClusterChecker:
    """Each `check_*` method returns a description of its success, or raises a `TrainyardError` that names the fix."""

    def __init__(self, cluster: KubernetesClient, settings: DoctorSettings) -> None:
        self._cluster = cluster
        self._settings = settings

    def check_crd(self) -> str:
        return detect_operator(self._cluster).kind.name

    def check_permissions(self) -> str:
        operator = detect_operator(self._cluster)
        reference = self._store.secret_reference
        launcher_permissions = [
            *(_Permission(verb, operator.kind) for verb in operator.required_verbs),
            *(_Permission(verb, POD) for verb in ("get", "list", "delete")),
            _Permission("get", POD, subresource="log"),
            _Permission("get", CONFIG_MAP, object_name=LAUNCHER_CONFIG_MAP),
            _Permission("get", SECRET, object_name=reference.secret_name)
            if reference
            else _Permission("create", SECRET),
        ]
        self._require_permissions(launcher_permissions, "apply manifests/single-user or manifests/profile")
        if self._service_account != SERVICE_ACCOUNT:  # every other account runs pipelines
            self._require_permissions(
                [_Permission("get", WORKFLOW), _Permission("patch", WORKFLOW), _Permission("create", POD)],
                "grant these permissions, which KFP's default accounts have, for retries and the image tag check",
            )
        return f"{self._service_account} has all required permissions"

    def check_job_admission(self) -> str:
        operator = detect_operator(self._cluster)
        pod_builder = self._create_pod_builder()
        placeholder_uri = f"s3://trainyard-doctor/{secrets.token_hex(8)}"
        worker_config = build_placeholder_worker_config(placeholder_uri, placeholder_uri, pod_builder.settings)
        manifest = operator.build_manifests(pod_builder, worker_config)[0]
        self._cluster.dry_run_create(operator.kind, manifest, self._impersonated_user)
        return f"the server admits trainyard's {operator.kind.name} in a dry run"

    def check_secret(self) -> str:
        if not (reference := self._store.secret_reference):
            return "no secret is used; pods need another source of credentials, such as IRSA"
        read_credentials(self._cluster, reference)
        return f"{reference.secret_name} has both keys"

    def check_store_access(self) -> str:
        store = self._store
        root = self._pipeline_root
        if self._settings.image:
            token = secrets.token_hex(6)
            manifest = self._create_pod_builder().build_standalone_pod(
                f"trainyard-doctor-{token}", token, ["-m", "trainyard.kubeflow.store_probe", root]
            )
            run_standalone_pod(self._cluster, manifest, _POD_START_TIMEOUT_SECONDS)
            return f"a pod of {self._settings.image} wrote, read and deleted a file under {root}"
        advice = "set --image to test from a pod, or forward the store's port and set AWS_ENDPOINT_URL"
        if not (endpoint := get_endpoint_variable(os.environ) or store.endpoint):
            raise TrainyardError(f"the store is inside the cluster: {advice}")
        credentials = read_credentials(self._cluster, store.secret_reference) if store.secret_reference else {}
        os.environ.update(credentials, AWS_ENDPOINT_URL=endpoint, AWS_REGION=store.region or "")
        try:
            probe_store(root)
        except StorageError as error:
            raise TrainyardError(f"{error}. From outside the cluster, {advice}") from None
        return f"this machine wrote, read and deleted a file under {root}; set --image to test from a pod"

    @functools.cached_property
    def _service_account(self) -> str:
        kind = ResourceKind("ServiceAccount", "v1")
        existing_accounts = (name for name in _DEFAULT_SERVICE_ACCOUNTS if self._cluster.get_object(kind, name))
        if not (account := self._settings.service_account or next(existing_accounts, None)):
            raise TrainyardError(
                f"none of the service accounts {', '.join(_DEFAULT_SERVICE_ACCOUNTS)} exists; "
                "check --namespace, or apply manifests/rbac"
            )
        return account

    @property
    def _impersonated_user(self) -> str:
        """The service account's user name.

        Every editor of a namespace may impersonate its service accounts, but few may create a SubjectAccessReview.
        """
        return f"system:serviceaccount:{self._cluster.namespace}:{self._service_account}"

    @functools.cached_property
    def _launcher_config(self) -> dict[str, str]:
        return read_launcher_config(self._cluster)

    @property
    def _pipeline_root(self) -> str:
        default_root = self._launcher_config.get("defaultPipelineRoot") or DEFAULT_PIPELINE_ROOT
        return self._settings.root or default_root.partition("?")[0]

    @functools.cached_property
    def _store(self) -> ObjectStoreConfig:
        return resolve_store_config(self._pipeline_root, self._settings, self._launcher_config, {})

    def _create_pod_builder(self) -> PodSpecBuilder:
        image = self._settings.image or PLACEHOLDER_IMAGE
        settings = LaunchSettings(on="kubernetes", image=image, service_account=self._service_account)
        return PodSpecBuilder(settings, self._store, self._cluster.namespace)

    def _require_permissions(self, permissions: list[_Permission], advice: str) -> None:
        if missing := [str(permission) for permission in permissions if not self._has_permission(permission)]:
            raise TrainyardError(f"{self._service_account} may not {', '.join(missing)}; {advice}")

    def _has_permission(self, permission: _Permission) -> bool:
        attributes = {
            "namespace": self._cluster.namespace,
            "verb": permission.verb,
            "group": permission.kind.group,
            "resource": permission.kind.plural,
            "subresource": permission.subresource,
            "name": permission.object_name,
        }
        review = self._cluster.send_request(
            "POST",
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            {"spec": {"resourceAttributes": attributes}},
            headers={"Impersonate-User": self._impersonated_user},
        )
        return review["status"]["allowed"]
