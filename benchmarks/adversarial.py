"""Measures the clean and robust accuracy of a small network with each adversarial training method.

Usage: python -m benchmarks.adversarial CIFAR_SOURCE
"""

import sys
import tempfile
from pathlib import Path

from torch import nn

from benchmarks.harness import BenchmarkContext

NETWORK = "benchmarks.adversarial:build_network"


def build_network(num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(3, 32), (32, 64), (64, 64)]:
        layers += [nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, num_classes))


def main(context: BenchmarkContext) -> None:
    print("| Training | Clean | Under `auto` at 8/255 |\n|---|---|---|")
    for method in (None, "nfgsm", "pgd", "trades"):
        adversary_overrides = [f"adversary.method={method}", "adversary.steps=5"] if method else ["adversary=null"]
        data_flag, run_directory = f"--data={context.data_directory}", context.allocate_path()
        context.run_trainyard(
            "train",
            data_flag,
            "--recipe=robust",
            "--set",
            f"model={NETWORK}",
            "epochs=5",
            "batch_size=128",
            "optimizer.lr=0.05",
            *adversary_overrides,
            out=run_directory,
        )
        result = context.run_trainyard(
            "attack", data_flag, f"--model={run_directory}", f"--network={NETWORK}", "--limit=1000"
        )
        clean_accuracy = result["clean_correct"] / result["count"]
        robust_accuracy = result["results"][0]["robust_accuracy"]
        print(
            f"| {f'`{method}`' if method else 'No adversary'} | {clean_accuracy:.1%} | {robust_accuracy:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(BenchmarkContext(sys.argv[1], Path(scratch_directory)))
