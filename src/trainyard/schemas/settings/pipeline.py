"""The parameters of the built-in pipelines, and their routing to the settings of each step."""

from dataclasses import dataclass
from typing import Annotated, Any

from trainyard.errors import InputError
from trainyard.schemas.settings.base import (
    CommaSeparated,
    Fraction,
    NonNegativeInteger,
    PositiveInteger,
    PositiveNumber,
    Settings,
    format_suggestion,
    list_dotted_keys,
    require_pattern,
)
from trainyard.schemas.settings.model_steps import (
    AttackSettings,
    CompareSettings,
    EvaluateSettings,
    ExportSettings,
    ReportSettings,
)
from trainyard.schemas.settings.parsing import parse_pairs, redact_credentials, split_pairs
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.training import LaunchSettings, MemoryQuantity

DEFAULT_RECIPE = "auto"
#: The requests of every task pod that `PodSettings` does not cover. That includes the train task, which only
#: supervises the workers.
DEFAULT_CPU_REQUEST, DEFAULT_MEMORY_REQUEST = "100m", "768Mi"

PIPELINE_NAMES = ("train_and_audit", "tune", "audit", "compare")
_TRAINING_PIPELINES = ("train_and_audit", "tune", "compare")
_GATED_PIPELINES = ("train_and_audit", "tune", "audit")


@dataclass(frozen=True)
class Routing:
    """An annotation that declares where a pipeline parameter is offered and where its value is sent."""

    #: The key of `OVERRIDE_SECTIONS` that receives the value under the same name. Empty if there is no such section.
    section: str = ""
    #: The built-in pipelines that have the parameter.
    pipelines: tuple[str, ...] = PIPELINE_NAMES


_GATE_ROUTING = Routing("report", _GATED_PIPELINES)
_TUNE_ROUTING = Routing(pipelines=("tune",))
_THREAT_VALIDATOR = require_pattern(r"(?i:(linf|l2):.+|none)", "NORM:EPSILON, such as linf:8/255 or l2:0.5, or none")


class PipelineParameters(Settings):
    """The parameters of all built-in pipelines. Their signatures and preflight's inputs derive from this class."""

    image: str = ""
    """The trainyard container image that you built and pushed."""
    dataset: Annotated[str, Routing("prepare")] = "cifar10"
    """cifar10, cifar100, smallnorb, sample (small and synthetic), or a custom dataset as folder or tfrecord."""
    source: Annotated[str, Routing("prepare")] = ""
    """The s3:// or minio:// URI of the data, or the URL of a mirror. Empty: the official CIFAR download."""
    recipe: Annotated[str, Routing(pipelines=("train_and_audit", "tune"))] = DEFAULT_RECIPE
    """A built-in recipe (quick, robust, ...) or a YAML file. auto: speedrun up to 32x32 pixels, otherwise finetune."""
    recipes: Annotated[tuple[str, ...], CommaSeparated, Routing(pipelines=("compare",))] = ("speedrun", "robust")
    """The recipes to compare."""
    search: Annotated[str, _TUNE_ROUTING] = ""
    """Recipe keys to tune, such as optimizer.lr=0.01..1 label_smoothing=0,0.1. Empty: the learning rate."""
    trials: Annotated[NonNegativeInteger, _TUNE_ROUTING] = 0
    """Number of trials. 0: one for each combination of the values, or 12 if the search contains a range."""
    parallel: Annotated[PositiveInteger, _TUNE_ROUTING] = 4
    """Number of trials that train concurrently, each with separate workers."""
    model: Annotated[str, Routing(pipelines=("audit",))] = ""
    """The URI of a run, an export or a weights file; or package.module:function in the container image."""
    threat: Annotated[str, _THREAT_VALIDATOR] = "linf:8/255"
    """The attack's norm and epsilon: linf:8/255, l2:0.5, or for a curve linf:2/255,4/255,8/255. none: no attack."""
    min_accuracy: Annotated[Fraction, _GATE_ROUTING] = 0.0
    """Fail the run, after the report, if the test accuracy is below this fraction."""
    min_balanced_accuracy: Annotated[Fraction, _GATE_ROUTING] = 0.0
    """Fail the run, after the report, if the mean per-class accuracy is below this fraction."""
    min_class_accuracy: Annotated[Fraction, _GATE_ROUTING] = 0.0
    """Fail the run, after the report, if the accuracy of any class is below this fraction."""
    min_robust_accuracy: Annotated[Fraction, _GATE_ROUTING] = 0.0
    """Fail the run, after the report, if the accuracy under attack is below this fraction."""
    publish_to: Annotated[str, Routing(pipelines=_GATED_PIPELINES)] = ""
    """The model repository that receives the export and the report if the gate passes. Empty: do not publish."""
    promotion: Annotated[str, _GATE_ROUTING] = "not-worse"
    """The condition for replacing the model in publish_to: not-worse, better, or force (without a comparison)."""
    min_workers: Annotated[PositiveInteger, Routing(pipelines=_TRAINING_PIPELINES)] = 1
    """Number of workers that must be running before training starts."""
    max_workers: Annotated[PositiveInteger, Routing(pipelines=_TRAINING_PIPELINES)] = 1
    """Maximum number of workers. Training scales up to this count as the cluster has capacity."""
    gpus: Annotated[NonNegativeInteger, Routing("launch")] = 0
    """GPUs per worker. If positive, the evaluate and attack tasks also request one GPU each."""
    cpu: Annotated[PositiveNumber, Routing("launch", _TRAINING_PIPELINES)] = 2.0
    """CPU cores per worker."""
    memory: Annotated[str, Routing("launch", _TRAINING_PIPELINES)] = "8Gi"
    """Memory per worker."""
    store_secret: Annotated[str, Routing("launch")] = ""
    """Secret with the object store's accesskey and secretkey. Empty: the secret that Kubeflow Pipelines uses."""
    resume_from: Annotated[str, Routing("launch", ("train_and_audit",))] = ""
    """The URI of an earlier run's `run` artifact. Training resumes from the checkpoints of that run."""
    overrides: str = ""
    """Other settings, as space-separated key=value pairs: epochs=20 attack.limit=1000 launch.queue=research"""

    @property
    def is_attack_enabled(self) -> bool:
        return self.threat.lower() != "none"

    @property
    def is_comparison(self) -> bool:
        return "recipes" in self.model_fields_set


