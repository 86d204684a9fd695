"""Trains several times in one process, and prints the duration of every run except the first, which is the warmup.

Usage: python -m benchmarks.warm_training DATA_DIRECTORY COMPILE_MODE RUN_DIRECTORY...
"""

import json
import sys
from contextlib import redirect_stdout

from trainyard.cli import invoke_command

data_directory, compile_mode, *run_directories = sys.argv[1:]
with redirect_stdout(sys.stderr):
    results = [
        invoke_command(
            [
                "train",
                f"--data={data_directory}",
                f"--out={run_directory}",
                "--set",
                f"seed={seed}",
                f"compile={compile_mode}",
            ]
        )
        for seed, run_directory in enumerate(run_directories)
    ]
print(json.dumps([result.seconds for result in results[1:]]))
