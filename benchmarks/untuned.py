"""Benchmarks workloads that trainyard was not optimized for. `CIFAR100` is the path to that dataset."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import (
    PLAIN_PYTORCH,
    BenchmarkContext,
    ResultRow,
    compare_interleaved,
    get_optional_variable,
    measure_wall_time,
    run_python,
)

#: The step count, batch size and recipe overrides of each workload.
_WORKLOADS = {
    "Step of a ResNet-14, four times as wide, batch 128": (
        10,
        128,
        "model.depth=14",
        "model.width=4",
        "model.shortcut=project",
    ),
    "timm's ResNet-18 step at 224 pixels, batch 16": (15, 16, "model=timm/resnet18", "resize=224"),
    "ResNet-32 step, batch 37": (100, 37),
}


def benchmark_untuned(context: BenchmarkContext) -> Iterator[ResultRow]:
    for workload, (step_count, batch_size, *overrides) in _WORKLOADS.items():
        yield _compare_step_time(context, workload, step_count, batch_size, *overrides)
    if source := get_optional_variable("CIFAR100"):
        (scratch_directory := context.allocate_path()).mkdir()
        yield _compare_step_time(
            BenchmarkContext(source, scratch_directory, "cifar100"), "ResNet-32 step on CIFAR-100, batch 128", 40, 128
        )


def benchmark_growth(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare 500 checkpoints with 50. The sweep and the report should scale at most linearly."""
    data_directory, commands = context.allocate_path(), {}
    context.run_trainyard("prepare", "--dataset=sample", out=data_directory)
    for checkpoint_count in (50, 500):
        run_directory = context.allocate_path()
        evaluation_directory = context.allocate_path()
        overrides = [f"steps={checkpoint_count}", "checkpoint_every=1", "batch_size=8"]
        context.run_trainyard(
            "train", f"--data={data_directory}", "--recipe=sample", "--set", *overrides, out=run_directory
        )
        context.run_trainyard(
            *(sweep_command := ["evaluate", f"--data={data_directory}", f"--run={run_directory}", "--limit=100"]),
            out=evaluation_directory,
        )
        commands[checkpoint_count] = {
            "Sweep": sweep_command,
            "Report": ["report", f"--evaluation={evaluation_directory}"],
        }
    for step, small_command in commands[50].items():
        time_small, time_large = (
            partial(measure_wall_time, context.run_trainyard, *command)
            for command in (small_command, commands[500][step])
        )
        yield compare_interleaved(f"{step} of 500 checkpoints", "the same of 50", time_small, time_large)


def _compare_step_time(
    context: BenchmarkContext, workload: str, step_count: int, batch_size: int, *overrides: str
) -> ResultRow:
    run_directory = context.train_one_step(*overrides)
    return compare_interleaved(
        workload,
        "stock DataLoader loop",
        lambda: float(run_python(*PLAIN_PYTORCH, "train", context.npz_path, step_count, batch_size, run_directory)),
        lambda: context.measure_step_time(
            step_count, "--set", f"batch_size={batch_size}", f"checkpoint_every={step_count}", *overrides
        ),
    )
