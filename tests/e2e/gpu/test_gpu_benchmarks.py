"""Smoke test for the GPU benchmarks."""

import os
import subprocess
import sys

from tests.fixtures.commands import REPOSITORY_ROOT


def test_gpu_benchmarks_print_result_rows(cifar_source):
    """Run one trial of each GPU benchmark that requires no external checkout."""
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks", cifar_source, "compiled-step", "attack"],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"TRIALS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        timeout=360,
        check=True,
    )
    print(f"\n{process.stdout}")
    assert process.stdout.count("x |") == 2
