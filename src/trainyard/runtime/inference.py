"""Builds an optimized copy of a model for computing logits and input gradients."""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from trainyard.runtime.device import autocast, exact_fp32
from trainyard.runtime.winograd.convolution import WinogradMode, has_wide_layers

log = logging.getLogger(__name__)

ForwardFunction = Callable[[Tensor], Tensor]
_ConvBatchNormPair = tuple[nn.Conv2d, nn.BatchNorm2d]

_VALIDATION_IMAGE_COUNT = 4
#: In order of preference.
_MEMORY_FORMATS = (torch.channels_last, torch.contiguous_format)
#: The maximum error of a logit, as a fraction of the largest range of one image's logits.
_RELATIVE_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.05}
#: The functions that expose a tensor's values to Python, and so allow data-dependent control flow.
_VALUE_ACCESSORS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose"}


class OptimizedInferenceModel:
    """The fastest variant of an eval-mode model that reproduces its logits. Maps fp32 NCHW pixels to fp32 logits.

    Only running a model on real images shows whether it supports copying, channels-last inputs and low precision. If
    no variant passes that validation, the original model is used.

    Args:
        model: The model, which is not modified.
        dtype: The preferred compute dtype. fp32 is the fallback.
        sample: Real fp32 images of shape [N, C, H, W]. The first few validate each variant.

    Attributes:
        dtype: The compute dtype of the selected variant.
        validation_pass_count: The number of per-image forward passes that validation used.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, sample: Tensor) -> None:
        self.validation_pass_count = 0
        self._model = model
        # Weights that are created in inference mode cannot be used in a backward pass.
        with torch.inference_mode(False), torch.no_grad(), exact_fp32():
            self._variant = self._select_variant(dtype, sample[:_VALIDATION_IMAGE_COUNT].detach())
        self.dtype = self._variant.dtype if self._variant else torch.float32

    def __call__(self, pixels: Tensor) -> Tensor:
        return (self._variant or self._model)(pixels).float()

    def sync_weights(self) -> None:
        """Load the original model's current weights, which is much cheaper than building a new copy."""
        if self._variant:
            self._variant.sync_weights()

    def _select_variant(self, preferred_dtype: torch.dtype, pixels: Tensor) -> "_ModelVariant | None":
        with _DataflowTracer() as tracer:
            expected_logits = self._run_validation_pass(self._model, pixels)
        foldable_pairs = list(tracer.find_foldable_pairs(self._model))
        logit_range = (expected_logits.amax(1) - expected_logits.amin(1)).max()
        for dtype, memory_format in product(dict.fromkeys([preferred_dtype, torch.float32]), _MEMORY_FORMATS):
            try:
                variant = _ModelVariant(self._model, foldable_pairs, dtype, memory_format)
                max_error = (self._run_validation_pass(variant, pixels) - expected_logits).abs().max()
                if max_error <= _RELATIVE_TOLERANCES[dtype] * logit_range:
                    return variant
            except Exception as error:  # the original model works, but a variant of user code may raise anything
                log.debug("the model fails with dtype=%s and memory_format=%s: %s", dtype, memory_format, error)
        return None

    def _run_validation_pass(self, model: ForwardFunction, pixels: Tensor) -> Tensor:
        self.validation_pass_count += len(pixels)
        return model(pixels.clone()).float()


