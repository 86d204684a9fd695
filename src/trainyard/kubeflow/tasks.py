"""Executes a step as a KFP task. Step-specific behavior belongs in the task hooks of `Step`, not in this module."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kfp.dsl import HTML, Artifact, ClassificationMetrics, Metrics

from trainyard.kubeflow.task_cache import CACHE_DIRECTORY_NAME, CacheManifest, write_cache_manifest
from trainyard.kubeflow.task_config import METADATA_KEY, TaskConfig
from trainyard.kubeflow.task_reporting import RESULT_PREFIX, TaskResult, report_task_errors, write_task_result
from trainyard.models.checkpoints.layout import RUN_LINK_FILE, RunLink
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.release import REPORT_FILE
from trainyard.steps.base import Step, TaskContext
from trainyard.steps.registry import STEPS
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE

if TYPE_CHECKING:
    from trainyard.kubeflow.task_pod import TaskPod

log = logging.getLogger(__name__)

#: The UI's confusion matrix is unreadable with more classes. The HTML report always contains the full matrix.
MAX_CONFUSION_MATRIX_CLASSES = 100
#: The metadata key that marks the empty output artifact of a skipped task.
_SKIPPED_KEY = "skipped"


def run_task(step_name: str, component_arguments: Mapping[str, Any], **derived_arguments: Any) -> Any:
    """Execute a step and return its result, or None if the task is skipped. Exit the process on any error.

    Args:
        step_name: A key of `STEPS`.
        component_arguments: The component's `locals()`. An argument that is named after a field of the step sets
            that field, unless it is empty, zero or the field's default. `task_config`, `overrides` and `store`
            complete the `TaskConfig`. A component without `store` uses only the files that KFP downloads for it.
        derived_arguments: Fields that the component renames or computes, such as the output artifact `out`.
    """
    step_class = STEPS[step_name]
    arguments = {**component_arguments, **derived_arguments}
    field_values = _select_field_values(step_class, arguments)
    artifacts = {name: value for name, value in field_values.items() if _list_artifacts(value)}
    all_artifacts = [artifact for value in artifacts.values() for artifact in _list_artifacts(value)]
    output = artifacts.get("out")
    # The rerun command is built from `settings`, so this dictionary is updated in place and refers to artifacts by URI.
    settings = field_values | _get_locations(artifacts, "uri")
    with report_task_errors(step_name, settings):
        config_input = arguments.get("task_config", "")
        config = TaskConfig.parse_input(config_input, _find_inherited_config(all_artifacts))
        if config.is_skipped:
            log.info("skipped: the pipeline parameters disable this step")
            artifacts["out"].metadata[_SKIPPED_KEY] = "yes"
            return None
        config = config.merge_inputs(
            step_class, settings, overrides=arguments.get("overrides", ""), store=arguments.get("store", "")
        )
        settings |= config.settings

        pod = _connect_to_cluster(all_artifacts[0].uri, config, has_store_input="store" in arguments)
        context = _build_task_context(config, output, pod)
        settings |= step_class.apply_task_context(settings, context)
        local_paths = {} if pod and step_class.accesses_store_directly else _get_locations(artifacts, "path")
        step = step_class.parse(settings | local_paths)
        result = step.execute()
        step_class.finalize_task(result, context)

        result_uri = settings.get("out") or step_class.parse(settings).output_uri
        summary = step_class.format_result(result, result_uri)
        for line in summary:
            log.info("%s%s", RESULT_PREFIX, line)
        if output:
            _finalize_output(output, result_uri, config)
            if step_class.is_cacheable and config.manifest_directory:
                write_cache_manifest(config.manifest_directory, _build_cache_manifest(output, result_uri, config_input))
        write_task_result(TaskResult(step=step_name, output=result_uri, summary=summary))
    return result


def select_task_device(gpus: str) -> str:
    """Return the `device` setting for a pod with `gpus` GPUs. With a GPU, the step must not fall back to the CPU."""
    return "" if gpus == "0" else "cuda"


def skip_downstream_task(task_name: str, output: Artifact) -> None:
    """Disable `task_name` in the Argo Workflow, if `output` shows that the run is on a cluster.

    This only saves the time of starting a driver pod. The task's trigger condition would also skip it.
    """
    if task_name and "://" in output.uri:
        from trainyard.kubeflow.task_pod import TaskPod

        TaskPod().skip_task(task_name)


def log_metrics(artifact: Metrics, **values: float | None) -> None:
    """Show `values` in the Kubeflow UI. None and non-finite values are omitted, because KFP rejects them."""
    for name, value in values.items():
        if value is not None and math.isfinite(value):
            artifact.log_metric(name, value)


def log_confusion_matrix(artifact: ClassificationMetrics, result: EvaluateResult) -> None:
    if len(result.classes) <= MAX_CONFUSION_MATRIX_CLASSES:
        artifact.log_confusion_matrix(result.classes, result.confusion)


def write_html_artifact(output: Artifact, page: HTML) -> None:
    """Copy the HTML report from `output`, or from the run directory that `output` links to, into `page`."""
    directory = parse_storage_path(output.path)
    if not (directory / RESULT_FILE).exists():
        link_path = directory / RUN_LINK_FILE
        directory = parse_storage_path(RunLink.parse_document(link_path.read(), link_path).location)
    Path(page.path).write_bytes((directory / REPORT_FILE).read())


def _select_field_values(step_class: type[Step[Any]], arguments: Mapping[str, Any]) -> dict[str, Any]:
    fields = step_class.model_fields
    return {name: value for name, value in arguments.items() if name in fields and _is_set(value, fields[name].default)}


def _is_set(value: Any, default: object) -> bool:
    if isinstance(value, Artifact):
        return _SKIPPED_KEY not in value.metadata
    return bool(value) and value != default


def _list_artifacts(value: Any) -> list[Artifact]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Artifact)]


def _get_locations(artifacts: Mapping[str, Any], attribute: Literal["uri", "path"]) -> dict[str, Any]:
    return {
        name: [getattr(item, attribute) for item in value] if isinstance(value, list) else getattr(value, attribute)
        for name, value in artifacts.items()
    }


def _find_inherited_config(artifacts: list[Artifact]) -> str:
    return next((artifact.metadata[METADATA_KEY] for artifact in artifacts if METADATA_KEY in artifact.metadata), "")


def _connect_to_cluster(artifact_uri: str, config: TaskConfig, *, has_store_input: bool) -> "TaskPod | None":
    """Set up logging, tracking and object store access in the task's pod. Return None in a local run."""
    if "://" not in artifact_uri:
        return None
    from trainyard.kubeflow.task_pod import TaskPod

    # A pod shares its node. Busy-waiting OpenMP threads would waste its CPU time and that of the other pods.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    needs_store = has_store_input or bool(config.manifest_directory)
    if needs_store:
        parse_storage_path(artifact_uri)  # Rejects an object store that is not S3-compatible.
    pod = TaskPod()
    pod.start_log_forwarding()
    pod.configure_mlflow()
    pod.verify_installation(config)
    if needs_store:
        pod.connect_object_store(artifact_uri, config.store)
    return pod


