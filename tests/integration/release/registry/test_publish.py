"""Tests adding a version: the layout, crash safety, concurrency, the migration of older layouts, and validation."""

import itertools
import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from tests.fakes.model_versions import (
    CLIENT_FILE_CONTENTS,
    add_fake_version,
    build_version_files,
    iterate_mutation_numbers,
    read_current_model,
    read_served_version,
)
from tests.fixtures.artifacts import (
    SimulatedCrash,
    inject_before_mutation,
    read_all_files,
    read_payload_files,
    read_result_files,
    simulate_crash,
)
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.errors import InputError, TrainyardError
from trainyard.release.publish import publish_model, validate_publish_destination
from trainyard.release.registry import add_version, roll_back_version
from trainyard.schemas.results.model import TRAINING_IMAGES_FILE
from trainyard.schemas.results.release import ModelVersionMetadata
from trainyard.storage import parse_storage_path
from trainyard.storage.model_repository import resolve_current_version
from trainyard.storage.ownership import LeaseLostError

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats/1"
#: This location has versions 1 and 2, and copies of the files of version 1 in its root.
LOCATION_WITH_ROOT_COPIES = REPOSITORY_ROOT / "tests/fixtures/formats/2/publish"
ROOT_SERVING_FILES = {"client.py", "inference-service.yaml", "history.json"}

with_publish_and_rollback = pytest.mark.parametrize(
    "switch_version",
    [partial(add_fake_version, model_name="new"), partial(roll_back_version, number=2)],
    ids=["publish", "rollback"],
)


def copy_location(source_directory, location):
    for name, content in read_all_files(parse_storage_path(source_directory)).items():
        (location / name).write(content)
    return location


def list_root_files(location):
    """Return the names of the files directly in `location`, except for result.json and the writer's metadata."""
    return {name for name in read_payload_files(location) if "/" not in name}


def assert_stored_versions_unchanged(location):
    for directory in ("model/1", "model/2"):
        original_files = read_all_files(parse_storage_path(LOCATION_WITH_ROOT_COPIES / directory))
        assert read_all_files(location / directory) == original_files


def test_publish_adds_version_without_changing_earlier_ones(storage_directory):
    (storage_directory / "notes.txt").write(b"user data")
    add_fake_version(storage_directory, "a")
    first_version_files = read_all_files(storage_directory / "model/1")
    result = add_fake_version(storage_directory, "b")
    assert (result.version, result.folder, result.history) == (2, "model/2", [1, 2])
    assert read_current_model(storage_directory) == "b"
    assert read_all_files(storage_directory / "model/1") == first_version_files
    assert (storage_directory / "notes.txt").read() == b"user data"
    assert add_fake_version(storage_directory, "b").history == [1, 2]
    assert add_fake_version(storage_directory, "a").history == [1, 2, 3]


def test_new_location_has_only_serving_files_outside_version_directory(storage_directory):
    result = add_fake_version(storage_directory, "a")
    serving_files = {*ROOT_SERVING_FILES, "model/config.pbtxt", "model/labels-1.txt"}
    version_files = {f"{result.folder}/{name}" for name in (*build_version_files("a"), "result.json")}
    assert result.files.keys() == serving_files
    assert read_payload_files(storage_directory).keys() == serving_files | version_files


@with_publish_and_rollback
def test_first_switch_deletes_root_copies_and_keeps_versions(storage_directory, switch_version):
    location = copy_location(LOCATION_WITH_ROOT_COPIES, storage_directory)
    result = switch_version(location)
    assert list_root_files(location) == ROOT_SERVING_FILES
    assert read_served_version(location) == result.version
    assert_stored_versions_unchanged(location)


@with_publish_and_rollback
@pytest.mark.parametrize("name", ["model.onnx", "classes.json"])
def test_first_switch_keeps_root_copy_that_user_modified(tmp_path, switch_version, name):
    location = copy_location(LOCATION_WITH_ROOT_COPIES, parse_storage_path(tmp_path))
    (location / name).write(b"user data")
    validate_publish_destination(location)
    switch_version(location)
    assert list_root_files(location) == {*ROOT_SERVING_FILES, name}
    assert (location / name).read() == b"user data"
    assert_stored_versions_unchanged(location)


