"""A commit replaces a result atomically. The tests inject each fault before every mutation that a writer performs."""

import itertools
from contextlib import suppress
from functools import partial

import pytest

from tests.fixtures.artifacts import (
    SampleResult,
    SimulatedCrash,
    inject_before_mutation,
    is_artifact_complete,
    read_all_files,
    read_payload_files,
    read_result_files,
    simulate_crash,
    write_sample_artifact,
)
from trainyard.errors import InputError
from trainyard.storage import parse_storage_path
from trainyard.storage.ownership import LeaseLostError
from trainyard.storage.path import StorageError
from trainyard.storage.reader import ArtifactReader, ArtifactReplacedError
from trainyard.storage.writer import ArtifactWriter

OLD_FILES = {"common": b"old", "nested/obsolete": b"old"}
NEW_FILES = {"common": b"new", "added": b"new"}
CONCURRENT_FILES = {"common": b"concurrent", "added": b"concurrent"}

parametrize_initial_files = pytest.mark.parametrize(
    "initial_files", [OLD_FILES, None], ids=["existing_result", "empty_directory"]
)


def raise_disk_full():
    raise StorageError("no space left")


def iter_fault_cases(root, initial_files=OLD_FILES):
    """Yield each mutation number, from 1, with a new directory that holds an artifact of `initial_files`, if any."""
    for mutation_number in itertools.count(1):
        directory = root / str(mutation_number)
        if initial_files:
            write_sample_artifact(directory, initial_files)
        yield mutation_number, directory


def write_until_crash(directory, files, mutation_number):
    """Write an artifact, and crash before the given mutation. Return false if the writer finished before it."""
    with inject_before_mutation(directory, mutation_number, simulate_crash) as interrupted, suppress(SimulatedCrash):
        write_sample_artifact(directory, files)
    return bool(interrupted)


def test_crash_leaves_a_valid_result_and_next_commit_cleans_up(storage_directory):
    observed_results = []
    for mutation_number, directory in iter_fault_cases(storage_directory):
        if not write_until_crash(directory, NEW_FILES, mutation_number):
            break
        observed_results.append(read_result_files(directory))
        assert is_artifact_complete(directory)
        write_sample_artifact(directory, {"common": b"last"})
        assert read_payload_files(directory) == read_result_files(directory) == {"common": b"last"}, mutation_number
    assert [files for files, _ in itertools.groupby(observed_results)] == [OLD_FILES, NEW_FILES]


def test_two_consecutive_crashes_leave_a_valid_result(tmp_path):
    second_files = CONCURRENT_FILES | {"nested/obsolete": b"concurrent"}
    for first_number, second_number in itertools.product(range(6, 13), range(1, 14)):
        directory = parse_storage_path(tmp_path / f"{first_number}-{second_number}")
        write_sample_artifact(directory, OLD_FILES)
        for mutation_number, files in ((first_number, NEW_FILES), (second_number, second_files)):
            previous_files = read_result_files(directory)
            write_until_crash(directory, files, mutation_number)
            assert read_result_files(directory) in (previous_files, files)
        write_sample_artifact(directory, {"last": b""})
        assert read_payload_files(directory) == {"last": b""}


def test_storage_error_is_raised_exactly_when_the_previous_result_is_kept(tmp_path):
    for mutation_number, directory in iter_fault_cases(parse_storage_path(tmp_path)):
        expected_files = OLD_FILES
        with inject_before_mutation(directory, mutation_number, raise_disk_full) as interrupted, suppress(StorageError):
            write_sample_artifact(directory, NEW_FILES)
            expected_files = NEW_FILES
        assert read_result_files(directory) == expected_files, mutation_number
        if not interrupted:
            break
    assert mutation_number > 10


