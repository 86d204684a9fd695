"""How a task's inputs are combined into one `TaskConfig`, and how the steps' hooks complete its settings."""

import ast
import dataclasses
import json

import pytest

from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.errors import InputError
from trainyard.kubeflow.task_config import TaskConfig
from trainyard.schemas.settings.pipeline import OVERRIDE_SECTIONS, list_section_parameters
from trainyard.steps.base import PodInfo, TaskContext
from trainyard.steps.registry import STEPS
from trainyard.storage import parse_storage_path

CLUSTER_CONTEXT = TaskContext(
    output_uri="s3://bucket/run-1/task/output",
    store={"store_secret": "credentials"},
    networks=["package.module:build"],
    cache_directory=parse_storage_path("/cache"),
    pod=PodInfo(container_image="me/ty:1", namespace="research", run_id="run-1"),
)
LOCAL_CONTEXT = TaskContext(output_uri="/runs/task/output", store={}, networks=[], cache_directory=None, pod=None)


def test_overrides_take_precedence_over_task_config_and_task_config_over_inputs():
    config = TaskConfig(settings={"limit": 2, "seed": 2}, store={"store_region": "a", "store_secret": "a"})
    inputs = {"norm": "l2", "limit": 1, "seed": 1}
    merged = config.merge_inputs(STEPS["attack"], inputs, overrides="seed=3", store="store_secret=b")
    assert merged.settings == {"norm": "l2", "limit": 2, "seed": "3"}
    assert merged.store == {"store_region": "a", "store_secret": "b"}


def test_override_section_selects_one_section_of_pipeline_overrides():
    overrides = "epochs=3 attack.limit=5 export.tensors=weight"
    merged = TaskConfig(override_section="export").merge_inputs(STEPS["export"], {}, overrides=overrides, store="")
    assert merged.settings == {"tensors": "weight"}


def test_downstream_task_inherits_only_fields_that_are_not_step_specific():
    upstream = TaskConfig(settings={"tensors": "weight"}, override_section="export", store={"store_secret": "a"})
    inherited = upstream.serialize_for_downstream_tasks()
    assert TaskConfig.parse_input("", inherited) == TaskConfig(store=upstream.store)
    expected = TaskConfig(override_section="report", store=upstream.store)
    assert TaskConfig.parse_input(json.dumps({"override_section": "report"}), inherited) == expected
    assert TaskConfig.parse_input(TaskConfig().model_dump_json(), inherited) == TaskConfig()


@pytest.mark.parametrize("text", ["not JSON", '{"settings": 1}'])
def test_invalid_task_config_is_input_error(text):
    with pytest.raises(InputError, match="task_config is invalid"):
        TaskConfig.parse_input(text, "")


@pytest.mark.parametrize(
    ("step_name", "expected"),
    [
        ("evaluate", {}),
        ("attack", {"progress": "s3://bucket/run-1/task/files"}),
        ("baseline", {"progress": "s3://bucket/run-1/task/files"}),
        ("export", {"network": "package.module:build"}),
        ("report", {"run_name": "run-1"}),
    ],
)
def test_task_context_provides_defaults_that_explicit_settings_override(step_name, expected):
    apply_task_context = STEPS[step_name].apply_task_context
    assert apply_task_context({}, CLUSTER_CONTEXT) == expected
    assert apply_task_context({}, LOCAL_CONTEXT) == {}
    explicit_settings = dict.fromkeys(expected, "explicit")
    assert apply_task_context(explicit_settings, CLUSTER_CONTEXT) == explicit_settings


@pytest.mark.parametrize("step_name", ["train", "tune"])
def test_training_on_cluster_writes_next_to_output_artifact(step_name):
    settings = {"out": CLUSTER_CONTEXT.output_uri, "image": "me/workers:1"}
    assert STEPS[step_name].apply_task_context(settings, CLUSTER_CONTEXT) == {
        "out": "s3://bucket/run-1/task/files",
        "on": "kubernetes",
        "image": "me/workers:1",
        "namespace": "research",
        "store_secret": "credentials",
    }
    assert STEPS[step_name].apply_task_context(settings, LOCAL_CONTEXT) == settings


def test_prepare_shares_reuse_directory_between_runs_on_same_custom_dataset():
    def get_reuse_directory(context=CLUSTER_CONTEXT, **settings):
        return (
            STEPS["prepare"].apply_task_context({"dataset": "folder", "source": "a"} | settings, context).get("reuse")
        )

    next_run = dataclasses.replace(CLUSTER_CONTEXT, output_uri="s3://bucket/run-2/task/output")
    assert get_reuse_directory().startswith("/cache/prepared/")
    assert get_reuse_directory(next_run) == get_reuse_directory() != get_reuse_directory(source="b")
    assert get_reuse_directory(dataset="cifar10") is get_reuse_directory(LOCAL_CONTEXT) is None


@pytest.mark.parametrize("module_name", ["tasks", "task_config", "task_cache", "task_pod", "preflight_task"])
def test_task_adapter_does_not_branch_on_step_names(module_name):
    tree = ast.parse((REPOSITORY_ROOT / f"src/trainyard/kubeflow/{module_name}.py").read_text())
    conditions = [node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.MatchValue)]
    constants = {
        node.value for condition in conditions for node in ast.walk(condition) if isinstance(node, ast.Constant)
    }
    assert not constants & STEPS.keys()


@pytest.mark.parametrize("section", OVERRIDE_SECTIONS)
def test_routed_parameters_are_settings_of_their_section(section):
    assert set(list_section_parameters(section)) <= OVERRIDE_SECTIONS[section].model_fields.keys()


def test_pipeline_parameter_is_declared_in_at_most_three_files():
    """The step's settings, `PipelineParameters` and the component declare it. Everything else is derived from those."""
    paths = [path for name in ("src", "components", "pipelines") for path in (REPOSITORY_ROOT / name).rglob("*.py")]
    sources = {path.relative_to(REPOSITORY_ROOT).as_posix(): path.read_text() for path in paths}
    # The `release` package reads the setting in order to enforce it.
    declaring_files = {
        name for name, text in sources.items() if "min_class_accuracy" in text and "/release" not in name
    }
    assert declaring_files == {
        "src/trainyard/schemas/settings/model_steps.py",
        "src/trainyard/schemas/settings/pipeline.py",
        "components/report/component.py",
    }
