"""One training step, from sampling a batch to updating the weights."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from trainyard.runtime.device import resolve_compute_dtype
from trainyard.runtime.device_transfer import transfer_module
from trainyard.runtime.winograd.convolution import enable_winograd
from trainyard.training.activation_memory import enable_activation_checkpointing
from trainyard.training.data_loading.augmentations import register_input_jitter
from trainyard.training.data_loading.loaders import DeviceDataLoader, ShardSampler
from trainyard.training.flat_tensors import create_views
from trainyard.training.gradients import GradientCollector, GradientReducer, ShardResult
from trainyard.training.optimization.flat_optimizer import FlatOptimizer
from trainyard.training.optimization.objective import Loss, Objective
from trainyard.training.optimization.parameter_groups import freeze_parameters, group_parameters
from trainyard.training.plan import TrainingPlan
from trainyard.training.state import TrainingState
from trainyard.training.step_executor import StepExecutor
from trainyard.training.worker_group import WorkerGroup

#: Takes a loss and a flat buffer, and stores the gradient of the loss in the buffer.
_BackwardFunction = Callable[[Tensor, Tensor], None]


class Trainer:
    """Holds a model with its training state, and runs training steps. Start reading at `train_step`.

    A step first copies its inputs into fixed buffers. The rest of the step uses only tensors whose addresses never
    change, so `StepExecutor` can replay it as a CUDA graph.
    """

    def __init__(self, plan: TrainingPlan, model: nn.Module, data_loader: DeviceDataLoader, loss: Loss) -> None:
        self.plan = plan
        self.data_loader = data_loader
        self.device = data_loader.device
        self.step = 0
        recipe = plan.recipe

        example_pixels = torch.rand(2, *plan.data.image_shape, generator=torch.Generator().manual_seed(0))
        memory_format = _select_memory_format(model, example_pixels)
        self.model = transfer_module(model.to(memory_format=memory_format), self.device).train()
        freeze_parameters(self.model, recipe)
        register_input_jitter(self.model.get_submodule("network"), recipe.augment)
        self.parameter_groups = group_parameters(self.model, recipe.optimizer)
        self.state = TrainingState(self.model, self.parameter_groups, has_average=recipe.weight_average > 0)
        enable_winograd(self.model)
        if recipe.activations == "recompute":
            example_pixels = example_pixels.to(self.device).contiguous(memory_format=memory_format)
            enable_activation_checkpointing(self.model, example_pixels)

        self._executor = StepExecutor(plan, self.model, self.device, memory_format, loss.custom_function)
        self._sampler = ShardSampler(plan, data_loader)
        self._objective = Objective(recipe, loss, self.device)
        self._collector = GradientCollector(self.state.parameters)
        self._optimizer = FlatOptimizer(self.state, self.parameter_groups, plan)
        self._batch_result = self._optimizer.batch_result
        self._reducer: GradientReducer | None = None
        self._set_dtype(resolve_compute_dtype(self.device, recipe.precision))

    def train_step(self, group: WorkerGroup) -> None:
        """Update the state from all shards of the next batch. If `group` fails, the state remains unchanged."""
        shards = group.get_assigned_shards(self.plan.shard_count)
        self._load_inputs(self.step, shards)
        if group.world_size == 1:
            self._accumulate_and_update(shards)
        else:
            self._all_reduce_gradients(group, shards)
            self._update_weights()
        self.step += 1

    def train_local_step(self, step: int, shard: int) -> None:
        """Update the state from a single shard of batch `step`, without communication or advancing `self.step`."""
        shards = range(shard, shard + 1)
        self._load_inputs(step, shards)
        self._accumulate_and_update(shards)

    def compute_shard_gradient(self, step: int, shard: int) -> Tensor:
        """Return the `ShardResult.row` of one shard, which the next call overwrites. The state remains unchanged."""
        shards = range(shard, shard + 1)
        self._load_inputs(step, shards)
        self._executor.run(
            ("shard_gradient", self._sampler.get_shard_sizes(shards), shard == 0),
            partial(self._run_forward_backward, 0, self._batch_result, is_first_shard=shard == 0),
            self._sampler.generators[:1],
        )
        return self._batch_result.row

    def compute_mean_gradients(self) -> list[Tensor]:
        """Return the gradient of each of `state.parameters` on the next step's first shard.

        The pass is neither compiled nor captured, so module hooks run. The state remains unchanged.
        """
        with self._executor.disable_compilation():
            self._dry_run_first_shard()
        return create_views(self._batch_result.gradient / self._batch_result.image_count, self.state.parameters)

    def configure_execution(self, dtype: torch.dtype) -> None:
        """Compute in `dtype` from now on, and enable cuDNN autotuning and compilation if the plan calls for them."""
        self._set_dtype(dtype)
        self._executor.optimize_model(dry_run=self._dry_run_first_shard)

    @property
    def dtype(self) -> torch.dtype:
        """The autocast dtype of the forward pass."""
        return self._executor.dtype

    @property
    def scratch_buffer(self) -> Tensor:
        """A flat buffer as long as `state.weights`, which callers may overwrite between steps."""
        return self._batch_result.gradient

    def _load_inputs(self, step: int, shards: range) -> None:
        """Copy the learning rates of `step`, and the sample rows and seeds of `shards`, into their fixed buffers."""
        self._optimizer.set_step(step)
        if shards:
            self._sampler.load_shards(step, shards)

    def _run_forward_backward(
        self, local_index: int, result: ShardResult, *, is_first_shard: bool, backward: _BackwardFunction | None = None
    ) -> None:
        """Fill `result` from the loaded shard at `local_index`. The state remains unchanged."""
        with (
            self._sampler.activate_shard(local_index) as sample_rows,
            self.state.capture_buffer_updates(result.statistics_delta, result.non_averaged_buffers),
        ):
            pixels, labels = self.data_loader.load_batch(sample_rows)
            loss, correct_count = self._objective(
                self._executor.compute_logits, pixels, labels, self._optimizer.progress
            )
            (backward or self._collector.write_gradients)(loss, result.gradient)
        result.finalize_sums(loss.detach(), correct_count, len(labels), is_first_shard=is_first_shard)

    def _accumulate_and_update(self, shards: range) -> None:
        """Sum the results of the loaded `shards` and update the weights, in a single CUDA graph if possible."""
        total = self._batch_result
        is_update_captured = self._optimizer.is_capturable

        def run_step() -> None:
            self._run_forward_backward(0, total, is_first_shard=True)
            for index in range(1, len(shards)):
                previous_sums = total.non_gradient_values.clone()
                self._run_forward_backward(
                    index, total, is_first_shard=False, backward=self._collector.accumulate_gradients
                )
                total.non_gradient_values += previous_sums
            if is_update_captured:
                self._optimizer.apply_update()

        # A CUDA graph is valid only for the shard sizes with which it was captured.
        key = ("local_step", self._sampler.get_shard_sizes(shards))
        self._executor.run(key, run_step, self._sampler.generators[: len(shards)])
        if not is_update_captured:
            self._optimizer.apply_update()

    def _all_reduce_gradients(self, group: WorkerGroup, shards: range) -> None:
        """Compute the results of this worker's `shards`, and sum those of all workers into the batch result."""
        key = "distributed_passes"
        if self._reducer is None or self._reducer.local_shards != shards:
            self._reducer = GradientReducer(
                self.state, self._batch_result, self._collector.buckets, shards, self.plan.shard_count
            )
            self._executor.discard_graph(key)
        reducer = self._reducer

        def run_passes() -> None:
            # A bucket is complete, and can be sent, only during the backward pass of the last local shard.
            write_and_send = partial(self._collector.write_gradients, on_bucket_ready=reducer.mark_bucket_ready)
            for index, (shard, result) in enumerate(zip(shards, reducer.local_results, strict=True)):
                backward = write_and_send if shard == shards[-1] else None
                self._run_forward_backward(index, result, is_first_shard=shard == 0, backward=backward)

        reducer.start_step(group)
        if shards:
            self._executor.run(key, run_passes, self._sampler.generators[: len(shards)])
        reducer.finish_step()

    def _update_weights(self) -> None:
        if self._optimizer.is_capturable:
            self._executor.run("update", self._optimizer.apply_update)
        else:
            self._optimizer.apply_update()

    def _dry_run_first_shard(self) -> None:
        """Fill the batch result from the next step's first shard, without a CUDA graph or an update."""
        self._load_inputs(self.step, range(1))
        self._run_forward_backward(0, self._batch_result, is_first_shard=True)

    def _set_dtype(self, dtype: torch.dtype) -> None:
        self._optimizer.matmul_dtype = dtype
        self._executor.reset(dtype)
        self._reducer = None


def _select_memory_format(model: nn.Module, pixels: Tensor) -> torch.memory_format:
    """Return channels-last, which is faster on all devices, unless `model` calls `view` on a feature map."""
    try:
        model.to(memory_format=torch.channels_last)
        with torch.no_grad():
            shared_parameters = {id(parameter): parameter for parameter in model.parameters()}
            model_copy = copy.deepcopy(model, memo=shared_parameters)
            model_copy.eval()(pixels.contiguous(memory_format=torch.channels_last))
    except RuntimeError:
        return torch.contiguous_format
    return torch.channels_last
