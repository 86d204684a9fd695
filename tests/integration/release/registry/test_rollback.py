"""Tests rollback: the choice of version, the hold, and concurrency with a publish."""

import shutil
from contextlib import suppress
from functools import partial

import pytest

from tests.fakes.model_versions import (
    add_fake_version,
    build_version_files,
    iterate_mutation_numbers,
    read_current_model,
)
from tests.fixtures.artifacts import inject_before_mutation, read_all_files
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.errors import InputError
from trainyard.release.registry import add_version, release_hold, roll_back_version
from trainyard.release.versions import CurrentVersion, list_versions
from trainyard.schemas.results.release import ModelVersionMetadata
from trainyard.steps.versions import Versions
from trainyard.storage import parse_storage_path
from trainyard.storage.ownership import LeaseLostError


@pytest.fixture
def location(tmp_path):
    """A local published location with the models a, b and c as versions 1 to 3."""
    location = parse_storage_path(tmp_path)
    for model_name in "abc":
        add_fake_version(location, model_name)
    return location


def test_rollbacks_follow_lineage_and_publish_takes_new_number(storage_directory):
    for model_name in "abc":
        add_fake_version(storage_directory, model_name)
    original_files = [read_all_files(storage_directory / f"model/{number}") for number in (1, 2, 3)]
    assert (roll_back_version(storage_directory, None).version, read_current_model(storage_directory)) == (2, "b")
    assert add_fake_version(storage_directory, "d").version == 4
    # Version 3 is skipped, because it was rolled back.
    assert [roll_back_version(storage_directory, None).version for _ in range(2)] == [2, 1]
    with pytest.raises(InputError, match="no version before its current one"):
        roll_back_version(storage_directory, None)
    assert (roll_back_version(storage_directory, 3).version, read_current_model(storage_directory)) == (3, "c")
    assert [read_all_files(storage_directory / f"model/{number}") for number in (1, 2, 3)] == original_files

    versions = list_versions(storage_directory)
    assert ([version.version for version in versions.published], versions.current) == ([1, 2, 3, 4], 3)
    assert versions.rolled_back == [2, 4]
    assert [change.version for change in versions.switches if change.by == "rollback"] == [2, 2, 1, 3]


def test_rollback_to_explicit_version_is_idempotent(location):
    assert roll_back_version(location, 1).switches == roll_back_version(location, 1).switches


def test_rollback_skips_deleted_version(location):
    shutil.rmtree(location.path / "model/2")
    with pytest.raises(InputError, match="version 2 has been deleted"):
        roll_back_version(location, 2)
    assert roll_back_version(location, None).version == 1
    assert [version.version for version in list_versions(location).published] == [1, 3]


def test_rollback_rejects_uncommitted_version(location):
    shutil.copytree(location.path / "model/1", location.path / "model/4")  # a crashed publish can leave this
    with pytest.raises(InputError, match="has no version 4"):
        roll_back_version(location, 4)


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors", "preprocess.py", "classes.json"])
@pytest.mark.parametrize("problem", ["missing", "corrupt"])
def test_rollback_never_selects_damaged_version(location, name, problem):
    file = location / f"model/2/{name}"
    file.delete() if problem == "missing" else file.write(b"truncated")
    original_files = read_all_files(location)
    with pytest.raises(InputError, match=f"version 2 cannot be served: its {name} is {problem}"):
        roll_back_version(location, 2)
    assert read_all_files(location) == original_files
    assert roll_back_version(location, None).version == 1


def test_rollback_ignores_files_that_serving_does_not_need(location):
    (location / "model/2/report.html").delete()
    assert roll_back_version(location, None).version == 2


def test_rollback_skips_version_with_corrupt_result(location):
    (location / "model/2/result.json").write(b"{")
    assert roll_back_version(location, None).version == 1


def add_version_with_onnx(location, model_name, onnx_content):
    files = build_version_files(model_name) | {"model.onnx": onnx_content}
    files = {name: content for name, content in files.items() if content is not None}
    add_version(location, files, ModelVersionMetadata(kind="report", inputs={"model": model_name}))


@pytest.mark.parametrize(
    ("onnx_content", "problem"),
    [(None, "it has no model.onnx"), (b"\x08\x0e", "its model.onnx has IR version 14")],
)
def test_rollback_skips_version_that_triton_cannot_load(location, onnx_content, problem):
    add_version_with_onnx(location, "d", onnx_content)
    add_fake_version(location, "e")
    with pytest.raises(InputError, match=f"version 4 cannot be served: {problem}"):
        roll_back_version(location, 4)
    assert roll_back_version(location, None).version == 3


