"""The subgraphs that the built-in pipelines share, and the cluster configuration of their tasks."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kfp import dsl, kubernetes

from components import get_parameter_type
from components.attack.component import attack
from components.baseline.component import baseline
from components.evaluate.component import evaluate
from components.export.component import export
from components.gate.component import gate
from components.preflight.component import preflight
from components.prepare.component import prepare
from components.report.component import report
from components.train.component import train
from trainyard.distributed.kubernetes.names import LAUNCHER_ROLE, ROLE_LABEL
from trainyard.kubeflow.task_config import TaskConfig
from trainyard.schemas.settings.pipeline import (
    DEFAULT_CPU_REQUEST,
    DEFAULT_MEMORY_REQUEST,
    PipelineParameters,
    get_parameter_routing,
    list_section_parameters,
)
from trainyard.steps.registry import STEPS

MAX_RETRIES = 3
_REQUIRED_PARAMETERS = ("image", "model")
# kfp.local evaluates a condition only on inputs with these names, and only on a task output named `Output`.
_REPORT_STATUS_INPUT = "pipelinechannel--report-Output"
_PUBLISH_TO_INPUT = "pipelinechannel--publish_to"


class PipelineBuilder:
    """Adds tasks to the pipeline that is being defined. The constructor adds preflight and prepare.

    Each expensive task receives its `TaskConfig` from preflight, so its cache key covers exactly its settings. Export
    and report read the pipeline parameters directly, which keeps preflight's edges out of the lower half of the graph.
    """

    def __init__(self, parameters: dict[str, Any]) -> None:
        #: The pipeline's parameter channels by name.
        self.parameters = parameters
        values = PipelineParameters().model_dump() | {"recipe": "", "recipes": []} | parameters
        del values["image"]
        self.preflight_outputs = self.add_task(preflight, **values).outputs
        prepare_task = self.add_task(
            prepare,
            dataset=parameters["dataset"],
            source=parameters["source"],
            task_config=self.preflight_outputs["prepare"],
        )
        self._set_resources(prepare_task, "prepare")
        self.data = prepare_task.outputs["data"]
        self._data_location = prepare_task.outputs["location"]

    def add_task(self, component: Any, **inputs: Any) -> dsl.PipelineTask:
        """Add a task with the user's container image, retries and the default resource requests."""
        task = component(**inputs).set_container_image(self.parameters["image"])
        # By default, retries stop one hour after the first attempt started, so a long task would never be retried.
        task.set_retry(MAX_RETRIES, backoff_duration="1s", backoff_max_duration="2592000s")
        task.set_cpu_request(DEFAULT_CPU_REQUEST).set_memory_request(DEFAULT_MEMORY_REQUEST)
        if not STEPS[component.name].is_cacheable:
            task.set_caching_options(False)
        return task

    def add_inference_task(self, component: Any, resources_of: str = "", **inputs: Any) -> dsl.PipelineTask:
        """Add a task that runs a model. Its resource requests are those of the step `resources_of`, if set."""
        step_name = resources_of or component.name
        requests = {name: self.preflight_outputs[f"{step_name}_{name}"] for name in ("cpu", "memory", "gpus")}
        task = self.add_task(component, **inputs, **requests, task_config=self.preflight_outputs[component.name])
        self._set_resources(task, step_name)
        task.set_accelerator_type("nvidia.com/gpu").set_accelerator_limit(requests["gpus"])
        kubernetes.add_node_selector_json(task, self.preflight_outputs["node_selector"])
        kubernetes.add_toleration_json(task, self.preflight_outputs["tolerations"])
        return task

    def add_training(self, recipe: Any, component: Any = train) -> Any:
        """Add a train or tune task, and return its `run` artifact."""
        task_config = self.preflight_outputs["train"]
        task = self.add_task(component, data_location=self._data_location, recipe=recipe, task_config=task_config)
        kubernetes.add_pod_label(task, ROLE_LABEL, LAUNCHER_ROLE)
        return task.outputs["run"]

    def add_evaluation(self, **run_or_model: Any) -> Any:
        return self.add_inference_task(evaluate, data=self.data, **run_or_model).outputs["evaluation"]

    def add_attack(self, evaluation: Any) -> Any:
        return self.add_inference_task(attack, data=self.data, model=evaluation).outputs["attack"]

    def add_audit(self, evaluation: Any) -> None:
        """Add attack, export and baseline in parallel, followed by the report and the gate, which also publishes."""
        publish_to = self.parameters["publish_to"]
        attack_output = self.add_attack(evaluation)
        export_output = self.add_task(export, model=evaluation, **self._get_section_inputs("export")).outputs["export"]
        # The baseline task needs only the data, so it runs concurrently with training.
        baseline_task = self.add_inference_task(baseline, data_location=self._data_location, production=publish_to)
        report_task = self.add_task(
            report,
            evaluation=evaluation,
            attack=attack_output,
            export=export_output,
            baseline=baseline_task.outputs["baseline"],
            publish_to=publish_to,
            gate_task=gate.name,
            **self._get_section_inputs("report"),
        )
        self.add_task(gate, report=report_task.outputs["report"], export=export_output, publish_to=publish_to)

    def _get_section_inputs(self, section: str) -> dict[str, Any]:
        """Return the inputs of a task that reads its `section` of the pipeline parameters without preflight."""
        names = [name for name in (*list_section_parameters(section), "overrides") if name in self.parameters]
        task_config = TaskConfig(override_section=section).model_dump_json(exclude_defaults=True)
        return {name: self.parameters[name] for name in names} | {"task_config": task_config}

    def _set_resources(self, task: dsl.PipelineTask, step_name: str) -> None:
        """Use preflight's requests. They are strings, because the KFP driver resolves a number to an empty string."""
        task.set_cpu_request(self.preflight_outputs[f"{step_name}_cpu"])
        task.set_memory_request(self.preflight_outputs[f"{step_name}_memory"])


