"""The endpoint, region, credentials and proxy are resolved as the AWS SDKs resolve them."""

import base64
import json
import os
import shlex
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest

from tests.fakes.http_server import serve_http
from tests.fakes.s3_proxy import run_s3_proxy
from tests.fixtures.s3_servers import ACCESS_KEY, SECRET_KEY, find_free_ports
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StorageError
from trainyard.storage.s3 import client
from trainyard.storage.s3.config import S3Config, read_environment
from trainyard.storage.s3.credentials import find_credentials

PROFILES = """
[default]
region = eu-west-1
[profile global]
endpoint_url = http://profile.invalid
[profile service]
endpoint_url = http://profile.invalid
services = stores
[profile ignoring]
region = eu-west-2
ignore_configured_endpoint_urls = true
[services stores]
s3 =
  endpoint_url = http://service.invalid:9000
"""
ENDPOINT_VARIABLE = {"AWS_ENDPOINT_URL": "http://variable.invalid"}
TEMPORARY_KEYS = {"AccessKeyId": "temporary", "SecretAccessKey": "secret", "Expiration": "2999-01-01T00:00:00Z"}


@pytest.fixture
def configure_aws(tmp_path, monkeypatch):
    """Return a function that writes the AWS config and credentials files, and sets environment variables."""

    def write_settings(config="", credentials="", **variables):
        for name, content in {"AWS_CONFIG_FILE": config, "AWS_SHARED_CREDENTIALS_FILE": credentials}.items():
            (tmp_path / name).write_text(content)
            monkeypatch.setenv(name, str(tmp_path / name))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return write_settings


@pytest.fixture
def endpoint(bucket, monkeypatch):
    """The URL of the MinIO server, with one file in `bucket`. The endpoint and credential variables are unset."""
    (parse_storage_path(bucket) / "file").write(b"content")
    url = os.environ["AWS_ENDPOINT_URL"]
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    return url


def load_config():
    return S3Config.load(read_environment())


def get_access_key():
    provider = find_credentials(read_environment(), "us-east-1")
    return provider and provider.retrieve().access_key


