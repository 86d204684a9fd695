"""Converts models to torch.export and ONNX files, and reloads those files as a user would to verify their logits."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import onnx
import torch
import torch._dynamo  # torch.export would import this later, when garbage collection slows the import
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from trainyard.errors import TrainyardError
from trainyard.models.loading.onnx_model import OnnxSession
from trainyard.models.spec import ModelSpec, Shape
from trainyard.runtime.device import exact_fp32
from trainyard.runtime.inference import ForwardFunction
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.results.model import MAX_ONNX_IR_VERSION, MAX_ONNX_OPSET_VERSION

VERIFICATION_BATCH_SIZES = (1, 7)  # both differ from the traced batch size

_RELATIVE_TOLERANCE = 1e-3  # relative to the largest absolute logit
_INPUT_NAME, _OUTPUT_NAME, _BATCH_DIMENSION = "pixels", "scores", "batch"
#: Low enough for ONNX Runtime 1.19, so that the servers of existing locations still load a new version.
_OPSET_VERSION, _IR_VERSION = 20, 10
_FRAMEWORK_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


class ExportFormatError(TrainyardError):
    """The model cannot be exported in one particular format."""


class LogitsVerifier:
    """Compares forward functions with the reference `model` on fixed random images."""

    def __init__(self, model: nn.Module, image_shape: Shape) -> None:
        pixels = torch.rand(sum(VERIFICATION_BATCH_SIZES), *image_shape, generator=torch.Generator().manual_seed(0))
        self._batches = pixels.split(list(VERIFICATION_BATCH_SIZES))
        self._expected_logits = self._compute_logits(model)
        if not torch.cat(self._expected_logits).isfinite().all():
            raise TrainyardError("the model cannot be exported, because its logits contain NaN or infinite values")

    def verify_logits(self, forward: ForwardFunction) -> float:
        """Return the largest absolute logit difference. Raise `ExportFormatError` if it exceeds the tolerance."""
        logits = self._compute_logits(forward)
        if [batch.shape for batch in logits] != [batch.shape for batch in self._expected_logits]:
            raise ExportFormatError("the file's output does not have the shape (batch, class)")
        expected = torch.cat(self._expected_logits)
        max_difference = float((torch.cat(logits) - expected).abs().max())
        if not max_difference <= _RELATIVE_TOLERANCE * float(expected.abs().max()):  # also rejects NaN
            raise ExportFormatError(f"the file's logits differ from the model's by up to {max_difference:.3g}")
        return max_difference

    def _compute_logits(self, forward: ForwardFunction) -> list[Tensor]:
        with torch.no_grad(), fork_rng(), exact_fp32():
            return [forward(batch.clone()) for batch in self._batches]


@contextmanager
def _capture_tool_errors(tool_name: str) -> Iterator[None]:
    """Silence the diagnostics of an export tool, and reduce any exception to a one-line `ExportFormatError`."""
    logging.disable(logging.WARNING)
    try:
        # torch.export reads `allow_tf32`, which raises outside `exact_fp32` if the network has set `fp32_precision`.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), exact_fp32():
            yield
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportFormatError(f"{tool_name} fails{_format_error_location(error)}: {cause:.300}") from error
    finally:
        logging.disable(logging.NOTSET)


def _format_error_location(error: Exception) -> str:
    """Return " at FILE:LINE" for the innermost `forward` frame outside PyTorch and trainyard, if there is one."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.name == "forward" and not any(map(Path(frame.filename).is_relative_to, _FRAMEWORK_DIRECTORIES))
    ]
    return f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def trace_model(model: nn.Module, example_input: Tensor) -> ExportedProgram:
    """Trace `model` with torch.export, with a dynamic batch dimension."""
    # Tracing specializes on the strides of `example_input`, but callers may pass transposed images.
    hook = model.register_forward_pre_hook(lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format))
    with hook, _capture_tool_errors("torch.export"):
        program = torch.export.export(model, (example_input,), dynamic_shapes=[{0: Dim(_BATCH_DIMENSION)}])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # stack traces contain local file paths
    return program


def encode_program(program: ExportedProgram, extra_files: dict[str, str]) -> bytes:
    """Serialize `program` as a .pt2 archive that includes `extra_files`."""
    buffer = io.BytesIO()
    with _capture_tool_errors("torch.export"):
        torch.export.save(program, buffer, extra_files=extra_files)
    return buffer.getvalue()