def _build_task_context(config: TaskConfig, output: Artifact | None, pod: "TaskPod | None") -> TaskContext:
    if not (output and config.fingerprint):
        cache_directory = None
    elif pod:
        cache_directory = pod.get_cache_directory(output.uri)
    else:  # kfp.local writes each output to ROOT/RUN/TASK/NAME.
        cache_directory = parse_storage_path(Path(output.uri).parents[2] / CACHE_DIRECTORY_NAME)
    return TaskContext(
        output_uri=output.uri if output else "",
        store=config.store,
        networks=config.networks,
        cache_directory=cache_directory,
        pod=pod.info if pod else None,
    )


def _finalize_output(output: Artifact, result_uri: str, config: TaskConfig) -> None:
    """Attach the inheritable configuration to `output`.

    If the step wrote to a different `result_uri`, as training does on a cluster, `output` receives a link to it.
    """
    if result_uri != output.uri:
        (parse_storage_path(output.path) / RUN_LINK_FILE).write(RunLink(location=result_uri).model_dump_json().encode())
    output.metadata[METADATA_KEY] = config.serialize_for_downstream_tasks()


def _build_cache_manifest(output: Artifact, result_uri: str, config_input: str) -> CacheManifest:
    directories = {result_uri: result_uri, output.uri: output.path}
    files = {uri: list(parse_storage_path(directory).list_files()) for uri, directory in directories.items()}
    return CacheManifest(task_config=config_input, output_uri=result_uri, files=files)
