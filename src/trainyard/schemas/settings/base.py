"""The base class of all settings, shared field types, and the formatting of validation errors."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from trainyard.errors import InputError
from trainyard.schemas.settings.foreign_keys import FOREIGN_KEY_NAMES
from trainyard.schemas.settings.parsing import parse_yaml
from trainyard.storage.redaction import redact_settings
from trainyard.storage.uri import redact_uri

_EQUIVALENT_KEYS = {name: (key, note) for key, (names, note) in FOREIGN_KEY_NAMES.items() for name in names.split()}


def _parse_number(value: object) -> object:
    """Convert text such as `1e-3`, `8/255` or `200.0` to a float, which pydantic then checks against the field type."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str) or value.strip().isdecimal():
        return value
    numerator, slash, denominator = value.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("expected a number, such as 200, 0.05, 1e-3 or 8/255") from None


def _parse_list(value: object) -> list[object]:
    """Convert `a,b`, `[a, b]` or `["a", "b"]` to a list. The values of a repeated flag are parsed and concatenated."""
    if isinstance(value, list | tuple):
        return [part for item in value for part in (_parse_list(item) if isinstance(item, str) else [item])]
    if not isinstance(value, str):
        return [value]
    if value.startswith("[") and value.endswith("]") and ('"' in value or "'" in value):
        return list(parse_yaml(value, "a list"))
    return [item.strip() for item in value.removeprefix("[").removesuffix("]").split(",") if item.strip()]


def convert_path_to_str(value: object) -> object:
    """Convert a path-like `value` to a string, and return any other value unchanged."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def require_pattern(pattern: str, example: str) -> AfterValidator:
    """Return a validator that requires a full match of `pattern`. Its error shows `example` instead of the regex."""

    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"expected {example}")
        return text

    return AfterValidator(validate_text)


def require_choice(choices: Collection[str]) -> AfterValidator:
    """Return a validator that requires one of `choices`. Its error suggests the closest choice."""

    def validate_name(name: str) -> str:
        if name not in choices:
            raise ValueError(format_suggestion(name, choices))
        return name

    return AfterValidator(validate_name)


Lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
CommaSeparated = BeforeValidator(_parse_list)

Number = Annotated[float, BeforeValidator(_parse_number)]
Integer = Annotated[int, BeforeValidator(_parse_number)]
PositiveNumber = Annotated[Number, Field(gt=0)]
NonNegativeNumber = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
PositiveInteger = Annotated[Integer, Field(ge=1, le=10**9)]
NonNegativeInteger = Annotated[Integer, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys. The docstring of a field is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, or raise an `InputError` that names each invalid key with `prefix` prepended."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(format_validation_error(error, cls, prefix)) from None

    def copy_with_overrides(self, changes: Mapping[str, Any], prefix: str = "") -> Self:
        """Return a validated copy in which `changes` replace the top-level values."""
        return self.parse({**self.model_dump(exclude_unset=True), **changes}, prefix)


def get_section_class(annotation: object) -> type[Settings] | None:
    """Return the nested settings class in a field's type `annotation`, or None if the field is a plain value."""
    for candidate in get_args(annotation) if isinstance(annotation, UnionType) else [annotation]:
        if isinstance(candidate, type) and issubclass(candidate, Settings):
            return candidate
    return None


def list_dotted_keys(settings_class: type[Settings]) -> list[str]:
    """List the keys of `settings_class` and of its nested sections, such as `optimizer` and `optimizer.lr`."""
    keys = []
    for name, field in settings_class.model_fields.items():
        keys.append(name)
        if section_class := get_section_class(field.annotation):
            keys += [f"{name}.{key}" for key in list_dotted_keys(section_class)]
    return keys


def get_field_choices(field: FieldInfo) -> list[str]:
    """Return the allowed values of a `Literal` field, or an empty list for any other field."""
    return [str(choice) for choice in get_args(field.annotation)] if get_origin(field.annotation) is Literal else []


def format_field_default(field: FieldInfo) -> str:
    """Format the default of `field` in command-line syntax. The text is empty for a required or unset field."""
    return "" if field.is_required() else _format_flag_value(field.get_default(call_default_factory=True))


def _format_flag_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_format_flag_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None or value == {} else str(value)


def find_equivalent_key(key: str) -> tuple[str, str] | None:
    """Return the recipe key and conversion note for another tool's `key`, whose section prefix is ignored."""
    return _EQUIVALENT_KEYS.get(key.rpartition(".")[2].lower().replace("-", "_").lstrip("_"))


def format_suggestion(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a clause for an error message that suggests the closest of `known_names`, or else lists them all."""
    names = sorted(known_names)
    is_recipe_key = "model.name" in names or unknown_name.startswith("model.")
    if is_recipe_key and (equivalent := find_equivalent_key(unknown_name)):
        key, note = equivalent
        return f"did you mean {key!r}?" + (f" Note that {note}" if note else "")
    # A nested key matches by suffix (`lr` suggests `optimizer.lr`), unless the name is a near-exact misspelling of
    # another key (`step` suggests `steps`, not `init.step`).
    nested_keys = sorted((name for name in names if name.endswith(f".{unknown_name}")), key=len)
    matches = difflib.get_close_matches(unknown_name, names, n=1, cutoff=0.88 if nested_keys else 0.6) or nested_keys
    return f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(names)}"


def format_validation_error(error: ValidationError, settings_class: type[Settings] = Settings, prefix: str = "") -> str:
    """Format `error` as one line that names each invalid key, with `prefix` prepended and credentials redacted."""
    return "; ".join(_format_error_details(details, settings_class, prefix) for details in error.errors())


def _format_error_details(details: ErrorDetails, settings_class: type[Settings], prefix: str) -> str:
    key = prefix + ".".join(part for part in details["loc"] if isinstance(part, str))
    if details["type"] == "extra_forbidden":
        known_keys = [prefix + known_key for known_key in list_dotted_keys(settings_class)]
        return f"unknown key {key!r}: {format_suggestion(key, known_keys)}"
    message = details["msg"].removeprefix("Value error, ")
    value = details["input"]
    if details["type"] == "missing" or isinstance(value, Mapping):
        return f"{key.removesuffix('.')}: {message}" if key else message
    redacted_value = redact_settings({key: redact_uri(value) if isinstance(value, str) else value})[key]
    return f"{key}={redacted_value!r:.80}: {message}"
