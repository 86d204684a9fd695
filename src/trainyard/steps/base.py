"""The base class of the steps, which the Python API, the command line and the KFP components all execute."""

import inspect
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator, Field

from trainyard.release.formatting import format_threat_model
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.evaluation import EvaluateResult, RobustnessMetrics
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.results.prepare import DataInfo
from trainyard.schemas.results.release import ReportResult
from trainyard.schemas.settings.base import Settings, convert_path_to_str
from trainyard.schemas.settings.parsing import parse_pairs, unflatten_settings
from trainyard.steps.experiment_tracking import log_result_to_mlflow
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import BaseResult
from trainyard.storage.path import StoragePath

if TYPE_CHECKING:
    PathOrUri = str | Path
else:
    #: A path, an s3:// or minio:// URI, or a name. Validation converts it to `str`.
    PathOrUri = Annotated[str, BeforeValidator(convert_path_to_str)]

#: Annotates the field that a step's command takes as positional arguments.
POSITIONAL = object()

DataArgument = Annotated[PathOrUri, Field(description="Output of prepare.")]
OutputArgument = Annotated[PathOrUri, Field(description="Path or URI of the output directory.")]
ModelArgument = Annotated[
    PathOrUri,
    Field(
        description="An output of evaluate or export, a model repository, a run, a model file, "
        "or `package.module:function`."
    ),
]
RecipeArgument = Annotated[PathOrUri, Field(description="A name from `trainyard recipes`, or a YAML file.")]
RecipeOverridesArgument = Annotated[
    dict[str, Any], BeforeValidator(unflatten_settings), Field(description="Recipe overrides, each as `key=value`.")
]


@dataclass(frozen=True)
class PodInfo:
    """The Kubernetes pod in which a task runs."""

    container_image: str
    namespace: str
    run_id: str


@dataclass(frozen=True)
class TaskContext:
    """The environment of a step that runs as a pipeline task. It is the argument of the step's task hooks."""

    #: The URI of the task's output artifact. Empty if the task has none.
    output_uri: str
    #: The `StoreSettings` values with which the task connects to the object store.
    store: Mapping[str, str]
    #: The custom networks that the pipeline parameters reference.
    networks: Sequence[str]
    #: A directory that all runs of the pipeline share. None in a pipeline without preflight.
    cache_directory: StoragePath | None
    #: None in a local run.
    pod: PodInfo | None


class Step[R: BaseResult](Settings):
    """A step that produces a result of type `R`.

    A subclass's fields are the step's keyword arguments, flags and component inputs, and the docstrings are their help
    text. The task hooks hold everything that a pipeline needs to know about one particular step.
    """

    #: Whether `format_result` may return file content, which the command then prints as UTF-8 in any locale.
    prints_file_content: ClassVar[bool] = False
    #: Task hook: whether KFP may reuse the output of an earlier task.
    is_cacheable: ClassVar[bool] = True
    #: Task hook: whether the source code of custom networks can affect the result.
    depends_on_networks: ClassVar[bool] = True
    #: Task hook: the settings that are no reason to run the task again. A cached output keeps its earlier values.
    cache_exempt_settings: ClassVar[tuple[str, ...]] = ()
    #: Task hook: whether the step takes artifacts in an object store by URI instead of as KFP's local copies.
    accesses_store_directly: ClassVar[bool] = False
    #: Task hook: the result class, if the step's result is the final report of a pipeline run.
    final_report_class: ClassVar[type[BaseResult] | None] = None
    #: Task hook: whether the summary of the step's result belongs at the end of a pipeline run's log.
    concludes_run: ClassVar[bool] = False

    def __class_getitem__(cls, result_class: Any) -> Any:
        """Ignore `R` at run time, where pydantic would build one class per type argument on every start."""
        return cls

    @abstractmethod
    def compute_result(self) -> R:
        """Do the step's work. Import heavy libraries inside this method, so that other steps do not load them."""

    def execute(self) -> R:
        """Compute the result and log it to MLflow."""
        result = self.compute_result()
        log_result_to_mlflow(result, self.output_uri)
        return result

    def render_dry_run(self) -> str | None:
        """Return the text that the command prints instead of executing the step, or None to execute it."""
        return None

    @classmethod
    def format_result(cls, result: R, output_uri: str) -> list[str]:
        """Return the lines of a human-readable summary of `result`, which is stored at `output_uri`."""
        return [f"{', '.join(result.files)} are in {output_uri}"]

    @property
    def output_uri(self) -> str:
        return str(parse_storage_path(out)) if (out := getattr(self, "out", "")) else ""

    @classmethod
    def apply_overrides(cls, values: Mapping[str, Any], pairs: Iterable[str]) -> dict[str, Any]:
        """Return `values` updated with the `key=value` strings in `pairs`."""
        return {**values, **parse_pairs(pairs)}

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        """Task hook: return the unvalidated settings `values`, completed with those that depend on `context`."""
        return values

    @classmethod
    def finalize_task(cls, result: R, context: TaskContext) -> None:
        """Task hook: run after the step has succeeded and before KFP uploads its output."""

    @classmethod
    def get_content_fingerprint(cls, plan: PreflightResult) -> str | None:
        """Task hook: return the fingerprint in `plan` of the external files that the step reads, for the cache key."""
        return None

    @classmethod
    def validate_cached_output(cls, output: StoragePath, values: Mapping[str, Any]) -> None:
        """Task hook: raise `InputError` if the cached `output` does not satisfy this run's settings `values`."""

    @classmethod
    def build_signature(cls) -> inspect.Signature:
        """Build a signature with one keyword-only parameter per field, the required ones first."""
        empty = inspect.Parameter.empty
        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=empty if field.is_required() else field.get_default(call_default_factory=True),
                annotation=field.annotation,
            )
            for name, field in cls.model_fields.items()
        ]
        return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.default is not empty))

    def extract_settings[S: Settings](self, settings_class: type[S]) -> S:
        """Return the fields that this step inherits from `settings_class`, as an instance of that class."""
        values = {name: getattr(self, name) for name in settings_class.model_fields}
        return cast(S, settings_class.model_construct(self.model_fields_set & set(values), **values))


def resolve_optional_path(reference: PathOrUri) -> StoragePath | None:
    return parse_storage_path(reference) if reference else None


def format_dataset_name(data: DataInfo) -> str:
    return f"{data.name} (synthetic)" if data.synthetic else data.name


def format_accuracy_summary(result: EvaluateResult | ReportResult) -> str:
    text = f"{format_percentage(result.accuracy, result.count)} test accuracy"
    if result.tta_accuracy is not None:
        text += f" ({format_percentage(result.tta_accuracy, result.count)} with test-time augmentation)"
    if result.count:
        text += f" on {result.count:,} images"
    return text


def format_robustness_summary(metrics: RobustnessMetrics, image_count: int | None = None) -> str:
    """Format the robust accuracy of `image_count` attacked images, with its confidence interval."""
    accuracy, low, high = (
        format_percentage(value, image_count) for value in (metrics.robust_accuracy, *metrics.interval)
    )
    return f"{format_threat_model(metrics)}: {accuracy} robust accuracy (95% interval {low} to {high})"
