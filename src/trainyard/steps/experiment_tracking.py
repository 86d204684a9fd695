"""Reports metrics to MLflow and Katib from a background thread, so that an outage neither blocks nor fails a step."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import EVENT_FILES, RUN_IDENTITY_FILE, RunIdentity, resolve_run_link
from trainyard.runtime.process import is_standalone_process
from trainyard.schemas.results.evaluation import AttackResult, EvaluateResult
from trainyard.schemas.results.release import REPORT_FILE
from trainyard.schemas.results.training import TrainResult
from trainyard.schemas.settings.parsing import flatten_settings, redact_credentials
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE, BaseResult, compute_json_digest
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.redaction import redact_settings

if TYPE_CHECKING:
    from trainyard.runtime.mlflow_client import MlflowRun

log = logging.getLogger(__name__)

REPORT_INTERVAL_SECONDS = 5.0
#: The timeout of the final report, after the step has finished.
FLUSH_TIMEOUT_SECONDS = 20.0
REPORTER_THREAD_NAME = "experiment-tracking"

#: Katib sets this environment variable in a trial's container.
KATIB_TRIAL_VARIABLE = "KATIB_TRIAL_NAME"
MLFLOW_URI_VARIABLE = "MLFLOW_TRACKING_URI"

#: The result kinds that are logged on completion. Training is logged while it runs.
_LOGGED_RESULT_KINDS = ("tune", "evaluate", "attack", "export", "report", "publish", "compare")
_NON_METRIC_FIELDS = {"format", "settings", "recipe", "history", "preprocessing", "model"}
# Each training run is one MLflow run. Downstream steps find it by these tags, and add their results to it.
_RUN_DIRECTORY_TAG = "trainyard.place"
_RECIPE_TAG = "trainyard.recipe"
_MODEL_TAG = "trainyard.model"
_MLFLOW_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # MLflow's default retries an unreachable server for minutes.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}

#: Pairs of a training step and its scalar values by name.
ScalarPoints = list[tuple[int, dict[str, float]]]


def log_result_to_katib(result: TrainResult) -> None:
    """Log the final metrics of a run in the format of Katib's default metrics collector."""
    _log_katib_metrics(
        {
            "best_validation": result.best_validation,
            "validation_accuracy": result.validation_accuracy,
            "train_loss": result.loss,
        }
    )


@contextmanager
def stream_metrics_to_katib(run_directory: StoragePath) -> Iterator[None]:
    """Inside a Katib trial, log validation metrics while the block runs, so that Katib can stop the trial early."""
    if KATIB_TRIAL_VARIABLE not in os.environ:
        yield
        return
    last_logged_step = 0

    def log_new_metrics() -> None:
        nonlocal last_logged_step
        for step, points in _read_new_scalars(run_directory, last_logged_step):
            last_logged_step = step
            for _, values in points:
                _log_katib_metrics(
                    {name.replace("/", "_"): values[name] for name in values if name.startswith("validation/")}
                )

    with _report_in_background("Katib", log_new_metrics):
        yield


@contextmanager
def stream_metrics_to_mlflow(run_directory: StoragePath) -> Iterator[None]:
    """Log the training run in `run_directory` to MLflow while the block runs, if tracking is enabled."""
    if not (run_class := _import_mlflow_run_class()):
        yield
        return
    run: MlflowRun | None = None
    final_status = ""

    def log_new_metrics() -> None:
        nonlocal run
        status = final_status  # Read before the event files, which are complete once the status is set.
        if not run:
            if not (run_directory / RUN_IDENTITY_FILE).exists():
                return
            run = _start_mlflow_run(run_class, run_directory)
        for step, points in _read_new_scalars(run_directory, run.last_logged_step):
            run.log_metric_history(points, last_step=step)
        if status == "FINISHED":
            _log_metrics_and_artifacts(run, ArtifactReader.open(run_directory, TrainResult).result, run_directory)
        if status:
            run.set_terminated(status)

    with _report_in_background("MLflow", log_new_metrics):
        try:
            yield
        except InputError:
            raise  # Any run in `run_directory` is a different run, which must not be marked as failed.
        except BaseException:
            final_status = "FAILED"
            raise
        final_status = "FINISHED"


def log_result_to_mlflow(result: BaseResult, output_uri: str) -> None:
    """Add `result`, which is stored at `output_uri`, to the MLflow run of its model, if tracking is enabled."""
    if result.kind not in _LOGGED_RESULT_KINDS or not (run_class := _import_mlflow_run_class()):
        return

    def log_result() -> None:
        run = run_class(_build_lookup_tags(result, output_uri), name=getattr(result, "title", ""))
        if isinstance(result, EvaluateResult):
            run.log_params_and_tags({}, {_MODEL_TAG: result.inputs["model"]})
        run.log_params_and_tags(flatten_settings(result.settings, f"{result.kind}."), {})
        _log_metrics_and_artifacts(run, result, parse_storage_path(output_uri))
        run.set_terminated("FINISHED")

    with _report_in_background("MLflow", log_result):
        pass  # An empty block calls `log_result` once, subject to FLUSH_TIMEOUT_SECONDS.


