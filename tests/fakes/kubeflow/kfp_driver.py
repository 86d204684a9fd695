"""A fake of KFP's driver and Argo, which runs a compiled pipeline's tasks as pods, sequentially and without a cache."""

import base64
import graphlib
import json
import re

import yaml

from tests.fakes.kubeflow.kfp_workflow import build_workflow, should_retry
from tests.fakes.kubeflow.pod_runner import build_pod_manifest, run_pod
from trainyard.distributed.kubernetes.api_client import WORKFLOW
from trainyard.distributed.kubernetes.object_store import ObjectStoreConfig, SecretReference

PIPELINE_ROOT = "minio://trainyard/v2/artifacts"


class PipelineRun:
    def __init__(self, cluster, pipeline_path, run_id, **parameters):
        self._cluster = cluster
        self._run_id = run_id
        self._spec, platform_spec = yaml.safe_load_all(pipeline_path.read_text())
        self._kubernetes_configs = platform_spec["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        definitions = self._spec["root"]["inputDefinitions"]["parameters"]
        self._parameters = {name: spec.get("defaultValue") for name, spec in definitions.items()} | parameters
        #: The executor output and the latest log of each task, by task name.
        self.outputs, self.logs = {}, {}
        #: Called before each retry. A test can replace it to delay the retry.
        self.before_retry = lambda: None

    def get_artifact_uri(self, task_name, output_name):
        return f"{PIPELINE_ROOT}/{self._spec['pipelineInfo']['name']}/{self._run_id}/{task_name}/salt/{output_name}"

    def get_pod_name(self, task_name, retry_index=0):
        return f"{self._run_id}-{task_name}-{retry_index}"

    def run_tasks(self):
        tasks = self._spec["root"]["dag"]["tasks"]
        self._cluster.create_object(WORKFLOW, build_workflow(self._run_id, tasks))
        dependencies = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        for name in graphlib.TopologicalSorter(dependencies).static_order():
            if self._is_triggered(name, tasks[name]):
                self._run_task(name, tasks[name])

    def _fetch_workflow_templates(self):
        return self._cluster.get_object(WORKFLOW, self._run_id)["spec"]["templates"]

    def _is_triggered(self, name, task):
        if {"name": f"{name}-driver", "when": "false"} in self._fetch_workflow_templates()[0]["dag"]["tasks"]:
            return False
        condition = task.get("triggerPolicy", {}).get("condition", "")
        clauses = re.findall(r"inputs\.parameter_values\['(.*?)'\] != '(.*?)'", condition)
        sources = task["inputs"]["parameters"]
        return not condition or any(self._resolve_parameter(sources[key]) != text for key, text in clauses)

    def _run_task(self, name, task):
        max_retries = task.get("retryPolicy", {}).get("maxRetryCount", 0)
        for retry_index in range(1 + max_retries):
            result = run_pod(self._cluster, self._build_pod(name, task, retry_index))
            self.logs[name] = result.log
            if result.succeeded:
                executor_output = result.log.rpartition("EXECUTOR_OUTPUT")[2]
                self.outputs[name] = json.loads(executor_output, parse_constant=_reject_non_finite_constant)
                return
            if not should_retry(self._fetch_workflow_templates()[1]["retryStrategy"], result):
                break
            self.before_retry()
        raise AssertionError(f"{name} failed at attempt {retry_index + 1}:\n{result.log}")

    def _resolve_parameter(self, source):
        if "componentInputParameter" in source:
            value = self._parameters[source["componentInputParameter"]]
            return float(value) if type(value) is int else value
        if output := source.get("taskOutputParameter"):
            return self.outputs[output["producerTask"]]["parameterValues"][output["outputParameterKey"]]
        return source["runtimeValue"]["constant"]

    def _build_executor_input(self, name, task, component):
        input_artifacts = {}
        for key, source in task["inputs"].get("artifacts", {}).items():
            output = source["taskOutputArtifact"]
            (artifact,) = self.outputs[output["producerTask"]]["artifacts"][output["outputArtifactKey"]]["artifacts"]
            # The real driver sends no schemaTitle, so the SDK's executor must use the function's annotation.
            input_artifacts[key] = {"artifacts": [artifact | {"type": {"instanceSchema": ""}}]}
        parameter_values = {key: self._resolve_parameter(spec) for key, spec in task["inputs"]["parameters"].items()}
        definitions = component.get("outputDefinitions", {})
        output_artifacts = {
            key: {"artifacts": [{"name": key, "uri": self.get_artifact_uri(name, key), "type": spec["artifactType"]}]}
            for key, spec in definitions.get("artifacts", {}).items()
        }
        return {
            "inputs": {"parameterValues": parameter_values, "artifacts": input_artifacts},
            "outputs": {
                "artifacts": output_artifacts,
                "parameters": {
                    key: {"outputFile": f"/tmp/kfp/outputs/{key}"} for key in definitions.get("parameters", {})
                },
                "outputFile": "/tmp/kfp_outputs/output_metadata.json",
            },
        }

    def _build_pod(self, name, task, retry_index):
        component = self._spec["components"][task["componentRef"]["name"]]
        container = self._spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        kubernetes_config = self._kubernetes_configs.get(component["executorLabel"], {})
        executor_input = self._build_executor_input(name, task, component)

        def resolve_placeholder(text):
            """As in the real driver, a value that is not a string resolves to the empty string."""
            if not text.startswith("{{"):
                return text
            key = re.fullmatch(r"\{\{\$.inputs.parameters\['(.*)'\]\}\}", text)[1]
            value = executor_input["inputs"]["parameterValues"][key]
            return value if isinstance(value, str) else ""

        command = [
            part.replace("{{$}}", json.dumps(executor_input)) for part in container["command"] + container["args"]
        ]
        payload = base64.b64encode(json.dumps({"command": command, "executor_input": executor_input}).encode()).decode()
        store = ObjectStoreConfig("http://seaweedfs.kubeflow:8333", None, SecretReference("mlpipeline-minio-artifact"))
        environment = [entry | {"name": f"LAUNCHER_{entry['name']}"} for entry in store.build_env_entries()]
        resources = container.get("resources", {})
        requests = {
            resource.lower(): resolve_placeholder(resources.get(f"resource{resource}Request", ""))
            for resource in ("Cpu", "Memory")
        }
        limits = {}
        if accelerator := resources.get("accelerator"):
            limits[accelerator["resourceType"]] = resolve_placeholder(accelerator["resourceCount"])
        node_selector = kubernetes_config.get("nodeSelector")
        labels = {"pipeline/runid": self._run_id, "workflows.argoproj.io/workflow": self._run_id}
        pod_name = self.get_pod_name(name, retry_index)
        return build_pod_manifest(
            pod_name,
            labels | kubernetes_config.get("podMetadata", {}).get("labels", {}),
            {
                "image": resolve_placeholder(container["image"]),
                "command": ["python3", "-m", "kfp_launcher", payload],
                "env": [*environment, {"name": "KFP_POD_NAME", "value": pod_name}],
                "resources": {"requests": requests, "limits": limits},
            },
            serviceAccountName="pipeline-runner",
            nodeSelector=self._resolve_parameter(node_selector["nodeSelectorJson"]) if node_selector else {},
            tolerations=[
                toleration
                for entry in kubernetes_config.get("tolerations", [])
                for toleration in self._resolve_parameter(entry["tolerationJson"])
            ],
        )


def _reject_non_finite_constant(constant):
    raise AssertionError(f"KFP rejects {constant} in an executor's output")
