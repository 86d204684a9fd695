"""Passwords, access keys and tokens never appear in messages, logs or serialized settings."""

import dataclasses
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.fakes.http_server import serve_http
from tests.fixtures.s3_servers import ACCESS_KEY, SECRET_KEY
from trainyard.errors import InputError, TrainyardError
from trainyard.storage import parse_storage_path
from trainyard.storage.s3 import client
from trainyard.storage.uri import RedactedUri, redact_uri

SECRET = "SEKRET-SEKRET"
URL = f"https://me:{SECRET}@host:8443/a/c.tar.gz?sig={SECRET}#{SECRET}"


class SourceSettings(BaseModel):
    source: tuple[RedactedUri, ...]


def format_traceback(error):
    return "".join(traceback.format_exception(error))


def test_only_get_unredacted_returns_credentials():
    settings = SourceSettings(source=[URL, Path("some/path"), "s3://bucket/key"])
    uri = settings.source[0]
    representations = [
        f"{uri}",
        repr(settings),
        settings.model_dump(),
        settings.model_dump_json(),
        dataclasses.asdict(uri),
    ]
    assert SECRET not in str([*representations, vars(uri)])
    assert settings.model_dump()["source"] == ("https://host:8443/a/c.tar.gz", "some/path", "s3://bucket/key")
    assert uri.get_unredacted() == URL


@given(
    st.sampled_from(["http://", "HTTPS://", " https://", "https:/", "s3://", "minio://", "ftp://", "://"]),
    st.sampled_from(
        ["me:{}@host/file", "me:12{}@host/file", "host/file?sig={}", "host/file;id={}", "{}@host/{{{{$}}}}"]
    ),
    st.lists(st.sampled_from([SECRET, *"/?#@:[] '%\n,;é"]), max_size=4).map(lambda parts: "".join(parts) + SECRET),
)
def test_secret_is_redacted_in_malformed_uris(scheme, template, secret):
    if ";id" in template and (not scheme.strip().lower().startswith("http") or "@" in secret):
        return  # the secret is then a legitimate part of an object key or a file name
    text = scheme + template.format(secret)
    assert SECRET not in redact_uri(text)
    try:
        assert SECRET not in repr(SourceSettings(source=[text]))
    except InputError as error:
        assert SECRET not in format_traceback(error)


@pytest.mark.parametrize("uri", ["s3://id:{}@bucket/a", "minio://id:a/{}@bucket", "s3://bucket/a?X-Amz-Signature={}"])
def test_s3_uri_with_credentials_is_rejected(uri):
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY") as caught:
        parse_storage_path(uri.format(SECRET))
    assert SECRET not in format_traceback(caught.value)


def test_url_without_a_scheme_is_not_parsed_as_a_path():
    text = f"me:{SECRET}@host/file"
    with pytest.raises(InputError, match="does not start with a scheme"):
        parse_storage_path(text)
    assert redact_uri(text) == "..."
    assert redact_uri("runs/12:30@night/x") == "runs/12:30@night/x"


def echo_headers_in_s3_error(request):
    request.send_response(400)
    body = f"<Error><Code>InvalidToken</Code><Message>{request.headers}</Message></Error>".encode()
    request.send_header("Content-Type", "application/xml")
    request.send_header("Content-Length", len(body))
    request.end_headers()
    request.wfile.write(body)


def echo_headers_in_proxy_error(request):
    request.send_reply(400, str(request.headers).encode())


@pytest.mark.parametrize(
    ("handle_request", "variables"),
    [
        (echo_headers_in_s3_error, {}),
        (echo_headers_in_proxy_error, {}),
        (echo_headers_in_s3_error, {"AWS_SESSION_TOKEN": f"{SECRET}\nmore"}),
        (echo_headers_in_s3_error, {"AWS_ACCESS_KEY_ID": f"{SECRET}\u2019"}),
        (echo_headers_in_s3_error, {"AWS_ENDPOINT_URL": f"http://:{SECRET}@127.0.0.1:PORT"}),
        (echo_headers_in_s3_error, {"AWS_ENDPOINT_URL": f"http://127.0.0.1:PORT?token={SECRET}"}),
        (echo_headers_in_s3_error, {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{SECRET}"}),
        (
            echo_headers_in_proxy_error,
            {"AWS_ACCESS_KEY_ID": "", "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:PORT/{SECRET}"},
        ),
    ],
)
def test_credentials_do_not_appear_in_errors_or_logs(monkeypatch, caplog, handle_request, variables):
    monkeypatch.setattr(client, "INITIAL_CONNECT_TIMEOUT_SECONDS", 0)
    keys = {
        name: f"{name[4:7]}{SECRET}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    }
    with serve_http(handle_request) as url, pytest.raises(TrainyardError) as caught:
        for name, value in ({"AWS_ENDPOINT_URL": url} | keys | variables).items():
            monkeypatch.setenv(name, value.replace("PORT", url.rpartition(":")[2]))
        parse_storage_path("s3://bucket/file").read()
    assert SECRET not in format_traceback(caught.value) + caplog.text


def test_trailing_newline_in_credentials_is_ignored(bucket, monkeypatch):
    for name, key in (("AWS_ACCESS_KEY_ID", ACCESS_KEY), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY)):
        monkeypatch.setenv(name, f"{key}\n")
    assert parse_storage_path(bucket).list_files() == {}
