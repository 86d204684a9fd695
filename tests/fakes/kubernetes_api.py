"""A mock of the Kubernetes API, as seen from the pod of one pipeline step."""

import copy
import json
from contextlib import contextmanager

from tests.fakes.http_server import serve_http

IMAGE_DIGEST = f"sha256:{'1' * 64}"
_NAMESPACE = "team"
_STEP_POD = {
    "metadata": {
        "name": "step",
        "uid": "step-uid",
        "labels": {"pipeline/runid": "run-1", "workflows.argoproj.io/workflow": "run"},
    },
    "spec": {
        "serviceAccountName": "default-editor",
        "nodeName": "node",
        "imagePullSecrets": [{"name": "registry"}],
        "initContainers": [{"name": "kfp-launcher", "image": "mirror/kfp-launcher:2.17.0"}],
        "containers": [
            {"name": "wait", "image": "argoexec"},
            {"name": "main", "image": "me/ty:1", "env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"}]},
        ],
    },
    "status": {
        "podIP": "127.0.0.1",
        "containerStatuses": [{"name": "main", "imageID": f"docker.io/me/ty@{IMAGE_DIGEST}"}],
    },
}
_COMMON_SPEC_FIELDS = {"runtimeRef", "trainer", "suspend"}
_COMMON_POD_FIELDS = {
    "serviceAccountName",
    "nodeSelector",
    "affinity",
    "tolerations",
    "volumes",
    "containers",
    "imagePullSecrets",
}
#: By Trainer version: the valid fields of a TrainJob's spec, of its pod override, and of that override's container.
_TRAIN_JOB_FIELDS = {
    "2.1": (_COMMON_SPEC_FIELDS | {"podTemplateOverrides"}, _COMMON_POD_FIELDS, {"name", "volumeMounts"}),
    "2.2": (
        _COMMON_SPEC_FIELDS | {"runtimePatches", "activeDeadlineSeconds"},
        _COMMON_POD_FIELDS | {"securityContext"},
        {"name", "volumeMounts", "securityContext"},
    ),
}


def get_pod_overrides(train_job):
    """Return the pod metadata and spec that `train_job` overrides, in either Trainer version's format."""
    if overrides := train_job["spec"].get("podTemplateOverrides"):
        return overrides[0]
    patch = train_job["spec"]["runtimePatches"][0]["trainingRuntimeSpec"]
    return patch["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


class MockKubernetesApi:
    """An HTTP request handler that stores created objects. Tests configure it through its attributes."""

    def __init__(self):
        self.served_resources = {"pytorchjobs", "trainjobs"}
        self.trainer_version = "2.2"
        self.step_pod = copy.deepcopy(_STEP_POD)
        self.objects = {}  # by plural resource name and object name
        self.created_objects = []
        self.job_status = None
        self.get_worker_status = None  # returns the status of the single worker pod; None: there is no worker pod
        self.registry_digest = IMAGE_DIGEST  # None: image pulls fail
        self.rejects_creation = False
        self.fails_intermittently = False
        self.request_count = 0

    @property
    def jobs(self):
        return [manifest for (plural, _), manifest in self.objects.items() if plural.endswith("jobs")]

    def __call__(self, request):
        self.request_count += 1
        if self.fails_intermittently and self.request_count % 3 == 0:
            return request.send_reply(503, {})
        return request.send_reply(*self._route_request(request.command, request.path.partition("?")[0], request))

    def _route_request(self, method, path, request):
        if path.startswith("/openapi/"):
            spec_fields, _, _ = _TRAIN_JOB_FIELDS[self.trainer_version]
            schema = {"properties": {"spec": {"properties": dict.fromkeys(spec_fields)}}}
            return 200, {"components": {"schemas": {"org.kubeflow.trainer.v1alpha1.TrainJob": schema}}}
        if "/namespaces/" not in path:
            return 200, {"resources": [{"name": name} for name in self.served_resources]}
        if path.endswith("/log"):
            return 200, b"Traceback: the worker's last log line\n"
        plural, _, name = path.partition(f"/namespaces/{_NAMESPACE}/")[2].partition("/")
        if method == "POST":
            return self._create_object(plural, request.read_json_body())
        if not name:
            return 200, {"items": self._list_worker_pods() if plural == "pods" else self.jobs}
        manifest = self.step_pod if name == "step" else self.objects.get((plural, name))
        if method == "DELETE":
            self.objects.pop((plural, name), None)
        return (200, manifest) if manifest else (404, {})

    def _list_worker_pods(self):
        if not (self.jobs and self.created_objects and self.get_worker_status):
            return []
        container = {"name": "pytorch", "image": "me/ty:1", "resources": {"requests": {"cpu": "2"}}}
        status = self.get_worker_status()
        return [{"metadata": {"name": "worker-0"}, "spec": {"containers": [container]}, "status": status}]

    def _create_object(self, plural, body):
        if self.rejects_creation:
            return 403, {"message": f"{plural} is forbidden"}
        if plural == "trainjobs" and (unknown_fields := self._find_unknown_fields(body)):
            return 400, {"message": f"strict decoding error: unknown field {unknown_fields}"}
        assert (plural, body["metadata"]["name"]) not in self.objects
        self.created_objects.append(body)
        status = self._build_image_pull_status() if plural == "pods" else self.job_status
        manifest = copy.deepcopy(body) | {"status": status}
        manifest["metadata"] |= {"uid": "uid", "creationTimestamp": f"{len(self.created_objects):04}"}
        self.objects[plural, body["metadata"]["name"]] = manifest
        return 200, manifest

    def _find_unknown_fields(self, train_job):
        pod_spec = get_pod_overrides(train_job)["spec"]
        sections = (train_job["spec"], pod_spec, pod_spec["containers"][0])
        return [
            name
            for section, valid_fields in zip(sections, _TRAIN_JOB_FIELDS[self.trainer_version], strict=True)
            for name in section.keys() - valid_fields
        ]

    def _build_image_pull_status(self):
        status = {"state": {"waiting": {"reason": "ErrImagePull"}}}
        if self.registry_digest:
            status = {"imageID": f"docker.io/me/ty@{self.registry_digest}"}
        return {"phase": "Pending", "containerStatuses": [{"name": "main", **status}]}


@contextmanager
def simulate_step_pod(directory, monkeypatch):
    """Serve and yield a `MockKubernetesApi`, with this process configured as its step pod."""
    with serve_http(mock := MockKubernetesApi()) as address:
        context = {"cluster": "test", "user": "test", "namespace": _NAMESPACE}
        entries = {"cluster": {"server": address}, "user": {}, "context": context}
        sections = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        (directory / "kubeconfig").write_text(json.dumps({"current-context": "test", **sections}))
        monkeypatch.setenv("KUBECONFIG", str(directory / "kubeconfig"))
        monkeypatch.setenv("KFP_POD_NAME", "step")
        yield mock
