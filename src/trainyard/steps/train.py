"""The train step, and the base class that it shares with the tune step."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field

from trainyard.distributed.kubernetes.names import get_current_pod_name
from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import get_artifact_run_uri
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.recipes import AUTO_RECIPE, BUILTIN_RECIPES, load_recipe, resolve_recipe_candidates
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.training import TrainResult
from trainyard.schemas.settings.parsing import merge_settings, parse_pairs, unflatten_settings
from trainyard.schemas.settings.pipeline import DEFAULT_RECIPE
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.steps.base import (
    DataArgument,
    OutputArgument,
    RecipeArgument,
    RecipeOverridesArgument,
    Step,
    TaskContext,
)
from trainyard.steps.experiment_tracking import log_result_to_katib, stream_metrics_to_katib, stream_metrics_to_mlflow
from trainyard.storage import is_s3_uri, parse_storage_path
from trainyard.storage.documents import BaseResult
from trainyard.storage.reader import ArtifactReader


class TrainingStep[R: BaseResult](LaunchSettings, Step[R]):
    """A step that launches training jobs."""

    accesses_store_directly = True

    data: DataArgument
    out: OutputArgument
    recipe: RecipeArgument = DEFAULT_RECIPE
    set: RecipeOverridesArgument = Field(default_factory=dict)

    @property
    def is_remote_launch(self) -> bool:
        """Whether this process is outside the cluster that the job runs in."""
        return self.on == "kubernetes" and not get_current_pod_name()

    def connect_object_store(self) -> None:
        """In a pod that has no object store credentials, configure the ones that the workers will use."""
        if self.on != "kubernetes":
            return
        from trainyard.distributed.kubernetes import api_client, object_store
        from trainyard.storage.s3.config import get_endpoint_variable

        self.validate_remote_paths()
        if get_current_pod_name() and not get_endpoint_variable(os.environ):
            settings = self.extract_settings(LaunchSettings)
            object_store.configure_store_access(api_client.KubernetesClient(), str(self.out), settings, workflow=None)

    def validate_remote_paths(self) -> None:
        if not (is_s3_uri(str(self.data)) and is_s3_uri(str(self.out))):
            raise InputError(
                "with on=kubernetes, data and out must be in a store (s3:// or minio://), "
                "because the workers cannot access local files"
            )

    def launch_training(self, recipe: Recipe, output_uri: str) -> TrainResult:
        """Train `recipe` into the run directory at `output_uri`, and wait for the result."""
        if self.is_remote_launch:
            return self.launch_remote_training(output_uri, recipe=recipe.model_dump_json())
        with suspend_gc_for_imports():
            from trainyard.steps.train_runner import run_training

        run_directory = parse_storage_path(output_uri)
        settings = self.extract_settings(LaunchSettings)
        with stream_metrics_to_mlflow(run_directory), stream_metrics_to_katib(run_directory):
            return run_training(parse_storage_path(self.data), recipe, run_directory, settings)

    def launch_remote_training(self, output_uri: str, **recipe_arguments: Any) -> TrainResult:
        """Run the train step in a launcher pod. `recipe_arguments` are its `recipe` and, optionally, its `set`."""
        from trainyard.distributed.kubernetes import remote_launcher

        settings = self.extract_settings(LaunchSettings)
        return remote_launcher.launch_remote_training(str(self.data), recipe_arguments, output_uri, settings)

    @classmethod
    def apply_overrides(cls, values: Mapping[str, Any], pairs: Iterable[str]) -> dict[str, Any]:
        """Apply `pairs` as a pipeline does: recipe keys have no prefix, and other settings start with `launch.`."""
        overrides = merge_settings(unflatten_settings(values.get("set", {})), parse_pairs(pairs))
        launch_values = overrides.pop("launch") if isinstance(overrides.get("launch"), dict) else {}
        LaunchSettings.parse(launch_values, prefix="launch.")
        return {**values, **launch_values, "set": overrides}

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        """On a cluster, train as a Kubernetes job whose workers write to a directory next to the output artifact."""
        if not context.pod:
            return values
        defaults = {"on": "kubernetes", "image": context.pod.container_image, "namespace": context.pod.namespace}
        return {**defaults, **context.store, **values, "out": get_artifact_run_uri(context.output_uri)}

    @classmethod
    def get_content_fingerprint(cls, plan: PreflightResult) -> str:
        return plan.model_fingerprint


class Train(TrainingStep[TrainResult]):
    """Train a model, or resume the run in the output directory."""

    def compute_result(self) -> TrainResult:
        if self.dry_run:
            raise InputError("dry_run trains nothing, so only the `trainyard train` command accepts it")
        self.connect_object_store()
        name = str(self.recipe)
        if self.is_remote_launch and name in (AUTO_RECIPE, *BUILTIN_RECIPES):
            # The launcher pod resolves the name, because the recipe may depend on the data in the object store.
            result = self.launch_remote_training(str(self.out), recipe=name, set=self.set)
        else:
            recipe = self._load_auto_recipe() if name == AUTO_RECIPE else load_recipe(name, self.set)
            result = self.launch_training(recipe, str(self.out))
        log_result_to_katib(result)
        return result

    def _load_auto_recipe(self) -> Recipe:
        """Select the recipe by image shape. Overrides that suit no candidate recipe fail before the data is read."""
        candidates = resolve_recipe_candidates(AUTO_RECIPE)
        errors = []
        for name in candidates:
            try:
                load_recipe(name, self.set)
            except InputError as error:
                errors.append(error)
        if len(errors) == len(candidates):
            raise errors[0]
        data = ArtifactReader.open(parse_storage_path(self.data), PrepareResult).result
        return load_recipe(AUTO_RECIPE, self.set, data.image_shape)

    def render_dry_run(self) -> str | None:
        if not self.dry_run:
            return None
        from trainyard.distributed.kubernetes.remote_launcher import render_job_manifest

        load_recipe(str(self.recipe), self.set)
        self.validate_remote_paths()
        return render_job_manifest(str(self.data), str(self.out), self.extract_settings(LaunchSettings))

    @classmethod
    def format_result(cls, result: TrainResult, output_uri: str) -> list[str]:
        throughput = f"{result.images_per_second:,.0f} images/s on {result.device}"
        line = f"{result.steps:,} steps, {result.seconds:.1f} s, {throughput}: loss {result.loss:.3f}"
        if result.validation_accuracy is not None:
            line += f", {result.validation_accuracy:.2%} on validation"
        if result.dropped_steps:
            line += f", {result.dropped_steps} steps dropped"
        if result.stopped_early:
            return [line, f"stopped early: no improvement on validation since step {result.best_step:,}"]
        return [line]
