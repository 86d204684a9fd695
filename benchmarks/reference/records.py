"""Runs a CIFAR-10 speed record from its checkout. The working directory must contain that script's dataset cache.

The last output line is JSON: the accuracy with test-time augmentation and, for hiverge, the duration of each warm run.
"""

import importlib
import json
import sys
from pathlib import Path

import torch


def run_airbench(checkout: Path) -> object:
    sys.path.insert(0, str(checkout / "legacy"))
    return importlib.import_module("airbench94").main(0)


def run_hiverge(checkout: Path, run_count: str) -> object:
    sys.path.insert(0, str(checkout))
    script = importlib.import_module("cifar10_speedrun")
    model = script.CifarNet().cuda().to(memory_format=torch.channels_last)
    model.compile(mode="max-autotune")
    script.main("warmup", model)
    return [script.main(run_index + 1, model)[1:] for run_index in range(int(run_count))]


if __name__ == "__main__":
    name, checkout, *arguments = sys.argv[1:]
    print("\n" + json.dumps({"airbench": run_airbench, "hiverge": run_hiverge}[name](Path(checkout), *arguments)))