@parametrize_initial_files
def test_delayed_writer_cannot_corrupt_the_result_of_a_newer_writer(storage_directory, initial_files):
    for mutation_number, directory in iter_fault_cases(storage_directory, initial_files):
        write_concurrently = partial(write_sample_artifact, directory, CONCURRENT_FILES)
        with (
            inject_before_mutation(directory, mutation_number, write_concurrently) as interrupted,
            suppress(LeaseLostError),
        ):
            write_sample_artifact(directory, NEW_FILES)
        if not interrupted:
            break
        # The first mutation writes the lease, so a writer that is delayed before it is the newer writer.
        expected_files = NEW_FILES if mutation_number == 1 else CONCURRENT_FILES
        case = f"mutation {mutation_number}: {interrupted}"
        assert read_payload_files(directory) == read_result_files(directory) == expected_files, case
    assert mutation_number > 8


def test_crashed_first_write_does_not_block_the_next_write(storage_directory):
    for mutation_number, directory in iter_fault_cases(storage_directory, initial_files=None):
        if not write_until_crash(directory, NEW_FILES, mutation_number):
            break
        assert not is_artifact_complete(directory) or read_result_files(directory) == NEW_FILES
        write_sample_artifact(directory, OLD_FILES)
        assert read_payload_files(directory) == read_result_files(directory) == OLD_FILES, mutation_number


@parametrize_initial_files
def test_error_after_the_first_file_discards_the_new_files(storage_directory, initial_files):
    if initial_files:
        write_sample_artifact(storage_directory, initial_files)
    files_before = read_all_files(storage_directory)
    with (
        pytest.raises(InputError, match="invalid image"),
        ArtifactWriter(storage_directory, "sample", NEW_FILES) as writer,
    ):
        writer.write("common", b"new")
        raise InputError("invalid image")
    files_after = read_all_files(storage_directory)
    assert files_after.keys() == files_before.keys()
    assert {name for name in files_after if files_after[name] != files_before[name]} <= {".trainyard.json"}


def test_first_write_to_s3_uploads_each_file_once_without_copies(bucket, monkeypatch):
    directory = parse_storage_path(bucket) / "out"
    transferred_names = []

    def record_calls(method):
        def call_method(file, argument):
            transferred_names.append(file.name)
            method(file, argument)

        return call_method

    for name in ("write", "copy_to"):
        monkeypatch.setattr(type(directory), name, record_calls(getattr(type(directory), name)))
    write_sample_artifact(directory, NEW_FILES)
    assert [name for name in transferred_names if not name.startswith(".")] == ["common", "added"]


def test_reader_reads_backups_during_a_commit_and_raises_after_it(tmp_path):
    for mutation_number, directory in iter_fault_cases(parse_storage_path(tmp_path)):
        reader = ArtifactReader.open(directory, SampleResult)
        write_until_crash(directory, NEW_FILES, mutation_number)
        if read_result_files(directory) == NEW_FILES:
            break
        assert reader.read("common") == b"old"
    with pytest.raises(ArtifactReplacedError, match="was overwritten"):
        reader.read("common")


def test_progress_file_is_kept_after_a_failure_and_deleted_by_a_commit(storage_directory):
    write_sample_artifact(storage_directory, OLD_FILES)
    with suppress(SimulatedCrash), ArtifactWriter(storage_directory, "sample", ["unfinished-*"]) as writer:
        writer.write("unfinished-a", b"1")
        writer.write("unfinished-a", b"2")
        simulate_crash()
    assert (storage_directory / "unfinished-a").read() == b"2"
    assert read_result_files(storage_directory) == OLD_FILES
    write_sample_artifact(storage_directory, NEW_FILES)
    assert read_payload_files(storage_directory) == NEW_FILES


def test_artifact_is_complete_only_if_all_listed_files_exist(storage_directory):
    assert not is_artifact_complete(storage_directory)
    write_sample_artifact(storage_directory, OLD_FILES)
    assert is_artifact_complete(storage_directory)
    (storage_directory / "nested/obsolete").delete()
    assert not is_artifact_complete(storage_directory)
