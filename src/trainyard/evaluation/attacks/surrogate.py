"""Runs a model with countermeasures against gradient masking.

The countermeasures intercept operators, and never inspect modules. Python code, a torch.export program and an ONNX
graph all call PyTorch operators, so they get the same surrogate.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from trainyard.models.architectures.adapters import find_imported_model, use_torch_operators

_ROUNDING_OPERATORS = {"round", "floor", "ceil", "trunc", "sign"}
#: Maps each operator that applies weights to the index of the argument with the activations.
_WEIGHTED_OPERATORS = {"conv2d": 0, "convolution": 0, "linear": 0, "matmul": 0, "mm": 0, "addmm": 1}


@dataclass(frozen=True)
class SurrogateConfig:
    """The countermeasures that a `Surrogate` applies. The default leaves the model unmodified."""

    #: Copy what autograd saves. An export inlines each `autograd.Function`, which may modify those tensors in place.
    copy_saved_tensors: bool = False
    #: Differentiate through `detach` and `no_grad`, which an export to ONNX removes.
    ignore_stop_gradient: bool = False
    #: Use the straight-through estimator for rounding operators.
    straight_through: bool = False
    #: Pass the gradient from the input of the first weighted layer directly to the pixels.
    bypass_preprocessing: bool = False
    #: Disable autograd, because no gradient is available and requesting one may raise an error.
    forward_only: bool = False
    #: Replace the model's output with that of the last weighted layer of the same shape.
    use_last_layer: bool = False
    #: Take the logarithm of the outputs, which are probabilities.
    apply_log: bool = False
    #: The divisor of the logits.
    temperature: float = 1.0

    @property
    def changes_logits(self) -> bool:
        return self.use_last_layer or self.apply_log or self.temperature != 1

    @property
    def changes_gradient(self) -> bool:
        return self.ignore_stop_gradient or self.straight_through or self.bypass_preprocessing


class ModelTrace(NamedTuple):
    """What `Surrogate.trace_model` observed in a forward pass."""

    outputs: Tensor
    #: The output of each weighted layer that has the shape of `outputs`, in call order.
    layer_outputs: list[Tensor]
    #: The model called `detach` or `no_grad`.
    has_stop_gradient: bool
    #: The model called a rounding operator other than `sign`, which is common in continuous functions too.
    has_rounding: bool


class Surrogate(nn.Module):
    """Runs `model` with the countermeasures in `config`, and returns fp32 logits."""

    def __init__(self, model: nn.Module, config: SurrogateConfig) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self.config = config

    def forward(self, pixels: Tensor) -> Tensor:
        config = self.config
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and not config.forward_only),
            saved_tensors_hooks(Tensor.clone, lambda saved: saved) if config.copy_saved_tensors else nullcontext(),
        ):
            if config.use_last_layer:
                logits = self.trace_model(pixels).layer_outputs[-1]
            elif config.changes_gradient and torch.is_grad_enabled():
                logits = self.trace_model(pixels).outputs
            else:
                # The clone protects `pixels` from models that normalize their input in place.
                logits = self.model(pixels.clone())
        logits = logits.float()
        if config.apply_log:
            logits = logits.clamp_min(torch.finfo(logits.dtype).tiny).log()
        return logits / config.temperature

    def trace_model(self, pixels: Tensor) -> ModelTrace:
        """Run the model on `pixels` with its operators intercepted."""
        graph = find_imported_model(self.model)
        # A graph with a fixed batch size is padded after the images. `LogitsAdapter` pads before them.
        is_padded_at_end = bool(graph and graph.fixed_batch_size)
        outputs, layer_outputs = [], []
        with use_torch_operators(), _freeze_parameters(self.model):
            for batch in pixels.split((graph and graph.max_batch_size) or len(pixels)):
                rows = slice(len(batch)) if is_padded_at_end else slice(-len(batch), None)
                inputs = (batch.detach() if self.config.bypass_preprocessing else batch).clone()
                with _CountermeasureMode(self.config, batch, rows) as mode:
                    outputs.append(self.model(inputs))
                layer_outputs.append([output for output in mode.layer_outputs if output.shape == outputs[-1].shape])
        if self.config.ignore_stop_gradient:
            _detach_state(self.model)
        joined_outputs = [torch.cat(batches) for batches in zip(*layer_outputs, strict=False)]
        return ModelTrace(torch.cat(outputs), joined_outputs, mode.has_stop_gradient, mode.has_rounding)


@contextmanager
def _freeze_parameters(model: nn.Module) -> Iterator[None]:
    """Make `requires_grad` mean that an activation is connected to the pixels, as it does in an imported graph."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def _detach_state(model: nn.Module) -> None:
    """Detach the tensors that `model` has stored, such as running statistics, so that they keep no graph alive."""
    for layer in model.modules():
        for state in (vars(layer), layer._buffers):
            for name, value in state.items():
                if isinstance(value, Tensor) and value.grad_fn:
                    state[name] = value.detach()


