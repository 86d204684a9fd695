"""Measures the peak memory of training a large network, and the cost of training as the dataset grows. Linux only.

python -m benchmarks.large network --workers 2 optimizer.name=adamw
python -m benchmarks.large growth
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest import mock

import cyclopts
import numpy as np
import psutil

import trainyard
from benchmarks.harness import get_child_cpu_time, run_python
from trainyard.data.source import ExampleSet, IndexArray, PixelArray, SourceDataset, make_index_namer

app = cyclopts.App(help=__doc__)

_INPUT_SIZE, _CLASS_COUNT = 3 * 32 * 32, 10


@app.command(name="network")
def measure_large_network(
    *overrides: str, hidden: str = ",".join(["3160"] * 10), workers: int = 1, resume: bool = False
) -> None:
    """Print the peak RSS of training an MLP, as a multiple of the size of its weights.

    The default MLP has 100M parameters. The run checkpoints and validates twice. The peak includes Python and PyTorch.
    """
    widths = [_INPUT_SIZE, *map(int, hidden.split(",")), _CLASS_COUNT]
    weight_bytes = 4 * sum((in_features + 1) * out_features for in_features, out_features in pairwise(widths))
    recipe_overrides = [
        f"model.hidden={hidden}",
        "steps=4",
        "batch_size=16",
        "checkpoint_every=2",
        "validate_every=2",
        *overrides,
    ]
    with tempfile.TemporaryDirectory() as scratch_directory:
        data_directory, run_directory = Path(scratch_directory, "data"), Path(scratch_directory, "run")
        run_python("-m", "trainyard", "prepare", "--dataset=sample", f"--out={data_directory}")
        command = [
            f"--data={data_directory}",
            f"--out={run_directory}",
            f"--workers={workers}",
            "--recipe=mlp",
            "--set",
            *recipe_overrides,
        ]
        peaks = {"fresh": _measure_training_peak_rss(*command)}
        if resume:
            (run_directory / "result.json").unlink()
            max((run_directory / "checkpoints").iterdir()).unlink()
            peaks["resumed"] = _measure_training_peak_rss(*command)
    print(
        json.dumps(
            {"parameters": weight_bytes // 4}
            | {name: round(peak_bytes / weight_bytes, 2) for name, peak_bytes in peaks.items()}
        )
    )


@app.command(name="growth")
def measure_dataset_growth(*overrides: str, sizes: str = "22000x2200,220000x2200,220000x22000") -> None:
    """Stream one epoch of synthetic data through a small MLP, for each IMAGESxCLASSES entry in `sizes`."""
    recipe_overrides = [
        "model.hidden=16",
        "epochs=1",
        "batch_size=512",
        "stream=always",
        "balance=sampling",
        *overrides,
    ]
    for size in sizes.split(","):
        with tempfile.TemporaryDirectory() as scratch_directory:
            data_directory = _prepare_noise_dataset(Path(scratch_directory, "data"), *map(int, size.split("x")))
            start_cpu_time = get_child_cpu_time()
            peak_bytes = _measure_training_peak_rss(
                f"--data={data_directory}", f"--out={scratch_directory}/run", "--recipe=mlp", "--set", *recipe_overrides
            )
            print(
                json.dumps(
                    {
                        "size": size,
                        "MiB": peak_bytes >> 20,
                        "CPU seconds": round(get_child_cpu_time() - start_cpu_time, 1),
                    }
                )
            )


def _prepare_noise_dataset(output_directory: Path, image_count: int, class_count: int) -> Path:
    """Prepare the `sample` dataset, with its generator patched to return random noise."""

    def generate_noise(indices: IndexArray) -> PixelArray:
        return np.random.default_rng(indices[:1]).integers(256, size=(len(indices), 3, 32, 32), dtype=np.uint8)

    train = ExampleSet(np.arange(image_count) % class_count, generate_noise, make_index_namer("train"))
    test = ExampleSet(np.arange(class_count), lambda indices: ~generate_noise(indices), make_index_namer("test"))
    source = SourceDataset([f"class {index}" for index in range(class_count)], train, test, synthetic=True)
    with mock.patch("trainyard.data.readers.synthetic.generate_sample_dataset", return_value=source):
        trainyard.prepare(dataset="sample", out=output_directory)
    return output_directory


def _measure_training_peak_rss(*arguments: str) -> int:
    """Run `trainyard train`, and return the largest peak RSS (`VmHWM`) of any of its processes, in bytes."""
    command = [sys.executable, "-m", "trainyard", "train", "--device=cpu", *arguments]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, OSError):
            for member in [process, *process.children(recursive=True)]:
                matches = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{member.pid}/status").read_text())
                peak_bytes = max([peak_bytes, *(1024 * int(kibibytes) for kibibytes in matches)])
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{command} failed")
    return peak_bytes


if __name__ == "__main__":
    app()
