"""Runs the parts of a training step eagerly, through `torch.compile`, or as CUDA graphs.

Compilation and cuDNN autotuning depend only on the plan, never on a measured time, so all workers decide alike.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainyard.errors import InputError, TrainyardError
from trainyard.runtime.cuda_graphs import CudaGraphPool, GraphCallable
from trainyard.runtime.device import autocast
from trainyard.runtime.out_of_memory import is_out_of_memory
from trainyard.training.activation_memory import ActivationOffloader
from trainyard.training.plan import TrainingPlan

log = logging.getLogger(__name__)

#: Break-even workloads, in passes of a 32x32 image per shard. Compilation takes about a minute, autotuning seconds.
_MIN_PASSES_TO_COMPILE = 10_000_000
_MIN_PASSES_TO_AUTOTUNE = 1_000_000


class StepExecutor:
    """Controls how a step is launched, but not what the step computes. Call `reset` before the first use.

    `custom_loss` is checked, like `model`, for host-side state that a CUDA graph would not update.
    """

    dtype: torch.dtype
    _active_forward: Callable[[Tensor], Tensor]

    def __init__(
        self,
        plan: TrainingPlan,
        model: nn.Module,
        device: torch.device,
        memory_format: torch.memory_format,
        custom_loss: Callable[..., Tensor] | None,
    ) -> None:
        self._plan = plan
        self._model = model
        self._device = device
        self._memory_format = memory_format
        self._custom_loss = custom_loss
        self._eager_forward = ActivationOffloader(model, device) if plan.recipe.activations == "offload" else model

    def reset(self, dtype: torch.dtype) -> None:
        """Set the autocast dtype, and discard the compiled model and all CUDA graphs."""
        self.dtype = dtype
        self._active_forward = self._eager_forward
        self._graph_pool = CudaGraphPool(self._device, self._model, self._custom_loss)
        self._graphs: dict[Hashable, GraphCallable] = {}

    def compute_logits(self, pixels: Tensor) -> Tensor:
        """Run the eager or compiled model under autocast, and return fp32 logits."""
        with autocast(self._device, self.dtype):
            return self._active_forward(pixels.contiguous(memory_format=self._memory_format)).float()

    def run(self, key: Hashable, function: GraphCallable, generators: Sequence[torch.Generator] = ()) -> None:
        """Execute `function` once, as a CUDA graph where possible.

        The first `function` passed with a `key` is cached and serves all later calls, so `key` must cover everything
        that changes the kernels. `generators` are the non-default CUDA generators that `function` samples from.
        """
        if self._plan.recipe.activations != "keep":
            function()  # a graph would retain the memory that offloading and recomputation are meant to free
            return
        if key not in self._graphs:
            self._graphs[key] = self._graph_pool.wrap(function, generators)
        self._graphs[key]()

    def discard_graph(self, key: Hashable) -> None:
        """Release the function and graph cached for `key`, if any."""
        self._graphs.pop(key, None)

    def optimize_model(self, dry_run: Callable[[], None]) -> None:
        """Enable cuDNN autotuning and compile the model, each if the plan calls for it.

        `dry_run` must run a forward and backward pass, which triggers compilation. If compilation fails, the model
        runs eagerly, or `InputError` is raised for `compile=always`.
        """
        if self._device.type == "cuda":
            torch.backends.cudnn.benchmark = _should_optimize(self._plan, self._device, _MIN_PASSES_TO_AUTOTUNE)
        if not should_compile(self._plan, self._device):
            return
        log.info("compiling the network")
        self._active_forward = torch.compile(self._model, dynamic=False)
        try:
            dry_run()
        except Exception as error:  # the compiler's errors have no common base class
            if isinstance(error, TrainyardError) or is_out_of_memory(error):
                raise
            self._active_forward = self._eager_forward
            dry_run()  # raises again if the error comes from the network and not from the compiler
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if self._plan.recipe.compile == "always":
                raise InputError(f"the network cannot be compiled ({cause}); set compile=never") from None
            log.info("compilation failed, so the network runs eagerly: %s", cause)

    @contextmanager
    def disable_compilation(self) -> Iterator[None]:
        """Make `compute_logits` use the eager model within the context."""
        previous_forward, self._active_forward = self._active_forward, self._eager_forward
        try:
            yield
        finally:
            self._active_forward = previous_forward


def should_compile(plan: TrainingPlan, device: torch.device) -> bool:
    """Return whether the model is to be compiled. Activation offloading and recomputation rule compilation out."""
    return plan.recipe.activations == "keep" and _should_optimize(plan, device, _MIN_PASSES_TO_COMPILE)


def _should_optimize(plan: TrainingPlan, device: torch.device, min_passes: int) -> bool:
    if plan.recipe.compile != "auto":
        return plan.recipe.compile == "always"
    return device.type == "cuda" and _estimate_passes_per_shard(plan) >= min_passes


def _estimate_passes_per_shard(plan: TrainingPlan) -> float:
    recipe = plan.recipe
    passes_per_image = 1
    if recipe.adversary:
        passes_per_image += 1 if recipe.adversary.method == "nfgsm" else recipe.adversary.steps
    relative_area = math.prod(plan.model_spec.input_shape[1:]) / 32**2
    return plan.step_count * recipe.batch_size / plan.shard_count * passes_per_image * relative_area
