"""Each client accepts a CA that strict X.509 checking rejects, and still verifies the server."""

import hashlib
import json

import pytest
import urllib3

from tests.fakes.http_server import serve_http
from tests.fixtures.certificates import write_legacy_certificates
from trainyard.data.readers import download
from trainyard.distributed.kubernetes import api_client
from trainyard.errors import TrainyardError
from trainyard.storage import parse_storage_path
from trainyard.storage.s3 import client
from trainyard.storage.uri import RedactedUri

CONTENT = b'"content"'


def read_from_kubernetes(url, ca_path, monkeypatch, cluster_options=None):
    cluster = {"server": url, "certificate-authority": str(ca_path)} | (cluster_options or {})
    entries = {"cluster": cluster, "user": {"token": "token"}, "context": {"cluster": "test", "user": "test"}}
    kubeconfig = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
    ca_path.with_name("kubeconfig").write_text(json.dumps(kubeconfig | {"current-context": "test"}))
    monkeypatch.setenv("KUBECONFIG", str(ca_path.with_name("kubeconfig")))
    monkeypatch.setattr(api_client, "INITIAL_CONNECT_TIMEOUT_SECONDS", 0)
    return json.dumps(api_client.KubernetesClient().send_request("GET", "/version")).encode()


def read_from_s3(url, ca_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(ca_path))
    monkeypatch.setattr(client, "INITIAL_CONNECT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(client, "OUTAGE_TIMEOUT_SECONDS", 0)
    return parse_storage_path("s3://bucket/key").read()


def read_from_mirror(url, ca_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(ca_path))
    monkeypatch.setattr(download, "MAX_ATTEMPTS", 1)
    with download.download_file(RedactedUri.parse(url), [hashlib.sha256(CONTENT).hexdigest()]) as stream:
        return stream.read()


parametrize_client = pytest.mark.parametrize("read_content", [read_from_kubernetes, read_from_s3, read_from_mirror])


def serve_content(server_path):
    return serve_http(lambda request: request.send_reply(200, CONTENT), server_path)


@parametrize_client
def test_ca_without_key_usage_is_accepted(read_content, tmp_path, monkeypatch):
    ca_path, server_path = write_legacy_certificates(tmp_path)
    with serve_content(server_path) as url:
        assert read_content(url, ca_path, monkeypatch) == CONTENT


def test_default_context_rejects_a_ca_without_key_usage(tmp_path):
    ca_path, server_path = write_legacy_certificates(tmp_path)
    with serve_content(server_path) as url, pytest.raises(urllib3.exceptions.SSLError):
        urllib3.PoolManager(ca_certs=str(ca_path), retries=False).request("GET", url)


@parametrize_client
def test_certificate_from_another_ca_is_rejected(read_content, tmp_path, monkeypatch):
    ca_path, _ = write_legacy_certificates(tmp_path / "trusted")
    _, server_path = write_legacy_certificates(tmp_path / "untrusted")
    with serve_content(server_path) as url, pytest.raises(TrainyardError, match="SSL"):
        read_content(url, ca_path, monkeypatch)


@parametrize_client
def test_certificate_for_another_host_is_rejected(read_content, tmp_path, monkeypatch):
    ca_path, server_path = write_legacy_certificates(tmp_path, ip_address="127.0.0.2")
    with serve_content(server_path) as url, pytest.raises(TrainyardError, match="SSL"):
        read_content(url, ca_path, monkeypatch)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_kubeconfig_can_skip_verification(tmp_path, monkeypatch):
    ca_path, _ = write_legacy_certificates(tmp_path / "trusted")
    _, server_path = write_legacy_certificates(tmp_path / "untrusted")
    with serve_content(server_path) as url:
        assert read_from_kubernetes(url, ca_path, monkeypatch, {"insecure-skip-tls-verify": True}) == CONTENT
