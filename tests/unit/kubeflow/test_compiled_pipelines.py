"""Constraints on the compiled YAML that a real KFP backend enforces and kfp.local does not."""

import json
import re

import pytest
import yaml
from kfp import components

from pipelines.generate import render_generated_files
from tests.fakes.kubeflow.argo_controller import parse_pod_patch
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.models.checkpoints.layout import get_artifact_run_uri
from trainyard.schemas.settings.pipeline import PIPELINE_NAMES, PipelineParameters
from trainyard.steps.registry import STEPS

PARAMETER_PLACEHOLDER = r"\{\{\$\.inputs\.parameters\['([^']+)'\]\}\}"


class CompiledPipeline:
    def __init__(self, name):
        self.text = (REPOSITORY_ROOT / f"pipelines/{name}.yaml").read_text()
        self.spec, self.platform_spec = yaml.load_all(self.text, yaml.CSafeLoader)
        self.parameters = self.spec["root"]["inputDefinitions"]["parameters"]
        graphs = [spec for spec in (self.spec["root"], *self.spec["components"].values()) if "dag" in spec]
        #: The container tasks of all subgraphs, by name.
        self.tasks = {
            name: task
            for graph in graphs
            for name, task in graph["dag"]["tasks"].items()
            if "dag" not in self.get_component(task)
        }
        self.graphs_by_task = {name: graph for graph in graphs for name in graph["dag"]["tasks"]}

    def get_component(self, task):
        return self.spec["components"][task["componentRef"]["name"]]

    def get_container(self, task):
        return self.spec["deploymentSpec"]["executors"][self.get_component(task)["executorLabel"]]["container"]

    def find_ancestors(self, name):
        parents = self.graphs_by_task[name]["dag"]["tasks"][name].get("dependentTasks", [])
        return {ancestor for parent in parents for ancestor in {parent, *self.find_ancestors(parent)}}


def find_producers(task):
    sources = [*task["inputs"]["parameters"].values(), *task["inputs"].get("artifacts", {}).values()]
    outputs = (source.get("taskOutputParameter") or source.get("taskOutputArtifact") for source in sources)
    return {output["producerTask"] for output in outputs if output}


@pytest.fixture(scope="module", params=PIPELINE_NAMES)
def pipeline(request):
    return CompiledPipeline(request.param)


def test_committed_yaml_matches_source():
    stale_paths = [path for path, text in render_generated_files().items() if path.read_text() != text]
    assert stale_paths == [], "run `make pipelines`"


def test_every_parameter_has_description_and_only_required_ones_lack_default(pipeline):
    for name, spec in pipeline.parameters.items():
        assert spec["description"] == PipelineParameters.model_fields[name].description
    required_names = {name for name, spec in pipeline.parameters.items() if "defaultValue" not in spec}
    assert required_names - {"model"} == {"image"}


def test_every_parameter_except_image_reaches_preflight(pipeline):
    sources = pipeline.tasks["preflight"]["inputs"]["parameters"]
    for name in pipeline.parameters.keys() - {"image"}:
        assert sources[name] == {"componentInputParameter": name}


def test_no_string_default_is_parsed_as_number_by_kfp_command(pipeline):
    specs = [spec for spec in pipeline.parameters.values() if spec["parameterType"] == "STRING"]
    assert not any(re.fullmatch(r"[\d.e-]+", spec.get("defaultValue", "")) for spec in specs)


def test_only_placeholders_that_backend_resolves_are_used(pipeline):
    for task in pipeline.tasks.values():
        container = pipeline.get_container(task)
        assert set(re.findall(r"\{\{.*?\}\}", " ".join(container["command"] + container["args"]))) == {"{{$}}"}
        assert "env" not in container
    assert not re.search(r"\{\{\$\.(?!inputs\.parameters)", pipeline.text)


def test_every_parameter_referenced_by_container_is_task_input(pipeline):
    for name, task in pipeline.tasks.items():
        sources = task["inputs"]["parameters"]
        assert set(re.findall(PARAMETER_PLACEHOLDER, json.dumps(pipeline.get_container(task)))) <= set(sources)
        graph_inputs = pipeline.graphs_by_task[name]["inputDefinitions"]["parameters"]
        for source in sources.values():
            if "componentInputParameter" in source:  # A loop must forward the parameter to its tasks.
                assert source["componentInputParameter"] in graph_inputs
        assert find_producers(task) <= pipeline.find_ancestors(name)


def test_every_task_has_requests_and_expensive_tasks_get_them_from_preflight_as_strings(pipeline):
    preflight_outputs = pipeline.get_component(pipeline.tasks["preflight"])["outputDefinitions"]["parameters"]
    for name, task in pipeline.tasks.items():
        resources = pipeline.get_container(task)["resources"]
        quantities = {"cpu": resources["resourceCpuRequest"], "memory": resources["resourceMemoryRequest"]}
        if name in ("evaluate", "attack", "baseline"):
            quantities["gpus"] = resources["accelerator"]["resourceCount"]
        if name in ("prepare", "evaluate", "attack", "baseline"):
            for resource, quantity in quantities.items():
                output_name = f"{name}_{resource}"
                assert re.fullmatch(PARAMETER_PLACEHOLDER, quantity)[1] == f"pipelinechannel--preflight-{output_name}"
                assert preflight_outputs[output_name]["parameterType"] == "STRING"


