"""Reads a step's committed output, and verifies each file against its digest in result.json."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

from trainyard.errors import CorruptDataError, InputError, TransientError
from trainyard.storage.documents import RESULT_FILE, BaseResult, strip_backup_directory
from trainyard.storage.path import PathNotFoundError, StoragePath


class ArtifactReplacedError(TransientError):
    """A writer committed a new result while the previous result was being read."""


@dataclass(frozen=True)
class ArtifactReader[R: BaseResult]:
    """The result of an output directory, with verified access to the files that the result lists."""

    location: StoragePath
    result: R
    #: The relative path of each file, by name. The two differ only for a file that an unfinished commit has backed up.
    stored_paths: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, location: StoragePath, result_type: type[R]) -> Self:
        """Read the result.json in `location` as a `result_type`. `BaseResult` accepts an output of any kind.

        Raises:
            PathNotFoundError: `location` has no result.json.
            InputError: The result is corrupt, has a newer format, or is of another kind.
        """
        expected_kind = None if result_type is BaseResult else result_type.model_fields["kind"].default
        result_file = location / RESULT_FILE
        try:
            content = result_file.read()
        except PathNotFoundError:
            description = f"output of {expected_kind}" if expected_kind else "output"
            raise PathNotFoundError(f"{location} is not a finished {description}: it has no {RESULT_FILE}") from None
        if expected_kind and (kind := BaseResult.parse_document(content, result_file).kind) != expected_kind:
            raise InputError(f"{location} is an output of {kind}, but an output of {expected_kind} is required")
        result = result_type.parse_document(content, result_file)
        stored_paths = {strip_backup_directory(path): path for path in result.files}
        digests = {name: result.files[path] for name, path in stored_paths.items()}
        return cls(location, result.with_files(digests), stored_paths)

    def read(self, name: str) -> bytes:
        """Return the content of the file `name`, from its backup if a concurrent commit has moved the file.

        Raises:
            InputError: The result does not list `name`, or the file is missing or corrupt.
            ArtifactReplacedError: A newer result has replaced the file.
        """
        if name not in self.result.files:
            raise InputError(f"{self.location} has no {name}")
        digest = self.result.files[name]
        path = self.stored_paths.get(name, name)
        while True:
            try:
                return _read_verified_file(self.location / path, digest)
            except (PathNotFoundError, CorruptDataError):
                latest = ArtifactReader[BaseResult].open(self.location, BaseResult)
                if latest.result.files.get(name) != digest:
                    raise ArtifactReplacedError(f"{self.location} was overwritten while it was being read") from None
                if latest.stored_paths[name] == path:
                    raise
                path = latest.stored_paths[name]


def prefetch_files[F, T](read: Callable[[F], T], files: Iterable[F], prefetch_count: int) -> Iterator[Future[T]]:
    """Call `read` on each of `files` in background threads, and yield the futures in order.

    Unlike `Executor.map`, this holds at most `prefetch_count` results in addition to the one being consumed.
    """
    with ThreadPoolExecutor(prefetch_count) as executor:
        futures = (executor.submit(read, file) for file in files)
        pending = deque(islice(futures, prefetch_count))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft()


def _read_verified_file(file: StoragePath, expected_digest: str) -> bytes:
    content = file.read()
    if hashlib.sha256(content).hexdigest() != expected_digest:
        raise CorruptDataError(f"{file} is corrupt: the content does not match its digest in {RESULT_FILE}")
    return content
