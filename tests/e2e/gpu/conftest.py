"""Fixtures for the tests that require a real GPU. `make test-gpu` runs this directory."""

import os

import pytest
import torch

from trainyard.runtime.device import has_gpu


@pytest.fixture(scope="session", autouse=True)
def require_gpu():
    if not has_gpu():
        pytest.skip(f"needs an NVIDIA GPU, and PyTorch {torch.__version__} sees none")


@pytest.fixture(scope="session")
def cifar_source(request):
    return os.environ.get("CIFAR") or request.getfixturevalue("cifar_root") / "cifar-10-batches-bin"


@pytest.fixture(scope="session")
def cifar_data(cli, cifar_source, tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("cifar-data")
    cli("prepare", dataset="cifar10", source=cifar_source, out=data_directory)
    return data_directory
