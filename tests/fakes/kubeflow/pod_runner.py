"""Runs one task as a pod that meets the `restricted` Pod Security Standard."""

import time
from dataclasses import dataclass

from tests.fixtures.commands import wait_for_condition
from trainyard.distributed.kubernetes.api_client import POD
from trainyard.distributed.kubernetes.pods import get_terminated_state


@dataclass
class PodResult:
    succeeded: bool
    deleted: bool
    termination_message: str
    log: str


def build_pod_manifest(name, labels, container, **spec):
    security_context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec |= {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container | {"name": "main", "securityContext": security_context}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}


def run_pod(cluster, manifest):
    """Create the pod, wait until it terminates or is deleted, and return a `PodResult`."""
    requests = manifest["spec"]["containers"][0]["resources"]["requests"]
    assert requests["cpu"] and requests["memory"], "the kubelet evicts a pod without requests first"
    name = cluster.create_object(POD, manifest)["metadata"]["name"]

    def get_terminal_phase():
        time.sleep(0.2)
        phase = pod["status"]["phase"] if (pod := cluster.get_object(POD, name)) else "Failed"
        return phase in ("Succeeded", "Failed") and phase

    succeeded = wait_for_condition(get_terminal_phase, 900) == "Succeeded"
    pod = cluster.get_object(POD, name)
    deleted = not pod or "deletionTimestamp" in pod["metadata"]
    message = "" if deleted else get_terminated_state(pod).get("message", "")
    return PodResult(succeeded, deleted, message, "\n".join(cluster.stream_log_lines(name, "main")))
