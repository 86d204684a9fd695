"""Compares `tune` with an exhaustive search of a 12-point grid on CIFAR-10."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import trainyard
from benchmarks.harness import TRIAL_COUNT, BenchmarkContext, ResultRow
from trainyard.errors import TrainingDivergedError

#: The fixed overrides and the search grid for each recipe.
_GRIDS = {
    "mlp": (
        {"steps": 1600},
        {"optimizer.lr": [1e-4, 1e-3, 4e-3, 2e-2], "optimizer.weight_decay": [0, 1e-3, 3e-2]},
    ),
    "sample": (
        {"steps": 240, "batch_size": 32},
        {"optimizer.lr": [0.02, 0.1, 0.4, 1.6], "optimizer.momentum": [0.5, 0.9, 0.98]},
    ),
}


def benchmark_tune(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Yield rows that count training steps instead of seconds. Print each grid point's accuracy to stderr."""
    data_directory = context.allocate_path()
    trainyard.prepare(dataset="cifar10", source=context.source, validation=0.04, out=data_directory)
    for (recipe, (overrides, grid)), seed in itertools.product(_GRIDS.items(), range(TRIAL_COUNT)):
        overrides = overrides | {
            "seed": seed,
            "checkpoint_every": overrides["steps"],
            "validate_every": overrides["steps"],
        }
        result = trainyard.tune(
            data=data_directory, recipe=recipe, set=overrides, search=grid, out=context.allocate_path()
        )
        grid_accuracies = sorted(
            (
                _train_and_validate(data_directory, recipe, overrides | trial.values, context.allocate_path())
                for trial in result.trials
            ),
            reverse=True,
        )
        selected_accuracy = result.best_trial.runs[-1].score
        formatted_accuracies = ", ".join(f"{accuracy:.2%}" for accuracy in grid_accuracies)
        print(
            f"{recipe}, seed {seed}: tune selected {selected_accuracy:.2%}; the grid has {formatted_accuracies}",
            file=sys.stderr,
        )
        rank = grid_accuracies.index(selected_accuracy) + 1
        workload = f"Tuning `{recipe}`, seed {seed}: the selected trial ranks {rank} in the grid"
        yield ResultRow(workload, "Full grid", [result.full_steps], [result.steps], unit="steps")


def _train_and_validate(data_directory: Path, recipe: str, overrides: dict[str, object], run_directory: Path) -> float:
    try:
        return trainyard.train(data=data_directory, recipe=recipe, set=overrides, out=run_directory).best_validation
    except TrainingDivergedError:
        return 0
