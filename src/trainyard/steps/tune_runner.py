"""Runs the tune step: a hyperparameter search by successive halving, whose output links to the best trial's run."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from trainyard.errors import InputError, TrainingDivergedError, TrainyardError
from trainyard.models.checkpoints.layout import RUN_LINK_FILE, RunLink
from trainyard.models.custom_code import compute_code_cache_key
from trainyard.release.reports.rendering import render_template
from trainyard.runtime.progress import use_log_label
from trainyard.schemas.formatting import format_settings
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.release import REPORT_FILE
from trainyard.schemas.results.training import TrainResult, Trial, TrialRun, TuneResult
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.training import TuneSettings
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.path import StoragePath
from trainyard.storage.writer import ArtifactWriter
from trainyard.training.plan import TrainingPlan, resolve_recipe
from trainyard.training.tuning.sampler import Rung, TrialSampler, plan_rungs
from trainyard.training.tuning.search_space import SearchSpace, TrialParameters

log = logging.getLogger(__name__)

#: Trains a recipe into a run directory, or resumes the run in that directory.
TrainFunction = Callable[[Recipe, StoragePath], TrainResult]

_METRIC_DESCRIPTIONS = {"accuracy": "accuracy", "balanced": "balanced accuracy", "robustness": "accuracy under attack"}
_MAX_TITLE_LENGTH = 200


def run_tuning(
    data: PrepareResult,
    space: SearchSpace,
    output_directory: StoragePath,
    settings: TuneSettings,
    train_function: TrainFunction,
    default_shard_count: int,
) -> TuneResult:
    """Search `space`, and write the report and the link to the best run.

    The shard count must be the one that the training function uses for a recipe that sets none.

    Raises:
        InputError: The data has no validation split, or a sampled recipe is invalid.
        TrainyardError: Every trial diverged.
    """
    if not data.splits["validation"]:
        raise InputError("trials are ranked on the validation split, but the data has none: prepare it with one")
    with ArtifactWriter(output_directory, "tune", [REPORT_FILE, RUN_LINK_FILE]) as writer:
        scheduler = _TrialScheduler(
            data, space, output_directory, train_function, settings.parallel, default_shard_count
        )
        sampler = TrialSampler(space, settings.trials, seed=space.build_recipe(space.covering_samples[0]).seed)
        rungs = plan_rungs(sampler.trial_count, min(map(scheduler.count_full_steps, space.covering_samples)))
        for batch in sampler.propose_batches():
            trials = scheduler.run_trials(scheduler.create_trials(batch), rungs[0].step_fraction)
            sampler.report_metrics([trial.runs[-1].score for trial in trials])
        for rung_index, rung in enumerate(rungs[1:], 1):
            scheduler.promote_trials(rung_index, rung)

        result = TuneResult(
            settings=settings.model_dump(exclude={"parallel"}),
            inputs={"data": data.data_info.digest},
            data=data.data_info,
            criterion=_METRIC_DESCRIPTIONS[space.selection_metric],
            validation_images=scheduler.validation_image_count,
            shares=[rung.step_fraction for rung in rungs],
            trials=scheduler.rank_trials(),
            warnings=sorted(scheduler.warnings),
        )
        if len(result.best_trial.runs) < len(rungs) or _has_diverged(result.best_trial):
            raise TrainyardError("every trial diverged before it reached the full length: search lower learning rates")
        writer.write(RUN_LINK_FILE, RunLink(location=result.best_trial.runs[-1].folder).model_dump_json().encode())
        writer.write(REPORT_FILE, render_template("tune.html", result=result))
        return writer.commit(result)


class _TrialRequest(NamedTuple):
    log_label: str
    recipe: Recipe
    run_directory: StoragePath


class _TrialScheduler:
    """Trains trials rung by rung, and records their results.

    A run's directory is derived from its recipe, so a repeated or extended search reuses the existing runs.
    """

    def __init__(
        self,
        data: PrepareResult,
        space: SearchSpace,
        output_directory: StoragePath,
        train_function: TrainFunction,
        max_parallel_trials: int,
        default_shard_count: int,
    ) -> None:
        self._data = data
        self._space = space
        self._output_directory = output_directory
        self._train_function = train_function
        self._max_parallel_trials = max_parallel_trials
        self._default_shard_count = default_shard_count
        self._trials: dict[int, Trial] = {}
        self.validation_image_count = data.splits["validation"]
        self.warnings: set[str] = set()

    def count_full_steps(self, parameters: TrialParameters) -> int:
        recipe = resolve_recipe(self._space.build_recipe(parameters), self._default_shard_count)
        return TrainingPlan.fit_to_dataset(recipe, self._data).step_count

    def create_trials(self, batch: list[TrialParameters]) -> list[Trial]:
        """Create the trials of `batch`. An invalid combination raises `InputError` before any of them trains."""
        return [
            Trial(number=number, values=parameters, runs=[], full_steps=self.count_full_steps(parameters))
            for number, parameters in enumerate(batch, len(self._trials) + 1)
        ]

    def promote_trials(self, rung_index: int, rung: Rung) -> None:
        """Train the best trials of the previous rung at `rung`. The next best replaces a trial that diverges."""
        candidates = [
            trial for trial in self.rank_trials() if len(trial.runs) == rung_index and not _has_diverged(trial)
        ]
        remaining_count = rung.trial_count
        while remaining_count and candidates:
            promoted, candidates = candidates[:remaining_count], candidates[remaining_count:]
            remaining_count -= sum(not _has_diverged(trial) for trial in self.run_trials(promoted, rung.step_fraction))

    def run_trials(self, trials: list[Trial], step_fraction: float) -> list[Trial]:
        """Train `trials` for `step_fraction` of their full length, and return them with the new run appended."""
        step_counts = [math.floor(trial.full_steps * step_fraction) for trial in trials]
        recipes = [self._build_recipe(trial, step_count) for trial, step_count in zip(trials, step_counts, strict=True)]
        directories = [f"trials/{self._compute_run_digest(recipe)}" for recipe in recipes]
        requests = [
            _TrialRequest(f"trial {trial.number}", recipe, self._output_directory / directory)
            for trial, recipe, directory in zip(trials, recipes, directories, strict=True)
        ]
        log.info("training %d trials for %.3g%% of the full length", len(trials), 100 * step_fraction)
        results = self._execute_requests(requests)
        for trial, directory, step_count, result in zip(trials, directories, step_counts, results, strict=True):
            run = TrialRun(folder=directory, steps=step_count, score=None)
            if result:
                run = TrialRun(folder=directory, steps=result.steps, score=result.best_validation)
                self.warnings.update(result.warnings)
                if result.validation_images:
                    self.validation_image_count = min(self.validation_image_count, result.validation_images)
            self._trials[trial.number] = trial.model_copy(update={"runs": [*trial.runs, run]})
            summary = "diverged" if run.score is None else f"{run.score:.2%} on validation"
            log.info("trial %d, %s: %s", trial.number, format_settings(trial.values), summary)
        return [self._trials[trial.number] for trial in trials]

    def rank_trials(self) -> list[Trial]:
        """Sort the trials from best to worst: by the rung reached, then by the metric. Diverged trials come last."""

        def get_sort_key(trial: Trial) -> tuple[bool, int, list[float]]:
            metrics = [run.score or 0 for run in reversed(trial.runs)]
            return not _has_diverged(trial), len(metrics), metrics

        return sorted(self._trials.values(), key=get_sort_key, reverse=True)

    def _execute_requests(self, requests: list[_TrialRequest]) -> list[TrainResult | None]:
        """Return the result of each request, or None for a run that diverged.

        Any other failure is not caused by the recipe, so it must not affect the ranking. A parallel trial may only
        have lacked cluster capacity, and is retried alone. A failure of a trial that runs alone is raised.
        """
        results: dict[int, TrainResult | None] = {}
        if self._max_parallel_trials > 1:
            with ThreadPoolExecutor(self._max_parallel_trials, "trial") as executor:
                futures = [executor.submit(self._execute_request, request) for request in requests]
                try:
                    for index, future in enumerate(futures):
                        try:
                            results[index] = future.result()
                        except InputError:
                            raise
                        except TrainyardError as error:
                            log.warning("%s will be retried after the others: %s", requests[index].log_label, error)
                finally:
                    executor.shutdown(cancel_futures=True)
        return [
            results[index] if index in results else self._execute_request(request)
            for index, request in enumerate(requests)
        ]

    def _execute_request(self, request: _TrialRequest) -> TrainResult | None:
        with use_log_label(request.log_label):
            try:
                return self._train_function(request.recipe, request.run_directory)
            except TrainingDivergedError:
                return None

    def _build_recipe(self, trial: Trial, step_count: int) -> Recipe:
        if step_count < trial.full_steps:
            return self._space.build_recipe(
                trial.values, steps=step_count, epochs=None, checkpoint_every=step_count, validate_every=step_count
            )
        recipe = self._space.build_recipe(trial.values)
        title = f"{recipe.title or recipe.model.name}, with {format_settings(trial.values)}"
        return recipe.copy_with_overrides({"title": title[:_MAX_TITLE_LENGTH]})

    def _compute_run_digest(self, recipe: Recipe) -> str:
        recipe_values = recipe.model_dump(mode="json", exclude={"title", "threads"})
        code_keys = list(map(compute_code_cache_key, recipe.custom_references))
        if recipe.init.is_warm_start:  # a stored trial of trainyard 0.2 may have validated on training images
            recipe_values["validation"] = "held-out"
        return compute_json_digest([recipe_values, self._data.data_info.digest, code_keys])[:12]


def _has_diverged(trial: Trial) -> bool:
    return trial.runs[-1].score is None
