"""Runs an ONNX file as a model. ONNX Runtime computes logits, and a PyTorch surrogate provides attack gradients."""

import logging
from contextlib import suppress
from typing import Any, Self

import onnx
import onnxruntime
import torch
from onnx import external_data_helper, numpy_helper
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.architectures.adapters import TORCH_OPERATORS_REQUESTED, ImportedModel, create_training_mode_error
from trainyard.models.loading.onnx_operators import OPERATORS, Attributes
from trainyard.models.loading.onnx_session import create_onnx_session
from trainyard.runtime.out_of_memory import is_out_of_memory
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath

log = logging.getLogger(__name__)

#: The ONNX metadata properties in which an export stores its `CheckpointMetadata` and its class names.
METADATA_KEY, CLASSES_KEY = "trainyard", "classes"

_INPUT_DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
_VIEW_OPERATORS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast", "Gather")
_RNG_OPERATORS = ("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike", "Bernoulli", "Multinomial")
_RELATIVE_TOLERANCE = 1e-2  # relative to the largest absolute logit


def inline_external_data(content: bytes, file: StoragePath) -> bytes:
    """Return the ONNX file `content` with its weights embedded. PyTorch's exporter stores them beside `file`."""
    model = _parse_onnx(content, file)
    external_tensors = [tensor for tensor in model.graph.initializer if external_data_helper.uses_external_data(tensor)]
    data_files: dict[str, bytes] = {}
    for tensor in external_tensors:
        reference = {entry.key: entry.value for entry in tensor.external_data}
        if "/" in (name := reference["location"].removeprefix("./")):
            raise InputError(f"{file} stores its weights in {name}, but external data must be in the same directory")
        if name not in data_files:
            data_files[name] = (parse_storage_path(str(file).rpartition("/")[0] or "/") / name).read()
        offset = int(reference.get("offset", 0))
        tensor.raw_data = data_files[name][offset : offset + int(reference.get("length", len(data_files[name])))]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model.SerializeToString() if external_tensors else content


def _parse_onnx(content: bytes, origin: object) -> onnx.ModelProto:
    try:
        return onnx.load_from_string(content)
    except Exception:  # the exception type depends on the protobuf backend
        raise InputError(f"{origin} is corrupt or is not an ONNX file") from None


class OnnxSession:
    """An ONNX Runtime CPU session with tensor inputs and outputs. Deep copies of a model share one session."""

    def __init__(self, content: bytes) -> None:
        self._session = create_onnx_session(content, torch.get_num_threads())
        self.inputs = self._session.get_inputs()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __call__(self, images: Tensor) -> list[Tensor]:
        input_array = images.detach().to("cpu", _INPUT_DTYPES[self.inputs[0].type]).numpy()
        try:
            outputs = self._session.run(None, {self.inputs[0].name: input_array})
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise RuntimeError(str(error)) from None
        return [torch.from_numpy(output).to(images.device) for output in outputs if hasattr(output, "dtype")]


class OnnxModel(ImportedModel):
    """The model in the ONNX file `content`. Error messages name the file as `origin`."""

    def __init__(self, content: bytes, origin: object) -> None:
        model = _parse_onnx(content, origin)
        try:
            session = OnnxSession(content)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise InputError(f"ONNX Runtime cannot load {origin}: {str(error).strip():.300}") from None
        if len(session.inputs) != 1 or session.inputs[0].type not in _INPUT_DTYPES:
            inputs = ", ".join(f"{entry.name}: {entry.type}" for entry in session.inputs)
            raise InputError(f"{origin} must have exactly one floating-point input, but has {inputs or 'none'}")
        super().__init__([size if isinstance(size, int) and size > 0 else None for size in session.inputs[0].shape])
        if any(entry.name == "training_mode" and entry.i for node in model.graph.node for entry in node.attribute):
            raise create_training_mode_error(origin)
        properties = {entry.key: entry.value for entry in model.metadata_props}
        self.metadata_json = properties.get(METADATA_KEY)
        with suppress(ValidationError):  # other tools use the same key with other formats
            self.classes = TypeAdapter(list[str]).validate_json(properties.get(CLASSES_KEY, ""))
        self.ends_in_sigmoid = _find_output_operator(model.graph) == "Sigmoid"
        self._content = content
        self._has_rng_operators = any(node.op_type in _RNG_OPERATORS for node in model.graph.node)
        self._session = session
        self._surrogate = _TorchSurrogate(model.graph, session.inputs[0].name)
        self._is_surrogate_valid: bool | None = None

    def run_graph(self, images: Tensor) -> object:
        needs_torch = TORCH_OPERATORS_REQUESTED.get() or (images.requires_grad and torch.is_grad_enabled())
        if needs_torch and self._has_valid_surrogate(images):
            return self._surrogate(images)
        if self._has_rng_operators:  # a session cannot be reseeded, so each pass needs a new session
            onnxruntime.set_seed(int(torch.randint(2**31, ())))
            return OnnxSession(self._content)(images)
        return self._session(images)

    def _has_valid_surrogate(self, images: Tensor) -> bool:
        """Return whether the surrogate matches ONNX Runtime. The first call compares them on `images`."""
        if self._is_surrogate_valid is None:
            with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
                failure_reason = self._surrogate.find_failure_reason(images, self._session(images))
            self._is_surrogate_valid = failure_reason is None
            if failure_reason:
                log.info("gradients are unavailable for the ONNX file: %s", failure_reason)
        return self._is_surrogate_valid


