"""Evaluates the model under attack, and its faster surrogates, in batches of a few fixed shapes."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainyard.evaluation.attacks.gradient_masking import MaskingDiagnosis, diagnose_masking
from trainyard.evaluation.attacks.iterative_attack import (
    LossFunction,
    compute_input_gradient,
    is_zero_gradient,
    margin_loss,
)
from trainyard.evaluation.attacks.surrogate import Surrogate, SurrogateConfig
from trainyard.evaluation.attacks.threat_model import ThreatModel
from trainyard.models.architectures.adapters import get_max_image_area, use_torch_operators
from trainyard.runtime.cuda_graphs import CudaGraphPool
from trainyard.runtime.device import exact_fp32, resolve_compute_dtype
from trainyard.runtime.inference import ForwardFunction, OptimizedInferenceModel, iter_tensors
from trainyard.runtime.out_of_memory import AdaptiveBatchSize, is_out_of_memory

#: `fast` uses the device's fastest precision. `bypass` runs in fp32 and, regardless of the diagnosis, routes the
#: gradient around all preprocessing and rounding.
SurrogateMode = Literal["fast", "fp32", "bypass"]
BatchFunction = Callable[..., tuple[Tensor, ...]]

_DIAGNOSIS_IMAGE_COUNT = 16
_TF32_RELATIVE_ERROR = 2e-3  # relative to the largest absolute logit

# A CPU is fastest while the activations fit its cache, and a GPU when it is saturated.
_CPU_BATCH_PIXELS = 64 * 32 * 32
_GPU_BATCH_PIXELS = 4096 * 32 * 32
_CPU_MIN_BATCH_SIZE = 4  # below this size, loading the weights dominates the time of the deep layers
# The fraction of GPU memory for one batch's activations. Gradients and the graphs of other shapes need memory too.
_ACTIVATION_MEMORY_FRACTION = 1 / 8
_SATURATION_BYTES = 2**28  # a GPU moves this many bytes in about the time needed to launch a network's kernels
# Significant bits of a padded batch size. Padded rows are expensive on a CPU, and distinct shapes on a GPU.
_BATCH_SIZE_BITS = {"cpu": 3, "cuda": 2}


class ModelEvaluation(NamedTuple):
    """A surrogate's results, with one row per point."""

    loss: Tensor
    #: The margin of the target. It is NaN where the gradient is zero, and otherwise -inf in the inexact `fast` mode.
    margin: Tensor
    #: Ranks the points of one image for verification. It is -inf where the point is clearly classified correctly.
    candidate_priority: Tensor
    #: Has no columns if no gradient was requested.
    gradient: Tensor


