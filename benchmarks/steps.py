"""Benchmarks the pipeline steps other than training. Each command runs in a new process.

On a busy machine, `OMP_NUM_THREADS=1 python -m benchmarks.steps CIFAR sweep|export|predict` compares CPU time.
"""

import hashlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import cyclopts
import numpy as np
import pytest
from PIL import Image

from benchmarks.harness import (
    PLAIN_PYTORCH,
    BenchmarkContext,
    ResultRow,
    compare_interleaved,
    get_child_cpu_time,
    measure_wall_time,
    run_python,
)
from tests.fixtures import cifar
from tests.fixtures.s3_servers import run_minio_server

Timer = Callable[..., float]


def measure_cpu_time(function: Callable[..., object], *arguments: object) -> float:
    """Call `function` and return the CPU seconds of the processes that it starts."""
    start_cpu_time = get_child_cpu_time()
    function(*arguments)
    return get_child_cpu_time() - start_cpu_time


def benchmark_prepare(context: BenchmarkContext) -> Iterator[ResultRow]:
    arrays = np.load(context.npz_path)
    batches = {
        f"data_batch_{index + 1}": (arrays["train"][index::5], arrays["train_labels"][index::5]) for index in range(5)
    }
    files = {
        name: pickle.dumps({"data": images.reshape(-1, 3072).copy(), "labels": labels.tolist()}, 4)
        for name, (images, labels) in (batches | {"test_batch": (arrays["test"], arrays["test_labels"])}).items()
    } | {"batches.meta": pickle.dumps({"label_names": list("0123456789")})}
    content = cifar.make_archive({f"cifar-10-batches-py/{name}": file for name, file in files.items()})
    archive, digests = context.scratch_directory / "cifar-10-python.tar.gz", context.allocate_path()
    archive.write_bytes(content)
    digests.write_bytes(
        pickle.dumps({name: hashlib.md5(file).hexdigest() for name, file in (files | {"archive": content}).items()})
    )
    yield compare_interleaved(
        "prepare, from the python archive",
        "torchvision's check, extract and load",
        partial(measure_wall_time, run_python, *PLAIN_PYTORCH, "prepare", archive, digests),
        partial(
            measure_wall_time,
            context.run_trainyard,
            "prepare",
            f"--source={archive}",
            f"--sha256={hashlib.sha256(content).hexdigest()}",
        ),
    )


def benchmark_sweep(
    context: BenchmarkContext, timer: Timer = measure_wall_time, image_count: int = 10_000
) -> Iterator[ResultRow]:
    (directory := context.allocate_path()).mkdir()
    with run_minio_server(directory) as server, pytest.MonkeyPatch.context() as patch:
        bucket, correct_counts = server.create_bucket(patch), []
        overrides = ["--set", "steps=500", "checkpoint_every=10", "batch_size=64"]
        context.run_trainyard(
            "train", f"--data={context.data_directory}", "--recipe=resnet32", *overrides, out=f"{bucket}/run"
        )

        def run_reference() -> None:
            stdout = run_python(*PLAIN_PYTORCH, "sweep", context.npz_path, bucket.removeprefix("s3://"), image_count)
            correct_counts[:] = map(int, stdout.split())

        def run_trainyard() -> None:
            result = context.run_trainyard(
                "evaluate", f"--data={context.data_directory}", f"--run={bucket}/run", f"--limit={image_count}"
            )
            assert [round(row["test_accuracy"] * image_count) for row in result["checkpoints"]] == correct_counts

        workload = f"Sweep of 50 ResNet-32 checkpoints from S3 on {image_count:,} images, same counts"
        yield compare_interleaved(
            workload, "download, load, DataLoader", partial(timer, run_reference), partial(timer, run_trainyard)
        )


def benchmark_export(context: BenchmarkContext, timer: Timer = measure_wall_time) -> Iterator[ResultRow]:
    networks = {
        "ResNet-32": [],
        "timm's ViT-Tiny at 224 pixels": ["model=timm/vit_tiny_patch16_224", "resize=224"],
    }
    for name, overrides in networks.items():
        run_directory = context.train_one_step(*overrides)
        time_reference = partial(timer, run_python, *PLAIN_PYTORCH, "export", run_directory)
        time_trainyard = partial(timer, context.run_trainyard, "export", f"--model={run_directory}")
        yield compare_interleaved(
            f"Export of {name}, in three formats and checked",
            "`torch.onnx.export` alone",
            time_reference,
            time_trainyard,
        )


def benchmark_predict(context: BenchmarkContext, timer: Timer = measure_wall_time) -> Iterator[ResultRow]:
    export_directory = context.allocate_path()
    classes = context.run_trainyard("export", f"--model={context.train_one_step()}", out=export_directory)["classes"]
    images = np.load(context.npz_path)["test"]
    for count in (1, 5000):
        (directory := context.allocate_path() / "images").mkdir(parents=True)
        for index, image in enumerate(images[:count]):
            Image.fromarray(image.transpose(1, 2, 0)).save(directory / f"{index:05}.jpg")
        yield _compare_predict(
            context, timer, export_directory, directory.parent, classes, f"predict with ResNet-32, JPEGs: {count:,}"
        )


def _compare_predict(
    context: BenchmarkContext, timer: Timer, export_directory: Path, directory: Path, classes: list[str], workload: str
) -> ResultRow:
    labels = []

    def run_reference() -> None:
        labels[:] = [
            classes[int(index)]
            for index in run_python("-m", "benchmarks.reference.classify", export_directory, directory).split()
        ]

    def run_trainyard() -> None:
        result = context.run_trainyard("predict", f"--model={export_directory}", directory)
        assert [prediction["label"] for prediction in result["predictions"]] == labels

    return compare_interleaved(
        workload,
        "ImageFolder, DataLoader and `model.pt2`",
        partial(timer, run_reference),
        partial(timer, run_trainyard),
    )


def benchmark_startup(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare each step, on a minimal input, with the time to import PyTorch."""
    data_directory, run_directory, evaluation_directory = (context.allocate_path() for _ in range(3))
    commands = {
        "prepare": (["--dataset=sample"], data_directory),
        "train": ([f"--data={data_directory}", "--recipe=sample", "--set", "steps=1", "batch_size=2"], run_directory),
        "evaluate": ([f"--data={data_directory}", f"--run={run_directory}", "--limit=2"], evaluation_directory),
        "attack": ([f"--data={data_directory}", f"--model={evaluation_directory}", "--attack=fgsm", "--limit=2"], None),
        "export": ([f"--model={evaluation_directory}"], None),
        "report": ([f"--evaluation={evaluation_directory}"], None),
    }
    for name, (arguments, output_directory) in commands.items():
        context.run_trainyard(name, *arguments, out=output_directory)
        time_reference = partial(measure_wall_time, run_python, "-c", "import torch")
        time_trainyard = partial(measure_wall_time, context.run_trainyard, name, *arguments)
        yield compare_interleaved(f"{name}, on a minimal input", "`import torch`", time_reference, time_trainyard)


def main(source: str, *names: Literal["sweep", "export", "predict"], sweep_image_count: int = 10_000) -> None:
    benchmarks = {
        "sweep": partial(benchmark_sweep, image_count=sweep_image_count),
        "export": benchmark_export,
        "predict": benchmark_predict,
    }
    with tempfile.TemporaryDirectory() as scratch_directory:
        context = BenchmarkContext(source, Path(scratch_directory))
        for name in names:
            for row in benchmarks[name](context, measure_cpu_time):
                print(row, flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
