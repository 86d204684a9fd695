"""Injects faults into steps that overwrite a valid result, and verifies the output after each fault.

An output is not reset between faults, so each fault also encounters the files that earlier faults left behind.
"""

import gc
import json
import os
import random
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.e2e.soak import faults
from tests.e2e.soak.processes import ForkedCommand
from tests.e2e.soak.step_variants import create_variants, read_current_files, select_deterministic_files
from tests.fakes.model_versions import assert_derived_files_are_current, read_served_version
from tests.fixtures.artifacts import is_artifact_complete, read_all_files, read_payload_files, read_result_files
from tests.fixtures.commands import assert_same_state, list_checkpoint_steps
from trainyard.models.checkpoints.layout import CHECKPOINT_FILES
from trainyard.models.checkpoints.serialization import deserialize_checkpoint
from trainyard.release.versions import list_versions
from trainyard.storage import StoragePath, parse_storage_path
from trainyard.storage.model_repository import resolve_current_version

# All steps except train share one artifact writer, so the fastest steps receive most of the faults.
STEP_WEIGHTS = {
    "publish": 25,
    "rollback": 20,
    "prepare": 20,
    "evaluate": 11,
    "attack": 10,
    "train": 7,
    "report": 5,
    "export": 2,
}
STORE_WEIGHTS = {"disk": 6, "minio": 2, "seaweedfs": 2}
COMMON_FAULT_WEIGHTS = {
    faults.kill_at_random_mutation: 8,
    faults.kill_at_random_time: 2,
    faults.run_concurrent_writers: 2,
    faults.suspend_writer: 3,
    faults.truncate_input: 1,
}
DISK_FAULT_WEIGHTS = {faults.simulate_full_disk: 4}
S3_FAULT_WEIGHTS = {
    faults.interrupt_transfer: 3,
    faults.simulate_store_outage: 2,
    faults.inject_error_responses: 3,
    faults.drop_some_writes: 3,
    faults.drop_all_writes: 2,
}
FAULTS_PER_OUTPUT = 15  # a new output is then used, so that published versions do not accumulate


@dataclass
class FaultContext:
    """The step that a fault runs, with the file size, duration and mutation count of a fault-free run."""

    rng: random.Random
    output_uri: str
    arguments: list
    competing_arguments: list
    required_input: StoragePath
    max_file_size: int
    duration_seconds: float
    mutation_count: int

    def sample_mutation_index(self):
        return self.rng.randint(1, self.mutation_count)

    def sample_byte_count(self):
        return int(self.max_file_size ** self.rng.uniform(0.5, 0.999))


def _select_version_files(files):
    return {name: content for name, content in files.items() if re.match(r"model/\d+/|version-\d+-", name)}


class ArtifactTarget:
    """One step's output in one store, which the step's two variants overwrite in turn."""

    #: Whether the step writes files after its commit, so that it can fail although the new result is current.
    can_fail_after_commit = False

    def __init__(self, root, step_variants):
        self._root, self._variants = root, step_variants
        self._fault_count = 0
        self._initialize_output(0, step_variants)

    def _initialize_output(self, index, step_variants):
        self.output_uri = f"{self._root}-{index}"
        for variant in step_variants:
            start_time = time.monotonic()
            command = ForkedCommand(variant.build_command(self.output_uri))
            assert command.wait_for_exit() == 0
            self._duration_and_mutations = (time.monotonic() - start_time, command.mutation_count.value)

    def _create_context(self, rng, variant, competing_variant):
        commands = variant.build_command(self.output_uri), competing_variant.build_command(self.output_uri)
        # Use a separate RNG, because a fault may sample once per request, and the request count varies.
        return FaultContext(
            random.Random(rng.random()),
            self.output_uri,
            *commands,
            variant.get_required_input(self.output_uri),
            variant.max_file_size,
            *self._duration_and_mutations,
        )

    def inject_fault(self, fault, rng):
        """Run the step under `fault`, and verify the output. Return "finished" if the new result was committed."""
        self._fault_count += 1
        if self._fault_count % FAULTS_PER_OUTPUT == 0:
            self.verify_recovery()
            self._initialize_output(self._fault_count, self._variants)
        output_path = parse_storage_path(self.output_uri)
        previous_files = read_current_files(output_path)
        version_files = _select_version_files(read_all_files(output_path))
        current_variant, new_variant = (
            self._variants
            if select_deterministic_files(previous_files) == self._variants[0].expected_files
            else self._variants[::-1]
        )

        exit_codes = fault(self._create_context(rng, new_variant, competing_variant=current_variant))

        assert set(exit_codes) <= faults.ALLOWED_EXIT_CODES[fault], exit_codes
        current_files = read_current_files(output_path)
        assert version_files.items() <= read_all_files(output_path).items()
        expected_by_exit_codes = {
            (0,): [new_variant.expected_files],
            (0, 0): [new_variant.expected_files, current_variant.expected_files],
            (0, 1): [new_variant.expected_files],
            (1, 0): [current_variant.expected_files],
        }
        if exit_codes == [0]:
            self._assert_no_leftover_files()
        if tuple(exit_codes) in expected_by_exit_codes:
            assert select_deterministic_files(current_files) in expected_by_exit_codes[tuple(exit_codes)], exit_codes
            return "finished"
        has_committed = self.can_fail_after_commit and current_files != previous_files
        assert len(exit_codes) == 1 or has_committed, "neither writer finished"
        if current_files != previous_files:
            assert exit_codes[0] < 0 or has_committed, "a step that failed has replaced the result"
            assert select_deterministic_files(current_files) == new_variant.expected_files
            return "finished"
        return "stopped"

    def verify_recovery(self):
        """Assert that a fault-free run produces the expected result and removes leftover files."""
        assert ForkedCommand(self._variants[0].build_command(self.output_uri)).wait_for_exit() == 0
        current_files = read_current_files(parse_storage_path(self.output_uri))
        assert select_deterministic_files(current_files) == self._variants[0].expected_files
        self._assert_no_leftover_files()

    def _assert_no_leftover_files(self):
        output_path = parse_storage_path(self.output_uri)
        unversioned_files = dict(
            read_payload_files(output_path).items() - _select_version_files(read_payload_files(output_path)).items()
        )
        assert unversioned_files == read_result_files(output_path), sorted(unversioned_files)


