"""Interprets a .pt2 archive from `torch.export.save`, one allowlisted operator at a time.

`torch.export.load` is unsafe for untrusted files: it unpickles some archive members and evaluates others as Python.
"""

import io
import json
import math
import operator
import re
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.architectures.adapters import ImportedModel, create_training_mode_error

#: The extra file in which an export stores its `CheckpointMetadata`.
METADATA_FILE = "trainyard.json"

# The keys of these two tables are the enum values of the torch.export serialization schema.
_DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
_MEMORY_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 4: torch.preserve_format}
_KEYWORD_ARGUMENT_KIND = 2  # the schema's `ArgumentKind.KEYWORD`
_SIZE_OPERATORS = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge and_ or_ getitem"
_ALLOWED_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _SIZE_OPERATORS.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "min", "max", "not")},
    "math.trunc": math.trunc,
}
_ALLOWED_ATEN_OPERATOR = re.compile(r"torch\.ops\.aten\.(?!from_file\.|save\.|_print\.)(\w+)\.(\w+)")
_ASSERTION_PREFIXES = ("torch.ops.aten._assert", "torch.ops.aten.sym_constrain")
_HIGHER_ORDER_PREFIX = "torch.ops.higher_order."

Json = dict[str, Any]


def is_pt2_archive(member_names: list[str]) -> bool:
    """Return whether a zip archive with `member_names` was written by `torch.export.save`."""
    return any(name.endswith(("/archive_format", "serialized_exported_program.json")) for name in member_names)


class Pt2Model(ImportedModel):
    """The model in the .pt2 archive `content`. Error messages name the file as `origin`."""

    def __init__(self, content: bytes, origin: object) -> None:
        try:
            files = _read_archive(content)
            program = json.loads(files["models/model.json"])
            graph = program["graph_module"]["graph"]
            signature = program["graph_module"]["signature"]
            (user_input,) = [spec["user_input"] for spec in signature["input_specs"] if "user_input" in spec]
            input_name = user_input["arg"]["as_tensor"]["name"]
            sizes = graph["tensor_values"][input_name]["sizes"]
            super().__init__([size.get("as_int") for size in sizes], _find_max_batch_size(program, sizes[0]))
            self._input_name = input_name
            self._graph = graph
            self._outputs = [spec["user_output"]["arg"] for spec in signature["output_specs"] if "user_output" in spec]
            self._tensor_names = self._register_tensors(_read_tensors(files), signature["input_specs"])
            _validate_graph(graph, origin)
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{origin} is corrupt, or is not a single-input program from torch.export.save of PyTorch 2.9 or "
                f"later ({error!r:.100}). If you trust the file, pass a function that loads it with torch.export.load"
            ) from None
        self.metadata_json = files.get(f"extra/{METADATA_FILE}")

    def _register_tensors(self, tensors: dict[str, Tensor], input_specs: list[Json]) -> list[str]:
        """Register `tensors` under their graph names, so that they move with the module, and return those names."""
        names = []
        for spec in input_specs:
            ((kind, entry),) = spec.items()
            if kind == "user_input":
                continue
            name = entry["arg"]["name"]
            tensor = tensors[entry[f"{kind}_name"]]
            if kind == "parameter":
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor)
            names.append(name)
        return names

    def run_graph(self, images: Tensor) -> object:
        values = {name: getattr(self, name) for name in self._tensor_names} | {self._input_name: images}
        return _GraphInterpreter(values, images.device).execute_graph(self._graph, self._outputs)


