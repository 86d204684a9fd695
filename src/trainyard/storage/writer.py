"""Writers for output directories: `ArtifactWriter` replaces a result atomically, and `RunWriter` writes in place."""

import fnmatch
import hashlib
import io
import json
import logging
import posixpath
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Self

from trainyard.errors import CorruptDataError, InputError, TrainyardError
from trainyard.storage.documents import (
    BACKUP_DIRECTORY_PREFIX,
    RESULT_FILE,
    BaseResult,
    is_backup_directory,
    strip_backup_directory,
)
from trainyard.storage.ownership import (
    LEASE_FILE,
    MANIFEST_FILE,
    WILDCARD_DIGEST,
    FileConflictError,
    FileManifest,
    LeaseLostError,
    WriteLease,
)
from trainyard.storage.path import PathNotFoundError, StorageError, StoragePath, is_temporary_name

log = logging.getLogger(__name__)

#: Marks a progress file, which is written in place, is kept after a failure, and is deleted by the commit.
PROGRESS_FILE_PREFIX = "unfinished-"

_STAGING_DIRECTORY_PREFIX = ".trainyard-stage-"
_STAGED_RESULT_FILE = ".new.json"
_STAGED_BACKUP_RESULT_FILE = ".earlier.json"


class _LeasedWriter(ABC):
    """The lease protocol and the commit interface that both writers use.

    Attributes:
        location: The output directory.
        digests: The SHA-256 digest of each file that the result will list, by relative path.
    """

    def __init__(self, location: StoragePath, lease: WriteLease) -> None:
        self.location = location
        self.digests: dict[str, str] = {}
        self._lease = lease
        self._is_lease_acquired = False
        self._lock = threading.Lock()

    def acquire_lease(self) -> None:
        """Acquire the directory's lease, which stops every older writer. The first write does so implicitly."""
        with self._lock:
            if not self._is_lease_acquired:
                self._validate_directory()  # a step of another kind may have written here since the constructor ran
                self._take_over_directory()
                self._is_lease_acquired = True

    def commit[R: BaseResult](self, result: R) -> R:
        """Write `result` as the directory's result.json, and delete the obsolete files of previous writers.

        Return `result` with `files` set to `digests`.
        """
        result = result.with_files(self.digests)
        self._commit_result(result)
        return result

    @abstractmethod
    def _take_over_directory(self) -> None:
        """Write the lease file, and invalidate the unfinished work of older writers."""

    @abstractmethod
    def _commit_result(self, result: BaseResult) -> None:
        """Store `result`, whose `files` is already set, and delete obsolete files."""

    def _scan_directory(self) -> tuple[dict[str, str], list[str]]:
        """Validate the directory, and return its files' change tokens and the current lease's file patterns."""
        # The listing comes first. A concurrent writer records a file in the lease or the manifest before writing it,
        # so records that are read after the listing cover every listed file of that writer.
        existing_files = self.location.list_files()
        current_lease = self._validate_directory()
        return existing_files, current_lease.file_patterns if current_lease else []

    def _validate_directory(self) -> WriteLease | None:
        """Return the current lease. Raise `InputError` if `location` cannot hold an output of this kind."""
        if self.location.exists():
            raise InputError(f"{self.location} is a file, but an output must be a directory")
        if current_lease := WriteLease.read(self.location):
            self._check_kind(current_lease.kind)
        elif (collapsed := self.location.collapse_slashes()) != self.location and WriteLease.read(collapsed):
            # An accidental `//` would otherwise start a second run, or a second model repository, beside the first.
            raise InputError(
                f"{self.location} is ambiguous, because {collapsed} holds an output; remove the extra slash"
            )
        return current_lease

    def _check_kind(self, existing_kind: str) -> None:
        if existing_kind != self._lease.kind:
            raise InputError(
                f"{self.location} holds the output of {existing_kind}; choose another directory for {self._lease.kind}"
            )

    def _verify_lease(self) -> None:
        """Raise `LeaseLostError` if a newer writer has replaced the lease."""
        if WriteLease.read(self.location) != self._lease:
            raise LeaseLostError.from_location(self.location)


