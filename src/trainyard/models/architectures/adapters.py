"""Adapts networks to the model interface: NCHW pixels in [0, 1] as input, and one logit per class as output.

The preprocessing layers are part of the model, so training, attacks and exports cannot disagree about them.
"""

import dataclasses
import json
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.nn import functional

from trainyard.errors import InputError
from trainyard.models.spec import Shape

_LOGITS_KEYS = ("logits", "scores", "pred_logits", "out", "output")
#: Name prefixes of the autograd nodes that only reshape, index or cast their input.
_VIEW_NODES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone", "ToCopy", "Alias")
_MIN_PROBABILITY = 1e-7
_CHANNEL_COUNTS = (1, 3)
#: Indices into the arguments of `aten.batch_norm`.
_RUNNING_MEAN_INDEX, _TRAINING_INDEX = 3, 5

#: True inside `use_torch_operators`.
TORCH_OPERATORS_REQUESTED = ContextVar("torch_operators_requested", default=False)


class CenterCrop(nn.Module):
    def __init__(self, input_size: tuple[int, ...], output_size: tuple[int, ...]) -> None:
        super().__init__()
        self.rows, self.columns = (
            slice((length - crop_length) // 2, (length + crop_length) // 2)
            for length, crop_length in zip(input_size, output_size, strict=True)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels[..., self.rows, self.columns]


class Resize(nn.Module):
    """Bilinear interpolation to `size` x `size` pixels."""

    def __init__(self, size: int, *, antialias: bool = False) -> None:
        super().__init__()
        self.size = size
        self.antialias = antialias

    def forward(self, pixels: Tensor) -> Tensor:
        return functional.interpolate(pixels, (self.size, self.size), mode="bilinear", antialias=self.antialias)


def get_max_image_area(model: nn.Module, images: Tensor) -> int:
    """Return the largest pixel count per image, before or after resizing in `model`, for memory estimates."""
    sizes = [layer.size for layer in model.modules() if isinstance(layer, Resize)]
    if (graph := find_imported_model(model)) and graph.metadata_json:  # an export has its `Resize` inside the graph
        sizes.append(json.loads(graph.metadata_json)["model"].get("resize") or 0)
    return max([images.shape[2] * images.shape[3], *(size**2 for size in sizes)])


class GrayscaleToRgb(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.expand(-1, 3, -1, -1)


class ChannelStandardization(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


class PerImageStandardization(nn.Module):
    """Scales each image to mean 0 and variance 1."""

    def __init__(self, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        # TensorFlow's lower bound for uniform images, converted from its pixel range of [0, 255].
        self.min_variance = 1 / (255**2 * math.prod(image_shape))

    def forward(self, pixels: Tensor) -> Tensor:
        centered = pixels - pixels.mean((1, 2, 3), keepdim=True)
        return centered * centered.square().mean((1, 2, 3), keepdim=True).clamp(min=self.min_variance).rsqrt()


class LogitsAdapter(nn.Sequential):
    """A model that converts the output of a custom or imported network to (batch, class) logits.

    Call `inspect_outputs` once before using the model.
    """

    def __init__(self, layers: OrderedDict[str, nn.Module], class_count: int) -> None:
        super().__init__(layers)
        self._class_count = class_count
        #: Set for export, because a traced graph cannot branch on the batch size.
        self.always_pad = False
        self._outputs_probability = False
        self._eval_parameter_names: set[str] = set()
        self._training_output_index: int | None = None

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self.named_children())[index]))
        return super().__getitem__(index)

    def forward(self, pixels: Tensor) -> Tensor:
        # A network that calls squeeze() would drop the batch dimension of a single image.
        if self.always_pad or pixels.shape[0] == 1:
            return self.forward_unpadded(torch.cat([pixels[:1], pixels]))[1:]
        return self.forward_unpadded(pixels)

    def forward_unpadded(self, pixels: Tensor) -> Tensor:
        """Return the logits for `pixels` without padding the batch with a duplicate image."""
        output = self._compute_main_output(pixels)
        if output.shape[1] != 1:
            return output
        # With the logit of class 0 fixed at zero, softmax equals the sigmoid and cross-entropy is binary.
        logit = output.float().logit(_MIN_PROBABILITY) if self._outputs_probability else output
        return torch.cat([torch.zeros_like(logit), logit], 1)

    def inspect_outputs(self, pixels: Tensor) -> None:
        """Record which parameters produce the evaluation-mode output, and whether that output is a sigmoid."""
        with torch.inference_mode(False), torch.enable_grad():
            try:
                output = self._compute_main_output(pixels.clone())
            except RuntimeError:  # the network computes outside PyTorch, so there is no autograd graph
                return
            self._eval_parameter_names = self._find_upstream_parameters(output)
            self._outputs_probability = output.shape[1] == 1 and self._has_sigmoid_output(pixels)

    def _has_sigmoid_output(self, pixels: Tensor) -> bool:
        if (declared_value := getattr(self[-1], "ends_in_sigmoid", None)) is not None:
            return declared_value
        try:
            node = self._compute_main_output(pixels.clone().requires_grad_().clone()).grad_fn
        except RuntimeError:  # the network computes outside PyTorch
            return False
        while node and node.name().startswith(_VIEW_NODES):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith("Sigmoid")

    def _compute_main_output(self, pixels: Tensor) -> Tensor:
        batch_size = pixels.shape[0]
        outputs = list(_extract_tensors(super().forward(pixels)))
        candidates = [_reshape_to_matrix(output) for output in outputs if _is_vector_batch(output, batch_size)]
        if len(candidates) > 1:
            binary_outputs = [output for output in candidates if output.shape[1] == 1 and self._class_count == 2]
            candidates = [output for output in candidates if output.shape[1] == self._class_count] or binary_outputs
        if not candidates:
            shapes = ", ".join(str(tuple(output.shape)) for output in outputs) or "no tensor"
            raise InputError(
                f"the model must return {self._class_count} logits per image, "
                f"but for {batch_size} images it returns {shapes}"
            )
        if self.training and len(candidates) > 1:
            return candidates[self._find_training_output_index(candidates)]
        return candidates[0]

    def _find_training_output_index(self, outputs: list[Tensor]) -> int:
        """Skip auxiliary outputs by choosing the output whose parameters best match those of evaluation mode."""
        if self._training_output_index is None and any(output.requires_grad for output in outputs):
            mismatch_counts = [
                len(self._find_upstream_parameters(output) ^ self._eval_parameter_names) for output in outputs
            ]
            self._training_output_index = mismatch_counts.index(min(mismatch_counts))
        return self._training_output_index or 0

    def _find_upstream_parameters(self, output: Tensor) -> set[str]:
        """Return the names of the parameters in the autograd graph of `output`."""
        visited = set()
        stack = [output.grad_fn]
        while stack:
            if (node := stack.pop()) and node not in visited:
                visited.add(node)
                stack += [input_node for input_node, _ in node.next_functions]
        leaf_ids = {id(node.variable) for node in visited if hasattr(node, "variable")}
        return {name for name, parameter in self.named_parameters() if id(parameter) in leaf_ids}


def _extract_tensors(output: object) -> Iterator[Tensor]:
    """Yield the tensors in a nested `output`. An entry named in `_LOGITS_KEYS` takes precedence over its siblings."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        output = [output[key] for key in _LOGITS_KEYS if key in output][:1] or list(output.values())
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _extract_tensors(item)


def _is_vector_batch(output: Tensor, batch_size: int) -> bool:
    """Return whether `output` has one float vector per image, ignoring dimensions of size 1."""
    is_flat = output.ndim > 0 and sum(size != 1 for size in output.shape[1:]) <= 1
    return is_flat and output.is_floating_point() and output.shape[0] == batch_size


def _reshape_to_matrix(output: Tensor) -> Tensor:
    return output[:, None] if output.ndim == 1 else output.flatten(1)


class ImportedModel(nn.Module):
    """Base class that runs a traced graph on NCHW batches of any size. Subclasses implement `run_graph`.

    Args:
        input_shape: The graph's NCHW or NHWC input shape, with None for each dynamic dimension.
        max_batch_size: The upper bound of a dynamic batch dimension, if it has one.
    """

    #: The `CheckpointMetadata` JSON that trainyard embeds in the files it exports.
    metadata_json: str | bytes | None = None
    #: The embedded class names, which are the only metadata of a format 1 export.
    classes: list[str] | None = None

    def __init__(self, input_shape: Sequence[int | None], max_batch_size: int | None = None) -> None:
        super().__init__()
        if len(input_shape) != 4:
            raise InputError(f"the model input must be a 4-D batch of images, but has the shape {tuple(input_shape)}")
        self.fixed_batch_size = input_shape[0]
        self.max_batch_size = self.fixed_batch_size or max_batch_size
        self._is_channels_last = input_shape[3] in _CHANNEL_COUNTS and input_shape[1] not in _CHANNEL_COUNTS
        self._image_shape = (input_shape[3], *input_shape[1:3]) if self._is_channels_last else tuple(input_shape[1:])

    def resolve_image_shape(self, default_shape: Shape) -> Shape:
        """Return the graph's image shape, with dynamic dimensions taken from `default_shape`."""
        channels, height, width = (
            size or default_size for size, default_size in zip(self._image_shape, default_shape, strict=True)
        )
        return channels, height, width

    def forward(self, pixels: Tensor) -> object:
        images = (pixels.permute(0, 2, 3, 1) if self._is_channels_last else pixels).contiguous()
        if not self.max_batch_size or torch.compiler.is_exporting():
            return self.run_graph(images)
        batch_outputs = [self._run_padded_batch(batch) for batch in images.split(self.max_batch_size)]
        return [torch.cat(chunks) for chunks in zip(*batch_outputs, strict=True)]

    def run_graph(self, images: Tensor) -> object:
        """Return the graph's outputs for `images`, which have a layout and batch size that the graph accepts."""
        raise NotImplementedError

    def _run_padded_batch(self, images: Tensor) -> list[Tensor]:
        image_count = len(images)
        padded_count = self.fixed_batch_size or max(image_count, 2)
        padded_images = torch.cat([images, images[:1].expand(padded_count - image_count, -1, -1, -1)])
        outputs = _extract_tensors(self.run_graph(padded_images))
        if padded_count == 1:  # squeeze() may have dropped the batch dimension
            return [output.reshape(1, -1) for output in outputs]
        return [output[:image_count] for output in outputs if output.shape[:1] == (padded_count,)]


def find_imported_model(model: nn.Module) -> ImportedModel | None:
    """Return the traced graph that `model` wraps, if there is one."""
    return next((layer for layer in model.modules() if isinstance(layer, ImportedModel)), None)


@contextmanager
def use_torch_operators() -> Iterator[None]:
    """Run ONNX graphs with PyTorch's operators, which can be intercepted, wherever those reproduce ONNX Runtime."""
    token = TORCH_OPERATORS_REQUESTED.set(True)
    try:
        yield
    finally:
        TORCH_OPERATORS_REQUESTED.reset(token)


def create_training_mode_error(origin: object) -> InputError:
    """Return the error for a graph that was exported with BatchNorm in training mode."""
    return InputError(
        f"{origin} was exported in training mode, in which an image's logits depend on the rest of its batch: "
        "call model.eval() before exporting it"
    )


class _GraphModuleModel(ImportedModel):
    """An in-memory torch.export program."""

    def __init__(self, program: GraphModule) -> None:
        example_input = next(node for node in program.graph.nodes if node.op == "placeholder").meta["val"]
        super().__init__([size if isinstance(size, int) else None for size in example_input.shape])
        self.program = program

    def run_graph(self, images: Tensor) -> object:
        return self.program(images)


def adapt_exported_programs(network: object, origin: str) -> object:
    """Make the torch.export programs in `network`, or `network` itself, behave like ordinary modules."""
    if isinstance(network, ExportedProgram):
        network = network.module()
    if not isinstance(network, nn.Module):
        return network
    # `ExportedProgram.module()` overrides train() and eval() with instance attributes that raise.
    programs = [layer for layer in network.modules() if isinstance(layer, GraphModule) and "train" in vars(layer)]
    for program in programs:
        del program.train, program.eval
        for node in program.graph.nodes:
            is_batch_norm = str(node.target) == "aten.batch_norm.default"
            if is_batch_norm and node.args[_TRAINING_INDEX] and node.args[_RUNNING_MEAN_INDEX] is not None:
                raise create_training_mode_error(origin)
    return _GraphModuleModel(network) if isinstance(network, GraphModule) and network in programs else network
