"""Executes the preflight step as a KFP task, and builds the `TaskConfig` of the downstream tasks from its result."""

import textwrap
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import yaml
from kfp.dsl import Markdown

from trainyard.kubeflow.task_cache import find_cache_manifest, resolve_manifest_directory
from trainyard.kubeflow.task_config import TaskConfig
from trainyard.kubeflow.task_reporting import report_task_errors
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.settings.training import StoreSettings
from trainyard.steps.base import Step
from trainyard.steps.fingerprints import fingerprint_installation
from trainyard.steps.pipeline_planning import ValidatedParameters
from trainyard.steps.preflight import Preflight
from trainyard.steps.registry import STEPS
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.path import StoragePath
from trainyard.storage.redaction import redact_settings

#: The steps that receive a `TaskConfig` from preflight. Each cacheable step depends on the cacheable steps before it.
CONFIGURED_STEPS = ("prepare", "train", "evaluate", "attack", "baseline", "compare")


def run_preflight_task(summary: Markdown, parameters: dict[str, Any]) -> dict[str, Any]:
    """Validate the pipeline's `parameters`, write `summary`, and return the component's output parameters by name.

    An empty list in `parameters["recipes"]` denotes a pipeline that is not a comparison.
    """
    defaults: dict[str, Any] = Preflight().model_dump() | {"recipes": []}
    settings = {name: value for name, value in parameters.items() if value != defaults[name]}
    with report_task_errors("preflight", settings):
        pod = cache_directory = None
        if "://" in summary.uri:
            from trainyard.kubeflow.task_pod import TaskPod

            parse_storage_path(summary.uri)  # Rejects an object store that is not S3-compatible.
            pod = TaskPod()
            pod.start_log_forwarding()
        with pod.verify_image_is_current() if pod else nullcontext():
            step = Preflight.parse(settings)
            launch = ValidatedParameters.from_parameters(step, on_cluster=pod is not None).sections["launch"]
            store = launch.model_dump(include=set(StoreSettings.model_fields), exclude_none=True)
            if pod:
                if step.is_comparison:
                    pod.verify_loop_support()
                pod.connect_object_store(summary.uri, store)
                cache_directory = pod.get_cache_directory(summary.uri)
            plan = step.compute_result()

        configs = _build_task_configs(plan, store, pod.image_digest if pod else "", cache_directory)
        _write_summary(summary, plan)
    placement = {"node_selector": plan.node_selector, "tolerations": plan.tolerations}
    return {name: config.model_dump_json() for name, config in configs.items()} | plan.requests | placement


def _build_task_configs(
    plan: PreflightResult, store: dict[str, str], image_digest: str, cache_directory: StoragePath | None
) -> dict[str, TaskConfig]:
    """Build one `TaskConfig` per step in `CONFIGURED_STEPS`.

    The fingerprint of a cacheable step includes the fingerprint and the manifest directory of its predecessor, so a
    task reruns whenever an upstream task does.
    """
    installation_with_networks = fingerprint_installation(plan.networks)
    configs = {}
    upstream_key = [image_digest]
    for name in CONFIGURED_STEPS:
        step_class = STEPS[name]
        networks = plan.networks if step_class.depends_on_networks else []
        config = TaskConfig(
            settings=plan.steps.get(name, {}),
            is_skipped=name not in plan.steps,
            store=store,
            networks=networks,
            installation_fingerprint=(
                installation_with_networks if networks == plan.networks else fingerprint_installation()
            ),
        )
        if step_class.is_cacheable:
            key_fields = config.model_dump(exclude={"settings": set(step_class.cache_exempt_settings)})
            key = [upstream_key, step_class.get_content_fingerprint(plan), key_fields]
            fingerprint = compute_json_digest(key)[:32]
            directory = str(resolve_manifest_directory(cache_directory, fingerprint)) if cache_directory else ""
            config = config.model_copy(update={"fingerprint": fingerprint, "manifest_directory": directory})
            upstream_key = [fingerprint, directory]
            if directory and step_class.cache_exempt_settings:
                config = _restore_cached_config(step_class, config)
        configs[name] = config
    return configs


def _restore_cached_config(step_class: type[Step[Any]], config: TaskConfig) -> TaskConfig:
    """Return the config of an earlier task that differs only in `cache_exempt_settings`, or else `config`.

    KFP then reuses that task's output, so the step does not see this run's values, and they are checked here instead.
    """
    if not (manifest := find_cache_manifest(parse_storage_path(config.manifest_directory))):
        return config
    step_class.validate_cached_output(parse_storage_path(manifest.output_uri), config.settings)
    return TaskConfig.model_validate_json(manifest.task_config)


def _write_summary(summary: Markdown, plan: PreflightResult) -> None:
    steps = {name: settings for name, settings in redact_settings(plan.steps).items() if settings}
    text = yaml.safe_dump(steps, sort_keys=False)
    Path(summary.path).write_text(f"Each step's settings:\n\n{textwrap.indent(text, '    ')}", encoding="utf-8")