def test_retry_after_crash_deletes_remaining_root_copies(tmp_path):
    for number in itertools.count(1):
        location = parse_storage_path(shutil.copytree(LOCATION_WITH_ROOT_COPIES, tmp_path / str(number)))
        with inject_before_mutation(location, number, simulate_crash) as interrupted, suppress(SimulatedCrash):
            roll_back_version(location, 2)
        assert read_result_files(location)
        roll_back_version(location, 2)
        assert list_root_files(location) == ROOT_SERVING_FILES
        assert_stored_versions_unchanged(location)
        if not interrupted:
            break


def test_user_file_in_root_does_not_affect_version_with_same_file_name(tmp_path):
    location = parse_storage_path(tmp_path)
    add_fake_version(location, "a")
    (location / "model.onnx").write(b"user data")
    assert read_result_files(resolve_current_version(location)) == build_version_files("a")
    add_fake_version(location, "b")
    assert (read_current_model(location), (location / "model.onnx").read()) == ("b", b"user data")


def test_version_number_is_never_reused(tmp_path):
    location = parse_storage_path(tmp_path)
    add_fake_version(location, "a")
    shutil.rmtree(tmp_path / "model/1")
    assert add_fake_version(location, "a").version == 2
    (tmp_path / "model/7").mkdir()
    assert add_fake_version(location, "b").version == 8


def test_version_directory_is_rejected_as_destination(tmp_path):
    add_fake_version(parse_storage_path(tmp_path), "a")
    with pytest.raises(InputError, match="holds the output of version"):
        add_fake_version(parse_storage_path(tmp_path / "model/1"), "b")


def test_training_images_are_stored_outside_served_directory(storage_directory):
    files = build_version_files("a") | {TRAINING_IMAGES_FILE: b"hashes"}
    for _ in range(2):
        result = add_version(storage_directory, files, ModelVersionMetadata(kind="report", inputs={"model": "a"}))
    assert (result.history, read_current_model(storage_directory)) == ([1], "a")
    add_fake_version(storage_directory, "b")
    names = [name for name, content in read_all_files(storage_directory).items() if content == b"hashes"]
    assert names == [f"version-1-{TRAINING_IMAGES_FILE}"]


def test_publish_of_current_model_replaces_corrupt_version(tmp_path):
    location = parse_storage_path(tmp_path)
    add_fake_version(location, "a")
    (location / "model/1/model.onnx").write(b"truncated")
    assert (add_fake_version(location, "a").version, read_current_model(location)) == (2, "a")


def test_concurrent_publishers_never_mix_files(storage_directory):
    location = storage_directory
    add_fake_version(location, "first")
    for number in iterate_mutation_numbers(location, start=2):
        newer_model = f"newer {number}"
        with (
            inject_before_mutation(location, number, partial(add_fake_version, location, newer_model)) as interrupted,
            suppress(LeaseLostError),
        ):
            add_fake_version(location, f"delayed {number}")
        if not interrupted:
            break
        assert read_current_model(location) == newer_model
    for version in (location / "model").list_directories():
        model_names = {
            content.split(b" ", 1)[1]
            for name, content in read_all_files(location / f"model/{version}").items()
            if name not in ("result.json", *CLIENT_FILE_CONTENTS)
        }
        assert len(model_names) <= 1


def test_format_1_location_is_migrated_to_version_1(storage_directory):
    location = copy_location(FORMAT_1_DIRECTORY / "publish", storage_directory)
    original_files = read_result_files(location)
    assert resolve_current_version(location) == location
    assert add_fake_version(location, "b").history == [1, 2]
    assert (read_result_files(location / "model/1"), read_current_model(location)) == (original_files, "b")
    assert list_root_files(location) == ROOT_SERVING_FILES


def test_client_files_are_in_root_only_while_format_1_version_is_current(tmp_path):
    location = copy_location(FORMAT_1_DIRECTORY / "publish", parse_storage_path(tmp_path))
    add_fake_version(location, "b")
    roll_back_version(location, 1)
    assert list_root_files(location) == {*ROOT_SERVING_FILES, *CLIENT_FILE_CONTENTS}
    roll_back_version(location, 2)
    assert list_root_files(location) == ROOT_SERVING_FILES


