"""Measures the accuracy and cost of recipes, and compares them with timm's scripts.

`TIMM_SOURCE` is the path to a checkout of timm. Times are the CPU time of whole commands, including child processes.
"""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import (
    TRIAL_COUNT,
    BenchmarkContext,
    ResultRow,
    get_child_cpu_time,
    get_optional_variable,
    run_python,
)
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.models.architectures.model_zoo import download_pretrained_weights
from trainyard.runtime.device import resolve_compute_dtype
from trainyard.schemas.recipes import load_recipe
from trainyard.storage import parse_storage_path

#: The flags with which timm's scripts run fastest on a CPU.
TIMM_CPU_FLAGS = ["--device=cpu", "--workers=1", "--channels-last"]
if resolve_compute_dtype(torch.device("cpu")) == torch.bfloat16:
    TIMM_CPU_FLAGS += ["--amp", "--amp-dtype=bfloat16"]
#: The `finetune` recipe was tuned on a subset of this many leading images of each class.
_TUNING_IMAGES_PER_CLASS = 500


@dataclass
class _Measurements:
    """The CPU time and accuracy of each trial of one configuration."""

    seconds: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)

    @contextmanager
    def record_cpu_time(self) -> Iterator[None]:
        start_cpu_time = get_child_cpu_time()
        yield
        self.seconds.append(get_child_cpu_time() - start_cpu_time)

    def __str__(self) -> str:
        return ", ".join(f"{accuracy:.1%}" for accuracy in self.accuracies)


