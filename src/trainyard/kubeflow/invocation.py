"""Parses command-line arguments into a compiled pipeline and its parameter values."""

import copy
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Json, TypeAdapter, ValidationError

from trainyard.errors import InputError
from trainyard.schemas.settings.base import CommaSeparated, Integer, Number, format_suggestion, format_validation_error
from trainyard.schemas.settings.parsing import extract_pair_values, split_pairs, validate_yaml_depth
from trainyard.schemas.settings.pipeline import PIPELINE_NAMES, PipelineParameters, resolve_override_section
from trainyard.steps.pipeline_planning import ValidatedParameters
from trainyard.storage.redaction import MASK, find_secrets
from trainyard.storage.uri import redact_uri

MAX_PIPELINE_BYTES = 32 * 2**20
MAX_PIPELINE_DEPTH = 64

# A wheel contains the compiled pipelines inside the package. In a checkout, they are next to their source.
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PIPELINES_PARENT = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "pipelines").is_dir() else _PACKAGE_DIRECTORY.parents[1]
BUILTIN_PIPELINES = {name: _PIPELINES_PARENT / f"pipelines/{name}.yaml" for name in PIPELINE_NAMES}

_PARAMETER_TYPES: dict[str, Any] = {
    "STRING": str,
    "NUMBER_INTEGER": Integer,
    "NUMBER_DOUBLE": Number,
    "BOOLEAN": bool,
    "LIST": Annotated[list[Any], CommaSeparated],
    "STRUCT": Json[dict[str, Any]],
}


@dataclass(frozen=True)
class PipelineInvocation:
    pipeline_path: Path
    #: The YAML documents of the compiled pipeline: the pipeline spec and, optionally, the platform spec.
    documents: list[dict[str, Any]]
    #: The values of the parameters that the user specified.
    parameters: dict[str, Any]

    @classmethod
    def parse_arguments(cls, arguments: Sequence[str]) -> Self:
        """Parse an optional pipeline name or path, followed by `name=value` pairs. Raises `InputError`."""
        if arguments and "=" not in arguments[0]:
            path, pairs = _resolve_pipeline_path(arguments[0]), arguments[1:]
        else:
            path, pairs = _resolve_pipeline_path("train_and_audit"), arguments
        try:
            documents = _load_documents(path)
            definitions = _get_parameter_definitions(documents)
        except (yaml.YAMLError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path} is not a compiled pipeline") from None

        texts = _assign_pairs_to_parameters(pairs, definitions, path.stem)
        parameters = {name: _parse_parameter_value(name, text, definitions[name]) for name, text in texts.items()}
        return cls(path, documents, parameters)

    @property
    def url_redactions(self) -> dict[str, str]:
        """The redacted form of each value with credentials, keyed by both its plain and its JSON-escaped form."""
        texts = [value for value in self.parameters.values() if isinstance(value, str)]
        urls = [value for text in texts for value in extract_pair_values(text) if redact_uri(value) != value]
        redactions = {url: redact_uri(url) for url in urls} | dict.fromkeys(find_secrets(self.parameters), MASK)
        return {key: redacted for text, redacted in redactions.items() for key in (text, json.dumps(text)[1:-1])}

    def validate_for_cluster(self) -> None:
        """Run the preflight checks that need neither the container image nor the object store.

        Does nothing for a custom pipeline, whose parameters are not `PipelineParameters`.
        """
        tasks = self.documents[0]["root"]["dag"]["tasks"]
        definitions = _get_parameter_definitions(self.documents)
        if "preflight" not in tasks or not definitions.keys() <= PipelineParameters.model_fields.keys():
            return
        defaults = {name: spec["defaultValue"] for name, spec in definitions.items() if "defaultValue" in spec}
        # `trainyard pipeline` may leave the required `model` to be specified when the run starts.
        placeholders = {"model": "placeholder"} if "model" in definitions else {}
        parameters = PipelineParameters.parse(placeholders | defaults | self.parameters)
        if placeholders and not parameters.model:
            raise InputError("there is nothing to evaluate: the model is empty")
        ValidatedParameters.from_parameters(parameters, on_cluster=True).validate_builtin_recipes()

    def render_yaml_with_defaults(self) -> str:
        """Return the compiled YAML with `parameters` as its default values."""
        if self.url_redactions:
            raise InputError("a value with credentials cannot be written to a file: pass it when you start the run")
        documents = copy.deepcopy(self.documents)
        for name, value in self.parameters.items():
            _get_parameter_definitions(documents)[name] |= {"defaultValue": value, "isOptional": True}
        return yaml.dump_all(documents, Dumper=yaml.CSafeDumper)

    def resolve_parameters(self, **fallbacks: Any) -> dict[str, Any]:
        """Return `parameters`, with `fallbacks` for unset required ones. Raises `InputError` if one has no fallback."""
        definitions = _get_parameter_definitions(self.documents)
        unset = [
            name for name, spec in definitions.items() if not spec.get("isOptional") and name not in self.parameters
        ]
        if missing := [name for name in unset if name not in fallbacks]:
            description = definitions[missing[0]].get("description", "")
            raise InputError(f"{self.pipeline_path.stem} needs {missing[0]}=...: {description}".removesuffix(": "))
        return {name: fallbacks[name] for name in unset} | self.parameters


