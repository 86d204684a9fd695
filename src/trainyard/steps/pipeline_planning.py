"""Validates a pipeline's parameters before any task starts, and derives the settings of each step from them."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from trainyard.distributed.kubernetes.names import get_current_pod_name
from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import find_run
from trainyard.release.promotion.thresholds import get_attack_rejection_reason
from trainyard.release.publish import validate_publish_destination
from trainyard.release.versions import CurrentVersion
from trainyard.schemas.recipes import BUILTIN_RECIPES, load_recipe, resolve_recipe_candidates
from trainyard.schemas.results.model import PREPROCESSING_FILE
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.settings.model_steps import AttackSettings
from trainyard.schemas.settings.pipeline import (
    DEFAULT_CPU_REQUEST,
    DEFAULT_MEMORY_REQUEST,
    PipelineParameters,
    parse_section_overrides,
    partition_parameters,
    validate_sections,
)
from trainyard.schemas.settings.prepare import CUSTOM_DATASETS
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.schemas.settings.training import TuneSettings
from trainyard.steps.fingerprints import fingerprint_data_sources, fingerprint_installation, fingerprint_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.path import StoragePath
from trainyard.storage.uri import RedactedUri
from trainyard.storage.writer import ArtifactWriter

_DATASETS_WITH_32X32_IMAGES = ("cifar10", "cifar100", "sample")
_MODEL_LOADING_STEPS = ("evaluate", "attack", "export", "compare")


@dataclass(frozen=True)
class ValidatedParameters:
    """Pipeline parameters that passed every check that needs neither the container image nor the object store.

    `trainyard submit` can therefore run these checks before it starts a run.
    """

    parameters: PipelineParameters
    recipe_overrides: dict[str, Any]
    #: The validated settings of each section except the recipe's.
    sections: dict[str, Any]

    @classmethod
    def from_parameters(cls, parameters: PipelineParameters, *, on_cluster: bool) -> Self:
        """Validate each section and the constraints between sections. Raises `InputError` on the first violation."""
        values = partition_parameters(parameters)
        sections = validate_sections(values)
        validated = cls(parameters, values["train"], sections)
        if not (parameters.model or any(validated.recipe_names)):
            raise InputError("there is nothing to train or evaluate: the recipe or the model is empty")
        _reject_unused_overrides(parameters)
        if sections["launch"].dry_run:
            raise InputError("launch.dry_run trains nothing, so it is only for `trainyard train`")
        # A local path would be deleted with the pod.
        if parameters.publish_to and not RedactedUri.parse(parameters.publish_to).scheme and on_cluster:
            raise InputError("on a cluster, publish_to must be an s3:// or minio:// URI")
        if sections["report"].min_robust_accuracy:
            _validate_gate_attack(parameters, sections["attack"])
        if not parameters.is_attack_enabled and parameters.is_comparison:
            raise InputError("a comparison needs an attack, but threat=none disables the attack step")
        for source in map(RedactedUri.parse, sections["prepare"].source):
            if source.get_unredacted() not in (str(source), parameters.source):
                raise InputError("pass a URL with credentials as `source`: overrides are stored with the outputs")
        return validated

    @property
    def recipe_names(self) -> tuple[str, ...]:
        if self.parameters.model:
            return ()
        return self.parameters.recipes if self.parameters.is_comparison else (self.parameters.recipe,)

    @property
    def tune_settings(self) -> TuneSettings:
        """The non-default tuning parameters. No field is set in a pipeline without a tune step."""
        values = self.parameters.model_dump(include=set(TuneSettings.model_fields), exclude_defaults=True)
        return TuneSettings.parse(values)

    def validate_builtin_recipes(self) -> None:
        """Validate the recipes that do not refer to a file, which might exist only in the container image."""
        for name in self.recipe_names:
            # A name that is neither a path nor inline YAML is a misspelled built-in recipe.
            if name in BUILTIN_RECIPES or not re.search(r"[/.{]", name):
                self.load_candidate_recipes(name)

    def load_candidate_recipes(self, name: str) -> list[Recipe]:
        """Load every valid recipe that `name` can resolve to for the data. Raises `InputError` if none is valid."""
        recipes = []
        errors = []
        for candidate in resolve_recipe_candidates(name, self._image_size):
            try:
                recipes += self._load_recipe_variants(candidate)
            except InputError as error:
                errors.append(error)
        if not recipes:
            raise errors[0]
        return recipes

    @property
    def _image_size(self) -> tuple[int, ...] | None:
        """The height and width of the prepared images, or None if they are unknown until the prepare step has run."""
        prepare = self.sections["prepare"]
        if prepare.dataset in _DATASETS_WITH_32X32_IMAGES:
            return (32, 32)
        return (prepare.image_size[0], prepare.image_size[-1]) if prepare.image_size else None

    def _load_recipe_variants(self, name: str) -> list[Recipe]:
        """Load recipe `name` with its overrides. For a search, return enough variants to cover every search value."""
        load_with_overrides = functools.partial(load_recipe, name)
        if not self.tune_settings.search:
            return [self._validate_recipe(load_with_overrides(self.recipe_overrides))]
        from trainyard.training.tuning.search_space import SearchSpace

        space = SearchSpace(self.tune_settings.search, self.recipe_overrides, load_with_overrides)
        space.resolve_trial_count(self.tune_settings.trials)
        return [self._validate_recipe(space.build_recipe(values)) for values in space.covering_samples]

    def _validate_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` if its run will satisfy the evaluate and export settings, and raise `InputError` if not."""
        from trainyard.evaluation.sweep import select_checkpoint_steps
        from trainyard.models.export.auxiliary_files import select_tensor_arrays
        from trainyard.training.plan import build_placeholder_model, resolve_recipe

        launch, evaluate, export = (self.sections[section] for section in ("launch", "evaluate", "export"))
        resolved = resolve_recipe(recipe, launch.max_workers * launch.processes_per_worker)
        # The tensors of a custom network may depend on the data, so they cannot be checked yet.
        if export.tensors and not is_custom_reference(resolved.model.name):
            select_tensor_arrays(build_placeholder_model(resolved).state_dict(), export.tensors)
        if evaluate.select_by == "robustness" and resolved.train_on == "all":
            raise InputError("evaluate.select_by=robustness needs a validation split, so set train_on=train")
        if evaluate.checkpoints in ("all", "latest"):
            return recipe
        if resolved.steps and not isinstance(resolved.checkpoint_every, str) and resolved.strategy.steps_per_sync == 1:
            interval = resolved.compute_interval_steps(resolved.checkpoint_every, image_count=0)
            select_checkpoint_steps([*range(interval, resolved.steps, interval), resolved.steps], evaluate.checkpoints)
        elif not re.search(r"[\d*?]", evaluate.checkpoints):
            select_checkpoint_steps([], evaluate.checkpoints)
        return recipe


