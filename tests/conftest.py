"""Environment isolation, and the fixtures that all test packages share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.fixtures.commands import QUICK_TRAINING_OVERRIDES, run_command
from tests.fixtures.elastic_jobs import start_elastic_job, uninterrupted_run  # noqa: F401 - fixtures
from tests.fixtures.s3_servers import run_minio_server, run_seaweedfs_server
from trainyard.storage.s3 import client

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("repeatable")
# One thread per process prevents parallel tests and workers from oversubscribing the CPU.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)  # this process has already imported PyTorch, and its results must match its subprocesses'
# Tests must not reach a real object store or cluster through the caller's environment.
for name in list(os.environ):
    if name.startswith(("AWS_", "KUBERNETES_", "KFP_", "KF_", "MLFLOW_")) or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ.update(dict.fromkeys(["KUBECONFIG", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull))


@pytest.fixture(autouse=True)
def restore_store_settings():
    """Restore the AWS_* variables, which an in-process task sets, and clear the cache of responding endpoints.

    The cache is stale if a later server reuses the port of an earlier one.
    """
    saved_variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    yield
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(saved_variables)
    client._responding_endpoints.clear()


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real datasets and models. Tests that use it are skipped if it is not configured."""
    if not (directory := os.environ.get("TRAINYARD_TEST_DATA")):
        pytest.skip("needs real data: set TRAINYARD_TEST_DATA (see CONTRIBUTING.md)")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def cifar_root(real_data_directory, tmp_path_factory):
    """A directory with the unpacked real CIFAR data."""
    root = tmp_path_factory.mktemp("cifar")
    subprocess.run([sys.executable, real_data_directory / "data/unpack.py", root], check=True)
    return root


@pytest.fixture(scope="session")
def cli():
    """A function that runs a trainyard command in this process and returns its result."""
    return run_command


@pytest.fixture(scope="session")
def sample_data(tmp_path_factory):
    """The output of prepare for the synthetic `sample` dataset."""
    output_directory = tmp_path_factory.mktemp("sample")
    run_command("prepare", dataset="sample", out=output_directory)
    return output_directory


@pytest.fixture(scope="session")
def sample_run(sample_data, tmp_path_factory):
    """A finished run with checkpoints at steps 40, 80, 120 and 160. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("run")
    overrides = ["steps=160", "batch_size=32", "checkpoint_every=40", "validate_every=40"]
    run_command("train", data=sample_data, recipe="sample", set=overrides, out=output_directory)
    return output_directory


@pytest.fixture(scope="session")
def sample_evaluation(sample_data, sample_run, tmp_path_factory):
    """The output of evaluate for `sample_run`."""
    output_directory = tmp_path_factory.mktemp("evaluation")
    run_command("evaluate", data=sample_data, run=sample_run, out=output_directory)
    return output_directory


@pytest.fixture(scope="session")
def sample_export(sample_evaluation, tmp_path_factory):
    """The output of export for the checkpoint that `sample_evaluation` selected."""
    output_directory = tmp_path_factory.mktemp("export")
    run_command("export", model=sample_evaluation, out=output_directory)
    return output_directory


@pytest.fixture(scope="session")
def sample_attack(sample_data, sample_evaluation, tmp_path_factory):
    """The output of a short PGD attack on 60 images at three epsilons."""
    output_directory = tmp_path_factory.mktemp("attack")
    run_command(
        "attack",
        data=sample_data,
        model=sample_evaluation,
        attack="pgd",
        steps=5,
        limit=60,
        epsilon="0,2/255,16/255",
        out=output_directory,
    )
    return output_directory


@pytest.fixture
def run_training(sample_data, tmp_path):
    """A function that trains a tiny network for a few steps. Its `out` is a URI, or a path relative to `tmp_path`."""

    def train_model(*overrides, out="run", **flags):
        flags = {"data": sample_data, "recipe": "sample"} | flags
        return run_command(
            "train",
            set=[*QUICK_TRAINING_OVERRIDES, *overrides],
            out=out if "://" in str(out) else tmp_path / out,
            **flags,
        )

    return train_model


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with run_minio_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with run_seaweedfs_server(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URI of an empty MinIO bucket, which this process and its subprocesses can access."""
    return minio.create_bucket(monkeypatch)