class ArtifactWriter(_LeasedWriter):
    """Writes a step's output so that the previous result stays valid until one write of result.json replaces it.

    The writer acquires the lease and collects its files in a private staging directory. The commit then:

    1. copies the previous result's conflicting files to a backup directory;
    2. points the previous result.json at the backups;
    3. copies the staged files to their final names;
    4. copies the new result.json into place.

    Steps 2 to 4 are copies out of the staging directory, which is complete before the lease is last verified. A newer
    writer acquires the lease and then deletes all other staging directories. However long an older writer is delayed,
    either its lease verification or its next copy therefore fails.

    Use the writer as a context manager, so that a failed step deletes its files. The constructor writes nothing.

    Args:
        location: The output directory.
        kind: The `kind` of the result.
        file_patterns: Glob patterns that match every file that the step may write.
        scratch_directory: The subdirectory that holds the staging and backup directories, instead of `location`
            itself. Files are then staged even if there is no previous output, instead of being written in place.

    Raises:
        InputError: `location` holds another kind of output, or a user's file that matches `file_patterns`.
    """

    def __init__(
        self, location: StoragePath, kind: str, file_patterns: Iterable[str], *, scratch_directory: str = ""
    ) -> None:
        super().__init__(location, WriteLease(kind=kind))
        self._manifest = FileManifest(location)
        self._scratch_directory_name = scratch_directory
        self._staging_directory = location / posixpath.join(
            scratch_directory, _STAGING_DIRECTORY_PREFIX + self._lease.writer_id
        )
        self._staged_names: dict[str, None] = {}  # an ordered set: the commit copies the files in this order
        self._replaceable_names: set[str] = set()  # files that the commit may replace although they are not owned
        self._backup_directory_name = posixpath.join(scratch_directory, BACKUP_DIRECTORY_PREFIX + self._lease.writer_id)
        self._active_backup_directory_names: list[str] = []  # referenced by result.json until the commit
        self._previous_result: dict[str, Any] = {}
        self._should_write_in_place = not scratch_directory
        self._has_started_swap = False

        existing_files, lease_patterns = self._scan_directory()
        self._load_previous_result()
        self._has_migrated_files = self._migrate_format_1_files(existing_files, lease_patterns)
        self._check_conflicts(existing_files, list(file_patterns))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_lease_acquired:
            with suppress(TrainyardError):  # the next writer deletes whatever remains
                self._discard_uncommitted_files()

    def write(self, name: str, content: bytes) -> None:
        """Write the file `name`. The result lists the file, unless `name` starts with `PROGRESS_FILE_PREFIX`."""
        digest = hashlib.sha256(content).hexdigest()
        with self._use_lease():
            if name.startswith(PROGRESS_FILE_PREFIX):
                self._write_in_place(name, content, WILDCARD_DIGEST)
                return
            if self._should_write_in_place:
                self._write_in_place(name, content, digest)
            else:
                self._write_staged(name, content)
        self.digests[name] = digest

    def write_permanent(self, name: str, content: bytes) -> None:
        """Write the file `name` without owning it. The result omits the file, and later commits never delete it."""
        with self._use_lease():
            self._write_staged(name, content)

    def read_edited_file(self, name: str) -> bytes | None:
        """Return the content of the file `name` if a user has written or edited it, and otherwise None.

        The commit may then replace that file, so the caller must preserve the user's changes.
        """
        file = self.location / name
        if not (change_token := file.get_change_token()) or self._manifest.is_owned(name, change_token):
            return None
        self._replaceable_names.add(name)
        return file.read()

    def delete(self, name: str) -> None:
        """Exclude the file `name` from the result. A progress file is deleted immediately."""
        self.digests.pop(name, None)
        self._staged_names.pop(name, None)
        if name.startswith(PROGRESS_FILE_PREFIX) and (change_token := (self.location / name).get_change_token()):
            self.acquire_lease()
            self._delete_owned_files({name: change_token})

    def list_owned_files(self) -> list[str]:
        """Return the names of the existing files that a commit would replace or delete."""
        return [name for name, token in self.location.list_files().items() if self._manifest.is_owned(name, token)]

    def _load_previous_result(self) -> None:
        """Load the manifest and the current result.json, and record the result's files as owned."""
        self._manifest.load()
        result_file = self.location / RESULT_FILE
        try:
            content = result_file.read()
            result = BaseResult.parse_document(content, result_file)
        except PathNotFoundError:
            self._previous_result = {}
            return
        except CorruptDataError:
            result = None
        if not result or not {"files", "versions"} <= result.model_fields_set:
            raise FileConflictError.from_path(result_file, "is corrupt or was not written by trainyard")
        self._check_kind(result.kind)
        self._previous_result = json.loads(content)
        self._manifest.add_digests({strip_backup_directory(path): digest for path, digest in result.files.items()})

    def _migrate_format_1_files(self, names: Iterable[str], lease_patterns: list[str]) -> bool:
        """Add the files of an unfinished format 1 output to the manifest, and return whether there were any.

        Format 1 had no manifest, so only the patterns in its lease identify those files.
        """
        if self._previous_result:
            return False
        digests = {
            name: (self.location / name).compute_digest() for name in names if _matches_any(name, lease_patterns)
        }
        self._manifest.add_digests(digests)
        return bool(digests)

    def _check_conflicts(self, existing_files: dict[str, str], file_patterns: list[str]) -> None:
        """Raise `FileConflictError` if a user's file or directory matches `file_patterns`."""
        for name, change_token in existing_files.items():
            if _matches_any(name, file_patterns):
                self._manifest.check_ownership(name, change_token)
            elif _matches_any(directory := name.partition("/")[0], file_patterns):
                raise FileConflictError.from_path(self.location / directory, "is a directory, but must be a file")

    def _take_over_directory(self) -> None:
        if self._has_migrated_files:
            self._manifest.save()  # the lease that is about to be overwritten is the only other record of those files
        self._lease.write(self.location)
        directories = self.location.list_directories()
        if scratch := self._scratch_directory_name:
            directories += [f"{scratch}/{name}" for name in (self.location / scratch).list_directories()]
        self._verify_lease()  # proves that every listed directory belongs to an older writer
        for directory in directories:
            if posixpath.basename(directory).startswith(_STAGING_DIRECTORY_PREFIX):
                (self.location / directory).delete_tree()

        self._load_previous_result()
        # If a manifest exists, an in-place write of an older writer may still be in flight.
        if self._previous_result or (self.location / MANIFEST_FILE).exists():
            self._should_write_in_place = False

        for directory in filter(is_backup_directory, directories):
            if any(path.startswith(f"{directory}/") for path in self._previous_result.get("files", ())):
                self._active_backup_directory_names.append(directory)
            else:
                (self.location / directory).delete_tree()

    @contextmanager
    def _use_lease(self) -> Iterator[None]:
        """Acquire the lease, and report a failure in the block as `LeaseLostError` if a newer writer took over."""
        self.acquire_lease()
        try:
            yield
        except (InputError, StorageError):
            with suppress(StorageError):
                self._verify_lease()
            raise

    def _write_staged(self, name: str, content: bytes) -> None:
        self._verify_lease()
        (self._staging_directory / name).write(content)
        self._staged_names[name] = None

    def _write_in_place(self, name: str, content: bytes, digest: str) -> None:
        file = self.location / name
        with self._lock:
            if change_token := file.get_change_token():
                self._manifest.check_ownership(name, change_token)
            self._verify_lease()
            self._manifest.add_digests({name: digest})
            self._manifest.save()
        if self.location.is_local:  # a local copy is a hard link, so staging is free
            staged_file = self._staging_directory / name
            staged_file.write(content)
            self._verify_lease()
            staged_file.copy_to(file)
            staged_file.delete()
            return
        self._verify_lease()
        if change_token:
            file.write(content)
        else:
            file.write_exclusive(content)  # a delayed request must not overwrite a newer writer's file

    def _commit_result(self, result: BaseResult) -> None:
        with self, self._use_lease():
            try:
                self._swap_result(result)
            except StorageError as error:
                if self._has_started_swap and self._staged_names:
                    raise StorageError(
                        f"{error}. Some files in {self.location} may already be those of the new result, while "
                        f"{RESULT_FILE} still describes the previous one: repeat the command"
                    ) from None
                raise
        self._is_lease_acquired = False
        try:
            self._delete_obsolete_files()
        except LeaseLostError:
            pass  # the newer writer deletes the obsolete files
        except StorageError as error:
            log.warning("the output is complete, but some files of the previous output were not deleted: %s", error)

    def _swap_result(self, result: BaseResult) -> None:
        """Perform the four steps in the class docstring."""
        existing_files = self.location.list_files()
        self._load_previous_result()  # the user may have changed the directory since the lease was acquired
        conflicting_names = self._staged_names.keys() & existing_files.keys()
        for name in conflicting_names - self._replaceable_names:
            self._manifest.check_ownership(name, existing_files[name])
        if self._staged_names:
            self._manifest.add_digests(self.digests)
            self._manifest.save()
        has_backups = self._back_up_files(conflicting_names)
        (self._staging_directory / _STAGED_RESULT_FILE).write(result.to_json_bytes())
        self._verify_lease()

        self._has_started_swap = True
        if has_backups:
            self._active_backup_directory_names.append(self._backup_directory_name)
            (self._staging_directory / _STAGED_BACKUP_RESULT_FILE).copy_to(self.location / RESULT_FILE)
        for name in self._staged_names:
            (self._staging_directory / name).copy_to(self.location / name)
        (self._staging_directory / _STAGED_RESULT_FILE).copy_to(self.location / RESULT_FILE)

    def _back_up_files(self, names: set[str]) -> bool:
        """Back up the previous result's files among `names`, and stage a result.json that lists the backups.

        Return whether any file was backed up.
        """
        previous_digests = self._previous_result.get("files", {})
        backup_paths = {name: f"{self._backup_directory_name}/{name}" for name in previous_digests if name in names}
        if not backup_paths:
            return False
        for name, backup_path in backup_paths.items():
            (self.location / name).copy_to(self.location / backup_path)
        files = {backup_paths.get(path, path): digest for path, digest in previous_digests.items()}
        backup_result = json.dumps(self._previous_result | {"files": files}, indent=1)
        (self._staging_directory / _STAGED_BACKUP_RESULT_FILE).write(backup_result.encode())
        return True

    def _delete_obsolete_files(self) -> None:
        """Delete the backups and every owned file that the committed result does not list."""
        for directory in self._active_backup_directory_names:
            (self.location / directory).delete_tree()
        existing_files = self.location.list_files()
        written_names = self.digests.keys() | self._staged_names.keys()
        self._delete_owned_files({name: token for name, token in existing_files.items() if name not in written_names})
        self._verify_lease()
        self._manifest.reset(self.digests, existing_files)

    def _discard_uncommitted_files(self) -> None:
        """Delete this writer's files, except for progress files and files that a result.json may list."""
        self._staging_directory.delete_tree()
        if self._has_started_swap:  # result.json may now list any file outside the staging directory
            return
        (self.location / self._backup_directory_name).delete_tree()
        if not self._should_write_in_place:
            return
        existing_files = self.location.list_files()
        self._delete_owned_files(
            {name: token for name, token in existing_files.items() if not name.startswith(PROGRESS_FILE_PREFIX)}
        )
        if not any(name.startswith(PROGRESS_FILE_PREFIX) for name in existing_files):
            self._verify_lease()
            (self.location / MANIFEST_FILE).delete()
            (self.location / LEASE_FILE).delete()

    def _delete_owned_files(self, change_tokens: dict[str, str]) -> None:
        """Delete each file in `change_tokens` that is owned or temporary."""
        for name, change_token in change_tokens.items():
            is_temporary = is_temporary_name(name.removeprefix(f"{self._scratch_directory_name}/"))
            if is_temporary or self._manifest.is_owned(name, change_token):
                self._verify_lease()
                (self.location / name).delete()


