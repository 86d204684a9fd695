"""Benchmarks the time to 90% accuracy and the whole pipeline.

The reference implementation takes about 45 minutes on two cores, so it runs only once.
"""

import statistics
from collections.abc import Iterator

from benchmarks.harness import PLAIN_PYTORCH, TRIAL_COUNT, BenchmarkContext, ResultRow, run_python, time_call

_ONE_CYCLE_EPOCHS = 15


def benchmark_whole_job(context: BenchmarkContext) -> Iterator[ResultRow]:
    weights_path, data_directory = context.allocate_path(), context.data_directory
    training_seconds, accuracy = time_call(
        run_python, *PLAIN_PYTORCH, "one_cycle", context.npz_path, _ONE_CYCLE_EPOCHS, weights_path
    )
    audit_seconds, robust_accuracy = time_call(run_python, *PLAIN_PYTORCH, "audit", context.npz_path, weights_path)

    def train_and_evaluate(seed: int) -> float:
        context.run_trainyard(
            "train",
            f"--data={data_directory}",
            "--recipe=quick",
            f"--set=seed={seed}",
            out=(run_directory := context.allocate_path()),
        )
        return context.run_trainyard(
            "evaluate", f"--data={data_directory}", f"--run={run_directory}", "--checkpoints=latest"
        )["accuracy"]

    seconds, accuracies = zip(*(time_call(train_and_evaluate, seed) for seed in range(1, TRIAL_COUNT + 1)), strict=True)
    accuracy_summary = f"{statistics.mean(accuracies):.2%} ({min(accuracies):.2%} to {max(accuracies):.2%})"
    yield ResultRow(
        f"Time to 90%: `quick` reaches {accuracy_summary}",
        f"stock ResNet-32, one cycle of {_ONE_CYCLE_EPOCHS} epochs: {float(accuracy):.2%}",
        [training_seconds],
        list(seconds),
    )
    for recipe in ("quick", "speedrun"):
        pipeline_seconds, report = time_call(
            context.run_trainyard, "run", f"source={context.source}", f"recipe={recipe}"
        )
        yield ResultRow(
            f"The whole pipeline with `{recipe}`: {report['accuracy']:.2%}, "
            f"and {report['robustness']['robust_accuracy']:.2%} under attack",
            f"that loop, ONNX export and AutoAttack: {float(accuracy):.2%} and {float(robust_accuracy):.2%}",
            [training_seconds + audit_seconds],
            [pipeline_seconds],
        )