def _find_output_operator(graph: onnx.GraphProto) -> str | None:
    """Return the type of the operator that computes the first output, skipping `_VIEW_OPERATORS`."""
    producers = {output: node for node in graph.node for output in node.output}
    node = producers.get(graph.output[0].name)
    while node and node.op_type in _VIEW_OPERATORS:
        node = producers.get(node.input[0])
    return node.op_type if node else None


class _TorchSurrogate(nn.Module):
    """A differentiable PyTorch implementation of an ONNX graph."""

    def __init__(self, graph: onnx.GraphProto, input_name: str) -> None:
        super().__init__()
        self._input_name = input_name
        self._output_names = [output.name for output in graph.output]
        constants = {entry.name: _convert_onnx_value(entry) for entry in graph.initializer}
        self._nodes: list[tuple[str, list[str], list[str], Attributes]] = []
        for node in graph.node:
            attributes = {
                entry.name: _convert_onnx_value(onnx.helper.get_attribute_value(entry)) for entry in node.attribute
            }
            if node.op_type == "Constant":
                constants[node.output[0]] = next(iter(attributes.values()))
            else:
                attributes["output_count"] = len(node.output)
                self._nodes.append((node.op_type, list(node.input), list(node.output), attributes))
        tensors = {
            name: torch.as_tensor(value) for name, value in constants.items() if not isinstance(value, str | None)
        }
        weights = {name: tensor.float() for name, tensor in tensors.items() if tensor.is_floating_point()}
        # Integer constants describe shapes, so they are not registered and stay on the CPU.
        self._integer_constants = {name: tensor for name, tensor in tensors.items() if name not in weights}
        self._weight_names = list(weights)
        self.weights = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in weights.values())

    def forward(self, images: Tensor) -> list[Tensor]:
        # ONNX gives an omitted optional input the empty name.
        values: dict[str, Any] = {"": None, self._input_name: images, **self._integer_constants}
        values.update(zip(self._weight_names, self.weights, strict=True))
        for op_type, input_names, output_names, attributes in self._nodes:
            result = OPERATORS[op_type](*(values[name] for name in input_names), **attributes)
            values.update(zip(output_names, [result] if isinstance(result, Tensor) else result, strict=False))
        return [values[name] for name in self._output_names]

    def find_failure_reason(self, images: Tensor, expected_outputs: list[Tensor]) -> str | None:
        """Return why the surrogate does not reproduce `expected_outputs` for `images`, or None if it does."""
        if unsupported := sorted({op_type for op_type, *_ in self._nodes} - OPERATORS.keys()):
            return f"trainyard has no PyTorch implementation of {', '.join(unsupported)}"
        try:
            for actual, expected in zip(self(images), expected_outputs, strict=True):
                tolerance = _RELATIVE_TOLERANCE * float(expected.abs().max())
                torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=tolerance)
        except (AssertionError, RuntimeError, TypeError, ValueError, KeyError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return f"the PyTorch surrogate does not reproduce its logits ({str(error).splitlines()[0]})"
        return None


def _convert_onnx_value(value: object) -> Any:
    if isinstance(value, onnx.TensorProto):
        array = numpy_helper.to_array(value)
        return torch.from_numpy(array.copy()) if array.dtype.kind in "fiub" else None
    return value.decode(errors="replace") if isinstance(value, bytes) else value
