"""A write to S3 returns only if the object is stored. The faults are injected by a proxy for a real MinIO server."""

import random
from contextlib import ExitStack

import pytest

from tests.fakes.s3_proxy import S3Response, create_error_response, create_success_response, run_s3_proxy
from tests.fixtures.artifacts import read_result_files, write_sample_artifact
from tests.fixtures.commands import list_checkpoint_steps
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StorageError
from trainyard.storage.s3 import client

PART_BYTES = 5 * 2**20
OPERATIONS = ["PutObject", "CopyObject", "CompleteMultipartUpload"]
#: Responses with status 200 to a write that was not stored.
FALSE_SUCCESSES = {
    "error_body": lambda _request: create_error_response("InternalError"),
    "unknown_error_body": lambda _request: create_error_response("SomeNewError"),
    "whitespace_body": lambda _request: S3Response(200, b"  \n"),
    "truncated_xml": lambda request: S3Response(200, f"<{request.operation}Result><ETa".encode()),
    "html_page": lambda _request: S3Response(200, b"<html><body>Sign in</body></html>"),
    "valid_acknowledgment": create_success_response,
}


@pytest.fixture
def inject_fault(bucket, monkeypatch):
    """Return a function that responds to the first `count` requests for an operation with `create_response(request)`.

    That function returns a list, to which every request for the operation is appended.
    """
    monkeypatch.setattr("trainyard.storage.s3.path._PART_BYTES", PART_BYTES)
    monkeypatch.setattr(client, "_INITIAL_BACKOFF_SECONDS", 0.001)

    def start_proxy(operation, create_response, count=1, path_substring=""):
        requests = []

        def intercept_request(request):
            if request.operation != operation or path_substring not in request.path:
                return None
            requests.append(request)
            return create_response(request) if len(requests) <= count else None

        monkeypatch.setenv("AWS_ENDPOINT_URL", stack.enter_context(run_s3_proxy(intercept_request)))
        return requests

    with ExitStack() as stack:
        yield start_proxy


def create_content(operation, seed=0):
    return random.Random(seed).randbytes(PART_BYTES + 1 if "Multipart" in operation or "Part" in operation else 100)


def write_object(target, operation, content):
    if operation == "CopyObject":
        (target.parent / "source").write(content)
        (target.parent / "source").copy_to(target)
    else:
        target.write(content)


@pytest.mark.parametrize("has_previous_object", [False, True])
@pytest.mark.parametrize("fault", FALSE_SUCCESSES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_false_success_is_retried(bucket, inject_fault, operation, fault, has_previous_object):
    target, content = parse_storage_path(bucket) / "target", create_content(operation)
    if has_previous_object:
        target.write(create_content(operation, seed=1))  # different content of the same size
    requests = inject_fault(operation, FALSE_SUCCESSES[fault])
    write_object(target, operation, content)
    assert len(requests) == 2
    assert target.read() == content


@pytest.mark.parametrize("fault", FALSE_SUCCESSES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_persistent_false_success_raises_after_max_attempts(bucket, inject_fault, operation, fault):
    requests = inject_fault(operation, FALSE_SUCCESSES[fault], count=100)
    with pytest.raises(StorageError, match=f"cannot write {bucket}/target"):
        write_object(parse_storage_path(bucket) / "target", operation, create_content(operation))
    assert len(requests) == client.MAX_FAILED_ATTEMPTS


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("ConditionalRequestConflict", 409),
        ("OperationAborted", 409),
        ("SlowDown", 503),
        ("TooManyRequests", 429),
        ("RequestTimeout", 400),
        ("BadDigest", 400),
        ("NoSuchUpload", 404),
    ],
)
@pytest.mark.parametrize("operation", ["PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"])
def test_conditional_write_is_retried(bucket, inject_fault, operation, code, status):
    target, content = parse_storage_path(bucket) / "target", create_content(operation)
    requests = inject_fault(operation, lambda _request: create_error_response(code, status))
    target.write_exclusive(content)
    assert len(requests) > 1
    assert target.read() == content


@pytest.mark.parametrize("status", [200, 403])
def test_denied_write_is_not_retried(bucket, inject_fault, status):
    requests = inject_fault(
        "CompleteMultipartUpload", lambda _request: create_error_response("AccessDenied", status), count=100
    )
    with pytest.raises(InputError, match="AccessDenied"):
        (parse_storage_path(bucket) / "target").write(create_content("CompleteMultipartUpload"))
    assert len(requests) == 1


