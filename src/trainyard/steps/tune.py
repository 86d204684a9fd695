"""The tune step."""

from trainyard.errors import InputError
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.formatting import format_settings
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.release import REPORT_FILE
from trainyard.schemas.results.training import TrainResult, TuneResult
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.training import TuneSettings
from trainyard.steps.train import TrainingStep
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader

_MAX_LISTED_TRIALS = 20


class Tune(TuneSettings, TrainingStep[TuneResult]):
    """Search a recipe's hyperparameters on the validation split. The output links to the best trial's run."""

    def compute_result(self) -> TuneResult:
        if self.dry_run or self.resume_from:
            raise InputError("dry_run and resume_from are for a single run; to resume tuning, use the same --out again")
        self.connect_object_store()
        with suspend_gc_for_imports():
            from trainyard.steps.tune_runner import run_tuning
            from trainyard.training.tuning.search_space import SearchSpace

        data = ArtifactReader.open(parse_storage_path(self.data), PrepareResult).result
        space = SearchSpace(
            self.search, self.set, lambda overrides: load_recipe(str(self.recipe), overrides, data.image_shape)
        )
        settings = self.extract_settings(TuneSettings)
        if self.on == "local":  # Concurrent trials would only compete for the same cores.
            settings = settings.model_copy(update={"parallel": 1})
        shard_count = self.max_workers * self.processes_per_worker
        return run_tuning(data, space, parse_storage_path(self.out), settings, self._run_trial, shard_count)

    def _run_trial(self, recipe: Recipe, run_directory: StoragePath) -> TrainResult:
        return self.launch_training(recipe, str(run_directory))

    @classmethod
    def format_result(cls, result: TuneResult, output_uri: str) -> list[str]:
        lines = ["trial     steps  validation  settings"]
        for trial in result.trials[:_MAX_LISTED_TRIALS]:
            last_run = trial.runs[-1]
            accuracy = "diverged" if last_run.score is None else f"{last_run.score:.2%}"
            lines.append(f"{trial.number:5}  {last_run.steps:8,}  {accuracy:>10}  {format_settings(trial.values)}")
        cost = f"{result.steps:,} steps, where all trials at full length would take {result.full_steps:,}"
        return [
            *lines,
            cost,
            f"best trial: {format_settings(result.best_trial.values)}",
            f"trials: {output_uri}/{REPORT_FILE}",
        ]