def define_pipeline(name: str) -> Callable[[Callable[[PipelineBuilder], None]], Any]:
    """Return a decorator that builds a KFP pipeline from a function that adds tasks to a `PipelineBuilder`.

    The pipeline has the fields of `PipelineParameters` whose `Routing` includes `name`.
    """

    def decorate(add_tasks: Callable[[PipelineBuilder], None]) -> Any:
        signature = _build_signature(name)

        def build_graph(*channels: Any) -> None:
            add_tasks(PipelineBuilder(signature.bind(*channels).arguments))

        fields = PipelineParameters.model_fields
        argument_lines = [f"    {parameter}: {fields[parameter].description}" for parameter in signature.parameters]
        build_graph.__name__ = add_tasks.__name__
        build_graph.__doc__ = "\n".join([inspect.getdoc(add_tasks) or "", "", "Args:", *argument_lines])
        build_graph.__signature__ = signature  # type: ignore[attr-defined]
        # KFP calls `inspect.stack()` for every resource setting, which scans all loaded modules once per frame of the
        # import machinery. The stack of a new thread has no such frames, which saves several seconds per pipeline.
        with ThreadPoolExecutor(max_workers=1) as executor:
            pipeline = executor.submit(dsl.pipeline, build_graph).result()
        tasks = pipeline.pipeline_spec.root.dag.tasks
        if gate.name in tasks:
            _set_gate_condition(tasks[gate.name])
        _remove_transitive_dependencies(tasks)
        return pipeline

    return decorate


def _build_signature(pipeline_name: str) -> inspect.Signature:
    empty = inspect.Parameter.empty
    parameters = []
    for name, field in PipelineParameters.model_fields.items():
        if pipeline_name in get_parameter_routing(name).pipelines:
            annotation = get_parameter_type(field.default)
            default = empty if name in _REQUIRED_PARAMETERS else annotation(field.default)
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.default is not empty))


def _set_gate_condition(task: Any) -> None:
    """Run the gate task only if the model failed or `publish_to` is set.

    `dsl.If` cannot express a disjunction, and its subgraph would cost another pod and hide the task in the UI.
    """
    report_status = task.inputs.parameters[_REPORT_STATUS_INPUT].task_output_parameter
    report_status.producer_task = report.name
    report_status.output_parameter_key = "Output"
    task.inputs.parameters[_PUBLISH_TO_INPUT].component_input_parameter = "publish_to"
    task.trigger_policy.condition = (
        f"inputs.parameter_values['{_REPORT_STATUS_INPUT}'] != 'passed' "
        f"|| inputs.parameter_values['{_PUBLISH_TO_INPUT}'] != ''"
    )


def _remove_transitive_dependencies(tasks: Any) -> None:
    """Remove each dependency that other dependencies imply, because the UI would draw an edge for it."""

    def find_ancestors(name: str) -> set[str]:
        return {ancestor for parent in tasks[name].dependent_tasks for ancestor in {parent, *find_ancestors(parent)}}

    for task in tasks.values():
        implied = {ancestor for parent in task.dependent_tasks for ancestor in find_ancestors(parent)}
        task.dependent_tasks[:] = [parent for parent in task.dependent_tasks if parent not in implied]
