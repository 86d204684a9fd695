"""Resolving the object store's endpoint and credentials from settings, the environment and KFP's configuration."""

import json
from types import SimpleNamespace

import pytest

from trainyard.distributed.kubernetes import object_store
from trainyard.distributed.kubernetes.argo_workflow import ArgoWorkflow
from trainyard.distributed.kubernetes.object_store import (
    DEFAULT_STORE_SECRET,
    ObjectStoreConfig,
    SecretReference,
    read_launcher_config,
    resolve_store_config,
)
from trainyard.kubeflow.preflight_task import run_preflight_task
from trainyard.schemas.settings.pipeline import PipelineParameters
from trainyard.schemas.settings.training import StoreSettings

PROVIDERS = """
s3:
  default:
    endpoint: s3.amazonaws.com
    region: eu-west-1
    credentials: {fromEnv: true}
  Overrides:
    - bucketName: bucket
      keyPrefix: private/
      endpoint: store.internal:9000
      disableSSL: true
      credentials:
        secretRef: {secretName: private-keys, accessKeyKey: id, secretKeyKey: key}
"""


@pytest.mark.parametrize(
    ("has_seaweedfs", "expected_address"), [(True, "seaweedfs.kubeflow:8333"), (False, "minio-service.kubeflow:9000")]
)
def test_default_store_endpoint_is_detected_only_inside_a_pod(monkeypatch, has_seaweedfs, expected_address):
    monkeypatch.setattr(object_store, "_is_resolvable", lambda _: has_seaweedfs)
    assert resolve_store_config("minio://mlpipeline/x", StoreSettings(), {}, {}).endpoint is None
    monkeypatch.setenv("KFP_POD_NAME", "step")
    assert resolve_store_config("minio://mlpipeline/x", StoreSettings(), {}, {}) == ObjectStoreConfig(
        f"http://{expected_address}", "minio", SecretReference(DEFAULT_STORE_SECRET)
    )


def test_endpoint_is_read_from_query_of_workflow_pipeline_root():
    runtime_config = json.dumps({"gcsOutputDirectory": "s3://bucket/runs?endpoint=ceph:80&disableSSL=true"})
    driver = {"name": "root-driver", "arguments": {"parameters": [{"name": "runtime-config", "value": runtime_config}]}}
    fake_cluster = SimpleNamespace(get_object=lambda *_: None)
    workflow = ArgoWorkflow(fake_cluster, {"spec": {"templates": [{"dag": {"tasks": [driver]}}]}})
    launcher_config = read_launcher_config(fake_cluster, workflow)
    store = resolve_store_config("s3://bucket/runs/1/data", StoreSettings(), launcher_config, {})
    assert store.endpoint == "http://ceph:80"


def test_node_role_is_enabled_only_for_amazon_s3_without_a_secret():
    amazon_endpoint = "https://s3.eu-west-1.amazonaws.com"
    stores = [
        ObjectStoreConfig(amazon_endpoint, None, None),
        ObjectStoreConfig(amazon_endpoint, None, SecretReference("keys")),
        ObjectStoreConfig("https://ceph", None, None),
    ]
    assert [store.endpoint_variables.get("AWS_EC2_METADATA_DISABLED") for store in stores] == ["false", None, None]


@pytest.mark.parametrize(
    ("uri", "launcher_config", "expected_store"),
    [
        pytest.param("s3://bucket/x", {}, ObjectStoreConfig("https://s3.amazonaws.com", None, None), id="no_provider"),
        pytest.param(
            "s3://bucket/public/x",
            {"providers": PROVIDERS},
            ObjectStoreConfig("https://s3.amazonaws.com", "eu-west-1", None),
            id="provider_default",
        ),
        pytest.param(
            "s3://bucket/private/x",
            {"providers": PROVIDERS},
            ObjectStoreConfig("http://store.internal:9000", "eu-west-1", SecretReference("private-keys", "id", "key")),
            id="provider_override",
        ),
        pytest.param(
            "s3://bucket/x",
            {"defaultPipelineRoot": "s3://bucket?endpoint=ceph:80&disableSSL=true&region=r"},
            ObjectStoreConfig("http://ceph:80", "r", None),
            id="pipeline_root_query",
        ),
    ],
)
def test_store_is_resolved_from_launcher_config(uri, launcher_config, expected_store):
    assert resolve_store_config(uri, StoreSettings(), launcher_config, {}) == expected_store


def test_settings_override_environment_and_launcher_config():
    settings = StoreSettings(store_endpoint="https://custom", store_secret="custom")
    store = resolve_store_config(
        "s3://bucket/private/x", settings, {"providers": PROVIDERS}, {"AWS_ENDPOINT_URL": "http://other"}
    )
    assert store == ObjectStoreConfig("https://custom", "eu-west-1", SecretReference("custom"))


def test_preflight_rejects_google_cloud_storage_root(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_preflight_task(
            SimpleNamespace(uri="gs://bucket/root/summary"), PipelineParameters().model_dump(exclude={"image"})
        )
    assert "gs:// is not supported" in capsys.readouterr().err