def test_dataset_is_not_copied_to_training_launcher_pod():
    assert "artifacts" not in CompiledPipeline("train_and_audit").tasks["train"]["inputs"]


def test_graph_has_no_transitive_edges_and_no_preflight_edges_to_final_tasks():
    tasks = CompiledPipeline("train_and_audit").tasks
    assert {name: task.get("dependentTasks") for name, task in tasks.items()} == {
        "preflight": None,
        "prepare": ["preflight"],
        "train": ["prepare"],
        "evaluate": ["train"],
        "attack": ["evaluate"],
        "export": ["evaluate"],
        "baseline": ["prepare"],
        "report": ["attack", "baseline", "export"],
        "gate": ["report"],
    }
    assert not [name for name in ("export", "report", "gate") if "preflight" in find_producers(tasks[name])]


def test_argo_can_parse_every_pod_patch():
    spec = yaml.safe_load((REPOSITORY_ROOT / "pipelines/train_and_audit.argo.yaml").read_text())["spec"]
    patches = [template["podSpecPatch"] for template in spec["templates"] if "podSpecPatch" in template]
    assert len(patches) == 4
    for patch in patches:
        resolved_patch = re.sub(r"\{\{inputs.parameters.(\w+)\}\}", "1", patch)
        assert parse_pod_patch(resolved_patch)["containers"][0]["resources"]["requests"] == {"cpu": "1", "memory": "1"}


@pytest.mark.parametrize("step_name", sorted(set(STEPS) - {"profile", "preflight", "predict", "rollback", "versions"}))
def test_component_inputs_have_descriptions_and_defaults_of_step(step_name):
    path = REPOSITORY_ROOT / f"components/{step_name}/component.yaml"
    inputs = components.load_component_from_file(path).component_spec.inputs
    fields = STEPS[step_name].model_fields
    definitions = yaml.load(path.read_text(), yaml.CSafeLoader)["root"]["inputDefinitions"]
    assert all(spec["description"] for group in definitions.values() for spec in group.values())
    for name in inputs.keys() & fields.keys():
        assert not inputs[name].default or inputs[name].default == fields[name].default


def test_every_task_uses_image_parameter_and_installs_no_packages(pipeline):
    images = [pipeline.get_container(task)["image"] for task in pipeline.tasks.values()]
    assert {re.fullmatch(PARAMETER_PLACEHOLDER, image)[1] for image in images} == {"pipelinechannel--image"}
    assert "pip install" not in pipeline.text


def test_retries_last_at_least_one_week_and_set_no_policy(pipeline):
    for task in pipeline.tasks.values():
        assert int(task["retryPolicy"]["backoffMaxDuration"].removesuffix("s")) >= 7 * 24 * 3600
        assert "policy" not in task["retryPolicy"]


def test_no_secret_is_mounted_through_kfp(pipeline):
    assert "secret" not in json.dumps(pipeline.platform_spec).lower()


def test_preflight_is_uncached_and_no_task_consumes_its_artifacts(pipeline):
    uncached = {name for name, task in pipeline.tasks.items() if not task["cachingOptions"].get("enableCache")}
    assert uncached - {"baseline", "report", "gate", "compare"} == {"preflight"}
    artifact_producers = [
        source.get("taskOutputArtifact", {}).get("producerTask")
        for task in pipeline.tasks.values()
        for source in task["inputs"].get("artifacts", {}).values()
    ]
    assert "preflight" not in artifact_producers


@pytest.mark.parametrize("pipeline_name", ["train_and_audit", "tune", "audit"])
def test_gate_is_uncached_conditional_task_after_report(pipeline_name):
    gate = CompiledPipeline(pipeline_name).tasks["gate"]
    assert (gate["dependentTasks"], gate["cachingOptions"]) == (["report"], {})
    assert set(re.findall(r"\['(.*?)'\]", gate["triggerPolicy"]["condition"])) <= set(gate["inputs"]["parameters"])


def test_no_artifact_uri_is_prefix_of_another(pipeline):
    """KFP lists an artifact's files by prefix, so it would download both artifacts."""
    for task in pipeline.tasks.values():
        output_names = pipeline.get_component(task).get("outputDefinitions", {}).get("artifacts", {})
        uris = [f"s3://root/{name}" for name in output_names]
        for uri in uris:
            assert [other for other in [*uris, get_artifact_run_uri(uri)] if other.startswith(uri)] == [uri]


def test_placeholder_image_uses_reserved_domain():
    images = {
        image
        for path in REPOSITORY_ROOT.glob("components/*/component.yaml")
        for image in re.findall(r"^ +image: (\S+)", path.read_text(), re.MULTILINE)
    }
    assert [image.partition("/")[0].endswith(".invalid") for image in images] == [True]