class PublishTarget(ArtifactTarget):
    """A published location. The server and the record must agree, and the history may only grow."""

    can_fail_after_commit = True

    def inject_fault(self, fault, rng):
        output_uri = self.output_uri
        previous_changes = list_versions(parse_storage_path(output_uri)).switches
        outcome = super().inject_fault(fault, rng)
        location = parse_storage_path(self.output_uri)
        versions, served_version = list_versions(location), read_served_version(location)
        last_change = versions.switches[-1]
        assert served_version == versions.current == last_change.version
        assert resolve_current_version(location) == location / f"model/{served_version}"
        assert location.list_directories() == ["model"]
        if last_change.by == "rollback":
            assert versions.hold.reason == f"to {served_version}"
        if self.output_uri == output_uri:
            assert versions.switches[: len(previous_changes)] == previous_changes
            assert outcome == "finished" or versions.switches == previous_changes
        return outcome

    def _assert_no_leftover_files(self):
        super()._assert_no_leftover_files()
        assert_derived_files_are_current(parse_storage_path(self.output_uri))


class RollbackTarget(PublishTarget):
    """A published location with two versions, which the two variants make current in turn."""

    def _initialize_output(self, index, step_variants):
        super()._initialize_output(index, [*(variant.publish for variant in step_variants), *step_variants])


class TrainingRunTarget(ArtifactTarget):
    """A training run, which is never overwritten. Its checkpoints must stay valid, and resuming must be bit-exact."""

    def __init__(self, root, step_variants):
        super().__init__(root, step_variants[:1])

    def inject_fault(self, fault, rng):
        self._fault_count += 1
        self.output_uri = f"{self._root}-{self._fault_count}"
        (variant,) = self._variants
        output_path = parse_storage_path(self.output_uri)

        exit_codes = fault(self._create_context(rng, variant, competing_variant=variant))

        assert set(exit_codes) <= faults.ALLOWED_EXIT_CODES[fault], exit_codes
        for step in list_checkpoint_steps(self.output_uri):
            deserialize_checkpoint((output_path / CHECKPOINT_FILES.format_name(step)).read(), self.output_uri)
        finished = is_artifact_complete(output_path)
        assert finished or exit_codes != [0]
        if not finished:
            assert ForkedCommand(variant.build_command(self.output_uri)).wait_for_exit() == 0
        assert list_checkpoint_steps(self.output_uri) == list_checkpoint_steps(variant.reference_directory)
        assert_same_state(self.output_uri, variant.reference_directory)
        return "finished" if finished else "stopped"

    def verify_recovery(self):
        """Do nothing, because `inject_fault` already resumes each run."""


TARGET_CLASSES = {"train": TrainingRunTarget, "publish": PublishTarget, "rollback": RollbackTarget}


def sample_weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def run_soak_test(fault_count, scratch_directory, stores):
    """Inject `fault_count` random faults, and count the outcomes. `stores` maps names to (root URI, endpoint URL)."""
    first_variants = create_variants(scratch_directory / "first", seed=1)
    second_variants = create_variants(scratch_directory / "second", seed=2)
    gc.freeze()  # prevent garbage collection in a fork from copying every page
    rng, targets, outcomes = random.Random(0), {}, Counter()
    for index in range(fault_count):
        step = sample_weighted(rng, STEP_WEIGHTS)
        store = sample_weighted(rng, {name: STORE_WEIGHTS[name] for name in stores})
        fault_weights = COMMON_FAULT_WEIGHTS | (DISK_FAULT_WEIGHTS if store == "disk" else S3_FAULT_WEIGHTS)
        fault = sample_weighted(rng, fault_weights | {faults.corrupt_checkpoint: 4 if step == "train" else 0})
        root, os.environ["AWS_ENDPOINT_URL"] = stores[store]
        try:
            if (step, store) not in targets:
                target_class = TARGET_CLASSES.get(step, ArtifactTarget)
                targets[step, store] = target_class(f"{root}/{step}", (first_variants[step], second_variants[step]))
            outcome = targets[step, store].inject_fault(fault, rng)
        except Exception as error:
            error.add_note(f"fault {index}: {fault.__name__}, in {step}, on {store}")
            raise
        outcomes.update((row, outcome) for row in (f"fault {fault.__name__}", f"step {step}", f"store {store}", "all"))
    for (_, store), target in targets.items():
        os.environ["AWS_ENDPOINT_URL"] = stores[store][1]
        target.verify_recovery()
    gc.unfreeze()  # otherwise Triton reports the frozen objects as leaks at exit
    return outcomes


def print_summary(outcomes):
    print(f"\n{'':30} count finished stopped")
    for row in sorted({row for row, _ in outcomes}):
        finished, stopped = outcomes[row, "finished"], outcomes[row, "stopped"]
        print(f"{row:30} {finished + stopped:5} {finished:8} {stopped:7}")
    print(f"{sum(os.times()[:4]):.0f} s of CPU time, excluding the S3 servers")


if __name__ == "__main__":
    print_summary(run_soak_test(int(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])))
