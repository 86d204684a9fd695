"""Parsing and merging of settings from YAML documents and `key=value` pairs."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import yaml

from trainyard.errors import InputError
from trainyard.storage.redaction import mask_secrets
from trainyard.storage.uri import redact_uri

MAX_DOCUMENT_BYTES = 256 * 1024
MAX_NESTING = 16
MAX_VALUES = 20_000

_NULL_TAG = "tag:yaml.org,2002:null"


class _StringScalarLoader(yaml.SafeLoader):
    """Leaves scalars other than null as strings, so that each field's type decides how to convert them.

    YAML's implicit typing would read `010` as 8 and `no` as false.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag == _NULL_TAG]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(document: bytes | str, origin: str) -> Any:
    """Parse `document` into dicts, lists, strings and None.

    Raises an `InputError` that names `origin` if the document is invalid, or exceeds a size or nesting limit.
    """
    if len(document) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_DOCUMENT_BYTES // 1024} KiB")
    try:
        validate_yaml_depth(yaml.parse(document, _StringScalarLoader), MAX_NESTING, origin)
        return _convert_node(yaml.compose(document, _StringScalarLoader), origin, iter(range(MAX_VALUES)))
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def validate_yaml_depth(events: Iterable[yaml.Event], limit: int, origin: object) -> None:
    """Raise an `InputError` if `events` nest deeper than `limit`. Call this first, because PyYAML's loader recurses."""
    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limit:
            raise InputError(f"{origin} is nested deeper than the limit of {limit}")


def _convert_node(node: yaml.Node | None, origin: str, value_budget: Iterator[int], depth: int = 0) -> Any:
    """Convert `node` to Python values. Each value consumes `value_budget`, since aliases can expand without bound."""
    if next(value_budget, None) is None or depth > MAX_NESTING:
        raise InputError(f"{origin} expands past the limits of {MAX_VALUES} values and {MAX_NESTING} levels")
    if node is None or node.tag == _NULL_TAG:
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item, origin, value_budget, depth + 1) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in mapping:
                raise InputError(f"{origin}, line {key.start_mark.line + 1}: a key is duplicated, or is not a scalar")
            mapping[key.value] = _convert_node(value, origin, value_budget, depth + 1)
        return mapping
    return node.value


def extract_pair_values(text: str) -> list[str]:
    """Return the value of each `key=value` word in `text`, or the whole word if it has no key.

    Splitting is by whitespace alone, so malformed text raises no error.
    """
    return [word.partition("=")[2] if "=" in word.partition("://")[0] else word for word in text.split()]


def redact_credentials(text: str) -> str:
    """Redact the credentials in `text`, which holds possibly malformed `key=value` pairs."""
    for value in extract_pair_values(text):
        text = text.replace(value, redact_uri(value))
    return mask_secrets(text, text)


def split_pairs(text: str) -> list[str]:
    """Split text such as `a=1 title="My run"` into pairs, by the quoting rules of a shell."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"cannot read {redact_credentials(text)!r}: {error}") from None


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse pairs such as `a.b=1` into `{"a": {"b": "1"}}`. A later pair overrides an earlier one."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, separator, text = pair.partition("=")
        key_parts = key.strip().split(".")
        if not separator or not all(key_parts) or len(key_parts) > MAX_NESTING:
            raise InputError(f"expected key=value, got {redact_credentials(pair)!r}")
        value = _parse_pair_value(text.strip(), key)
        for name in reversed(key_parts):
            identifier = name.replace("-", "_")
            value = {identifier if identifier.isidentifier() else name: value}
        values = merge_settings(values, value)
    return values


def _parse_pair_value(text: str, key: str) -> Any:
    if text[:1] + text[-1:] in ("[]", "{}"):
        return parse_yaml(text, key)
    return None if text in ("", "null") else text


def expand_section_name(value: Any) -> Any:
    """Expand a string, the shorthand for a section, to `{"name": value}`. Return any other value unchanged."""
    return {"name": value} if isinstance(value, str) else value


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into a copy of `base`, recursively.

    A string that is merged with a section becomes the section's `name`, as in `model=resnet model.depth=20`.
    """
    merged = dict(base)
    for key, value in overrides.items():
        has_section = isinstance(value, Mapping) or isinstance(merged.get(key), Mapping)
        base_section, override_section = expand_section_name(merged.get(key)), expand_section_name(value)
        if has_section and isinstance(base_section, Mapping) and isinstance(override_section, Mapping):
            merged[key] = merge_settings(base_section, override_section)
        else:
            merged[key] = value
    return merged


def unflatten_settings(value: Any) -> Any:
    """Convert `{"optimizer.lr": 0.1}` or `["optimizer.lr=0.1"]` to `{"optimizer": {"lr": ...}}`."""
    if isinstance(value, list | tuple):
        return parse_pairs(map(str, value))
    if not isinstance(value, Mapping):
        return value
    nested: dict[str, Any] = {}
    for key, item in value.items():
        if isinstance(item, os.PathLike):
            item = os.fspath(item)
        for name in reversed(str(key).split(".")):
            item = {name: item}
        nested = merge_settings(nested, item)
    return nested


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert `{"a": {"b": 1}}` to `{"a.b": 1}`, with `prefix` prepended to each key."""
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flattened |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flattened[prefix + key] = value
    return flattened