class _ModelVariant:
    """A frozen copy of a model in one dtype and memory format, with batch norms folded into convolutions.

    Autocast converts nothing before the first convolution, so the model's preprocessing still receives fp32 pixels.
    """

    def __init__(
        self,
        model: nn.Module,
        foldable_pairs: list[_ConvBatchNormPair],
        dtype: torch.dtype,
        memory_format: torch.memory_format,
    ) -> None:
        self.dtype = dtype
        self._memory_format = memory_format
        self._convolution_mode = WinogradMode if dtype == torch.float32 and has_wide_layers(model) else nullcontext
        self._copy, copied_pairs = copy.deepcopy((model, foldable_pairs), _create_weight_memo(model, dtype))
        original_tensors = [*model.parameters(), *model.buffers()]
        copied_tensors = [*self._copy.parameters(), *self._copy.buffers()]
        self._tensor_pairs = list(zip(original_tensors, copied_tensors, strict=True))
        self._folded_convolutions = [
            (original_pair, convolution)
            for original_pair, (convolution, _) in zip(foldable_pairs, copied_pairs, strict=True)
        ]
        for convolution, batch_norm in copied_pairs:
            convolution.bias = nn.Parameter(convolution.weight.new_empty(convolution.out_channels))
            batch_norm.forward = nn.Identity().forward  # type: ignore[method-assign]
        layers = _list_castable_layers(self._copy)
        if layers and isinstance(head := layers[-1], nn.Linear):
            # Logits that are rounded to bf16 often tie, and the cost of the last layer is negligible.
            head.forward = partial(_run_linear_in_fp32, head)  # type: ignore[method-assign]
            layers.pop()
        for layer in layers:
            layer.to(dtype=dtype, memory_format=memory_format)  # type: ignore[call-overload]
        self._copy.requires_grad_(False)
        self.sync_weights()

    def __call__(self, pixels: Tensor) -> Tensor:
        with autocast(pixels.device, self.dtype), self._convolution_mode():
            return self._copy(pixels.contiguous(memory_format=self._memory_format))

    @torch.no_grad()
    def sync_weights(self) -> None:
        for original_tensor, copied_tensor in self._tensor_pairs:
            copied_tensor.copy_(original_tensor)
        for original_pair, convolution in self._folded_convolutions:
            weight, bias = _fold_batch_norm(*original_pair)
            convolution.weight.copy_(weight)
            convolution.get_parameter("bias").copy_(bias)


def _list_castable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers whose weights are stored in the compute dtype. Subclasses are excluded."""
    return [layer for layer in model.modules() if type(layer) in (nn.Conv2d, nn.Linear)]


def _create_weight_memo(model: nn.Module, dtype: torch.dtype) -> dict[int, Any]:
    """Return a `deepcopy` memo that substitutes uninitialized `dtype` weights, so that no fp32 copies are allocated.

    The last layer is excluded, because it may stay in fp32.
    """
    weights = [layer.weight for layer in _list_castable_layers(model)[:-1]]
    return {
        id(weight): nn.Parameter(torch.empty_like(weight, dtype=dtype))
        for weight in weights
        if type(weight) is nn.Parameter
    }


def _run_linear_in_fp32(layer: nn.Linear, features: Tensor) -> Tensor:
    with autocast(features.device, torch.float32):
        return nn.Linear.forward(layer, features.float())


def _fold_batch_norm(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a single convolution that is equivalent to `convolution` followed by `norm`."""
    assert norm.running_mean is not None and norm.running_var is not None
    return fuse_conv_bn_weights(
        convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )


class _DataflowTracer(TorchFunctionMode):
    """Records how tensors are used in one real forward pass.

    Symbolic tracing is not used, because it fails on many models and passes proxies to their hooks and counters.
    """

    def __init__(self) -> None:
        super().__init__()
        self._use_counts: Counter[Tensor] = Counter()
        self._convolution_weights: dict[Tensor, Tensor] = {}  # by the convolution's output
        self._batch_norm_inputs: dict[Tensor | None, Tensor] = {}  # by the batch norm's running mean
        self._has_dynamic_control_flow = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._has_dynamic_control_flow |= getattr(func, "__name__", "") in _VALUE_ACCESSORS
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):  # a metadata query is not a use
            self._use_counts.update(iter_tensors([args, list((kwargs or {}).values())]))
        if func is torch.conv2d and len(args) > 1:
            self._convolution_weights[result] = args[1]
        elif func is nn.functional.batch_norm:
            self._batch_norm_inputs[args[1]] = args[0]
        return result

    def find_foldable_pairs(self, model: nn.Module) -> Iterator[_ConvBatchNormPair]:
        """Yield each convolution whose output goes only to a batch norm, with that batch norm.

        Both layers must run exactly once and have no forward hooks. Nothing is yielded if the dataflow may depend on
        the input.
        """
        if self._has_dynamic_control_flow:
            return
        layers = [layer for layer in model.modules() if not (layer._forward_hooks or layer._forward_pre_hooks)]
        convolutions = {layer.weight: layer for layer in layers if type(layer) is nn.Conv2d}
        for layer in layers:
            if type(layer) is not nn.BatchNorm2d or layer.training or layer.running_mean is None:
                continue
            activation = self._batch_norm_inputs.get(layer.running_mean)
            if activation is None or (weight := self._convolution_weights.get(activation)) is None:
                continue
            use_counts = {self._use_counts[tensor] for tensor in (weight, activation, layer.running_mean)}
            if weight in convolutions and use_counts == {1}:
                yield convolutions[weight], layer


def iter_tensors(value: object) -> Iterator[Tensor]:
    """Yield every tensor in `value`, recursing into lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)