def benchmark_timm(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare the `timm` recipe with timm's train.py, using a different seed in each trial."""
    if not (timm_directory := get_optional_variable("TIMM_SOURCE")):
        return
    epochs, image_count = 8, 10_240
    image_directory = write_image_directory(
        context, train=[image_count // 10] * 10, validation=[50] * 10, test=[500] * 10
    )
    data_directory = _prepare_dataset(context, image_directory)
    metadata = PreparedDataset(parse_storage_path(data_directory)).metadata
    model_flags = [
        f"--data-dir={image_directory}",
        "--model=resnet10t",
        "--num-classes=10",
        "--img-size=32",
        "--crop-pct=1",
    ]
    model_flags += ["--mean", *metadata.mean, "--std", *metadata.std]
    flags = f"""
        --batch-size=128 --opt=adamw --lr=2e-3 --weight-decay=0.05 --clip-grad=1 --smoothing=0.1
        --sched=cosine --sched-on-updates --epochs={epochs - 1} --warmup-epochs=1 --warmup-prefix --warmup-lr=0
        --scale 0.35 1 --train-interpolation=bilinear --aa=rand-m9-mstd0.5-inc1 --reprob=0.25 --mixup=0.2 --cutmix=1
        --model-ema --model-ema-decay={1 - 128 / (0.02 * epochs * image_count)}
    """.split()
    overrides = ["model.name=timm/resnet10t", f"epochs={epochs}", f"schedule.warmup=1/{epochs}"]
    reference, measurements = _Measurements(), _Measurements()
    for seed in range(TRIAL_COUNT):
        with reference.record_cpu_time():
            checkpoint = (
                _train_with_timm(context, timm_directory, *model_flags, *flags, f"--seed={seed}") / "last.pth.tar"
            )
        reference.accuracies.append(_evaluate_with_timm(timm_directory, checkpoint, *model_flags, "--use-ema"))
        with measurements.record_cpu_time():
            run_directory = _train_model(context, data_directory, "timm", *overrides, f"seed={seed}")
        measurements.accuracies.append(_evaluate_latest_checkpoint(context, data_directory, run_directory)["accuracy"])
    workload = f"ResNet-10t in timm's style, {epochs} epochs of {image_count:,} CIFAR-10 images ({measurements})"
    yield ResultRow(workload, f"timm's train.py ({reference})", reference.seconds, measurements.seconds)


def benchmark_long_tail(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare the balanced accuracy of each `balance` mode on CIFAR-10 with class sizes from 5,000 down to 50."""
    images_per_class = np.geomspace(5000, 50, 10).round().astype(int).tolist()
    data_directory = _prepare_dataset(
        context, write_image_directory(context, train=images_per_class, test=[500] * 10), "--validation=0"
    )
    measurements_by_variant = {balance: _Measurements() for balance in ("none", "sampling", "weights", "scores")}
    for seed in range(TRIAL_COUNT):
        for balance, measurements in measurements_by_variant.items():
            with measurements.record_cpu_time():
                run_directory = _train_model(context, data_directory, "quick", f"balance={balance}", f"seed={seed}")
            measurements.accuracies.append(
                _evaluate_latest_checkpoint(context, data_directory, run_directory)["balanced_accuracy"]
            )
    unbalanced = measurements_by_variant.pop("none")
    for balance, measurements in measurements_by_variant.items():
        workload = f"`quick` on CIFAR-10 at 100 to 1, balance={balance} ({measurements})"
        yield ResultRow(workload, f"no balancing ({unbalanced})", unbalanced.seconds, measurements.seconds)


def benchmark_finetuning(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Compare the time from an image directory to an exported, fine-tuned model.

    The images are from CIFAR-10, upscaled to 256 pixels. trainyard and timm fine-tune the same weights at the same
    resolution. timm is rerun with twice the epochs if its accuracy is more than one percentage point lower.
    """
    if not (timm_directory := get_optional_variable("TIMM_SOURCE")):
        return
    recipe = load_recipe("finetune")
    name, image_size = recipe.model.name.removeprefix("timm/"), recipe.resize
    # Exclude the download from both timings.
    download_pretrained_weights(recipe.model.name, (3, image_size, image_size))
    image_directory = write_image_directory(
        context, 256, "jpg", offset=_TUNING_IMAGES_PER_CLASS, train=[30] * 10, validation=[3] * 10, test=[30] * 10
    )
    measurements_by_variant = {"by default": _Measurements(), "linear probe only": _Measurements()}
    for measurements, overrides in zip(
        measurements_by_variant.values(), (["seed=0"], ["steps=1", "freeze=!head.*"]), strict=True
    ):
        with measurements.record_cpu_time():
            data_directory = _prepare_dataset(context, image_directory)
            run_directory = _train_model(context, data_directory, "auto", *overrides)
            context.run_trainyard("export", f"--model={run_directory}")
        measurements.accuracies.append(_evaluate_latest_checkpoint(context, data_directory, run_directory)["accuracy"])
    model_flags = [
        f"--data-dir={image_directory}",
        f"--model={name}",
        "--num-classes=10",
        f"--img-size={image_size}",
        "--crop-pct=1",
    ]
    model_flags += ["--model-kwargs", f"img_size={image_size}"]
    flags = shlex.split("""
        --pretrained --batch-size=16 --opt=adamw --lr=2e-4 --layer-decay=0.65 --weight-decay=0.05 --clip-grad=1
        --sched=cosine --sched-on-updates --warmup-epochs=0 --scale 0.5 1 --color-jitter=0 --head-init-scale=0
    """)
    for epochs in (2, 4):
        reference = _Measurements()
        with reference.record_cpu_time():
            checkpoint = (
                _train_with_timm(context, timm_directory, *model_flags, *flags, f"--epochs={epochs}") / "last.pth.tar"
            )
            run_python("-m", "benchmarks.reference.timm_export", name, image_size, checkpoint)
        reference.accuracies.append(_evaluate_with_timm(timm_directory, checkpoint, *model_flags))
        reference_name = f"timm's train.py for {epochs} epochs, and its export ({reference})"
        for variant, measurements in measurements_by_variant.items():
            yield ResultRow(
                f"300 JPEGs to an exported model, {variant} ({measurements})",
                reference_name,
                reference.seconds,
                measurements.seconds,
            )
        if reference.accuracies[0] >= measurements_by_variant["by default"].accuracies[0] - 0.01:
            return


def write_image_directory(
    context: BenchmarkContext, image_size: int = 32, suffix: str = "png", offset: int = 0, **images_per_class: list[int]
) -> Path:
    """Write CIFAR images as SPLIT/CLASS/INDEX.`suffix` files, and return the root directory.

    `images_per_class` maps each split to its class sizes. The first `offset` images of each class are skipped.
    """
    image_directory, dataset = context.allocate_path(), PreparedDataset(parse_storage_path(context.data_directory))
    for split, class_sizes in images_per_class.items():
        images, labels = dataset.load_splits("test" if split == "test" else "train")
        for label, count in enumerate(class_sizes):
            (class_directory := image_directory / split / dataset.metadata.classes[label]).mkdir(parents=True)
            indices = np.flatnonzero(labels == label)[offset:]
            for index in indices[-count:] if split == "validation" else indices[:count]:
                image = Image.fromarray(images[index].transpose(1, 2, 0))
                image.resize((image_size, image_size), Image.Resampling.BICUBIC).save(
                    class_directory / f"{index}.{suffix}"
                )
    return image_directory


def _prepare_dataset(context: BenchmarkContext, image_directory: Path, *flags: str) -> Path:
    data_directory = context.allocate_path()
    context.run_trainyard("prepare", "--dataset=folder", f"--source={image_directory}", *flags, out=data_directory)
    return data_directory


def _train_model(context: BenchmarkContext, data_directory: Path, recipe: str, *overrides: str) -> Path:
    run_directory = context.allocate_path()
    flags = [f"--data={data_directory}", f"--recipe={recipe}", "--set", *overrides]
    context.run_trainyard("train", *flags, out=run_directory)
    return run_directory


def _evaluate_latest_checkpoint(
    context: BenchmarkContext, data_directory: Path, run_directory: Path
) -> dict[str, float]:
    return context.run_trainyard(
        "evaluate", f"--data={data_directory}", f"--run={run_directory}", "--checkpoints=latest"
    )


def _train_with_timm(context: BenchmarkContext, timm_directory: str, *flags: object) -> Path:
    output_directory = context.allocate_path()
    output_flags = [f"--output={output_directory}", "--experiment=run"]
    run_python(f"{timm_directory}/train.py", *TIMM_CPU_FLAGS, *flags, *output_flags)
    return output_directory / "run"


def _evaluate_with_timm(timm_directory: str, checkpoint: Path, *flags: object) -> float:
    stdout = run_python(
        f"{timm_directory}/validate.py", *TIMM_CPU_FLAGS, *flags, "--split=test", f"--checkpoint={checkpoint}"
    )
    return json.loads(stdout.rpartition("--result")[2])["top1"] / 100
