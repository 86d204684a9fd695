"""Runs the train step: starts a new run, or resumes the run in the output directory."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import CorruptDataError, InputError, TrainyardError
from trainyard.models.checkpoints.layout import (
    CHECKPOINT_FILES,
    FAILURE_FILE,
    RECOVERY_FILES,
    RUN_FILE_PATTERNS,
    RUN_IDENTITY_FILE,
    SCALE_FILE,
    RunIdentity,
    find_run,
)
from trainyard.models.checkpoints.reader import RunReader, open_checkpoint
from trainyard.models.licenses import resolve_licenses
from trainyard.runtime.device import initialize_device
from trainyard.runtime.process import defer_sigterm
from trainyard.runtime.progress import track_progress
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.results.training import TrainResult
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.training import LaunchSettings
from trainyard.storage.path import PathNotFoundError, StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import RunWriter
from trainyard.training.finetuning import read_initial_weights
from trainyard.training.loop import TrainingSession
from trainyard.training.memory import translate_out_of_memory_errors
from trainyard.training.plan import CALIBRATION_IMAGE_COUNT, TrainingPlan, resolve_recipe
from trainyard.training.run_identity import fingerprint_custom_code, get_preferred_precision, validate_resume_identity
from trainyard.training.worker_group import StopRequestedError, WorkerGroup

log = logging.getLogger(__name__)


class _PreviousRun(NamedTuple):
    """A stored run to resume: the one in the output directory, or the one that `resume_from` names."""

    directory: StoragePath
    identity: RunIdentity
    has_progress: bool


def run_training(
    data_directory: StoragePath, recipe: Recipe, run_directory: StoragePath, launch_settings: LaunchSettings
) -> TrainResult:
    """Train `recipe` in this process or as an elastic job. For a finished run, return its stored result.

    Raises:
        InputError: The run to resume has other data, settings or code, or `recipe` needs a missing validation split.
    """
    writer = RunWriter(run_directory, "train", RUN_FILE_PATTERNS)
    dataset = PreparedDataset(data_directory)
    resume_directory = find_run(launch_settings.resume_from) if launch_settings.resume_from else None
    previous_runs = [run for path in (run_directory, resume_directory) if path and (run := _read_previous_run(path))]
    process_count = launch_settings.max_workers * launch_settings.processes_per_worker
    default_shard_count = previous_runs[0].identity.recipe["shards"] if previous_runs else process_count
    thread_count = recipe.threads or _compute_thread_count(launch_settings)
    recipe = resolve_recipe(recipe, default_shard_count).copy_with_overrides({"threads": thread_count})
    calibration_images = previous_runs[0].identity.calibration_images if previous_runs else CALIBRATION_IMAGE_COUNT
    plan = TrainingPlan.fit_to_dataset(recipe, dataset.metadata, calibration_images)
    plan, identity = _resolve_identity(plan, previous_runs)
    if recipe.needs_validation and not plan.has_validation_split:
        raise InputError("patience and select_by need a validation split, but the data was prepared without one")
    if result := _read_finished_result(run_directory):
        log.info("this run has already finished")
        return result
    if dataset.metadata.synthetic:
        log.info("training on synthetic data")
    if plan.shard_count < process_count:
        log.warning("the run has only %d shards, so some of its %d processes are idle", plan.shard_count, process_count)

    if process_count == 1 and launch_settings.on == "local":
        device = initialize_device(launch_settings.worker_device)
        with translate_out_of_memory_errors(plan), fork_rng(None, device):
            session = TrainingSession(plan, identity, dataset, writer, device)
            return _train_in_process(session, writer, resume_directory)

    from trainyard.distributed.supervisor import supervise_job

    with defer_sigterm() as stop_event, _open_run_directory(writer, identity, resume_directory):
        supervise_job(data_directory, writer, plan.step_count, launch_settings, stop_event)
        return ArtifactReader.open(run_directory, TrainResult).result


def _train_in_process(session: TrainingSession, writer: RunWriter, resume_directory: StoragePath | None) -> TrainResult:
    with (
        defer_sigterm() as stop_event,
        _open_run_directory(writer, session.identity, resume_directory),
        track_progress("train") as report_progress,
    ):
        with translate_out_of_memory_errors(session.plan):
            session.become_leader(has_state=False)
            preferred_precision = get_preferred_precision(session.trainer.device, session.plan.recipe.precision)
            session.resolve_precision([preferred_precision], session.identity.precision)
            try:
                session.run_training_loop(WorkerGroup(stop_event), report_progress)
            except StopRequestedError:
                session.save_recovery_checkpoint()
                raise
        return session.commit_result()


def _compute_thread_count(launch: LaunchSettings) -> int:
    """Return the threads per process. The count affects rounding, so it must not change when the job is resized."""
    core_count = math.ceil(launch.cpu) if launch.on == "kubernetes" else torch.get_num_threads() // launch.max_workers
    return max(core_count // launch.processes_per_worker, 1)


def _read_previous_run(directory: StoragePath) -> _PreviousRun | None:
    """Return the run in `directory`, or None if there is none or it failed before its first checkpoint."""
    reader = RunReader(directory)
    has_failed_without_progress = FAILURE_FILE in reader.files and not reader.last_step
    if RUN_IDENTITY_FILE not in reader.files or has_failed_without_progress:
        return None
    return _PreviousRun(directory, RunIdentity.read(directory), reader.last_step > 0)


def _resolve_identity(plan: TrainingPlan, previous_runs: list[_PreviousRun]) -> tuple[TrainingPlan, RunIdentity]:
    """Return the plan and the identity, with the precision and resizing method of a run that has already progressed.

    Raises:
        InputError: One of `previous_runs` has a different identity.
    """
    resumed_identity = next((run.identity for run in previous_runs if run.has_progress), None)
    for run in previous_runs:
        validate_resume_identity(run.identity, plan.identity, run.directory)
    fingerprints = fingerprint_custom_code(plan.recipe) | _describe_initial_weights(plan, resumed_identity)
    if resumed_identity:
        plan = replace(plan, smooth_shrinking=resumed_identity.smooth_shrinking)
    precision = resumed_identity.precision if resumed_identity else None
    identity = plan.identity.model_copy(update=fingerprints | {"precision": precision})
    for run in previous_runs:
        if run.has_progress:  # before the first checkpoint, nothing depends on the previous code and initial weights
            validate_resume_identity(run.identity, identity, run.directory)
    return plan, identity


def _describe_initial_weights(plan: TrainingPlan, resumed_identity: RunIdentity | None) -> dict[str, object]:
    """Return the fields of `RunIdentity` that depend on the content of `init.weights`."""
    if not plan.recipe.init.is_warm_start:
        return {}  # the model's name identifies its pretrained weights
    try:
        weights = read_initial_weights(plan.model_spec, plan.recipe)
    except InputError:
        if not resumed_identity:
            raise
        # The file is gone, but a resumed run does not need it.
        return resumed_identity.model_dump(include={"initial_weights", "pretrained_licenses"})
    licenses = resolve_licenses(weights.metadata) if weights and weights.metadata else None
    return {"initial_weights": weights and weights.digest, "pretrained_licenses": licenses}


def _read_finished_result(run_directory: StoragePath) -> TrainResult | None:
    """Return the stored result, or None if it or the final checkpoint is missing or corrupt."""
    with suppress(PathNotFoundError, CorruptDataError):
        result = ArtifactReader.open(run_directory, TrainResult).result
        open_checkpoint(run_directory / CHECKPOINT_FILES.format_name(result.steps))
        return result
    return None


@contextmanager
def _open_run_directory(
    writer: RunWriter, identity: RunIdentity, resume_directory: StoragePath | None
) -> Iterator[None]:
    """Initialize the run directory. If the block raises, write `FAILURE_FILE` for the steps that poll the directory."""
    writer.delete(FAILURE_FILE)
    writer.delete(SCALE_FILE)
    identity.write(writer)
    if resume_directory:
        _copy_newer_checkpoints(resume_directory, writer)
    try:
        yield
    except BaseException as error:
        with suppress(TrainyardError):
            # The highest term also revokes the lease of any worker that is still writing.
            writer.acquire_lease_for_term(writer.writer_id, term=sys.maxsize)
            writer.write(FAILURE_FILE, (str(error) or type(error).__name__).encode())
        raise


def _copy_newer_checkpoints(source_directory: StoragePath, writer: RunWriter) -> None:
    source_files = source_directory.list_files()
    existing_files = writer.location.list_files()
    for pattern in (CHECKPOINT_FILES, RECOVERY_FILES):
        last_existing_step = max(pattern.parse_steps(existing_files), default=0)
        for step in pattern.parse_steps(source_files):
            if step > last_existing_step:
                with (source_directory / pattern.format_name(step)).open() as stream:
                    writer.write_stream(pattern.format_name(step), stream)