def test_lost_copy_is_detected_by_size_if_the_acknowledged_etag_matches_the_old_target(bucket, inject_fault):
    target, content = parse_storage_path(bucket) / "target", create_content("CopyObject")
    target.write(b"")  # has the ETag that `create_success_response` reports for a copy
    requests = inject_fault("CopyObject", create_success_response)
    write_object(target, "CopyObject", content)
    assert len(requests) == 2
    assert target.read() == content


def test_lost_part_restarts_the_upload(bucket, inject_fault):
    target, content = parse_storage_path(bucket) / "target", create_content("UploadPart")
    inject_fault("UploadPart", lambda _request: S3Response(200, headers={"ETag": f'"{"0" * 32}"'}))
    target.write(content)
    assert target.read() == content


def test_failure_during_commit_keeps_the_previous_result_and_can_be_retried(bucket, inject_fault):
    output_directory = parse_storage_path(bucket) / "output"
    write_sample_artifact(output_directory, {"first": b"old", "second": b"old"})
    inject_fault(
        "CopyObject", create_success_response, count=client.MAX_FAILED_ATTEMPTS, path_substring="output/second"
    )
    with pytest.raises(StorageError, match="repeat the command"):
        write_sample_artifact(output_directory, {"first": b"new", "second": b"new"})
    assert read_result_files(output_directory) == {"first": b"old", "second": b"old"}
    write_sample_artifact(output_directory, {"first": b"new", "second": b"new"})
    assert read_result_files(output_directory) == {"first": b"new", "second": b"new"}


def test_denied_abort_does_not_prevent_the_retry(bucket, inject_fault):
    target, content = parse_storage_path(bucket) / "target", create_content("CompleteMultipartUpload")
    inject_fault("CompleteMultipartUpload", lambda _request: create_error_response("InternalError"))
    aborts = inject_fault("DELETE", lambda _request: create_error_response("AccessDenied", 403))
    target.write(content)
    assert (len(aborts), target.read()) == (1, content)


@pytest.mark.parametrize("operation", ["PutObject", "CompleteMultipartUpload"])
def test_conditional_write_succeeds_if_only_its_response_was_an_error(bucket, inject_fault, operation):
    target, content = parse_storage_path(bucket) / "target", create_content(operation)
    inject_fault(operation, lambda request: request.forward() and create_error_response("InternalError"))
    target.write_exclusive(content)
    assert target.read() == content


@pytest.mark.parametrize("operation", OPERATIONS)
def test_stored_object_with_a_different_etag_is_not_written_again(bucket, inject_fault, operation):
    def change_etag(request):
        request.forward()
        request.body = b"other"
        return create_success_response(request)

    requests = inject_fault(operation, change_etag)
    write_object(parse_storage_path(bucket) / "target", operation, create_content(operation))
    assert len(requests) == 1


def test_exclusive_write_falls_back_if_conditional_writes_are_unsupported(bucket, inject_fault):
    requests = inject_fault("PutObject", lambda _request: create_error_response("NotImplemented", 501))
    (parse_storage_path(bucket) / "target").write_exclusive(b"content")
    assert ["if-none-match" in request.headers for request in requests] == [True, False]
    assert (parse_storage_path(bucket) / "target").read() == b"content"


@pytest.mark.parametrize("fault", ["error_body", "whitespace_body", "html_page"])
def test_failed_listing_is_not_read_as_empty(bucket, inject_fault, fault):
    (parse_storage_path(bucket) / "file").write(b"content")
    inject_fault("GET", FALSE_SUCCESSES[fault])
    assert list(parse_storage_path(bucket).list_files()) == ["file"]


def test_object_whose_content_is_an_error_document_is_read(bucket):
    content = create_error_response("InternalError").body
    (parse_storage_path(bucket) / "file").write(content)
    assert (parse_storage_path(bucket) / "file").read() == content


def test_train_fails_and_keeps_the_previous_checkpoint_if_a_new_one_is_lost(bucket, inject_fault, run_training):
    inject_fault("CompleteMultipartUpload", FALSE_SUCCESSES["error_body"], count=100, path_substring="step-0000000008")
    with pytest.raises(StorageError, match="step-0000000008"):
        run_training("model=mlp", "model.hidden=256", "optimizer.lr=0.01", "keep=1", out=f"{bucket}/run")
    assert list_checkpoint_steps(f"{bucket}/run") == [4]
    assert not parse_storage_path(f"{bucket}/run/result.json").exists()
