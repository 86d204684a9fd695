"""Crashes each command before every storage mutation. The server and all readers must then agree on one state."""

import itertools
import shutil
from contextlib import suppress
from functools import partial

import pytest

from tests.fakes.model_versions import (
    add_fake_version,
    assert_derived_files_are_current,
    iterate_mutation_numbers,
    read_current_model,
)
from tests.fixtures.artifacts import SimulatedCrash, inject_before_mutation, read_all_files, simulate_crash
from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.release.registry import release_hold, repair_location, roll_back_version
from trainyard.release.versions import CurrentVersion
from trainyard.storage import parse_storage_path


def run_until_crash(command, location, mutation_number):
    """Run `command`, and crash before the given mutation. Return false if the command finished before it."""
    with inject_before_mutation(location, mutation_number, simulate_crash) as interrupted, suppress(SimulatedCrash):
        command(location)
    return bool(interrupted)


def read_state(location):
    """Return the current model's name, the length of the history, and the reason of the hold."""
    if not (current := CurrentVersion.read(location)):
        assert not (location / "model/config.pbtxt").exists()
        return None, 0, None
    return read_current_model(location), len(current.result.switches), current.hold and current.hold.reason


def iterate_crashes(command, template, root):
    """Yield one copy of the location `template` for each mutation of `command`, which has crashed before it."""
    files = read_all_files(template)
    for mutation_number in iterate_mutation_numbers(root):
        location = root / str(mutation_number)
        for name, content in files.items():
            (location / name).write(content)
        if not run_until_crash(command, location, mutation_number):
            return
        yield location


@pytest.fixture
def template(tmp_path):
    """A location with the models a, b and c, in which a rollback holds b."""
    location = parse_storage_path(tmp_path / "template")
    for model_name in "abc":
        add_fake_version(location, model_name)
    roll_back_version(location, None, "first")
    return location


@pytest.mark.parametrize(
    ("command", "expected_state"),
    [
        (partial(add_fake_version, model_name="d"), ("d", 5, None)),
        (partial(roll_back_version, number=None, reason="second"), ("a", 5, "second")),
        (release_hold, ("b", 5, None)),
    ],
    ids=["publish", "rollback", "release"],
)
@pytest.mark.parametrize("storage_directory", ["disk", "minio"], indirect=True)
def test_crash_leaves_previous_or_new_state(template, storage_directory, command, expected_state):
    states = []
    for location in iterate_crashes(command, template, storage_directory):
        states.append(read_state(location))
        repair_location(location)
        assert read_state(location) == states[-1]
        assert_derived_files_are_current(location)
    assert [state for state, _ in itertools.groupby(states)] == [("b", 4, "first"), expected_state]


def test_crashed_first_publish_leaves_nothing_or_first_version(tmp_path):
    root, publish = parse_storage_path(tmp_path), partial(add_fake_version, model_name="a")
    states = []
    for location in iterate_crashes(publish, root / "empty", root):
        states.append(read_state(location))
        publish(location)
        assert read_state(location) == ("a", 1, None)
        assert_derived_files_are_current(location)
    assert [state for state, _ in itertools.groupby(states)] == [(None, 0, None), ("a", 1, None)]


def test_second_crash_keeps_change_that_result_file_lacks(template, tmp_path):
    root = parse_storage_path(tmp_path)
    crashes = iterate_crashes(partial(add_fake_version, model_name="d"), template, root / "first")
    stale_location = next(location for location in crashes if CurrentVersion.read(location).has_stale_files)
    roll_back = partial(roll_back_version, number=None, reason="second")
    states = map(read_state, iterate_crashes(roll_back, stale_location, root / "second"))
    assert [state for state, _ in itertools.groupby(states)] == [("d", 5, None), ("b", 6, "second")]


def test_repeating_unfinished_rollback_goes_back_one_version(template, tmp_path):
    add_fake_version(template, "d")
    roll_back = partial(roll_back_version, number=None, reason="second")
    repeat_count = 0
    for location in iterate_crashes(roll_back, template, parse_storage_path(tmp_path)):
        if CurrentVersion.read(location).has_stale_files:
            roll_back(location)
            repeat_count += 1
            assert read_state(location) == ("b", 6, "second")
            assert_derived_files_are_current(location)
    assert repeat_count == 2  # before the manifest, and before result.json


def test_crash_of_earlier_release_after_writing_config_is_resolved(tmp_path):
    location = parse_storage_path(shutil.copytree(REPOSITORY_ROOT / "tests/fixtures/formats/2/publish", tmp_path / "a"))
    config = location / "model/config.pbtxt"
    config.write(config.read().replace(b"versions: 1", b"versions: 2"))
    current = CurrentVersion.read(location)
    assert (current.result.version, current.result.history, current.hold) == (2, [1, 2], None)
    assert current.production.identity == current.open_version(2).result.model_metadata.identity
    repair_location(location)
    assert_derived_files_are_current(location)
