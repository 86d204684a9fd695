"""Reads and patches the Argo Workflow of the KFP run that the current pod belongs to."""

import json
import logging
from contextlib import suppress
from typing import Self

from trainyard.distributed.kubernetes.api_client import WORKFLOW, KubernetesApiError, KubernetesClient, KubernetesObject
from trainyard.runtime.process import ARGO_RETRY_STRATEGY

log = logging.getLogger(__name__)

RUN_ID_LABEL = "pipeline/runid"
_WORKFLOW_LABEL = "workflows.argoproj.io/workflow"


def is_workflow_terminated(workflow: KubernetesObject) -> bool:
    """Return whether KFP's Terminate action, which sets `activeDeadlineSeconds` to 0, has stopped `workflow`."""
    return workflow.get("spec", {}).get("activeDeadlineSeconds") == 0


class ArgoWorkflow:
    def __init__(self, cluster: KubernetesClient, manifest: KubernetesObject) -> None:
        self._cluster = cluster
        self._manifest = manifest

    @classmethod
    def from_pod(cls, cluster: KubernetesClient, pod: KubernetesObject | None) -> Self | None:
        """Return the workflow of `pod`, or None if `pod` is not part of a KFP run or the workflow is unreadable."""
        labels = pod["metadata"].get("labels", {}) if pod else {}
        if RUN_ID_LABEL not in labels or _WORKFLOW_LABEL not in labels:
            return None
        try:
            manifest = cluster.get_object(WORKFLOW, labels[_WORKFLOW_LABEL])
        except KubernetesApiError as error:
            if error.status != 403:
                raise
            log.warning("the service account may not read workflows, so only some kinds of step failure are retried")
            return None
        return cls(cluster, manifest) if manifest else None

    @property
    def pipeline_root(self) -> str:
        """The pipeline root that the run was submitted with, or an empty string.

        Its query string may name the store's endpoint, and KFP strips that from the URIs of artifacts.
        """
        for task in self._tasks:
            for parameter in task.get("arguments", {}).get("parameters", []):
                if parameter["name"] == "runtime-config":
                    return json.loads(parameter["value"]).get("gcsOutputDirectory", "")
        return ""

    def is_terminated(self) -> bool:
        """Query the cluster for whether the workflow has been terminated or deleted."""
        current_manifest = self._cluster.get_object(WORKFLOW, self._manifest["metadata"]["name"])
        return not current_manifest or is_workflow_terminated(current_manifest)

    def set_retry_policy(self) -> None:
        """Set the retry policy of each task that has retries, which a compiled pipeline cannot express.

        By default, KFP 2.17 retries only a deleted pod, and earlier versions retry only a failed pod.
        """
        strategies = [template["retryStrategy"] for template in self._templates if "retryStrategy" in template]
        strategies_without_policy = [strategy for strategy in strategies if "retryPolicy" not in strategy]
        for strategy in strategies_without_policy:
            strategy.update(ARGO_RETRY_STRATEGY)
        if strategies_without_policy:
            self._apply_patch({"spec": {"templates": self._templates}})

    def skip_task(self, name: str) -> None:
        """Skip the task `name`, whose condition is known to be false.

        KFP would otherwise start a driver pod to evaluate the condition, and Argo would wait for that pod.
        """
        drivers = [task for task in self._tasks if task["name"] == f"{name}-driver"]
        root_template = next(template for template in self._templates if template["name"] == "root")
        # A pipeline nested in a user's graph may run several times from one template, with different conditions.
        if len(drivers) == 1 and drivers[0] in root_template["dag"]["tasks"]:
            drivers[0]["when"] = "false"
            self._apply_patch({"spec": {"templates": self._templates}})

    def set_annotation(self, key: str, value: str) -> None:
        self._apply_patch({"metadata": {"annotations": {key: value}}})

    @property
    def _templates(self) -> list[KubernetesObject]:
        return self._manifest["spec"]["templates"]

    @property
    def _tasks(self) -> list[KubernetesObject]:
        return [task for template in self._templates for task in template.get("dag", {}).get("tasks", [])]

    def _apply_patch(self, patch: KubernetesObject) -> None:
        # Without the permission to patch, the run continues with KFP's defaults. `doctor` reports the permission.
        with suppress(KubernetesApiError):
            self._cluster.patch_object(WORKFLOW, self._manifest["metadata"]["name"], patch)
