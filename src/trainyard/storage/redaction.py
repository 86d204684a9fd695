"""Removes credentials from free-form settings, such as the options of a custom network.

A credential is the user info, query or fragment of a URL, or the value of a key that is named like a secret.
"""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from trainyard.storage.uri import redact_uri

MASK = "***"

_SECRET_KEY_PATTERN = re.compile(
    r"passw(or)?d|passphrase|secret|credential|(api|access|private)_?key"
    r"|(token|(^|[_.])(key|auth|authorization|cookie|pwd|signature))($|\.)"
)
#: The parts of a dotted key that are trainyard's own settings, or the user's name for a class or a parameter group.
_PUBLIC_KEY_PATTERN = re.compile(
    r"\b(weights_key|image_key|label_key|store_secret|pull_secrets|(groups|class_weights|class_floors)\.[^.]*)\b"
)
#: Values too short to be a secret, such as those of `class_token=true` and `pad_token=0`.
_PUBLIC_VALUE_PATTERN = re.compile(r"|true|false|none|null|-?\d{1,3}|-?\d+\.\d+", re.IGNORECASE)
#: The start of `key=value`, of YAML's `key: value`, or of JSON's `"key":value`.
_ASSIGNMENT_PATTERN = re.compile(r"""(?<![^\s{,;&'"])([\w.-]+)(?:=|:\s+|["']:\s*)""")
_ASSIGNED_VALUE_PATTERN = re.compile(r"""["']?([^\s,;}"']*)""")
#: A URL within text ends at whitespace. A whole value may have whitespace in its password.
_URL_PATTERN = re.compile(r"^[a-z][a-z0-9+.-]*://.*|(?<![\w+.-])[a-z][a-z0-9+.-]*://\S*", re.IGNORECASE)


def redact_settings(value: Any) -> Any:
    """Return a copy of the nested `value` without credentials."""
    return _redact_value("", value)


def _redact_value(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _redact_value(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_redact_value(key, item) for item in value)
    if _is_secret_key(key):
        return value if _PUBLIC_VALUE_PATTERN.fullmatch(str(value)) else MASK
    if not isinstance(value, str):
        return value
    text = _URL_PATTERN.sub(lambda match: _redact_url(match[0]), value) if "://" in value else redact_uri(value)
    # The end of a secret within text is unknown, so the rest of the text is removed.
    return next((text[:start] + MASK for start, _ in _find_secret_assignments(text)), text)


def find_secrets(value: Any, key: str = "") -> Iterator[str]:
    """Yield the credentials in the nested `value` of the dotted `key`, for removal from text that may quote them."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from find_secrets(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from find_secrets(item, key)
    elif _is_secret_key(key):
        if not _PUBLIC_VALUE_PATTERN.fullmatch(str(value)):
            yield str(value)
    elif isinstance(value, str):
        yield from (secret for _, secret in _find_secret_assignments(value))
        for word in _split_words(value):
            name, _, text = word.partition("=")
            if "://" not in name and _is_secret_key(name):
                yield from find_secrets(text, name)
            yield from filter(None, re.findall(r"://([^/]*)@", word) + re.findall(r"://[^?]*\?(.*)", word))


def mask_secrets(text: str, settings: Any) -> str:
    """Replace each credential of the nested `settings` that occurs in `text` with `MASK`."""
    for secret in sorted(set(find_secrets(settings)), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def _is_secret_key(key: str) -> bool:
    snake_case_key = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
    return bool(_SECRET_KEY_PATTERN.search(_PUBLIC_KEY_PATTERN.sub("", snake_case_key)))


def _redact_url(url: str) -> str:
    return redact_uri(url) if re.search(r"[@?#;]", url) else url  # a URL of any scheme is kept if it has no such part


def _find_secret_assignments(text: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and the first word of each value that `text` assigns to a secret key."""
    for assignment in _ASSIGNMENT_PATTERN.finditer(text):
        value = _ASSIGNED_VALUE_PATTERN.match(text, assignment.end())
        if value and _is_secret_key(assignment[1]) and not _PUBLIC_VALUE_PATTERN.fullmatch(value[1]):
            yield assignment.end(), value[1]


def _split_words(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text)
    return text.split()