def plan_pipeline(parameters: PipelineParameters, out: StoragePath | None) -> PreflightResult:
    """Validate `parameters`, and return each step's settings, content fingerprints and resource requests.

    If `out` is set, the plan is also written to that directory. Raises `InputError` for invalid parameters.
    """
    validated = ValidatedParameters.from_parameters(parameters, on_cluster=get_current_pod_name() is not None)
    prepare, launch, evaluate, attack = map(validated.sections.__getitem__, ("prepare", "launch", "evaluate", "attack"))
    production = None
    if parameters.publish_to:
        validate_publish_destination(destination := parse_storage_path(parameters.publish_to))
        production = CurrentVersion.read(destination)

    recipes = [recipe for name in validated.recipe_names for recipe in validated.load_candidate_recipes(name)]
    network_names = [parameters.model, evaluate.network or "", *(recipe.model.name for recipe in recipes)]
    networks = sorted(set(filter(is_custom_reference, network_names)))
    for reference in dict.fromkeys([*networks, *(name for recipe in recipes for name in recipe.custom_references)]):
        from trainyard.models.custom_code import import_callable

        import_callable(reference)
    references = [parameters.model, *networks, *(name for recipe in recipes for name in recipe.content_references)]
    if launch.resume_from:
        references.append(str(find_run(launch.resume_from)))

    result = PreflightResult(
        steps=_build_step_settings(validated, networks, recipes, production),
        networks=networks,
        data_fingerprint=compute_json_digest(
            # The cache ignores a preferred size that comes from production, but not one that the user sets.
            [fingerprint_installation(), *fingerprint_data_sources(prepare), *prepare.preferred_image_size]
        ),
        model_fingerprint=compute_json_digest(
            [
                [recipe.model_dump(mode="json") for recipe in recipes],
                [fingerprint_reference(reference) for reference in references if reference],
            ]
        ),
        replay_fingerprint=fingerprint_reference(attack.replay) if attack.replay else "",
        requests=_build_resource_requests(validated),
        node_selector=launch.node_labels,
        tolerations=launch.toleration_specs,
    )
    return _write_plan(result, out) if out else result


def _reject_unused_overrides(parameters: PipelineParameters) -> None:
    absent_steps = ["export", "report"] if parameters.is_comparison else ["compare"]
    if parameters.model:
        absent_steps.append("train")
    for section in absent_steps:
        if values := parse_section_overrides(section, parameters.overrides):
            raise InputError(f"this pipeline has no {section} step, so it cannot apply {next(iter(values))!r}")


