"""`StoragePath` operations on the local file system, MinIO and SeaweedFS."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.fakes.http_server import serve_http
from tests.fixtures.artifacts import read_all_files, write_sample_artifact
from tests.fixtures.s3_servers import find_free_ports
from trainyard.errors import InputError, TrainyardError
from trainyard.storage import parse_storage_path
from trainyard.storage.path import PathNotFoundError, StorageError
from trainyard.storage.s3 import client


def test_write_read_list_and_delete(storage_directory):
    file = storage_directory / "a/b"
    with pytest.raises(PathNotFoundError):
        file.read()

    file.write(b"first")
    first_change_token = file.get_change_token()
    file.write(b"second")
    parse_storage_path(f"{storage_directory}-sibling/c").write(b"")
    with file.open() as stream:
        assert file.read() == stream.read() == b"second"
    assert file.get_change_token() != first_change_token
    assert storage_directory.list_files() == {"a/b": file.get_change_token()}
    assert not (storage_directory / "a").exists()
    assert storage_directory.list_directories() == ["a"]
    assert (storage_directory / "a").list_directories() == []
    assert (storage_directory / "absent").list_directories() == []

    file.delete()
    file.delete()  # deleting a missing file is not an error
    assert not file.exists()
    assert storage_directory.list_files() == {}


def test_listing_paginates_beyond_1000_files(storage_directory):
    names = [f"{index:04}" for index in range(1050)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: (storage_directory / name).write(b"x"), names))
    assert list(storage_directory.list_files()) == names


def test_multipart_upload_round_trips(storage_directory):
    content = bytes(range(256)) * 140_000
    (storage_directory / "large").write(content)
    assert (storage_directory / "large").read() == content


@pytest.mark.parametrize("byte_count", [10, 6 * 2**20], ids=["single_part", "multipart"])
@pytest.mark.parametrize("store", ["minio", "seaweedfs"])
def test_exclusive_write_is_idempotent_and_rejects_different_content(request, monkeypatch, store, byte_count):
    monkeypatch.setattr("trainyard.storage.s3.path._PART_BYTES", 5 * 2**20)
    file = parse_storage_path(request.getfixturevalue(store).create_bucket(monkeypatch)) / "file"
    for _ in range(2):
        file.write_exclusive(b"1" * byte_count)
    with pytest.raises(InputError, match="written by another process"):
        file.write_exclusive(b"2" * byte_count)
    assert set(file.read()) == set(b"1")


def test_copy_replaces_the_target_and_is_independent_of_the_source(storage_directory):
    source, target = storage_directory / "source/a", storage_directory / "target/a"
    source.write(b"new")
    target.write(b"old")
    source.copy_to(target)
    source.parent.delete_tree()
    assert read_all_files(storage_directory) == {"target/a": b"new"}
    with pytest.raises(TrainyardError):
        source.copy_to(target)


def test_local_copy_works_without_hard_link_support(tmp_path, monkeypatch):
    def reject_hard_link(*_):
        raise OSError(errno.EPERM, "hard links are not supported")

    monkeypatch.setattr(Path, "hardlink_to", reject_hard_link)
    write_sample_artifact(parse_storage_path(tmp_path), {"a": b"1"})
    write_sample_artifact(parse_storage_path(tmp_path), {"a": b"2"})
    assert (tmp_path / "a").read_bytes() == b"2"


@pytest.mark.parametrize(
    "path", ["real/out/", "./real//out", "absent/../real/out", "link/out", "nested_link/../out", "~/real/out"]
)
def test_equivalent_local_paths_are_equal(tmp_path, monkeypatch, path):
    (tmp_path / "real/nested").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "nested_link").symlink_to("real/nested")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    directory = parse_storage_path(path)
    assert {directory} == {parse_storage_path(tmp_path / "real/out")}  # sets also compare the hashes
    assert directory != parse_storage_path("real/other")
    (directory / "a").write(b"1")
    assert (tmp_path / "real/out/a").read_bytes() == b"1"
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("uri", ["s3://bucket/a/b/", "minio://bucket/a/b//", "S3://bucket/a/b"])
def test_equivalent_s3_uris_are_equal(uri):
    assert {parse_storage_path(uri)} == {parse_storage_path("s3://bucket/a/b")}  # sets also compare the hashes
    assert parse_storage_path(uri) != parse_storage_path("s3://bucket/a")


def test_missing_bucket_and_invalid_credentials_are_reported_without_the_secret(bucket, monkeypatch):
    with pytest.raises(InputError, match="bucket 'absent' does not exist"):
        parse_storage_path("minio://absent/file").read()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
    with pytest.raises(InputError, match="the store denied access") as caught:
        parse_storage_path(bucket).list_files()
    assert "hunter2" not in str(caught.value)


def test_truncated_response_body_is_downloaded_again(monkeypatch):
    body_lengths = iter([3, 5, 10])
    with serve_http(lambda request: request.send_reply(200, b"0123456789"[: next(body_lengths)], length=10)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert parse_storage_path("s3://bucket/file").read() == b"0123456789"


def test_response_with_truncated_headers_is_not_read_as_an_empty_file(monkeypatch):
    responses = iter([b"HTTP/1.1 200 OK\r\nContent-Le", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"])
    with serve_http(lambda request: request.wfile.write(next(responses))) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert parse_storage_path("s3://bucket/file").read() == b"ok"


def test_error_names_an_unreachable_endpoint(monkeypatch):
    endpoint_url = f"http://127.0.0.1:{find_free_ports(1)[0]}"
    monkeypatch.setattr(client, "INITIAL_CONNECT_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint_url)
    with pytest.raises(StorageError, match=endpoint_url):
        parse_storage_path("s3://bucket/file").read()
