"""A writer replaces or deletes only unmodified files that trainyard wrote, and only while it holds the lease."""

import json
import os

import pytest

from tests.fixtures.artifacts import (
    SampleResult,
    read_all_files,
    read_payload_files,
    read_result_files,
    write_sample_artifact,
)
from trainyard.errors import CorruptDataError, InputError
from trainyard.schemas.results.training import TrainResult
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import FORMAT_VERSION
from trainyard.storage.ownership import LeaseLostError, WriteLease
from trainyard.storage.path import generate_temporary_name
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.writer import ArtifactWriter, RunWriter

parametrize_writer_type = pytest.mark.parametrize("writer_type", [ArtifactWriter, RunWriter])


@pytest.fixture
def local_directory(tmp_path):
    return parse_storage_path(tmp_path)


def test_name_is_released_to_the_user_after_its_file_is_deleted(storage_directory):
    write_sample_artifact(storage_directory, {"model": b"1", "extra": b"1"})
    write_sample_artifact(storage_directory, {"model": b"2"})
    (storage_directory / "extra").write(b"1")  # the same content as the deleted file
    write_sample_artifact(storage_directory, {"model": b"3"})
    assert read_payload_files(storage_directory) == {"model": b"3", "extra": b"1"}
    with pytest.raises(InputError, match="extra was not written by trainyard"):
        write_sample_artifact(storage_directory, {"extra": b"4"})


def test_file_modified_by_the_user_is_neither_replaced_nor_deleted(storage_directory):
    write_sample_artifact(storage_directory, {"report": b"original", "model": b"1"})
    (storage_directory / "report").write(b"modified")
    files_before = read_all_files(storage_directory)
    with pytest.raises(InputError, match="report has changed since trainyard wrote it"):
        write_sample_artifact(storage_directory, {"report": b"new", "model": b"2"})
    assert read_all_files(storage_directory) == files_before
    write_sample_artifact(storage_directory, {"model": b"2"})
    assert read_payload_files(storage_directory) == {"report": b"modified", "model": b"2"}


def test_modification_that_preserves_size_and_mtime_is_detected(local_directory, tmp_path):
    write_sample_artifact(local_directory, {"report": b"original"})
    status = (tmp_path / "report").stat()
    (tmp_path / "report").write_bytes(b"modified")
    os.utime(tmp_path / "report", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match="has changed"):
        write_sample_artifact(local_directory, {"report": b"new"})


@pytest.mark.parametrize("name", ["second", "result.json"])
@pytest.mark.parametrize("initial_files", [{"first": b"0"}, None], ids=["existing_result", "empty_directory"])
def test_user_file_created_during_a_write_is_kept(storage_directory, initial_files, name):
    if initial_files:
        write_sample_artifact(storage_directory, initial_files)
    with (
        pytest.raises(InputError, match="not written by"),
        ArtifactWriter(storage_directory, "sample", ["first", "second"]) as writer,
    ):
        writer.write("first", b"1")
        (storage_directory / name).write(b"user data")
        writer.write("second", b"1")
        writer.commit(SampleResult())
    assert (storage_directory / name).read() == b"user data"


@pytest.mark.parametrize("name", ["result.json", "file", "file/nested"])
@pytest.mark.parametrize("content", [b"user data", b'{"kind": "sample"}'])
def test_constructor_rejects_a_conflicting_user_file(local_directory, name, content):
    (local_directory / name).write(content)
    with pytest.raises(InputError, match="move it or choose another output"):
        ArtifactWriter(local_directory, "sample", ["file"])
    assert read_all_files(local_directory) == {name: content}


@pytest.mark.parametrize(
    "deleted_names",
    [["result.json"], [".trainyard.json", ".trainyard-files.json"], ["file"]],
    ids=["result", "lease_and_manifest", "payload"],
)
def test_partially_deleted_output_can_be_overwritten(local_directory, deleted_names):
    write_sample_artifact(local_directory, {"file": b"1"})
    for name in deleted_names:
        (local_directory / name).delete()
    write_sample_artifact(local_directory, {"file": b"2"})
    assert read_result_files(local_directory) == {"file": b"2"}