class _CountermeasureMode(TorchFunctionMode):
    """Applies `config` to one forward pass on `pixels`, which are `rows` of the network's padded batch."""

    def __init__(self, config: SurrogateConfig, pixels: Tensor, rows: slice) -> None:
        super().__init__()
        self._config = config if torch.is_grad_enabled() else SurrogateConfig()
        self._pixels = pixels
        self._rows = rows
        self._last_product: Tensor | None = None
        #: The two-dimensional output of each weighted layer, without the padding.
        self.layer_outputs: list[Tensor] = []
        self.has_stop_gradient = False
        self.has_rounding = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An exported program calls `round.default` where Python code calls `round`.
        name = getattr(func, "__name__", "").partition(".")[0]
        operand = args[0] if args else None
        is_detach = name == "detach" or getattr(func, "__self__", None) is Tensor.data
        if is_detach or (name == "_set_grad_enabled" and not operand):
            self.has_stop_gradient = True
            if self._config.ignore_stop_gradient:
                return operand
        if name.removesuffix("_") in _ROUNDING_OPERATORS and isinstance(operand, Tensor):
            self.has_rounding |= not name.startswith("sign")
            if self._config.straight_through and operand.requires_grad:
                rounded = func(operand.detach(), *args[1:], **kwargs)
                return operand if name.endswith("_") else rounded + (operand - operand.detach())

        index = _WEIGHTED_OPERATORS.get(name, len(args))
        if index < len(args) and self._config.bypass_preprocessing:
            args = (*args[:index], self._connect_to_pixels(args[index]), *args[index + 1 :])
        result = func(*args, **kwargs)
        if name in _WEIGHTED_OPERATORS and result.ndim == 2:
            self._last_product = None if name == "linear" else result
            self.layer_outputs.append(result[self._rows].clone())
        elif name in ("add", "add_") and self._is_bias_addition(args):
            self._last_product = None
            self.layer_outputs[-1] = result[self._rows].clone()
        return result

    def _is_bias_addition(self, operands: tuple[Any, ...]) -> bool:
        """Return whether `operands` are the last matrix product and a vector, which is how ONNX applies a bias."""
        product = self._last_product
        others = [operand for operand in operands if isinstance(operand, Tensor) and operand is not product]
        is_operand = any(operand is product for operand in operands)
        return product is not None and is_operand and [other.numel() for other in others] == [product.shape[1]]

    def _connect_to_pixels(self, activations: Tensor) -> Tensor:
        """Pass the gradient of `activations` unchanged to the pixels, if they are detached and image-shaped."""
        pixels = self._pixels
        shapes = (pixels.shape, pixels.flatten(1).shape)
        if activations.requires_grad or activations[self._rows].shape not in shapes:
            return activations
        connected = activations.clone()
        connected[self._rows] += (pixels - pixels.detach()).reshape(-1, *activations.shape[1:])
        return connected
