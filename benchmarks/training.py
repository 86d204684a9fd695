"""Benchmarks the duration of a training step."""

from collections.abc import Iterator

import torch

from benchmarks.harness import PLAIN_PYTORCH, BenchmarkContext, ResultRow, compare_interleaved, run_python

STEP_COUNT = 3000 if torch.cuda.is_available() else 100


def benchmark_step(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield compare_interleaved(
        "ResNet-32 step, batch 128",
        "stock DataLoader loop",
        lambda: float(run_python(*PLAIN_PYTORCH, "train", context.npz_path, STEP_COUNT)),
        lambda: context.measure_step_time(STEP_COUNT, f"--set=checkpoint_every={STEP_COUNT // 2}"),
    )


def benchmark_checkpointing(context: BenchmarkContext) -> Iterator[ResultRow]:
    checkpoint_interval = STEP_COUNT // 4
    yield compare_interleaved(
        f"The same, with a checkpoint every {checkpoint_interval} steps",
        "trainyard with none",
        lambda: context.measure_step_time(2 * STEP_COUNT, f"--set=checkpoint_every={2 * STEP_COUNT}"),
        lambda: context.measure_step_time(2 * STEP_COUNT, f"--set=checkpoint_every={checkpoint_interval}"),
    )


def benchmark_two_workers(context: BenchmarkContext) -> Iterator[ResultRow]:
    torchrun_arguments = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    yield compare_interleaved(
        "The same on two CPU workers, one thread each",
        "plain DDP in bf16, channels-last, with no input pipeline",
        lambda: float(
            run_python(*torchrun_arguments, "-m", "benchmarks.reference.ddp", "resnet32", 100, **environment)
        ),
        lambda: context.measure_step_time(
            100, "--workers=2", "--device=cpu", "--set", "threads=1", "checkpoint_every=50"
        ),
    )