class TargetModel:
    """The model under attack: the unmodified model verifies examples, and surrogates of it guide the attacks.

    The constructor diagnoses gradient masking on the first few `images`, and configures the surrogates to counter it.
    """

    def __init__(self, model: nn.Module, images: Tensor, precision: str = "auto") -> None:
        limits = estimate_batch_limits(model, images)
        self.saturation_batch_size = limits.saturation_batch_size
        sample_size = min(_DIAGNOSIS_IMAGE_COUNT, limits.max_diagnosis_batch_size)
        self.diagnosis, sample = _diagnose_within_memory(model, images[:sample_size])
        # On a GPU, `estimate_batch_limits` has run a forward pass on two images.
        self._forward_passes = self.diagnosis.forward_passes + (len(images[:2]) if images.is_cuda else 0)
        self._backward_passes = self.diagnosis.backward_passes

        config = self.diagnosis.surrogate_config
        surrogate = Surrogate(model, config)
        fast = self._optimize_model(surrogate, resolve_compute_dtype(images.device, precision), sample)
        self._surrogates: dict[SurrogateMode, ForwardFunction] = {
            "fast": fast,
            "fp32": fast if fast.dtype == torch.float32 else self._optimize_model(surrogate, torch.float32, sample),
            "bypass": Surrogate(model, replace(config, straight_through=True, bypass_preprocessing=True)),
        }
        self._reference_model = Surrogate(model, SurrogateConfig())
        graph_pool = CudaGraphPool(images.device, model, *self._surrogates.values())
        self._executor = PaddedBatchExecutor(limits.batch_size, graph_pool)

    @property
    def batch_size(self) -> int:
        return self._executor.batch_size

    @property
    def pass_counts(self) -> tuple[int, int]:
        """The number of images in forward passes and in backward passes, through the model or any copy of it."""
        return self._forward_passes, self._backward_passes

    def restore_pass_counts(self, pass_counts: tuple[int, int]) -> None:
        self._forward_passes, self._backward_passes = pass_counts

    def compute_reference_logits(self, points: Tensor) -> Tensor:
        """Return the logits of the unmodified model, computed in fp32 without TF32, on the host."""
        return self._compute_exact_logits("reference", self._reference_model, points)

    def compute_surrogate_logits(self, points: Tensor) -> Tensor:
        """Return the logits of the fp32 surrogate, computed without TF32, on the host."""
        return self._compute_exact_logits("surrogate", self._surrogates["fp32"], points)

    def evaluate_surrogate(
        self,
        points: Tensor,
        labels: Tensor,
        targets: Tensor,
        mode: SurrogateMode,
        loss_function: LossFunction,
        compute_gradient: bool,
    ) -> ModelEvaluation:
        """Evaluate `loss_function` at `points` on the surrogate for `mode`, without synchronizing."""
        options = (mode, loss_function, compute_gradient)
        outputs, row_count = self._executor(options, partial(self._evaluate_batch, *options), points, labels, targets)
        self._forward_passes += row_count * self.diagnosis.repeat_count
        if compute_gradient and self.diagnosis.has_surrogate_gradient:
            self._backward_passes += row_count * self.diagnosis.repeat_count
        return ModelEvaluation(*outputs)

    def compute_margin_slopes(
        self, points: Tensor, labels: Tensor, targets: Tensor, threat_model: ThreatModel
    ) -> Tensor:
        """Return d(margin)/d(epsilon) at `points` for each column of `targets` [N, T], on the host."""
        target_count = targets.shape[1]
        cache_key = ("slopes", threat_model.norm, target_count)
        function = partial(self._compute_batch_slopes, threat_model)
        (slopes,), row_count = self._executor(cache_key, function, points, labels, targets)
        self._forward_passes += row_count
        self._backward_passes += row_count * target_count
        return slopes.cpu()

    def recover_from_out_of_memory(self, error: RuntimeError) -> None:
        """Halve the batch size and free the CUDA graphs. Reraise `error` if it is not an out-of-memory error."""
        self._executor.halve_batch_size(error)
        self._executor.release_graphs()

    def close(self) -> None:
        """Free the CUDA graphs. A reference cycle would keep them and the model copies until garbage collection."""
        self._executor.release_graphs()

    def _evaluate_batch(
        self,
        mode: SurrogateMode,
        loss_function: LossFunction,
        compute_gradient: bool,
        points: Tensor,
        labels: Tensor,
        targets: Tensor,
    ) -> ModelEvaluation:
        points = points.detach().requires_grad_(compute_gradient)
        repeated_logits = []
        gradients = []
        with torch.set_grad_enabled(compute_gradient):
            for _ in range(self.diagnosis.repeat_count):
                logits = self._surrogates[mode](points)
                if compute_gradient:
                    gradients.append(compute_input_gradient(loss_function(logits, labels, targets), points))
                logits = logits.detach()  # frees the activations
                repeated_logits.append(logits)
        logits = torch.stack(repeated_logits).mean(0)
        loss = loss_function(logits, labels, targets)
        margin = torch.full_like(loss, -torch.inf) if mode == "fast" else margin_loss(logits, labels, targets)
        if compute_gradient:
            gradient = sum(gradients[1:], gradients[0])
            margin = margin.masked_fill(is_zero_gradient(gradient), torch.nan)
        else:
            gradient = points.new_empty(len(points), 0)
        return ModelEvaluation(loss, margin, _compute_candidate_priority(logits, labels), gradient)

    @torch.enable_grad()
    def _compute_batch_slopes(
        self, threat_model: ThreatModel, points: Tensor, labels: Tensor, targets: Tensor
    ) -> tuple[Tensor]:
        points = points.detach().requires_grad_()
        logits = self._surrogates["fast"](points)
        slopes = [
            threat_model.compute_dual_norm(compute_input_gradient(margin_loss(logits, labels, column), points))
            for column in targets.unbind(1)
        ]
        return (torch.stack(slopes, 1),)

    def _compute_exact_logits(self, cache_key: str, model: ForwardFunction, points: Tensor) -> Tensor:
        def compute_mean_logits(batch: Tensor) -> tuple[Tensor]:
            return (torch.stack([model(batch) for _ in range(self.diagnosis.repeat_count)]).mean(0),)

        with exact_fp32():
            (logits,), row_count = self._executor(cache_key, compute_mean_logits, points)
        self._forward_passes += row_count * self.diagnosis.repeat_count
        return logits.cpu()

    def _optimize_model(self, model: nn.Module, dtype: torch.dtype, sample: Tensor) -> OptimizedInferenceModel:
        with use_torch_operators():  # validates `dtype` on the implementation that will compute the gradients
            optimized_model = OptimizedInferenceModel(model, dtype, sample)
        self._forward_passes += optimized_model.validation_pass_count
        return optimized_model


