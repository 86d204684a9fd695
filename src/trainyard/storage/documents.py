"""Base classes of the JSON documents that trainyard stores, including each output's result.json."""

import hashlib
import json
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from trainyard import __version__
from trainyard.errors import CorruptDataError, InputError
from trainyard.storage.redaction import redact_settings

FORMAT_VERSION = 3
RESULT_FILE = "result.json"

#: A backup directory holds the files of the previous result while a commit replaces them. The writer's ID follows.
BACKUP_DIRECTORY_PREFIX = "trainyard-earlier-"
_BACKUP_DIRECTORY_PATTERN = re.compile(f"(?:[^/]+/)?{BACKUP_DIRECTORY_PREFIX}[0-9a-f]{{32}}/")

_RECORDED_LIBRARIES = ("torch", "numpy", "safetensors", "onnx", "onnxruntime", "timm")

#: A relative path in which no segment starts with a dot, so that the path cannot escape its directory.
RelativeFilePath = Annotated[str, Field(pattern=r"^[\w-][\w.-]*(/[\w-][\w.-]*)*$")]


def compute_json_digest(value: object) -> str:
    """Return the hexadecimal SHA-256 digest of `value`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def is_backup_directory(path: str) -> bool:
    return bool(_BACKUP_DIRECTORY_PATTERN.fullmatch(f"{path}/"))


def strip_backup_directory(path: str) -> str:
    """Return the original name of the file that a result lists as `path`, which may be in a backup directory."""
    return path[match.end() :] if (match := _BACKUP_DIRECTORY_PATTERN.match(path)) else path


def _get_library_versions() -> dict[str, str]:
    """Return the versions of trainyard, Python, and the numerical libraries that this process has imported."""
    modules = {name: sys.modules.get(name) for name in _RECORDED_LIBRARIES}
    return {
        "trainyard": __version__,
        "python": sys.version.split()[0],
        **{name: str(module.__version__) for name, module in modules.items() if module},
    }


class FrozenModel(BaseModel):
    """An immutable pydantic model that builds its schema on first use and serializes NaN and infinity as strings."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class VersionedDocument(FrozenModel):
    """A top-level JSON document, which records its format version."""

    format: int = FORMAT_VERSION

    @classmethod
    def parse_document(cls, content: bytes | str, origin: object) -> Self:
        """Parse the JSON in `content`. `origin` identifies the document in error messages.

        Raises:
            InputError: The document's format is newer than `FORMAT_VERSION`.
            CorruptDataError: The document does not match the schema.
        """
        try:
            format_version = VersionedDocument.model_validate_json(content).format
            if format_version > FORMAT_VERSION:
                raise InputError(
                    f"{origin} has format {format_version}, but this version of trainyard reads formats up to "
                    f"{FORMAT_VERSION}: upgrade trainyard"
                )
            return cls.model_validate_json(content)
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            raise CorruptDataError(
                f"{origin} is corrupt or is not a trainyard file: {first_error['msg']} {field_path}".strip()
            ) from None


class BaseResult(VersionedDocument):
    """The fields that every result.json has."""

    #: The type of the output, usually the name of the step that wrote it.
    kind: str
    settings: Annotated[dict[str, Any], AfterValidator(redact_settings)] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=_get_library_versions)
    inputs: dict[str, str] = Field(default_factory=dict)
    #: The SHA-256 digest of each file in the output, by relative path.
    files: dict[RelativeFilePath, str] = Field(default_factory=dict)

    def with_files(self, digests: Mapping[str, str]) -> Self:
        """Return a copy whose `files` is `digests`, sorted by path."""
        return self.model_copy(update={"files": dict(sorted(digests.items()))})

    def to_json_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()
