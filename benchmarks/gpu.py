"""Benchmarks that require a GPU.

`AIRBENCH` and `HIVERGE` are paths to checkouts of two CIFAR-10 training speed records.
"""

import contextlib
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.attack import measure_attack, run_reference_attack, run_trainyard_attack
from benchmarks.harness import (
    PLAIN_PYTORCH,
    BenchmarkContext,
    ResultRow,
    compare_interleaved,
    get_optional_variable,
    run_python,
    time_call,
)
from benchmarks.reference.plain_pytorch import load_network
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.evaluation.attacks.threat_model import ThreatModel
from trainyard.runtime.device import initialize_device
from trainyard.storage import parse_storage_path

SEED_COUNT = 10
_COMPILED_STEP_COUNT = 10_000
_ATTACK_IMAGE_COUNT = 250  # one AutoAttack batch


def benchmark_records(context: BenchmarkContext) -> Iterator[ResultRow]:
    if checkout := get_optional_variable("AIRBENCH"):
        run_directories = [context.allocate_path() for _ in range(SEED_COUNT)]
        pairs = [
            (
                _run_record_script(context, "airbench", checkout),
                time_call(
                    context.run_trainyard,
                    "train",
                    f"--data={context.data_directory}",
                    f"--set=seed={seed}",
                    out=run_directory,
                )[0],
            )
            for seed, run_directory in enumerate(run_directories)
        ]
        reference_results, trainyard_results = zip(*pairs, strict=True)
        seconds, accuracies = zip(*reference_results, strict=True)
        reference_name = f"eager airbench: {statistics.mean(accuracies):.2%}"
        yield ResultRow(
            f"Cold `train`, {SEED_COUNT} seeds: {_compute_mean_tta_accuracy(context, run_directories):.2%}",
            reference_name,
            list(seconds),
            list(trainyard_results),
        )
    if checkout := get_optional_variable("HIVERGE"):
        accuracies, seconds = zip(*_run_record_script(context, "hiverge", checkout, SEED_COUNT)[1], strict=True)
        for compile_mode in ("never", "always"):
            run_directories = [context.allocate_path() for _ in range(SEED_COUNT + 1)]
            trainyard_results = json.loads(
                run_python("-m", "benchmarks.warm_training", context.data_directory, compile_mode, *run_directories)
            )
            workload = (
                f"Warm, with `compile={compile_mode}`: {_compute_mean_tta_accuracy(context, run_directories[1:]):.2%}"
            )
            yield ResultRow(workload, f"hiverge: {statistics.mean(accuracies):.2%}", list(seconds), trainyard_results)


def benchmark_compiled_step(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield compare_interleaved(
        "ResNet-32 step, batch 128",
        "`torch.compile` in reduce-overhead mode, once compiled",
        lambda: float(run_python(*PLAIN_PYTORCH, "compiled", context.npz_path, _COMPILED_STEP_COUNT)),
        lambda: context.measure_step_time(_COMPILED_STEP_COUNT),
    )


def benchmark_attack(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare `auto` with AutoAttack. The network is adversarially trained, so that neither attack ends early."""
    run_directory = context.allocate_path()
    overrides = ["epochs=3", "adversary.method=nfgsm", "model.depth=8"]
    context.run_trainyard(
        "train", f"--data={context.data_directory}", "--recipe=resnet32", "--set", *overrides, out=run_directory
    )
    yield _compare_attacks(
        load_network(str(run_directory)),
        *PreparedDataset(parse_storage_path(context.data_directory)).load_splits("test", limit=_ATTACK_IMAGE_COUNT),
    )


def _compare_attacks(model: nn.Module, images: np.ndarray, labels: np.ndarray) -> ResultRow:
    device = initialize_device("cuda")
    model = model.to(device).requires_grad_(False)
    arguments = (model, torch.tensor(images, device=device) / 255, torch.tensor(labels, device=device))
    trainyard_results, reference_results = (
        measure_attack(partial(attack, *arguments, "auto", ThreatModel("linf", 8 / 255)))
        for attack in (run_trainyard_attack, run_reference_attack)
    )
    workload = f"`auto` on {len(labels):,} images: {trainyard_results['robust']} robust"
    return ResultRow(
        workload,
        f"AutoAttack: {reference_results['robust']} robust",
        [reference_results["seconds"]],
        [trainyard_results["seconds"]],
    )


def _run_record_script(context: BenchmarkContext, name: str, checkout: str, *arguments: object) -> tuple[float, Any]:
    """Write the dataset cache that the record scripts expect, run one, and return its wall time and JSON output."""
    if not (cache_directory := context.scratch_directory / "cifar10").exists():
        cache_directory.mkdir()
        arrays = np.load(context.npz_path)
        for split in ("train", "test"):
            images, labels = torch.tensor(arrays[split]).permute(0, 2, 3, 1), torch.tensor(arrays[f"{split}_labels"])
            torch.save(
                {"images": images.contiguous(), "labels": labels, "classes": []}, cache_directory / f"{split}.pt"
            )
    script, checkout = Path(__file__).parent.resolve() / "reference/records.py", os.path.realpath(checkout)
    with contextlib.chdir(context.scratch_directory):
        seconds, stdout = time_call(run_python, script, name, checkout, *arguments)
    return seconds, json.loads(stdout.splitlines()[-1])


def _compute_mean_tta_accuracy(context: BenchmarkContext, run_directories: Sequence[Path]) -> float:
    """Return the mean accuracy of the runs' latest checkpoints, with test-time augmentation."""
    results = (
        context.run_trainyard(
            "evaluate", f"--data={context.data_directory}", f"--run={run_directory}", "--checkpoints=latest"
        )
        for run_directory in run_directories
    )
    return statistics.mean(result["tta_accuracy"] for result in results)