@parametrize_writer_type
def test_commit_deletes_temporary_files_except_in_nested_outputs(local_directory, writer_type):
    top_level_file = local_directory / generate_temporary_name()
    nested_file = local_directory / "nested" / generate_temporary_name()
    for file in (top_level_file, nested_file):
        file.write(b"")
    writer_type(local_directory, "sample", []).commit(SampleResult())
    assert not top_level_file.exists()
    assert nested_file.exists()


def test_overwrite_on_s3_does_not_download_the_previous_files(bucket, monkeypatch):
    directory = parse_storage_path(bucket) / "out"
    write_sample_artifact(directory, {"file": b"1"})
    monkeypatch.delattr(type(directory), "open")
    write_sample_artifact(directory, {"file": b"2"})
    assert read_payload_files(directory) == {"file": b"2"}


def test_run_lease_belongs_to_the_newest_job_and_its_highest_term(storage_directory):
    old_job, new_job, old_leader, new_leader = (RunWriter(storage_directory, "sample", ["file"]) for _ in range(4))
    old_job.acquire_lease()
    new_job.acquire_lease()
    old_leader.acquire_lease_for_term(new_job.writer_id, term=1)
    new_leader.acquire_lease_for_term(new_job.writer_id, term=2)
    for stale_writer in (old_job, old_leader):
        with pytest.raises(LeaseLostError):
            stale_writer.write("file", b"")
    with pytest.raises(LeaseLostError):
        old_leader.acquire_lease_for_term(new_job.writer_id, term=1)
    assert WriteLease.read(storage_directory).writer_id == new_job.writer_id
    assert new_leader.commit(SampleResult()).files == {}


def test_lease_file_uses_the_stored_key_names(local_directory):
    writer = RunWriter(local_directory, "sample", ["file"])
    writer.acquire_lease()
    expected = {"kind": "sample", "writer": writer.writer_id, "term": 0, "names": ["file", "result.json"]}
    assert json.loads((local_directory / ".trainyard.json").read()) == expected


@pytest.mark.parametrize(
    ("name", "modify_content", "error_type", "message"),
    [
        ("file", lambda content: content + b"!", CorruptDataError, "does not match its digest"),
        ("result.json", lambda content: content[:-9], CorruptDataError, "is corrupt"),
        ("result.json", lambda _: b"[" * 100_000, CorruptDataError, "is corrupt"),
        ("result.json", lambda content: content.replace(b": %d," % FORMAT_VERSION, b": 99,"), InputError, "upgrade"),
        ("result.json", lambda content: content.replace(b'"file"', b'"../file"'), CorruptDataError, "pattern"),
    ],
    ids=["digest_mismatch", "truncated_json", "deeply_nested_json", "newer_format", "path_traversal"],
)
def test_reader_rejects_a_modified_artifact(local_directory, name, modify_content, error_type, message):
    write_sample_artifact(local_directory, {"file": b"content"})
    (local_directory / name).write(modify_content((local_directory / name).read()))
    with pytest.raises(error_type, match=message):
        ArtifactReader.open(local_directory, SampleResult).read("file")


def test_writers_and_reader_reject_an_output_of_another_kind(local_directory):
    write_sample_artifact(local_directory, {})
    for writer_type in (ArtifactWriter, RunWriter):
        with pytest.raises(InputError, match="holds the output of sample"):
            writer_type(local_directory, "other", [])
    with pytest.raises(InputError, match="is an output of sample"):
        ArtifactReader.open(local_directory, TrainResult)


@parametrize_writer_type
def test_first_write_rejects_an_output_of_another_kind_created_after_construction(local_directory, writer_type):
    delayed_writer = writer_type(local_directory, "other", ["file"])
    write_sample_artifact(local_directory, {"file": b"1"})
    files_before = read_all_files(local_directory)
    with pytest.raises(InputError, match="holds the output of sample"):
        delayed_writer.write("file", b"2")
    assert read_all_files(local_directory) == files_before