@contextmanager
def _report_in_background(service_name: str, send_report: Callable[[], None]) -> Iterator[None]:
    """Call `send_report` periodically on a background thread, and once more on exit.

    An exception is only logged, so `send_report` must resend whatever a failed call did not deliver.
    """
    stop_event = threading.Event()

    def report_periodically() -> None:
        has_warned = False
        is_final_report = False
        while not is_final_report:
            is_final_report = stop_event.wait(REPORT_INTERVAL_SECONDS)
            try:
                send_report()
            except Exception as error:
                if not has_warned:
                    reason = redact_credentials(str(error))
                    log.warning("%s could not be updated, but the step continues: %.300s", service_name, reason)
                has_warned = True

    thread = threading.Thread(target=report_periodically, name=REPORTER_THREAD_NAME, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(FLUSH_TIMEOUT_SECONDS)
        if thread.is_alive():
            log.warning("%s did not respond within %g s, but the step continues", service_name, FLUSH_TIMEOUT_SECONDS)


def _read_new_scalars(run_directory: StoragePath, after_step: int) -> Iterator[tuple[int, ScalarPoints]]:
    """Yield the step and the points of each TensorBoard event file after `after_step`. Each checkpoint has one file."""
    from trainyard.runtime.tensorboard_events import decode_scalars

    for step in EVENT_FILES.parse_steps(run_directory.list_files()):
        if step > after_step:
            yield step, decode_scalars((run_directory / EVENT_FILES.format_name(step)).read())


def _log_katib_metrics(metrics: Mapping[str, float | None]) -> None:
    if pairs := [f"{name}={value:.6g}" for name, value in metrics.items() if value is not None]:
        log.info("%s", " ".join(pairs))


def _import_mlflow_run_class() -> "type[MlflowRun] | None":
    """Return `MlflowRun`, or None if tracking is disabled.

    Call this on the step's thread: an import on the background thread could race with the step's imports.
    """
    if not os.environ.get(MLFLOW_URI_VARIABLE):
        return None
    if not find_spec("mlflow"):
        log.warning("%s is set, but MLflow is not installed: install trainyard's `mlflow` extra", MLFLOW_URI_VARIABLE)
        return None
    if is_standalone_process():
        for name, value in _MLFLOW_ENVIRONMENT_DEFAULTS.items():
            os.environ.setdefault(name, value)
    from trainyard.runtime.mlflow_client import MlflowRun

    return MlflowRun


def _start_mlflow_run(run_class: "type[MlflowRun]", run_directory: StoragePath) -> "MlflowRun":
    identity = RunIdentity.read(run_directory)
    recipe_values = Recipe.parse_stored(identity.recipe).weight_affecting_values
    lookup_tags = {
        _RUN_DIRECTORY_TAG: compute_json_digest(run_directory.canonical_path),
        _RECIPE_TAG: compute_json_digest([redact_settings(recipe_values), identity.data.digest]),
    }
    run = run_class(lookup_tags, name=redact_settings(identity.recipe["title"]))
    parameters = flatten_settings(redact_settings(identity.recipe)) | {"data": identity.data.name}
    run.log_params_and_tags(parameters, {"trainyard.location": str(run_directory)})
    return run


def _build_lookup_tags(result: BaseResult, output_uri: str) -> dict[str, str]:
    """Return the tags that identify the MLflow run to which `result` belongs."""
    if isinstance(result, EvaluateResult) and result.run and not is_custom_reference(result.run):
        return {_RUN_DIRECTORY_TAG: compute_json_digest(parse_storage_path(result.run).canonical_path)}
    if "model" in result.inputs:
        return {_MODEL_TAG: result.inputs["model"]}
    return {_RUN_DIRECTORY_TAG: compute_json_digest(resolve_run_link(parse_storage_path(output_uri)).canonical_path)}


def _log_metrics_and_artifacts(run: "MlflowRun", result: BaseResult, output_directory: StoragePath) -> None:
    fields = result.model_dump(exclude=_NON_METRIC_FIELDS)
    if isinstance(result, AttackResult):
        fields |= result.results[-1].model_dump()
    values = flatten_settings(fields, f"{result.kind}/")
    run.log_metrics({name: value for name, value in values.items() if type(value) in (int, float)})
    run.log_artifact(result.kind, RESULT_FILE, result.to_json_bytes())
    if REPORT_FILE in result.files:
        run.log_artifact(result.kind, REPORT_FILE, (output_directory / REPORT_FILE).read())