def _resolve_pipeline_path(name: str) -> Path:
    path = BUILTIN_PIPELINES.get(name.replace("-", "_"), Path(name))
    if not path.is_file():
        suggestion = format_suggestion(name, BUILTIN_PIPELINES)
        raise InputError(f"{name!r} is neither a file nor a built-in pipeline: {suggestion}")
    return path


def _load_documents(path: Path) -> list[dict[str, Any]]:
    if path.stat().st_size > MAX_PIPELINE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_PIPELINE_BYTES // 2**20} MiB")
    content = path.read_bytes()
    validate_yaml_depth(yaml.parse(content, yaml.CSafeLoader), MAX_PIPELINE_DEPTH, path)
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.CSafeLoader)):
        raise InputError(f"{path} has YAML aliases, which the KFP compiler never writes: recompile the pipeline")
    return list(yaml.load_all(content, yaml.CSafeLoader))


def _get_parameter_definitions(documents: list[dict[str, Any]]) -> dict[str, Any]:
    return documents[0]["root"].get("inputDefinitions", {}).get("parameters", {})


def _assign_pairs_to_parameters(
    pairs: Sequence[str], definitions: dict[str, Any], pipeline_name: str
) -> dict[str, str]:
    """Return the unparsed value of each parameter. A pair whose key is not a parameter is appended to `overrides`."""
    texts = {}
    overrides = []
    for pair in pairs:
        name, separator, text = pair.partition("=")
        name = name.replace("-", "_")
        if not separator or "://" in name:
            raise InputError(f"expected name=value, got {redact_uri(pair)!r}")
        if name in definitions:
            texts[name] = text
        # `model` is a parameter of the audit pipeline, and a recipe key in the others.
        elif "overrides" in definitions and (name not in PipelineParameters.model_fields or name == "model"):
            resolve_override_section(pair)  # Rejects an unknown key.
            overrides.append(pair)
        else:
            raise InputError(f"{pipeline_name} has no parameter {name!r}: {format_suggestion(name, definitions)}")
    if "source" in definitions and (overrides or "prepare.source=" in texts.get("overrides", "")):
        overrides = [*split_pairs(texts.pop("overrides", "")), *overrides]
        # Overrides are stored with preflight's outputs, so a URL, which may be signed, moves to the `source` parameter.
        for pair in [pair for pair in overrides if pair.startswith("prepare.source=http")]:
            texts["source"] = pair.partition("=")[2]
            overrides.remove(pair)
    if overrides:
        texts["overrides"] = f"{texts.get('overrides', '')} {shlex.join(overrides)}".strip()
    return texts


def _parse_parameter_value(name: str, text: str, definition: dict[str, Any]) -> Any:
    """Parse `text` as the declared type. The kfp command infers the type instead, which turns `1.10` into 1.1."""
    try:
        return TypeAdapter(_PARAMETER_TYPES[definition["parameterType"]]).validate_python(text)
    except ValidationError as error:
        raise InputError(format_validation_error(error, prefix=name)) from None
