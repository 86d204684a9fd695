"""Defines each pipeline step on tiny inputs. Variants with different seeds produce different results."""

import contextlib
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from tests.fixtures.artifacts import read_result_files
from tests.fixtures.commands import build_arguments
from trainyard.cli import invoke_command
from trainyard.storage import parse_storage_path
from trainyard.storage.model_repository import resolve_current_version

#: Name prefixes of the files that contain no timestamp, apart from the report's date.
_DETERMINISTIC_PREFIXES = (
    "train-",
    "validation-",
    "test-",
    "model.safetensors",
    "model.onnx",
    "adversarial",
    "report.html",
)
_DATE_PATTERN = re.compile(rb"<time>.*?</time>")


def read_current_files(location):
    """Verify the result in `location`, and return its files, or those of a published location's current version."""
    files = read_result_files(location)
    return files if (version := resolve_current_version(location)) == location else read_result_files(version)


def select_deterministic_files(files):
    return {
        name: _DATE_PATTERN.sub(b"", content)
        for name, content in files.items()
        if name.startswith(_DETERMINISTIC_PREFIXES)
    }


@dataclass
class StepVariant:
    """A step and its flags. Construction runs the step once to produce the expected files."""

    step: str
    flags: dict
    reference_directory: Path  # the output of a run without faults
    required_input: Path  # a file without which the step must fail

    def __post_init__(self):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            # Run in this process, so that later forks inherit every module that the step imports.
            invoke_command(self.build_command(self.reference_directory))
        files = read_current_files(parse_storage_path(self.reference_directory))
        self.expected_files = select_deterministic_files(files)
        self.max_file_size = max(map(len, files.values()))

    def build_command(self, output_uri):
        return build_arguments(
            self.step, **{"to" if self.step == "publish" else "out": os.fspath(output_uri)}, **self.flags
        )

    def get_required_input(self, _output_uri):
        return parse_storage_path(self.required_input)


@dataclass
class RollbackVariant:
    """A rollback to `version`, which the variant `publish` has added."""

    publish: StepVariant
    version: int

    def __post_init__(self):
        self.expected_files, self.max_file_size = self.publish.expected_files, self.publish.max_file_size

    def build_command(self, output_uri):
        return build_arguments("rollback", to=output_uri, version=self.version, reason=f"to {self.version}")

    def get_required_input(self, output_uri):
        return parse_storage_path(output_uri) / f"model/{self.version}/model.onnx"


def create_variants(root, seed):
    """Return one variant of every step, keyed by step name. `seed` is also the version to roll back to."""
    image_directory = _write_noise_images(root / "images", seed)
    data, run, evaluation, export, report = (
        root / name for name in ("prepare", "train", "evaluate", "export", "report")
    )
    overrides = ["steps=12", "batch_size=8", "checkpoint_every=4", "model.hidden=8", "threads=1", "precision=fp32"]
    steps = {
        "prepare": ({"dataset": "folder", "source": image_directory}, image_directory / "1/9.png"),
        "train": ({"data": data, "recipe": "mlp", "set": overrides}, data / "train-00000.safetensors"),
        "evaluate": ({"data": data, "run": run}, data / "test-00000.safetensors"),
        "attack": ({"data": data, "model": evaluation, "attack": "fgsm"}, evaluation / "model.safetensors"),
        "export": ({"model": evaluation}, evaluation / "model.safetensors"),
        "report": ({"evaluation": evaluation, "promotion": "force"}, evaluation / "result.json"),
        "publish": ({"export": export, "report": report}, report / "report.html"),
    }
    variants = {
        name: StepVariant(name, flags, root / name, required_input) for name, (flags, required_input) in steps.items()
    }
    return variants | {"rollback": RollbackVariant(variants["publish"], version=seed)}


def _write_noise_images(directory, seed):
    for label, images in enumerate(np.random.default_rng(seed).integers(0, 256, (2, 20, 8, 8, 3), np.uint8)):
        (directory / str(label)).mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(directory / f"{label}/{index}.png")
    return directory
