"""Measures how the CPU time and peak memory of each command grow with ten times the data.

Usage: python -m benchmarks.scale images|classes|incremental [options]. Set OMP_NUM_THREADS=1.
"""

import io
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from cyclopts import App
from PIL import Image

app = App()

_READ_DATASET_CODE = """
from trainyard.data.prepared_dataset import SPLITS, PreparedDataset
from trainyard.storage import parse_storage_path
dataset = PreparedDataset(parse_storage_path(sys.argv[1]))
for split in SPLITS:
    dataset.read_image_names(split), dataset.read_digests(split), dataset.read_labels(split)
    sum(1 for _ in dataset.iter_chunks(split))
"""
_RUN_COMMAND_CODE = "import trainyard.cli; trainyard.cli.invoke_command(sys.argv[1:])"
_LINEAR_MODEL_OVERRIDES = [
    "stream=always",
    "model.hidden=[]",
    "resize=8",
    "epochs=1",
    "batch_size=64",
    "checkpoint_every=1epoch",
]


@app.command(name="images")
def scale_image_count(*, count: int = 1000, image_size: int = 224, every_step: bool = False) -> None:
    """Compare `count` JPEGs in ten classes with ten times as many JPEGs."""
    _print_comparison(
        {
            f"{scaled_count:,} of {image_size} pixels": (scaled_count, 10, image_size)
            for scaled_count in (count, 10 * count)
        },
        every_step,
    )


@app.command(name="classes")
def scale_class_count(*, count: int = 2200, every_step: bool = False) -> None:
    """Compare `count` classes of three 8x8 images with ten times as many classes."""
    _print_comparison(
        {f"{scaled_count:,} classes": (3 * scaled_count, scaled_count, 8) for scaled_count in (count, 10 * count)},
        every_step,
    )


@app.command(name="incremental")
def measure_incremental_prepare(*, count: int = 2000, image_size: int = 400) -> None:
    """Prepare `count` images at 224 pixels, then add 1% more images and prepare again."""
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "source")
        prepare_arguments = [
            "prepare",
            "--dataset=folder",
            f"--source={source}",
            "--image-size=224",
            f"--out={directory}/data",
        ]
        for name, indices in (("initial", range(count)), ("incremental", range(count, count + count // 100))):
            _write_images(source, indices, 10, image_size)
            print("{}: {:.1f} s, {} MiB".format(name, *_measure_process(_RUN_COMMAND_CODE, *prepare_arguments)))


def _print_comparison(sizes: dict[str, tuple[int, int, int]], every_step: bool) -> None:
    print(f"| Step | {' | '.join(sizes)} |\n|---|---|---|")
    small, large = (dict(_measure_steps(*size, every_step)) for size in sizes.values())
    for step in small:
        print(f"| {step} | {' | '.join('{:.1f} s, {} MiB'.format(*costs[step]) for costs in (small, large))} |")


def _measure_steps(
    count: int, class_count: int, image_size: int, every_step: bool
) -> Iterator[tuple[str, tuple[float, int]]]:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "source")
        _write_images(source, range(count), class_count, image_size)
        data_flag, model_flag = f"--data={directory}/prepare", f"--model={directory}/evaluate"
        yield (
            "prepare",
            _measure_process(
                _RUN_COMMAND_CODE, "prepare", "--dataset=folder", f"--source={source}", f"--out={directory}/prepare"
            ),
        )
        yield "read dataset", _measure_process(_READ_DATASET_CODE, f"{directory}/prepare")
        arguments_by_step = {
            "train": [data_flag, "--recipe=mlp", *(f"--set={override}" for override in _LINEAR_MODEL_OVERRIDES)],
            "evaluate": [data_flag, f"--run={directory}/train"],
            "attack": [data_flag, model_flag, "--attack=fgsm"],
            "export": [model_flag],
            "report": [
                f"--evaluation={directory}/evaluate",
                f"--attack={directory}/attack",
                f"--export={directory}/export",
            ],
            "predict": [f"--model={directory}/export", source],
        }
        for step, arguments in arguments_by_step.items() if every_step else ():
            yield step, _measure_process(_RUN_COMMAND_CODE, step, *arguments, f"--out={directory}/{step}")


def _write_images(directory: Path, indices: range, class_count: int, image_size: int) -> None:
    """Write one distinct JPEG per index. They must differ, because prepare assigns duplicates to the same split."""
    for index in indices:
        noise = np.random.default_rng(index).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((image_size, image_size), Image.Resampling.NEAREST).save(
            content := io.BytesIO(), "JPEG"
        )
        path = directory / f"n{index % class_count:08}" / f"image-{index:08}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.getvalue())


def _measure_process(code: str, *arguments: object) -> tuple[float, int]:
    """Run `code` in a new interpreter, and return its CPU seconds and peak RSS in MiB.

    The child reads its peak from /proc, because `getrusage` would include the memory of this process.
    """
    start_cpu_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    program = f"import sys\n{code}\nprint(open('/proc/self/status').read())"
    process = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{process.stderr}")
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_time
    return seconds, round(int(process.stdout.rpartition("VmHWM:")[2].split()[0]) / 1024)


if __name__ == "__main__":
    app()
