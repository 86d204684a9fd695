"""The directory layout of a published model, which is a Triton model repository with one model.

The version that `TRITON_CONFIG_FILE` pins is the current one, for the server and for every other reader.
"""

import re
from contextlib import suppress

from pydantic import Field

from trainyard.storage.documents import RESULT_FILE, RelativeFilePath, VersionedDocument
from trainyard.storage.path import PathNotFoundError, StoragePath

MODEL_DIRECTORY = "model"
TRITON_CONFIG_FILE = f"{MODEL_DIRECTORY}/config.pbtxt"


class _RootResult(VersionedDocument):
    """The fields of a repository's result.json that name the version of the last finished command."""

    kind: str
    version_directory: RelativeFilePath | None = Field(default=None, alias="folder")


def format_version_directory(number: int) -> str:
    """Return the directory of version `number`, relative to the repository's root."""
    return f"{MODEL_DIRECTORY}/{number}"


def format_private_file_name(number: int | str, name: str) -> str:
    """Return the path, relative to the root, of a file `name` of version `number` that is not for serving.

    The file is in no subdirectory, because Triton treats each one as a model.
    """
    return f"version-{number}-{name}"


def get_next_version_number(location: StoragePath) -> int:
    """Return a version number greater than that of every numbered directory in the repository at `location`.

    Directories that the user created, or that an interrupted publish left behind, count too.
    """
    names = (location / MODEL_DIRECTORY).list_directories()
    return max((int(name) for name in names if re.fullmatch(r"[0-9]+", name)), default=0) + 1


def parse_pinned_version(config: bytes) -> int | None:
    """Return the highest version in the `specific` version policy of a Triton `config`, or None if it has none."""
    policy = re.search(rb"\bspecific\s*:?\s*\{([^}]*)\}", re.sub(rb"#.*", b"", config))
    return max(map(int, re.findall(rb"\d+", policy[1])), default=None) if policy else None


def read_pinned_version(location: StoragePath) -> int | None:
    """Return the version that Triton loads from `location`, or None if there is no configuration that pins one."""
    with suppress(PathNotFoundError):
        return parse_pinned_version((location / TRITON_CONFIG_FILE).read())
    return None


def resolve_current_version(location: StoragePath) -> StoragePath:
    """Return the immutable directory of the current version, or `location` itself if it is not a model repository."""
    result_file = location / RESULT_FILE
    result = _RootResult(kind="publish")  # an interrupted first publish has no result.json
    with suppress(PathNotFoundError):
        result = _RootResult.parse_document(result_file.read(), result_file)
    if result.kind != "publish":
        return location
    if number := read_pinned_version(location):
        return location / format_version_directory(number)
    return location / result.version_directory if result.version_directory else location