def _validate_gate_attack(parameters: PipelineParameters, attack: AttackSettings) -> None:
    """Reject an attack that the gate would not accept for `min_robust_accuracy`, before any task has run."""
    if not parameters.is_attack_enabled:
        raise InputError("min_robust_accuracy needs an attack, but threat=none disables the attack step")
    if reason := get_attack_rejection_reason(attack.attack, attack.steps, replayed=bool(attack.replay)):
        raise InputError(f"min_robust_accuracy cannot be verified with these attack settings, because {reason}")


def _build_step_settings(
    validated: ValidatedParameters, networks: list[str], recipes: list[Recipe], production: CurrentVersion | None
) -> dict[str, dict[str, Any]]:
    parameters = validated.parameters
    steps = {name: section.model_dump(mode="json", exclude_unset=True) for name, section in validated.sections.items()}
    del steps["pods"]
    tune_values = validated.tune_settings.model_dump(exclude_unset=True)
    steps["train"] = steps.pop("launch") | {"set": validated.recipe_overrides} | tune_values
    sources = [RedactedUri.parse(source).get_unredacted() for source in validated.sections["prepare"].source]
    if sources == [parameters.source]:
        # The prepare task receives the parameter directly, so that a signed URL is not stored with the plan.
        del steps["prepare"]["source"]
    steps["prepare"] |= _derive_prepare_settings(validated, production)
    if networks:
        for name in _MODEL_LOADING_STEPS:  # The user referenced this code explicitly, so the steps may import it.
            steps[name].setdefault("network", ",".join(networks))
    if parameters.publish_to:
        can_robustness_veto = (
            validated.sections["report"].min_robust_accuracy
            or parameters.model  # preflight does not load the model, which may have been trained adversarially
            or any(recipe.adversary for recipe in recipes)
            or (production and production.result.model_metadata.adversarial is not False)
        )
        skip_attack = not (parameters.is_attack_enabled and can_robustness_veto)
        steps["baseline"] = steps["attack"] | {"skip_attack": skip_attack}
    if not parameters.is_attack_enabled:
        del steps["attack"]
    return steps


def _derive_prepare_settings(validated: ValidatedParameters, production: CurrentVersion | None) -> dict[str, Any]:
    """Return the settings of prepare that come from the thresholds and from the image size of `production`."""
    prepare, evaluate, report = (validated.sections[name] for name in ("prepare", "evaluate", "report"))
    settings: dict[str, Any] = {}
    if thresholds := {name: value for name, value in report if value and name.startswith(("min_", "class_floors"))}:
        settings["thresholds"] = thresholds | evaluate.model_dump(include={"limit"}, exclude_none=True)
    has_automatic_size = prepare.dataset in CUSTOM_DATASETS and not (prepare.image_size or prepare.preferred_image_size)
    # An audited model has an input size of its own, which need not be production's.
    if production and has_automatic_size and not validated.parameters.model:
        with suppress(InputError):  # Baseline reports a corrupt version, and format 1 has no such file.
            preprocessing = json.loads(production.open_files().read(PREPROCESSING_FILE))
            settings["preferred_image_size"] = [preprocessing["height"], preprocessing["width"]]
    return settings


def _build_resource_requests(validated: ValidatedParameters) -> dict[str, str]:
    """Return each task's requests, under keys such as `attack_cpu`.

    A disabled task still gets a minimal pod, because KFP would skip the report task along with a skipped dependency.
    """
    requests = validated.sections["pods"].resource_requests
    gpu_count = str(min(validated.sections["launch"].gpus, 1))
    attack_requests = {"cpu": requests["attack_cpu"], "memory": requests["attack_memory"], "gpus": gpu_count}
    minimal_requests = {"cpu": DEFAULT_CPU_REQUEST, "memory": DEFAULT_MEMORY_REQUEST, "gpus": "0"}
    requests_by_task = {
        "evaluate": {"gpus": gpu_count},
        "attack": attack_requests if validated.parameters.is_attack_enabled else minimal_requests,
        "baseline": attack_requests if validated.parameters.publish_to else minimal_requests,
    }
    for task, quantities in requests_by_task.items():
        requests |= {f"{task}_{resource}": quantity for resource, quantity in quantities.items()}
    return requests


def _write_plan(result: PreflightResult, output_directory: StoragePath) -> PreflightResult:
    """Write each value to a separate file, because Argo reads each output parameter from one file."""
    values = {
        "attack": {},
        "baseline": {},
        **result.steps,
        "node_selector": result.node_selector,
        "tolerations": result.tolerations,
    }
    files = {name: json.dumps(value) for name, value in values.items()} | result.requests
    with ArtifactWriter(output_directory, "preflight", files) as writer:
        for name, text in files.items():
            writer.write(name, text.encode())
        return writer.commit(result)
