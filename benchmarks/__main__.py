"""Compares trainyard with reference implementations, and prints a Markdown table.

Usage: python -m benchmarks CIFAR_SOURCE [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import elastic, gpu, kubeflow, recipes, steps, training, tuning, untuned, whole_job
from benchmarks.harness import BenchmarkContext, describe_hardware

BENCHMARKS = {
    "step": training.benchmark_step,
    "checkpointing": training.benchmark_checkpointing,
    "two-workers": training.benchmark_two_workers,
    "resize": elastic.benchmark_resize,
    "prepare": steps.benchmark_prepare,
    "sweep": steps.benchmark_sweep,
    "export": steps.benchmark_export,
    "predict": steps.benchmark_predict,
    "start-up": steps.benchmark_startup,
    "untuned": untuned.benchmark_untuned,
    "growth": untuned.benchmark_growth,
    "timm": recipes.benchmark_timm,
    "long-tail": recipes.benchmark_long_tail,
    "folder-to-model": recipes.benchmark_finetuning,
    "tune": tuning.benchmark_tune,
    "whole-job": whole_job.benchmark_whole_job,
    "kubeflow": kubeflow.benchmark_overhead,
}
if torch.cuda.is_available():
    BENCHMARKS |= {
        "records": gpu.benchmark_records,
        "compiled-step": gpu.benchmark_compiled_step,
        "attack": gpu.benchmark_attack,
    }

source, *names = sys.argv[1:]
if unknown_names := set(names) - set(BENCHMARKS):
    sys.exit(f"unknown benchmarks: {', '.join(unknown_names)}; choose from {', '.join(BENCHMARKS)}")
print(describe_hardware(), end="\n\n")
print("| Workload | Baseline | Baseline time | trainyard | Ratio |\n|---|---|---|---|---|", flush=True)
with tempfile.TemporaryDirectory() as scratch_directory:
    context = BenchmarkContext(source, Path(scratch_directory))
    for name in names or BENCHMARKS:
        for row in BENCHMARKS[name](context):
            print(row, flush=True)
