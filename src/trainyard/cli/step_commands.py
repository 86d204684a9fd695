"""Generates one command per step. Flag values remain strings until the step's settings class validates them."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic import AliasChoices, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from trainyard.cli.app import JsonFlag, app, print_result
from trainyard.errors import InputError
from trainyard.release.promotion.decision import RejectedModelError
from trainyard.schemas.settings.base import format_field_default, get_field_choices
from trainyard.schemas.settings.parsing import split_pairs
from trainyard.steps.base import POSITIONAL
from trainyard.steps.registry import STEPS
from trainyard.storage.documents import BaseResult

_STEP_GROUP = Group("Steps", sort_key=1)

_SettingsFlag = Annotated[str, Parameter(help="Settings as one JSON object. These take precedence over flags.")]
_OverridesFlag = Annotated[
    str, Parameter(help="Settings as `key=value` pairs in one string. These take precedence over all other settings.")
]
_COMMON_PARAMETERS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
    for name, annotation, default in [
        ("settings", _SettingsFlag, ""),
        ("overrides", _OverridesFlag, ""),
        ("json", JsonFlag, False),
    ]
]


def _build_command(step_name: str) -> Callable[..., BaseResult | None]:
    """Return a function that executes the step, with the signature and docstring that cyclopts derives flags from."""
    step_class = STEPS[step_name]
    fields = step_class.model_fields
    step_parameters = [_build_parameter(name, fields[name]) for name in step_class.build_signature().parameters]
    common_parameters = [parameter for parameter in _COMMON_PARAMETERS if parameter.name not in fields]
    parameters = [*step_parameters, *common_parameters]
    signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

    def run_step(*args: Any, **kwargs: Any) -> BaseResult | None:
        arguments = signature.bind_partial(*args, **kwargs).arguments
        options = {parameter.name: arguments.get(parameter.name, parameter.default) for parameter in common_parameters}
        values = {name: value for name, value in arguments.items() if name in fields and value is not None}
        values |= _parse_settings_json(options["settings"])
        step = step_class.parse(step_class.apply_overrides(values, split_pairs(options.get("overrides", ""))))
        if dry_run_output := step.render_dry_run():
            print(dry_run_output, end="")
            return None
        try:
            with redirect_stdout(sys.stderr):  # User code may print, and stdout is reserved for the result.
                result = step.execute()
        except RejectedModelError as error:
            if options["json"]:
                print_result(step_name, error.result, step.output_uri, as_json=True)
            raise
        print_result(step_name, result, step.output_uri, options["json"])
        return result

    run_step.__signature__ = signature  # type: ignore[attr-defined]
    run_step.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_step.__doc__ = step_class.__doc__
    return run_step


def _build_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Convert a settings field to a command parameter whose type is a list of strings, a boolean or a string."""
    is_collection = get_origin(field.annotation) in (tuple, list, dict)
    is_boolean = bool in (field.annotation, *get_args(field.annotation))
    value_type = list[str] if is_collection else bool if is_boolean else str
    aliases = field.validation_alias.choices[1:] if isinstance(field.validation_alias, AliasChoices) else []
    help_text = field.description or ""
    if choices := get_field_choices(field):
        help_text += f" One of {', '.join(choices)}."
    if default := format_field_default(field):
        help_text += f" Default: {default}."
    flag = Parameter(help=help_text, alias=[f"--{alias}" for alias in aliases], consume_multiple=is_collection)
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD if POSITIONAL in field.metadata else inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else None,
        annotation=Annotated[value_type | None, flag],
    )


def _parse_settings_json(text: str) -> dict[str, Any]:
    if not text:
        return {}
    try:
        return TypeAdapter(dict[str, Any]).validate_json(text)
    except ValidationError:
        raise InputError("--settings must be one JSON object") from None


for index, step_name in enumerate(STEPS):
    app.command(_build_command(step_name), name=step_name, group=_STEP_GROUP, sort_key=index)