class _GraphInterpreter:
    """Executes one forward pass of a serialized graph. `values` maps graph names to their current values."""

    def __init__(self, values: dict[str, Any], device: torch.device) -> None:
        self._values = values
        self._device = device

    def execute_graph(self, graph: Json, outputs: list[Json]) -> list[Any]:
        nodes = [node for node in graph["nodes"] if not node["target"].startswith(_ASSERTION_PREFIXES)]
        for node in nodes:
            inputs = [
                (entry["name"], self._resolve_argument(entry["arg"]), entry.get("kind")) for entry in node["inputs"]
            ]
            arguments = [value for _, value, kind in inputs if kind != _KEYWORD_ARGUMENT_KIND]
            keywords = {name: value for name, value, kind in inputs if kind == _KEYWORD_ARGUMENT_KIND}
            if node["target"].startswith(_HIGHER_ORDER_PREFIX):
                result = self._run_higher_order_operator(node["target"].removeprefix(_HIGHER_ORDER_PREFIX), arguments)
                result = result[0] if len(node["outputs"]) == 1 and "as_tensors" not in node["outputs"][0] else result
            else:
                result = _resolve_operator(node["target"])(*arguments, **keywords)
            self._assign_values(node["outputs"], [result] if len(node["outputs"]) == 1 else result or [])
        return [self._resolve_argument(output) for output in outputs]

    def _run_higher_order_operator(self, name: str, arguments: list[Any]) -> list[Any]:
        if name == "cond":
            condition, if_true, if_false, operands = arguments
            return self._call_subgraph(if_true if condition else if_false, operands)
        if name == "wrap_with_set_grad_enabled":
            with torch.set_grad_enabled(arguments[0] and torch.is_grad_enabled()):
                return self._call_subgraph(arguments[1], arguments[2:])
        return self._call_subgraph(arguments[4], arguments[5:])  # wrap_with_autocast

    def _call_subgraph(self, graph: Json, operands: list[Any]) -> list[Any]:
        interpreter = _GraphInterpreter({}, self._device)
        interpreter._assign_values(graph["inputs"], operands)
        return interpreter.execute_graph(graph, graph["outputs"])

    def _assign_values(self, targets: list[Json], results: Any) -> None:
        for target, result in zip(targets, results, strict=False):
            ((kind, entry),) = target.items()
            if kind == "as_tensors":
                self._values |= {item["name"]: tensor for item, tensor in zip(entry, result, strict=True)}
            elif isinstance(entry, dict) and (name := entry.get("name") or entry.get("as_name")):
                self._values[name] = result

    def _resolve_argument(self, argument: Json) -> Any:
        ((kind, entry),) = argument.items()
        match kind:
            case "as_none":
                return None
            case "as_name":
                return self._values[entry]
            case "as_tensor":
                return self._values[entry["name"]]
            case "as_tensors":
                return [self._values[item["name"]] for item in entry]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._resolve_argument(entry)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self._resolve_argument(item) for item in entry]
            case "as_float":
                return float(entry)  # infinity is serialized as a string
            case "as_scalar_type":
                return _get_compute_dtype(_DTYPES[entry])
            case "as_memory_format":
                return _MEMORY_FORMATS[entry]
            case "as_layout":
                return torch.strided
            case "as_device":
                return self._device
            case "as_graph":
                return entry["graph"]
        return entry


def _resolve_operator(target: str) -> Callable[..., Any]:
    if match := _ALLOWED_ATEN_OPERATOR.fullmatch(target):
        return getattr(getattr(torch.ops.aten, match[1]), match[2])
    return _ALLOWED_FUNCTIONS[target]


def _validate_graph(graph: Json, origin: object) -> None:
    """Raise `KeyError` for an operator outside the allowlist, and `InputError` for BatchNorm in training mode."""
    higher_order_operators = [
        _HIGHER_ORDER_PREFIX + name for name in ("cond", "wrap_with_set_grad_enabled", "wrap_with_autocast")
    ]
    for node in graph["nodes"]:
        arguments = {entry["name"]: entry["arg"] for entry in node["inputs"]}
        if node["target"] not in higher_order_operators:
            _resolve_operator(node["target"])
        if arguments.get("training") == {"as_bool": True} and "as_tensor" in arguments.get("running_mean", {}):
            raise create_training_mode_error(origin)
        for entry in node["inputs"]:
            if "as_graph" in entry["arg"]:
                _validate_graph(entry["arg"]["as_graph"]["graph"], origin)


def _find_max_batch_size(program: Json, size: Json) -> int | None:
    symbol = re.search(r"s\d+", size.get("as_expr", {}).get("expr_str", ""))
    return program["range_constraints"].get(symbol[0], {}).get("max_val") if symbol else None


def _read_archive(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def _read_tensors(files: dict[str, bytes]) -> dict[str, Tensor]:
    tensors = {}
    for kind in ("weights", "constants"):
        for name, entry in json.loads(files[f"data/{kind}/model_{kind}_config.json"])["config"].items():
            if entry["use_pickle"]:
                raise ValueError(f"{name} needs code to load")
            meta = entry["tensor_meta"]
            content = files[f"data/{kind}/{entry['path_name']}"]
            dtype = _DTYPES[meta["dtype"]]
            flat = torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)
            sizes, strides = ([value["as_int"] for value in meta[key]] for key in ("sizes", "strides"))
            tensors[name] = flat.to(_get_compute_dtype(dtype)).as_strided(
                sizes, strides, meta["storage_offset"]["as_int"]
            )
    return tensors


def _get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Map every floating-point dtype to fp32, the precision in which trainyard verifies results."""
    return torch.float32 if dtype.is_floating_point else dtype
