"""Fake model versions, whose files contain a model name instead of a network."""

import itertools
import json
import re

from tests.fixtures.artifacts import read_result_files
from trainyard.release.registry import add_version
from trainyard.release.versions import CurrentVersion, list_versions
from trainyard.schemas.results.release import ModelVersionMetadata
from trainyard.storage.model_repository import resolve_current_version

CLIENT_FILE_CONTENTS = {
    "classes.json": b'["cat", "dog"]',
    "preprocessing.json": b'{"channels": 3, "height": 8, "width": 8}',
    "calibration.json": b"{}",
    "preprocess.py": b"",
}


def build_version_files(model_name):
    """Return the content of each file of a version. All but the client's files end with `model_name`."""
    prefixes = {"model.onnx": "network", "model.safetensors": "weights", "report.html": "report"}
    return {name: f"{prefix} {model_name}".encode() for name, prefix in prefixes.items()} | CLIENT_FILE_CONTENTS


def add_fake_version(location, model_name):
    metadata = ModelVersionMetadata(kind="report", inputs={"model": model_name})
    return add_version(location, build_version_files(model_name), metadata)


def read_current_model(location):
    """Return the current model's name. Assert that the server, the history and `--model` agree on its version."""
    result = CurrentVersion.read(location).result
    served_version = read_served_version(location)
    assert served_version == result.version == result.switches[-1].version == list_versions(location).current
    assert resolve_current_version(location) == location / f"model/{served_version}"
    model_name = result.inputs["model"]
    assert read_result_files(location / result.folder) == build_version_files(model_name)
    assert (location / f"model/labels-{served_version}.txt").exists()
    assert location.list_directories() == ["model"]  # Triton fails on any other directory
    return model_name


def read_served_version(location):
    """Return the number of the version that Triton would load from `location`."""
    return int(re.search(rb"versions: (\d+)", (location / "model/config.pbtxt").read())[1])


def assert_derived_files_are_current(location):
    """Assert that result.json and the manifest name the served version."""
    version = read_served_version(location)
    assert json.loads((location / "result.json").read())["folder"] == f"model/{version}"
    assert f"trainyard/version: '{version}'" in (location / "inference-service.yaml").read().decode()


def iterate_mutation_numbers(location, start=1):
    """Yield the numbers for `inject_before_mutation`: all on a local disk, and every fifth on S3, which is slower."""
    return itertools.count(start, 1 if location.is_local else 5)
