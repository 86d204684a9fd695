"""Trains one recipe with each strategy, on the same number of samples, and prints the test accuracies as JSON.

    python benchmarks/strategies.py --data data/cifar10 --workers 2 --set epochs=4 batch_size=128

Each run is evaluated at its last step, so that no strategy benefits from checkpoint selection.
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from typing import Annotated

import cyclopts

from trainyard.cli import invoke_command
from trainyard.schemas.settings.registry import STRATEGIES


def main(
    *,
    data: str,
    recipe: str = "sample",
    overrides: Annotated[tuple[str, ...], cyclopts.Parameter("--set", consume_multiple=True)] = (),
    workers: int = 2,
    servers: int = 2,
    strategies: tuple[str, ...] = tuple(STRATEGIES),
) -> None:
    accuracies = {}
    for name in strategies:
        strategy_overrides = [*overrides, f"strategy.name={name}"]
        if name.endswith("servers"):
            strategy_overrides.append(f"strategy.servers={servers}")
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
            run_directory, evaluation_directory = f"{directory}/run", f"{directory}/evaluation"
            invoke_command(
                [
                    "train",
                    "--data",
                    data,
                    "--recipe",
                    recipe,
                    f"--workers={workers}",
                    "--out",
                    run_directory,
                    "--set",
                    *strategy_overrides,
                ]
            )
            result = invoke_command(
                [
                    "evaluate",
                    "--data",
                    data,
                    "--run",
                    run_directory,
                    "--checkpoints",
                    "latest",
                    "--out",
                    evaluation_directory,
                ]
            )
        accuracies[name] = result.accuracy
    print(json.dumps(accuracies, indent=1))


if __name__ == "__main__":
    cyclopts.run(main)
