"""A user's edit of a serving file blocks neither a publish nor a rollback, and is not lost."""

import json
import shutil

import pytest
import yaml

from tests.fakes.model_versions import (
    add_fake_version,
    assert_derived_files_are_current,
    build_version_files,
    read_current_model,
)
from tests.fixtures.artifacts import read_all_files
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.release.publish import validate_publish_destination
from trainyard.release.registry import add_version, repair_location, roll_back_version
from trainyard.release.serving.kserve import build_inference_service
from trainyard.release.versions import CurrentVersion
from trainyard.schemas.results.release import ModelVersionMetadata
from trainyard.storage import parse_storage_path


@pytest.fixture
def location(tmp_path):
    """A local published location with the models a and b."""
    location = parse_storage_path(tmp_path / "stable")
    for model_name in "ab":
        add_fake_version(location, model_name)
    return location


def replace_text(file, old_text, new_text):
    assert old_text in file.read().decode()
    file.write(file.read().replace(old_text.encode(), new_text.encode()))


def test_edits_survive_rollback_and_publish(storage_directory):
    location = storage_directory
    for model_name in "ab":
        add_fake_version(location, model_name)
    edits = {
        "inference-service.yaml": ("    model:\n", "    minReplicas: 3  # für Weihnachten\n    model:\n"),
        "model/config.pbtxt": ("dynamic_batching { }", "instance_group { count: 2 }"),
        "client.py": ("import json\n", "import json, ssl\n"),
    }
    for name, edit in edits.items():
        replace_text(location / name, *edit)
    validate_publish_destination(location)
    for command in (lambda: roll_back_version(location, None), lambda: add_fake_version(location, "c")):
        assert command().inputs["model"] == read_current_model(location)
        assert_derived_files_are_current(location)
        assert all(new_text in (location / name).read().decode() for name, (_, new_text) in edits.items())
    (location / "client.py").delete()
    roll_back_version(location, None)
    assert b"import json\n" in (location / "client.py").read()


def test_edited_config_gets_shapes_and_labels_of_new_version(location, tmp_path):
    replace_text(location / "model/config.pbtxt", "dynamic_batching { }", "# version_policy { all { } }")
    files = build_version_files("c") | {
        "classes.json": b'["cat", "dog", "fox"]',
        "preprocessing.json": b'{"channels": 1, "height": 16, "width": 12}',
    }
    add_version(location, files, ModelVersionMetadata(kind="report", inputs={"model": "c"}))
    config = (location / "model/config.pbtxt").read().decode()
    for text in ("versions: 3", "dims: [1, 16, 12]", "dims: [3]", '"labels-3.txt"', "# version_policy { all { } }"):
        assert text in config


@pytest.mark.parametrize("name", ["inference-service.yaml", "model/config.pbtxt"])
def test_file_that_cannot_be_updated_is_saved_and_generated_again(location, name):
    (location / name).write(b"\xff user data")
    roll_back_version(location, None)
    assert read_current_model(location) == "a"
    assert_derived_files_are_current(location)
    add_fake_version(location, "c")
    (backup_name,) = (name for name, content in read_all_files(location).items() if content == b"\xff user data")
    assert backup_name.startswith(f"{name}.edited-")


def test_editing_pinned_version_is_a_held_rollback(location):
    replace_text(location / "model/config.pbtxt", "versions: 2", "versions: 1")
    current = CurrentVersion.read(location)
    assert (current.result.version, current.hold.replaced, current.result.rolled_back) == (1, 2, [2])
    repair_location(location)
    assert (read_current_model(location), CurrentVersion.read(location).hold) == ("a", current.hold)
    assert_derived_files_are_current(location)


@pytest.mark.parametrize("name", ["history.json", "result.json", "model/config.pbtxt", "inference-service.yaml"])
def test_hold_survives_deletion_of_any_one_file(location, name):
    hold = roll_back_version(location, None, "reason").hold
    (location / name).delete()
    assert CurrentVersion.read(location).hold == hold
    assert roll_back_version(location, 1).hold == hold
    assert json.loads((location / "history.json").read())["switches"][-1]["reason"] == "reason"
    assert_derived_files_are_current(location)


@pytest.mark.parametrize("uri", ["pvc://publish/", "pvc://models/shop/"], ids=["unedited", "edited"])
def test_manifest_of_earlier_release_keeps_name_and_gets_safe_settings(tmp_path, uri):
    source_directory = REPOSITORY_ROOT / "tests/fixtures/formats/2/publish"
    location = parse_storage_path(shutil.copytree(source_directory, tmp_path / "publish"))
    replace_text(location / "inference-service.yaml", "pvc://publish/", uri)
    roll_back_version(location, 2)
    add_fake_version(location, "c")
    expected_manifest = yaml.safe_load(build_inference_service(location, 3))
    expected_manifest["metadata"]["name"] = "publish"
    expected_manifest["spec"]["predictor"]["model"]["storageUri"] = uri
    assert yaml.safe_load((location / "inference-service.yaml").read()) == expected_manifest