def test_location_without_any_onnx_file_can_be_rolled_back(tmp_path):
    location = parse_storage_path(tmp_path)
    for model_name in "ab":
        add_version_with_onnx(location, model_name, None)
    assert roll_back_version(location, None).version == 1


def test_hold_and_rolled_back_models_survive_deletion_of_versions(location):
    shutil.rmtree(location.path / "model/2")
    roll_back_version(location, 1, "mislabels dogs")
    shutil.rmtree(location.path / "model/3")
    current = CurrentVersion.read(location)
    assert (current.hold.version, current.hold.replaced, current.hold.reason) == (1, 3, "mislabels dogs")
    assert current.open_version(3) is None
    assert release_hold(location).hold is None
    assert add_fake_version(location, "d").version == 4
    identities = CurrentVersion.read(location).rolled_back_identities
    assert {number: identity.weights for number, identity in identities.items()} == {2: "b", 3: "c"}


def test_release_keeps_version_and_is_idempotent(location):
    roll_back_version(location, None)
    result = release_hold(location, "labels are fixed")
    assert (result.version, result.rolled_back, result.switches[-1].reason) == (2, [3], "labels are fixed")
    assert release_hold(location).switches == result.switches
    assert roll_back_version(location, None).version == 1


def test_hold_on_deleted_version_can_be_released(location):
    roll_back_version(location, None)
    shutil.rmtree(location.path / "model/2")
    assert release_hold(location).hold is None
    assert (add_fake_version(location, "d").version, read_current_model(location)) == (4, "d")


def test_rollback_by_earlier_release_is_no_hold_and_stays_in_history(tmp_path):
    location = parse_storage_path(shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/formats/2/publish", tmp_path / "a"))
    current = CurrentVersion.read(location)
    identities = {2: current.open_version(2).result.model_metadata.identity}
    assert (current.hold, current.rolled_back_identities) == (None, identities)
    result = add_fake_version(location, "new")
    assert [(change.version, change.date) for change in result.switches[:-1]] == [
        (change.version, change.date) for change in current.result.switches
    ]
    shutil.rmtree(location.path / "model/2")
    assert CurrentVersion.read(location).rolled_back_identities == identities


@pytest.mark.parametrize("reason", ["007", "no", "a: [b, c] # d", "猫\nversion 9 is current\x1b[2J"])
def test_commands_record_and_show_reason_as_text(cli, location, reason):
    assert cli("rollback", to=location.path, reason=reason).hold.reason == reason
    lines = Versions.format_result(cli("versions", of=location.path), "")
    assert "current, held" in lines[2]
    assert lines[-2].endswith(f"rolled back from version 3 to version 2: {reason!r}")
    assert lines[-1].endswith(f"`trainyard rollback --to {location} --release`")
    assert cli("rollback", "--release", to=location.path).hold is None


def test_release_with_version_is_rejected(cli, location):
    with pytest.raises(InputError, match="cannot be combined with version"):
        cli("rollback", "--release", to=location.path, version=1)


def test_empty_location_is_rejected_and_stays_empty(storage_directory):
    for operation in (list_versions, release_hold, partial(roll_back_version, number=None)):
        with pytest.raises(InputError, match="nothing is published"):
            operation(storage_directory)
    assert storage_directory.list_files() == {}


def test_publish_during_rollback_stays_current(location):
    for number in iterate_mutation_numbers(location, start=2):
        newer_model = f"newer {number}"
        with (
            inject_before_mutation(location, number, partial(add_fake_version, location, newer_model)) as interrupted,
            suppress(LeaseLostError),
        ):
            roll_back_version(location, 1)
        if not interrupted:
            break
        assert read_current_model(location) == newer_model


def test_file_deleted_by_concurrent_publish_after_listing_is_not_a_conflict(location, monkeypatch):
    def list_files_then_publish(path):
        monkeypatch.undo()
        stale_listing = path.list_files()
        add_fake_version(location, "d")
        return stale_listing

    monkeypatch.setattr(type(location), "list_files", list_files_then_publish)
    assert (add_fake_version(location, "e").version, read_current_model(location)) == (5, "e")
