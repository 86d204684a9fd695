"""Changes the current version of a published location: adds a version, rolls back, and releases a rollback's hold.

Each change writes the new version's files, the journal, config.pbtxt, the manifest and result.json, in that order.
The write of config.pbtxt commits it. `CurrentVersion.read` derives the same state before and after the later writes.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from trainyard.errors import CorruptDataError, InputError
from trainyard.release.serving.model_repository import (
    SERVING_FILES,
    find_serving_problem,
    read_client_files,
    write_serving_files,
)
from trainyard.release.versions import JOURNAL_FILE, CurrentVersion, build_publish_result, extract_metadata_fields
from trainyard.schemas.results.model import ONNX_FILE, TRAINING_IMAGES_FILE
from trainyard.schemas.results.registry import PublishResult, VersionChange, VersionJournal, VersionResult
from trainyard.schemas.results.release import ModelVersionMetadata, get_utc_now
from trainyard.storage.documents import RESULT_FILE
from trainyard.storage.model_repository import (
    MODEL_DIRECTORY,
    format_private_file_name,
    format_version_directory,
    get_next_version_number,
)
from trainyard.storage.path import PathNotFoundError, StoragePath
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)


def create_location_writer(location: StoragePath) -> ArtifactWriter:
    """Create a writer without writing anything. Raise `InputError` if `location` cannot hold a model repository."""
    if (location / MODEL_DIRECTORY).exists():
        raise InputError(f"{location / MODEL_DIRECTORY} is a file, where publish keeps its versions; move it")
    file_patterns = [*SERVING_FILES, JOURNAL_FILE]
    with suppress(InputError):  # the writer reports an invalid result.json
        if (current := CurrentVersion.read(location)) and current.result.version:
            file_patterns = []  # once a version exists, users may edit its serving files
    # Triton fails on any other directory in the root, but ignores a model's subdirectories that are not numbers.
    return ArtifactWriter(location, "publish", file_patterns, scratch_directory=MODEL_DIRECTORY)


def add_version(
    location: StoragePath,
    files: Mapping[str, bytes],
    metadata: ModelVersionMetadata,
    validate_current: Callable[[CurrentVersion | None], None] = lambda _: None,
) -> PublishResult:
    """Store `files` as a new version, and make it current. A retry with the current model adds no version.

    `validate_current` may raise to protect the version that would be replaced. It runs under the write lease, so no
    concurrent publish can change that version afterward without failing this one.
    """
    files = dict(files)
    training_images = files.pop(TRAINING_IMAGES_FILE, None)  # it reveals membership, so it is not a serving file
    with _lock_location(location) as writer:
        current = CurrentVersion.read(location)
        validate_current(current)
        changes = _complete_changes(current) if current else []
        number = max([get_next_version_number(location), *(change.version + 1 for change in changes)])
        if current and current.result.version:
            if _has_model(current, files, metadata):
                log.info("version %d already holds this model", current.result.version)
                return _commit_stored_version(writer, current, changes)
        elif _migrate_unversioned_files(writer, current, number):
            if current:
                changes.append(
                    VersionChange(version=number, date=None, by="publish", identity=current.production.identity)
                )
            number += 1
        metadata = metadata.model_copy(update={"date": get_utc_now()})
        _write_version(writer, number, files, metadata)
        if training_images is not None:
            name = format_private_file_name(number, TRAINING_IMAGES_FILE)
            writer.read_edited_file(name)  # permits the replacement of a file that an interrupted publish left
            writer.write_permanent(name, training_images)
        identity = metadata.model_metadata.identity
        changes.append(VersionChange(version=number, date=metadata.date, by="publish", identity=identity))
        _write_journal(writer, changes)
        write_serving_files(writer, number, files)
        return writer.commit(build_publish_result(metadata, changes))


def roll_back_version(location: StoragePath, number: int | None, reason: str | None = None) -> PublishResult:
    """Make version `number` current and hold it. The default is the latest earlier version that can be served.

    Raises:
        InputError: That version does not exist, has been deleted, or cannot be served.
    """
    # Validate before taking the lease, so that an invalid request writes nothing and interrupts no publish.
    previous = CurrentVersion.read_required(location)
    target = _select_rollback_target(previous, number)
    with _lock_location(location) as writer:
        current = CurrentVersion.read_required(location)
        if current.result.switches != previous.result.switches:
            target = _select_rollback_target(current, number)
        changes = _complete_changes(current)
        is_repeated = current.hold and target == current.hold.version and reason in (None, current.hold.reason)
        if not is_repeated:
            replaced = current.result.version
            changes.append(
                VersionChange(
                    version=target, date=get_utc_now(), by="rollback", replaced=replaced, reason=reason, holds=True
                )
            )
        return _commit_stored_version(writer, current, changes)


def release_hold(location: StoragePath, reason: str | None = None) -> PublishResult:
    """Let the next publish replace the version that a rollback holds. Without a hold, the history is unchanged."""
    current = CurrentVersion.read_required(location)
    if not current.hold and not current.has_stale_files:
        return current.result
    with _lock_location(location) as writer:
        current = CurrentVersion.read_required(location)
        changes = _complete_changes(current)
        if current.hold:
            changes.append(VersionChange(version=current.hold.version, date=get_utc_now(), by="release", reason=reason))
        return _commit_stored_version(writer, current, changes)


def repair_location(location: StoragePath) -> None:
    """Update result.json and the manifest if the last change was interrupted after its commit."""
    if (current := CurrentVersion.read(location)) and current.has_stale_files:
        with _lock_location(location) as writer:
            current = CurrentVersion.read_required(location)
            _commit_stored_version(writer, current, _complete_changes(current))


@contextmanager
def _lock_location(location: StoragePath) -> Iterator[ArtifactWriter]:
    with create_location_writer(location) as writer:
        writer.acquire_lease()
        yield writer


def _complete_changes(current: CurrentVersion) -> list[VersionChange]:
    """Return the history, with the identities that trainyard 0.2 did not record in it."""
    return list(map(current.add_identity, current.result.switches))


def _has_model(current: CurrentVersion, files: Mapping[str, bytes], metadata: ModelVersionMetadata) -> bool:
    """Return whether the current version is an intact copy of the model that `files` and `metadata` describe."""
    version = current.open_files()
    if not files.keys() <= version.result.files.keys() or find_serving_problem(
        version, requires_onnx=ONNX_FILE in files
    ):
        return False
    # The identity of a format 1 model is incomplete, so only its files can show that it is the same.
    has_same_files = _compute_digests(files) == version.result.files
    return has_same_files or current.production.identity.serves_same_as(metadata.model_metadata.identity)


def _compute_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _select_rollback_target(current: CurrentVersion, number: int | None) -> int:
    if number is None and current.has_stale_files and current.hold and current.hold.date:
        number = current.hold.version  # repeating an interrupted rollback must not go back a second version
    if number is not None:
        if number not in current.result.history:
            raise InputError(
                f"{current.location} has no version {number}: `trainyard versions` lists those that it has"
            )
        if problem := _find_rollback_problem(current, number):
            raise InputError(problem)
        return number
    for earlier_number in reversed(current.result.lineage[:-1]):
        if not (problem := _find_rollback_problem(current, earlier_number)):
            return earlier_number
        log.warning("%s", problem)
    hint = "; `trainyard versions` lists those that --version takes" if current.result.rolled_back else ""
    raise InputError(f"{current.location} has no version before its current one that can be served{hint}")


def _find_rollback_problem(current: CurrentVersion, number: int) -> str | None:
    if not (version := current.open_version(number)):
        return f"version {number} has been deleted from {current.location}"
    # A location of models that ONNX cannot represent has no server, and is used only through `--model`.
    versions = map(current.open_version, reversed(current.result.history))
    has_server = any(not other or ONNX_FILE in other.result.files for other in versions)
    problem = find_serving_problem(version, requires_onnx=has_server)
    return problem and f"version {number} cannot be served: {problem}"


def _commit_stored_version(
    writer: ArtifactWriter, current: CurrentVersion, changes: list[VersionChange]
) -> PublishResult:
    """Commit the history `changes`, whose last version is already stored."""
    number = changes[-1].version
    version = current.open_version(number)
    client_files = None
    with suppress(InputError):
        client_files = read_client_files(version) if version else None
    if client_files:
        _write_journal(writer, changes)
        write_serving_files(writer, number, client_files)
    elif number == current.result.version:
        # A corrupt version must not prevent the release that lets publish replace it.
        for name in writer.list_owned_files():
            if name != JOURNAL_FILE:
                writer.write(name, (writer.location / name).read())
        _write_journal(writer, changes)
    else:
        raise InputError(f"version {number} was deleted from {current.location} during the rollback")
    return writer.commit(build_publish_result(version.result if version else current.result, changes))


def _write_journal(writer: ArtifactWriter, changes: list[VersionChange]) -> None:
    writer.read_edited_file(JOURNAL_FILE)  # permits the replacement of a corrupt journal
    journal = VersionJournal(switches=changes)
    writer.write(JOURNAL_FILE, journal.model_dump_json(indent=1).encode())


def _migrate_unversioned_files(writer: ArtifactWriter, current: CurrentVersion | None, number: int) -> bool:
    """Store the files of a format 1 location as version `number`, because the next commit deletes them from the root.

    This includes the files of an interrupted publish. Return whether there were any files.
    """
    files = {}
    if current:
        for name in current.result.files:
            with suppress(PathNotFoundError, CorruptDataError):  # the commit keeps a file that the user has modified
                files[name] = current.open_files().read(name)
    else:
        names = [name for name in writer.list_owned_files() if "/" not in name]
        files = {name: (writer.location / name).read() for name in names if name not in [*SERVING_FILES, JOURNAL_FILE]}
    if files:
        _write_version(writer, number, files, current.result if current else None)
    return bool(files)


def _write_version(
    writer: ArtifactWriter, number: int, files: Mapping[str, bytes], metadata: ModelVersionMetadata | None
) -> None:
    """Write a version's directory. Without `metadata` it gets no result.json, so it does not count as a version."""
    directory = format_version_directory(number)
    for name, content in files.items():
        writer.write_permanent(f"{directory}/{name}", content)
    if metadata:
        result = VersionResult(**extract_metadata_fields(metadata), version=number).with_files(_compute_digests(files))
        writer.write_permanent(f"{directory}/{RESULT_FILE}", result.to_json_bytes())
