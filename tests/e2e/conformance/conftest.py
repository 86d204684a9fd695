"""The fixture that connects the conformance tests to a Kubeflow deployment."""

import os

import pytest

from tests.e2e.conformance.deployment import KubeflowDeployment


@pytest.fixture
def kubeflow(monkeypatch, tmp_path):
    if "TRAINYARD_TEST_ENDPOINT" not in os.environ:
        pytest.skip("needs a Kubeflow deployment: make test-kubeflow")
    monkeypatch.setenv("KUBECONFIG", os.environ["TRAINYARD_TEST_KUBECONFIG"])
    monkeypatch.setenv("KF_PIPELINES_ENDPOINT", os.environ["TRAINYARD_TEST_ENDPOINT"])
    if token := os.environ.get("TRAINYARD_TEST_TOKEN"):
        monkeypatch.setenv("KF_PIPELINES_TOKEN", token)
    deployment = KubeflowDeployment(
        os.environ["TRAINYARD_TEST_IMAGE"], os.environ["TRAINYARD_TEST_NAMESPACE"], tmp_path
    )
    yield deployment
    deployment.clean_up()