def _diagnose_within_memory(model: nn.Module, sample: Tensor) -> tuple[MaskingDiagnosis, Tensor]:
    """Diagnose `model`, halving `sample` after each out-of-memory error. Also return the sample that was used."""
    batch_size = AdaptiveBatchSize(len(sample))
    while True:
        sample = sample[: batch_size.image_count].clone()
        try:
            with exact_fp32():
                return diagnose_masking(model, sample), sample
        except RuntimeError as error:
            batch_size.halve_on_out_of_memory(len(sample), error)


def _compute_candidate_priority(logits: Tensor, labels: Tensor) -> Tensor:
    top_logits, predicted = logits.max(1)
    if logits.is_cpu:  # a CPU verifies after every step, so any finite value will do for a misclassified point
        return top_logits.nan_to_num().masked_fill_(predicted == labels, -torch.inf)
    margins = margin_loss(logits, labels, labels)
    is_near_boundary = margins > -_TF32_RELATIVE_ERROR * logits.abs().amax(1)
    return margins.nan_to_num().where((predicted != labels) | is_near_boundary, -torch.inf)


class BatchLimits(NamedTuple):
    #: The number of images per batch, a power of two.
    batch_size: int
    #: The largest batch that takes about as long as a single image. It is 0 on a CPU.
    saturation_batch_size: int
    #: The largest batch for the unmodified model, which uses more memory than an optimized copy.
    max_diagnosis_batch_size: int