@pytest.mark.parametrize(
    ("variables", "expected_endpoint", "expected_region"),
    [
        ({}, "https://s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ({"AWS_PROFILE": "", "AWS_ENDPOINT_URL": ""}, "https://s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ({"AWS_REGION": "cn-north-1"}, "https://s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        (
            {"AWS_REGION": "us-west-2", "AWS_USE_FIPS_ENDPOINT": "true"},
            "https://s3-fips.us-west-2.amazonaws.com",
            "us-west-2",
        ),
        (
            {"AWS_PROFILE": "global", "AWS_ENDPOINT_URL": " ", "AWS_MAX_ATTEMPTS": "", "AWS_CA_BUNDLE": ""},
            "http://profile.invalid",
            "us-east-1",
        ),
        ({"AWS_PROFILE": "global"}, "http://profile.invalid", "us-east-1"),
        ({"AWS_PROFILE": "service"}, "http://service.invalid:9000", "us-east-1"),
        ({"AWS_PROFILE": "service"} | ENDPOINT_VARIABLE, "http://variable.invalid", "us-east-1"),
        ({"AWS_ENDPOINT_URL_S3": "http://s3.invalid/\n"} | ENDPOINT_VARIABLE, "http://s3.invalid", "eu-west-1"),
        ({"AWS_PROFILE": "ignoring"} | ENDPOINT_VARIABLE, "https://s3.eu-west-2.amazonaws.com", "eu-west-2"),
        (
            {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"} | ENDPOINT_VARIABLE,
            "https://s3.eu-west-1.amazonaws.com",
            "eu-west-1",
        ),
    ],
)
def test_endpoint_and_region_precedence(configure_aws, variables, expected_endpoint, expected_region):
    configure_aws(PROFILES, **variables)
    config = load_config()
    assert (config.endpoint.url, config.region) == (expected_endpoint, expected_region)


@pytest.mark.parametrize(
    ("config", "variables", "message"),
    [
        ("", {}, "set AWS_ENDPOINT_URL"),
        ("", {"AWS_REGION": '"us-east-1"'} | ENDPOINT_VARIABLE, "must look like us-east-1"),
        ("[default]\nregion = us-east-1 # home", {}, "must look like us-east-1"),
        (PROFILES, {"AWS_PROFILE": "absent"}, r"profile \(absent\) could not be found"),
        ("[default]\nservices = absent", {}, '"absent" services'),
        ("aws_secret_access_key = hunter2", {}, "Unable to parse"),
        ("[default]\nendpoint_url = http://user:hunter2@host.invalid", {}, "no path or password"),
        ("[default]\nendpoint_url = hunter2", {}, "must look like"),
        ("", {"HTTP_PROXY": "socks5://user:hunter2@proxy.invalid"} | ENDPOINT_VARIABLE, "HTTP_PROXY must look like"),
    ],
)
def test_invalid_settings_are_reported_without_secrets(configure_aws, config, variables, message):
    configure_aws(config, **variables)
    with pytest.raises(InputError, match=message) as caught:
        load_config()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_profile_region_alone_does_not_send_a_minio_uri_to_amazon(configure_aws):
    configure_aws(PROFILES)
    with pytest.raises(InputError, match="set AWS_ENDPOINT_URL"):
        client.get_client().run(lambda _sdk: pytest.fail("the operation ran"), "read", "minio://mlpipeline/key")


def test_profile_provides_the_endpoint_and_credentials(configure_aws, bucket, endpoint):
    keys = f"[source]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}"
    configure_aws(f"[profile source]\nendpoint_url = {endpoint}", keys, AWS_PROFILE="source")
    assert (parse_storage_path(bucket) / "file").read() == b"content"


def test_profile_assumes_a_role(configure_aws, bucket, endpoint):
    config = f"""
        [profile role]
        endpoint_url = {endpoint}
        role_arn = arn:aws:iam::123456789012:role/training
        source_profile = source
    """
    keys = f"[source]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}"
    configure_aws(config, keys, AWS_PROFILE="role")
    assert (parse_storage_path(bucket) / "file").read() == b"content"
    assert get_access_key() not in (ACCESS_KEY, None)


def test_request_without_credentials_is_anonymous(configure_aws, bucket, endpoint, minio):
    configure_aws(AWS_ENDPOINT_URL=endpoint)
    with pytest.raises(InputError, match="No credentials are set"):
        (parse_storage_path(bucket) / "file").read()
    minio.allow_anonymous_reads(bucket)
    assert (parse_storage_path(bucket) / "file").read() == b"content"


def test_key_variables_take_precedence_over_the_profile(configure_aws):
    keys = "[default]\naws_access_key_id = profile\naws_secret_access_key = secret"
    configure_aws(credentials=keys)
    assert get_access_key() == "profile"
    configure_aws(credentials=keys, AWS_ACCESS_KEY_ID="variable", AWS_SECRET_ACCESS_KEY="secret")
    assert get_access_key() == "variable"


def test_credential_process_is_run_and_its_errors_are_not_quoted(configure_aws):
    configure_aws(f"[default]\ncredential_process = echo {shlex.quote(json.dumps(TEMPORARY_KEYS | {'Version': 1}))}")
    assert get_access_key() == "temporary"
    configure_aws("[default]\ncredential_process = sh -c 'echo hunter2 >&2; exit 1'")
    with pytest.raises(InputError, match="credential_process failed") as caught:
        get_access_key()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_sso_profile_without_a_session_requires_a_login(configure_aws):
    config = """
        [default]
        sso_start_url = https://login.invalid/start
        sso_region = us-east-1
        sso_account_id = 123456789012
        sso_role_name = training
    """
    configure_aws(config)
    with pytest.raises(InputError, match="aws sso login"):
        get_access_key()


def test_container_credentials_are_refreshed_before_they_expire(configure_aws):
    expiration = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    responses = iter([TEMPORARY_KEYS | {"AccessKeyId": "expiring", "Expiration": expiration}, TEMPORARY_KEYS])
    with serve_http(lambda request: request.send_reply(200, next(responses) | {"Token": "token"})) as url:
        configure_aws(AWS_CONTAINER_CREDENTIALS_FULL_URI=url)
        assert get_access_key() == "temporary"


def test_web_identity_token_is_exchanged_at_sts(configure_aws, tmp_path):
    tokens = []

    def handle_request(request):
        tokens.extend(parse_qs(request.rfile.read(int(request.headers["Content-Length"])))[b"WebIdentityToken"])
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in TEMPORARY_KEYS.items())
        result = f"<Credentials>{fields}<SessionToken>token</SessionToken></Credentials>"
        tag = "AssumeRoleWithWebIdentityResult"
        request.send_reply(200, f"<Response><{tag}>{result}</{tag}></Response>".encode())

    (tmp_path / "token").write_text("pod-token")
    with serve_http(handle_request) as url:
        role = {"AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"), "AWS_ROLE_ARN": "arn:aws:iam::1:role/training"}
        configure_aws(AWS_ENDPOINT_URL_STS=url, **role)
        assert get_access_key() == "temporary"
    assert tokens == [b"pod-token"]


def test_web_identity_token_is_not_sent_to_the_store(configure_aws, tmp_path, monkeypatch):
    urls = []

    def record_url(_session, request):
        urls.append(request.url)
        raise OSError("not sent")

    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", record_url)
    (tmp_path / "token").write_text("pod-token")
    role = {"AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"), "AWS_ROLE_ARN": "arn:aws:iam::1:role/training"}
    configure_aws(**role, **ENDPOINT_VARIABLE)
    with pytest.raises(InputError, match="not sent"):
        get_access_key()
    assert urls == ["https://sts.us-east-1.amazonaws.com/"]


