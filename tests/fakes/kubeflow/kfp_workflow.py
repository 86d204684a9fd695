"""A fake of the Argo Workflow that KFP 2.17 creates for a run, and of Argo's retry decision."""

import re

from trainyard.distributed.kubernetes.api_client import WORKFLOW

_ANY_OBJECT_SCHEMA = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
#: The Workflow CRD, and the permissions that KFP's manifests grant to a run.
KFP_MANIFESTS = [
    {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "workflows.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "scope": "Namespaced",
            "names": {"kind": "Workflow", "plural": "workflows"},
            "versions": [
                {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": _ANY_OBJECT_SCHEMA}}
            ],
        },
    },
    {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "Role",
        "metadata": {"name": "pipeline-runner"},
        "rules": [
            {"apiGroups": ["argoproj.io"], "resources": ["workflows"], "verbs": ["get", "patch"]},
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["create"]},
        ],
    },
    {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "pipeline-runner"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "pipeline-runner"},
        "subjects": [{"kind": "ServiceAccount", "name": "pipeline-runner"}],
    },
]


def build_workflow(name, task_names):
    templates = [
        {"name": "root", "dag": {"tasks": [{"name": f"{task}-driver"} for task in task_names]}},
        {"name": "retry-system-container-impl", "retryStrategy": {"limit": "{{inputs.parameters.retry-max-count}}"}},
    ]
    metadata = {"name": name, "labels": {"pipeline/runid": name}}
    return {
        "apiVersion": WORKFLOW.api_version,
        "kind": "Workflow",
        "metadata": metadata,
        "spec": {"templates": templates},
    }


def should_retry(strategy, pod_result):
    """Return whether Argo retries the pod. The default policy in KFP 2.17's manifests retries only a deleted pod."""
    policy = strategy.get("retryPolicy", "OnError")
    if policy not in ("Always", "OnError" if pod_result.deleted else "OnFailure"):
        return False
    if "expression" not in strategy:
        return True
    return (
        re.fullmatch(r'!\(lastRetry\.message contains "(.*)"\)', strategy["expression"])[1]
        not in pod_result.termination_message
    )