def test_rollback_to_format_1_version_does_not_overwrite_user_file(tmp_path):
    location = copy_location(FORMAT_1_DIRECTORY / "publish", parse_storage_path(tmp_path))
    add_fake_version(location, "b")
    (location / "classes.json").write(b"user data")
    with pytest.raises(InputError, match=r"classes\.json .*move it"):
        roll_back_version(location, 1)
    assert (read_current_model(location), (location / "classes.json").read()) == ("b", b"user data")


@pytest.mark.parametrize("is_complete", [True, False], ids=["complete", "incomplete"])
def test_crashed_format_1_migration_loses_no_file(tmp_path, is_complete):
    original_files = read_result_files(parse_storage_path(FORMAT_1_DIRECTORY / "publish"))
    for number in itertools.count(1):
        location = parse_storage_path(shutil.copytree(FORMAT_1_DIRECTORY / "publish", tmp_path / str(number)))
        if not is_complete:
            (location / "result.json").delete()
        with inject_before_mutation(location, number, simulate_crash) as interrupted, suppress(SimulatedCrash):
            add_fake_version(location, "b")
        if is_complete:
            assert read_result_files(location) == original_files or read_current_model(location) == "b"
        add_fake_version(location, "c")
        stored_files = {(Path(name).name, content) for name, content in read_all_files(location / "model").items()}
        assert original_files.items() <= stored_files
        if not interrupted:
            break


def create_publish_arguments(directory, **changes_by_output):
    """Return the arguments of `publish_model`, for copies of the stored export and report with model metadata added.

    The keywords `export` and `report` each take changes to that output's metadata.
    """
    for name in ("export", "report"):
        changes = changes_by_output.get(name, {})
        result_file = shutil.copytree(FORMAT_1_DIRECTORY / name, directory / name) / "result.json"
        result = json.loads(result_file.read_text())
        identity = {"weights": result["inputs"]["model"], "network": "n", "options": "o", "preprocessing": "p"}
        identity |= {"pictures": "i", "classes": "l", "calibration": "t", "code": {"code": "c", "custom.py": "m"}}
        metadata = {"identity": identity | changes, "unfinished": changes.get("unfinished")}
        result_file.write_text(json.dumps(result | {"model": metadata}))
    return [parse_storage_path(directory / name) for name in ("export", "report", "stable")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "x"}, "differ in their model's weights"),
        ({"options": "x"}, "differ in their network's options"),
        ({"preprocessing": "x"}, "differ in their preprocessing"),
        ({"code": {"code": "x", "custom.py": "x"}}, r"differ in their code \(custom.py\)"),
        ({"unfinished": "the run never finished"}, "never finished"),
    ],
)
@pytest.mark.parametrize("output_name", ["export", "report"])
def test_publish_rejects_mismatched_or_unfinished_model(tmp_path, output_name, changes, message):
    with pytest.raises(TrainyardError, match=message):
        publish_model(*create_publish_arguments(tmp_path, **{output_name: changes}))
    assert not (tmp_path / "stable").exists()


def test_location_and_version_directory_load_as_models(cli, tmp_path):
    result = publish_model(*create_publish_arguments(tmp_path))
    for model in ("stable", "stable/model/1"):
        evaluation = cli("evaluate", data=FORMAT_1_DIRECTORY / "prepare", model=tmp_path / model, out=tmp_path / "out")
        assert evaluation.inputs["model"] == result.inputs["model"]


def test_destination_validation_writes_nothing(storage_directory):
    validate_publish_destination(storage_directory)
    assert storage_directory.list_files() == {}
    assert not (storage_directory.is_local and storage_directory.path.parent.exists())
    add_fake_version(storage_directory, "a")
    original_files = read_all_files(storage_directory)
    validate_publish_destination(storage_directory)
    assert read_all_files(storage_directory) == original_files


@pytest.mark.parametrize("name", ["inference-service.yaml", "model", "result.json", "client.py"])
def test_destination_validation_detects_conflicting_file(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match="move it"):
        validate_publish_destination(parse_storage_path(tmp_path))
    with pytest.raises(InputError, match="is a file"):
        validate_publish_destination(parse_storage_path(tmp_path / name / "child"))


def test_destination_validation_detects_read_only_access(minio, bucket, monkeypatch):
    minio.allow_anonymous_reads(bucket)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(InputError, match=r"cannot write .* the store denied access"):
        validate_publish_destination(parse_storage_path(bucket) / "stable")