def load_program(content: bytes) -> ForwardFunction:
    """Load a .pt2 archive with `torch.export.load`, which is safe only for trusted `content`."""
    with _capture_tool_errors("torch.export"):
        module = torch.export.load(io.BytesIO(content)).module()
    return _capture_tool_errors("torch.export")(lambda pixels: module(pixels))


def convert_to_onnx(program: ExportedProgram) -> onnx.ModelProto:
    """Convert `program` to an ONNX model with the input `pixels` and the output `scores`."""
    import onnxscript.optimizer

    with _capture_tool_errors("the ONNX exporter"):
        # The default optimizer rewrites x + 1e-8 to x, which changes networks that guard a division with an epsilon.
        onnx_program = torch.onnx.export(
            program,
            input_names=[_INPUT_NAME],
            output_names=[_OUTPUT_NAME],
            dynamic_shapes=[{0: _BATCH_DIMENSION}],
            opset_version=_OPSET_VERSION,
            optimize=False,
            verbose=False,
        )
        assert onnx_program
        onnxscript.optimizer.inline(onnx_program.model)
        onnxscript.optimizer.fold_constants(onnx_program.model, onnx_shape_inference=True)
        onnxscript.optimizer.remove_unused_nodes(onnx_program.model)
        for node in onnx_program.model.graph.all_nodes():
            node.metadata_props.clear()  # node metadata contains stack traces with local file paths
        return onnx_program.model_proto


def adapt_onnx_interface(content: bytes, spec: ModelSpec) -> onnx.ModelProto:
    """Add the normalization of `spec` and the standard input and output names to an imported ONNX file."""
    model = _convert_to_servable_version(onnx.load_from_string(content))
    with _capture_tool_errors("ONNX"):
        model = onnx.compose.add_prefix(model, "network.")
        graph = model.graph
        initializer_names = {tensor.name for tensor in graph.initializer}
        (original_input,) = [entry for entry in graph.input if entry.name not in initializer_names]
        for name, values in {"mean": spec.mean or (0,), "std": spec.std or (1,)}.items():
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.float32).reshape(-1, 1, 1), name))
        graph.node.insert(0, onnx.helper.make_node("Div", ["centred", "std"], [original_input.name]))
        graph.node.insert(0, onnx.helper.make_node("Sub", [_INPUT_NAME, "mean"], ["centred"]))
        graph.node.append(onnx.helper.make_node("Flatten", [graph.output[0].name], [_OUTPUT_NAME]))
        graph.input.remove(original_input)
        graph.input.append(_create_batch_value_info(_INPUT_NAME, spec.image_shape))
        graph.ClearField("output")
        graph.output.append(_create_batch_value_info(_OUTPUT_NAME, [len(spec.classes)]))
        return model


def _convert_to_servable_version(model: onnx.ModelProto) -> onnx.ModelProto:
    """Lower the opset and IR version of `model` to what Triton loads, which is less than what verifies the file."""
    opset_version = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset_version > MAX_ONNX_OPSET_VERSION:
        with _capture_tool_errors(
            f"Triton loads opsets up to {MAX_ONNX_OPSET_VERSION}, and converting opset {opset_version}"
        ):
            model = onnx.version_converter.convert_version(model, MAX_ONNX_OPSET_VERSION)
    required_version = onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    if required_version > MAX_ONNX_IR_VERSION:
        raise ExportFormatError(f"it needs IR version {required_version}, but Triton loads up to {MAX_ONNX_IR_VERSION}")
    model.ir_version = min(model.ir_version, max(required_version, _IR_VERSION))
    return model


def _create_batch_value_info(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [_BATCH_DIMENSION, *shape])


def encode_onnx(model: onnx.ModelProto, properties: dict[str, str]) -> bytes:
    """Serialize `model` with `properties` as its metadata."""
    onnx.helper.set_model_props(model, properties)
    with _capture_tool_errors("ONNX"):  # serialization fails above protobuf's limit of 2 GB
        return model.SerializeToString()


def load_onnx(content: bytes) -> ForwardFunction:
    """Load the ONNX file `content` into ONNX Runtime."""
    with _capture_tool_errors("ONNX Runtime"):
        session = OnnxSession(content)
    return _capture_tool_errors("ONNX Runtime")(lambda pixels: session(pixels)[0])
