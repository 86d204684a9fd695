"""Parses local paths, S3 URIs and HTTP URLs from the user, and keeps their credentials out of all output."""

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from trainyard.errors import InputError

if TYPE_CHECKING:
    from pydantic_core import core_schema

S3_SCHEMES = ("s3", "minio")
_HTTP_SCHEMES = ("http", "https")
# A supported scheme also matches with a single slash, because `Path` collapses the `//` of a URL.
_SCHEME_PATTERN = re.compile(r"\s*([a-z][a-z0-9+.-]*(?=://)|(?:https?|s3|minio)(?=:/)):", re.IGNORECASE)
_USER_INFO_PATTERN = re.compile(r"[^/\s:@]+:[^/\s]+@[^/\s]+/")  # user:password@host/
_BUCKET_PATTERN = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")


class _SecretText:
    """Hides a string from `repr`, `vars` and `dataclasses.asdict`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


@dataclass(frozen=True, repr=False)
class RedactedUri:
    """A path or URI that is printed and serialized without its user, password, query and fragment."""

    scheme: str  # empty for a local path
    _redacted: str
    _unredacted: _SecretText = field(compare=False)

    @classmethod
    def parse(cls, value: "str | os.PathLike[str] | RedactedUri") -> "RedactedUri":
        """Parse a path or URI. An invalid one raises an `InputError` whose message contains no credentials."""
        if isinstance(value, RedactedUri):
            return value
        text = os.fspath(value)
        if "{{$" in text:
            raise InputError("a path or URI contains an unresolved pipeline placeholder, {{$...}}")
        if not text or "\0" in text:
            raise InputError("a path is empty or contains a null byte: use a path, or an s3:// or minio:// URI")
        if not (match := _SCHEME_PATTERN.match(text)):
            if _is_uri_like(text):
                raise InputError("a path looks like a URI, but does not start with a scheme such as https://")
            return cls("", text, _SecretText(text))
        scheme = match[1].lower()
        remainder = text[match.end() :]
        if not remainder.startswith("//"):
            raise InputError(f"a URI starts with {scheme}:/, but must start with {scheme}://")
        uri = f"{scheme}:{remainder}"
        if scheme in S3_SCHEMES:
            _validate_s3_uri(scheme, remainder.removeprefix("//"))
            return cls(scheme, uri, _SecretText(uri))
        if scheme in _HTTP_SCHEMES:
            url = uri.strip()
            return cls(scheme, _redact_http_url(scheme, url), _SecretText(url))
        raise InputError(f"{scheme}:// is not supported: use a path, or an s3:// or minio:// URI")

    @property
    def is_http(self) -> bool:
        return self.scheme in _HTTP_SCHEMES

    def get_unredacted(self) -> str:
        """Return the URI with its credentials. Use the value only in a request, never in a message or a file."""
        return self._unredacted.text

    def __str__(self) -> str:
        return self._redacted

    def __repr__(self) -> str:
        return f"RedactedUri({self._redacted!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: object) -> "core_schema.CoreSchema":
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(
            _validate_field,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(str, return_schema=core_schema.str_schema()),
        )


def redact_uri(value: str) -> str:
    """Return `value` without credentials if it resembles a URI, even an invalid one. Other values are unchanged."""
    if not _is_uri_like(value):
        return value
    try:
        return str(RedactedUri.parse(value))
    except InputError:
        match = _SCHEME_PATTERN.match(value)
        return f"{match[1]}://..." if match else "..."


def _is_uri_like(text: str) -> bool:
    return "://" in text or bool(_SCHEME_PATTERN.match(text) or _USER_INFO_PATTERN.match(text))


def _validate_field(value: object) -> RedactedUri:
    # InputError is not a ValueError, so pydantic propagates it instead of raising an error that quotes the input.
    if not isinstance(value, str | os.PathLike | RedactedUri):
        raise InputError(f"a path or URI must be a string, not {type(value).__name__}")
    return RedactedUri.parse(value)


def _validate_s3_uri(scheme: str, bucket_and_key: str) -> None:
    bucket, *segments = bucket_and_key.split("/")
    if ":" in bucket or "@" in bucket or re.search(r"\?.*=", bucket_and_key):
        raise InputError(
            f"{scheme}:// takes only a bucket and a path. Set the credentials in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, and the endpoint in AWS_ENDPOINT_URL"
        )
    if not _BUCKET_PATTERN.fullmatch(bucket):
        raise InputError(f"{scheme}:// must be followed by a valid bucket name: 3 to 63 of a-z, 0-9, dot and hyphen")
    if {".", ".."} & set(segments):
        raise InputError(f"{scheme}://{bucket_and_key} must not contain a . or .. segment")


def _redact_http_url(scheme: str, url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"an {scheme}:// URL has no valid host and port; in a password, percent-encode / ? and #")
    # If a password contains an unescaped /, ? or #, the parsed host is really a part of the credentials.
    if "@" in parts.query + parts.fragment:
        return f"{scheme}://..."
    if "@" in parts.path:
        file_name = parts.path.rpartition("@")[2].partition(";")[0].rpartition("/")[2]
        return f"{scheme}://.../{file_name}"
    host = parts.netloc.rpartition("@")[2]
    path = parts.path.partition(";")[0]
    return f"{scheme}://{host}{path}"