class PodSettings(Settings):
    """Resource requests of the expensive tasks. No limit is set, so a task may use its node's spare capacity."""

    prepare_cpu: PositiveNumber = 0.5
    """CPU cores that the prepare pod requests."""
    prepare_memory: MemoryQuantity = "1Gi"
    """Memory that the prepare pod requests."""
    evaluate_cpu: PositiveNumber = 1
    """CPU cores that the evaluate pod requests."""
    evaluate_memory: MemoryQuantity = "2Gi"
    """Memory that the evaluate pod requests."""
    attack_cpu: PositiveNumber = 1
    """CPU cores that the attack and compare pods request."""
    attack_memory: MemoryQuantity = "2Gi"
    """Memory that the attack and compare pods request."""

    @property
    def resource_requests(self) -> dict[str, str]:
        return {name: value if isinstance(value, str) else format_millicores(value) for name, value in self}


#: An override has the form `section.key=value`. An override without a section sets a recipe key.
OVERRIDE_SECTIONS: dict[str, type[Settings]] = {
    "prepare": PrepareSettings,
    "train": Recipe,
    "launch": LaunchSettings,
    "evaluate": EvaluateSettings,
    "attack": AttackSettings,
    "export": ExportSettings,
    "report": ReportSettings,
    "compare": CompareSettings,
    "pods": PodSettings,
}


def format_millicores(cores: float) -> str:
    return f"{max(round(cores * 1000), 1)}m"


def get_parameter_routing(name: str) -> Routing:
    """Return the `Routing` annotation of the pipeline parameter `name`, or the default if it has none."""
    metadata = PipelineParameters.model_fields[name].metadata
    return next((item for item in metadata if isinstance(item, Routing)), Routing())


def list_section_parameters(section: str) -> list[str]:
    """List the pipeline parameters that are routed to `section`."""
    return [name for name in PipelineParameters.model_fields if get_parameter_routing(name).section == section]


def resolve_override_section(pair: str) -> tuple[str, str]:
    """Return the section of the override `pair`, and `pair` without its section prefix.

    Raises `InputError` if the key starts with neither a section nor a recipe key.
    """
    key = pair.partition("=")[0].replace("-", "_")
    prefix, dot, _ = key.partition(".")
    if dot and prefix in OVERRIDE_SECTIONS:
        return prefix, pair.partition(".")[2]
    if prefix in Recipe.model_fields:
        return "train", pair
    if "://" in key:
        raise InputError(f"expected key=value, got {redact_credentials(pair)!r}")
    valid_keys = {*PipelineParameters.model_fields, *list_dotted_keys(Recipe)}
    for section, settings_class in OVERRIDE_SECTIONS.items():
        if settings_class is not Recipe:
            valid_keys.update(f"{section}.{name}" for name in list_dotted_keys(settings_class))
    raise InputError(f"unknown name {key!r}: {format_suggestion(key, valid_keys)}")


def select_section_pairs(section: str, overrides: str) -> list[str]:
    """Return the `key=value` pairs of a pipeline's `overrides` that belong to `section`, without the prefix."""
    return [pair for name, pair in map(resolve_override_section, split_pairs(overrides)) if name == section]


def parse_section_overrides(section: str, overrides: str) -> dict[str, Any]:
    """Parse the part of a pipeline's `overrides` that belongs to `section` into unvalidated values."""
    return parse_pairs(select_section_pairs(section, overrides))


def partition_parameters(parameters: PipelineParameters) -> dict[str, dict[str, Any]]:
    """Return the unvalidated values of each section. An override takes precedence over a parameter."""
    overrides = {section: parse_section_overrides(section, parameters.overrides) for section in OVERRIDE_SECTIONS}
    derived_values = {
        "launch": {"workers": f"{parameters.min_workers}:{parameters.max_workers}"},
        "attack": _parse_threat_parameter(parameters, overrides["attack"].get("norm")),
    }
    sections = {}
    for section in OVERRIDE_SECTIONS:
        values = derived_values.get(section, {}) | parameters.model_dump(include=set(list_section_parameters(section)))
        sections[section] = {key: value for key, value in values.items() if value != ""} | overrides[section]
    return sections


def validate_sections(sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Validate every section except the recipe overrides, which can only be validated on top of a recipe."""
    return {
        section: settings_class.parse(sections[section], prefix=f"{section}.")
        for section, settings_class in OVERRIDE_SECTIONS.items()
        if settings_class is not Recipe
    }


def _parse_threat_parameter(parameters: PipelineParameters, norm_override: object) -> dict[str, Any]:
    """Split `threat` into attack settings. Its epsilon is discarded if `norm_override` selects a different norm."""
    norm, _, epsilon = parameters.threat.partition(":")
    if not parameters.is_attack_enabled or str(norm_override or norm).lower() != norm.lower():
        return {}
    return {"norm": norm, "epsilon": epsilon}