@pytest.mark.parametrize(("disabled", "expected_key"), [("", None), ("true", None), ("false", "temporary")])
def test_instance_role_is_used_only_if_explicitly_enabled(configure_aws, disabled, expected_key):
    paths = []

    def handle_request(request):
        paths.append(request.path)
        request.send_reply(200, TEMPORARY_KEYS | {"Token": "token"} if request.path.endswith("/role") else b"role")

    with serve_http(handle_request) as url:
        configure_aws(AWS_EC2_METADATA_SERVICE_ENDPOINT=url, AWS_EC2_METADATA_DISABLED=disabled, AWS_REGION="eu-west-1")
        configure_aws(AWS_DEFAULTS_MODE="auto")
        load_config()
        assert get_access_key() == expected_key
    assert bool(paths) == bool(expected_key)


@pytest.mark.parametrize(
    ("endpoint_url", "variables", "expected_proxy"),
    [
        ("https://store.invalid", {"HTTPS_PROXY": "proxy.invalid:3128"}, "http://proxy.invalid:3128"),
        ("https://store.invalid", {"HTTP_PROXY": "http://proxy.invalid"}, None),
        (
            "http://store.invalid",
            {"HTTP_PROXY": "http://upper.invalid", "http_proxy": "lower.invalid"},
            "http://lower.invalid",
        ),
        ("http://a.store.invalid:9000", {"HTTP_PROXY": "proxy.invalid", "NO_PROXY": "other, .store.invalid"}, None),
        ("http://192.0.2.1:9000", {"HTTP_PROXY": "proxy.invalid", "no_proxy": "192.0.2.0/24"}, None),
        ("http://192.0.2.1:9000", {"HTTP_PROXY": "proxy.invalid", "NO_PROXY": "192.0.2.1:9000"}, None),
        ("http://store.invalid", {"HTTP_PROXY": "proxy.invalid", "http_proxy": ""}, None),
        ("http://localhost:9000", {"HTTP_PROXY": "proxy.invalid"}, None),
        ("http://localhost:9000", {"HTTP_PROXY": "127.0.0.1:3128"}, "http://127.0.0.1:3128"),
    ],
)
def test_proxy_selection(configure_aws, endpoint_url, variables, expected_proxy):
    configure_aws(AWS_ENDPOINT_URL=endpoint_url, **variables)
    proxy = load_config().proxy
    assert (proxy and proxy.url) == expected_proxy


def test_requests_go_through_the_proxy_with_its_password(configure_aws, bucket):
    requests = []
    with run_s3_proxy(requests.append) as url:
        configure_aws(HTTP_PROXY=url.replace("//", "//user:p%40ss@"))
        (parse_storage_path(bucket) / "file").write(b"content")
        assert (parse_storage_path(bucket) / "file").read() == b"content"
    assert [request.method for request in requests] == ["PUT", "HEAD", "GET"]
    assert {request.headers["proxy-authorization"] for request in requests} == {
        f"Basic {base64.b64encode(b'user:p@ss').decode()}"
    }


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_authentication_failure_is_not_retried(configure_aws, scheme):
    methods = []

    def handle_request(request):
        methods.append(request.command)
        request.send_response(407)
        request.end_headers()

    with serve_http(handle_request) as url, pytest.raises(InputError, match="proxy authentication failed"):
        configure_aws(AWS_ENDPOINT_URL=f"{scheme}://127.0.0.1:{find_free_ports(1)[0]}", HTTP_PROXY=url, HTTPS_PROXY=url)
        parse_storage_path("s3://bucket/file").read()
    assert methods == ["GET" if scheme == "http" else "CONNECT"]


@pytest.mark.parametrize("file_name", ["absent.pem", "AWS_CONFIG_FILE"])
def test_error_names_an_invalid_ca_bundle(configure_aws, tmp_path, file_name):
    configure_aws(
        AWS_ENDPOINT_URL=f"https://127.0.0.1:{find_free_ports(1)[0]}", AWS_CA_BUNDLE=str(tmp_path / file_name)
    )
    with pytest.raises(InputError, match=f"CA bundle .*{file_name}"):
        parse_storage_path("s3://bucket/file").read()


def test_error_names_an_unreachable_proxy_without_its_password(configure_aws, monkeypatch):
    monkeypatch.setattr(client, "INITIAL_CONNECT_TIMEOUT_SECONDS", 0)
    store_port, proxy_port = find_free_ports(2)
    configure_aws(
        AWS_ENDPOINT_URL=f"https://127.0.0.1:{store_port}", HTTPS_PROXY=f"user:hunter2@127.0.0.1:{proxy_port}"
    )
    with pytest.raises(StorageError, match=f"through the proxy 127.0.0.1:{proxy_port}") as caught:
        parse_storage_path("s3://bucket/file").read()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_endpoint_and_key_variables_do_not_import_botocore(bucket):
    script = f"""
import sys
from trainyard.storage import parse_storage_path

parse_storage_path({bucket!r}).list_files()
print("botocore" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