def estimate_batch_limits(model: nn.Module, images: Tensor) -> BatchLimits:
    """Choose batch sizes from the image area and, on a GPU, from the measured activation memory of `model`."""
    image_area = max(get_max_image_area(model, images), 16 * 16)
    if images.is_cpu:
        max_batch_size = _floor_to_power_of_two(4 * _CPU_BATCH_PIXELS // image_area)
        batch_size = max(max_batch_size // 4, min(max_batch_size, _CPU_MIN_BATCH_SIZE))
        return BatchLimits(batch_size, saturation_batch_size=0, max_diagnosis_batch_size=max_batch_size)
    sample = images[:2].clone()
    with _ActivationMemoryCounter(sample) as counter:
        model(sample)
    bytes_per_image = counter.total_bytes // len(sample)
    budget_bytes = int(_ACTIVATION_MEMORY_FRACTION * torch.cuda.get_device_properties(images.device).total_memory)
    batch_size = _floor_to_power_of_two(min(_GPU_BATCH_PIXELS // image_area, budget_bytes // bytes_per_image))
    saturation_batch_size = min(max(_SATURATION_BYTES // bytes_per_image, 1), batch_size)
    return BatchLimits(batch_size, saturation_batch_size, max_diagnosis_batch_size=4 * batch_size)


def _floor_to_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


class _ActivationMemoryCounter(TorchFunctionMode):
    """Sums the sizes of all tensors derived from `pixels`, which approximates the memory of a backward pass."""

    def __init__(self, pixels: Tensor) -> None:
        super().__init__()
        self._activations = {pixels}
        self.total_bytes = pixels.nbytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._activations.intersection(iter_tensors([args, list((kwargs or {}).values())])):
            for tensor in set(iter_tensors(result)) - self._activations:
                self._activations.add(tensor)
                self.total_bytes += tensor.numel() * tensor.element_size()
        return result


class PaddedBatchExecutor:
    """Applies a function to full batches and to one final batch that is padded to one of a few sizes.

    Padding limits the number of distinct shapes, each of which costs a CUDA graph, or kernel setup on a CPU.
    """

    def __init__(self, batch_size: int, graph_pool: CudaGraphPool) -> None:
        self._batch_size = AdaptiveBatchSize(batch_size)
        self._graph_pool = graph_pool
        self._functions: dict[tuple[Hashable, int], _StaticShapeFunction] = {}

    @property
    def batch_size(self) -> int:
        return self._batch_size.image_count

    def __call__(self, cache_key: Hashable, function: BatchFunction, *inputs: Tensor) -> tuple[list[Tensor], int]:
        """Return the outputs of `function`, and the number of processed rows including padding.

        `cache_key` identifies `function`: a later call with an equal key may reuse the function of the first call.
        """
        row_count = len(inputs[0])
        results: list[Tensor] = []

        def run_batch(rows: slice) -> int:
            batch = [tensor[rows] for tensor in inputs]
            padded_size = _round_up_to_significant_bits(len(batch[0]), _BATCH_SIZE_BITS[batch[0].device.type])
            key = (cache_key, padded_size)
            try:
                if key not in self._functions:
                    self._functions[key] = _StaticShapeFunction(function, batch, padded_size, self._graph_pool)
                outputs = self._functions[key](batch)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    self.release_graphs()
                raise
            if not results:
                results[:] = [output.new_empty(row_count, *output.shape[1:]) for output in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[rows] = output[: len(batch[0])]
            return padded_size

        return results, sum(self._batch_size.map_batches(run_batch, row_count))

    def halve_batch_size(self, error: RuntimeError) -> None:
        """Halve the batch size if `error` is an out-of-memory error, and otherwise reraise `error`."""
        self._batch_size.halve_on_out_of_memory(self.batch_size, error)

    def release_graphs(self) -> None:
        """Free all CUDA graphs. They share a memory pool, which is released only with the last graph."""
        self._functions.clear()


class _StaticShapeFunction:
    """Runs `function` on input buffers with fixed addresses, as a CUDA graph requires."""

    def __init__(
        self, function: BatchFunction, example_inputs: list[Tensor], batch_size: int, graph_pool: CudaGraphPool
    ) -> None:
        input_buffers = [tensor[:1].repeat_interleave(batch_size, 0) for tensor in example_inputs]
        outputs: list[Tensor] = []

        # A bound method would create a reference cycle, and keep the graph's memory until garbage collection.
        def run_function() -> None:
            outputs[:] = function(*input_buffers)

        self._input_buffers = input_buffers
        self._outputs = outputs
        self._run_function = graph_pool.wrap(run_function)

    @torch.no_grad()
    def __call__(self, batch: list[Tensor]) -> list[Tensor]:
        for buffer, tensor in zip(self._input_buffers, batch, strict=True):
            buffer[: len(tensor)] = tensor
        self._run_function()
        return self._outputs


def _round_up_to_significant_bits(value: int, bit_count: int) -> int:
    """Round `value` up. With `bit_count=2`, the possible results are 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    granularity = 1 << max(value.bit_length() - bit_count, 0)
    return -(-value // granularity) * granularity