class RunWriter(_LeasedWriter):
    """Writes a training run in place, so that an interrupted run can resume from its files.

    The run owns every file that matches the patterns in its lease. Acquiring the lease deletes result.json, which
    marks the run as unfinished until `commit`. The constructor writes nothing.

    Args:
        location: The run directory.
        kind: The `kind` of the result.
        file_patterns: Glob patterns that match every file that the run may write.

    Raises:
        InputError: `location` holds another kind of output, or a user's file that matches `file_patterns`.
    """

    def __init__(self, location: StoragePath, kind: str, file_patterns: Iterable[str]) -> None:
        super().__init__(location, WriteLease(kind=kind, file_patterns=sorted({RESULT_FILE, *file_patterns})))
        existing_files, owned_patterns = self._scan_directory()
        for name in existing_files:
            if _matches_any(name, self._lease.file_patterns) and not _matches_any(name, owned_patterns):
                raise FileConflictError.from_path(location / name)

    @property
    def writer_id(self) -> str:
        """The ID that the leaders of a distributed job pass to `acquire_lease_for_term`."""
        return self._lease.writer_id

    def acquire_lease_for_term(self, writer_id: str, term: int) -> None:
        """Acquire the lease as the leader of the job `writer_id`. Each new leader of a job has a higher `term`.

        Raise `LeaseLostError` if another job, or a leader with a higher term, holds the lease.
        """
        current_lease = WriteLease.read(self.location)
        if not current_lease or current_lease.writer_id != writer_id or current_lease.term > term:
            raise LeaseLostError.from_location(self.location)
        self._lease = current_lease.model_copy(update={"term": term})
        self._take_over_directory()
        self._is_lease_acquired = True

    def write(self, name: str, content: bytes) -> None:
        self.write_stream(name, io.BytesIO(content))

    def write_stream(self, name: str, stream: BinaryIO) -> None:
        """Write all of the seekable `stream` to the file `name`, and add the file to the result."""
        self._ensure_lease()
        (self.location / name).write_stream(stream)
        stream.seek(0)
        self.digests[name] = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]

    def register_existing_file(self, name: str) -> None:
        """Add the file `name`, which a previous attempt wrote, to the result."""
        if name not in self.digests:
            self.digests[name] = (self.location / name).compute_digest()

    def delete(self, name: str) -> None:
        self._ensure_lease()
        (self.location / name).delete()
        self.digests.pop(name, None)

    def _take_over_directory(self) -> None:
        self._lease.write(self.location)
        (self.location / RESULT_FILE).delete()

    def _ensure_lease(self) -> None:
        if self._is_lease_acquired:
            self._verify_lease()
        else:
            self.acquire_lease()

    def _commit_result(self, result: BaseResult) -> None:
        self._ensure_lease()
        # A temporary file in any other subdirectory may belong to a nested output.
        owned_directories = {posixpath.dirname(pattern) for pattern in self._lease.file_patterns}
        for name in self.location.list_files():
            directory, base_name = posixpath.split(name)
            is_partial_write = directory in owned_directories and is_temporary_name(base_name)
            if is_partial_write or (name not in self.digests and _matches_any(name, self._lease.file_patterns)):
                self.delete(name)
        self.write(RESULT_FILE, result.to_json_bytes())


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
