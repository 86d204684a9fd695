"""Stores all mutable training state in one flat tensor.

A step can then be rolled back, copied for a checkpoint or sent to another worker in one operation, and an update
launches a few kernels regardless of the number of layers.

A model has two kinds of buffers. *Statistics* are fp32 buffers, which are averaged over the shards. *Non-averaged*
buffers, such as counters, have no meaningful mean, and are copied bit for bit from the first shard's pass.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.checkpoints.serialization import TRAINER_PREFIX
from trainyard.models.state_dict import get_state_tensors
from trainyard.runtime.device_transfer import transfer_tensors
from trainyard.training.flat_tensors import (
    TensorBindings,
    count_padded_bytes,
    count_padded_elements,
    create_typed_views,
    create_views,
)
from trainyard.training.optimization.optimizer_adapter import OptimizerAdapter
from trainyard.training.optimization.parameter_groups import ParameterGroup, create_optimizer_adapters
from trainyard.training.plan import CURVE_POINT_COUNT

CURVE_TENSOR_NAME = f"{TRAINER_PREFIX}curve"
DROPS_TENSOR_NAME = f"{TRAINER_PREFIX}drops"

_NON_PERSISTENT_PREFIX = f"{TRAINER_PREFIX}buffers/"
_OPTIMIZER_PREFIX_FORMAT = TRAINER_PREFIX + "optimizer{}/"
_LOAD_CHUNK_BYTES = 2**26  # read from a checkpoint and transferred to the device at a time
_MAX_STATISTIC = 1e20  # larger values represent infinity, as in an attention mask, and their sums would overflow
_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class StateLayout:
    """The sizes of a `FlatState`. The first three count fp32 elements, including alignment padding."""

    weight_count: int
    statistic_count: int
    non_averaged_count: int
    moments_per_weight: int
    has_average: bool

    @property
    def field_lengths(self) -> list[int]:
        """The lengths of `model_values`, `average`, `moments`, `update_count`, `drop_counts` and `curve`."""
        averageable_count = self.weight_count + self.statistic_count
        return [
            averageable_count + self.non_averaged_count,
            averageable_count if self.has_average else 0,
            self.moments_per_weight * self.weight_count,
            1,
            3,
            3 * CURVE_POINT_COUNT,
        ]


class FlatState:
    """Named views of the flat fp32 tensor `values`.

    Attributes:
        model_values: `weights`, `statistics` and `non_averaged_buffers`. The last holds 16 raw bits per element.
        averageable_values: `weights` and `statistics`.
        average: The moving average of `averageable_values`, or empty.
        moments: The optimizer's moments, with shape (moments_per_weight, weight_count).
        update_count: The number of applied updates.
        drop_counts: Counts of steps dropped as non-finite: the total, the current streak and the longest streak.
        curve: The loss sum, correct count and image count of each point of the training curve.
        optimizer_adapters: Optimizer classes by parameter group index. They store their state outside `values`.
    """

    def __init__(self, layout: StateLayout, values: Tensor) -> None:
        self.layout = layout
        self.values = values
        self.model_values, self.average, moments, self.update_count, self.drop_counts, curve = values.split(
            layout.field_lengths
        )
        self.weights, self.statistics, self.non_averaged_buffers = self.model_values.split(
            [layout.weight_count, layout.statistic_count, layout.non_averaged_count]
        )
        self.averageable_values = self.model_values[: layout.weight_count + layout.statistic_count]
        self.moments = moments.view(layout.moments_per_weight, layout.weight_count)
        self.curve = curve.view(CURVE_POINT_COUNT, 3)
        self.optimizer_adapters: dict[int, OptimizerAdapter] = {}

    def copy_partition(self, span: slice) -> "FlatState":
        """Return a CPU copy of `model_values[span]`, with the matching average and moments and all counters."""
        weight_count = len(self.weights[span])
        averageable_count = len(self.averageable_values[span])
        layout = replace(
            self.layout,
            weight_count=weight_count,
            statistic_count=averageable_count - weight_count,
            non_averaged_count=len(self.model_values[span]) - averageable_count,
        )
        return FlatState(layout, torch.cat(self._get_partition_views(span)).cpu())

    def load_partition(self, span: slice, values: Tensor) -> None:
        """Overwrite the partition `span` with `values`, which has the layout of `copy_partition(span).values`."""
        views = self._get_partition_views(span)
        for view, source in zip(views, values.split([len(view) for view in views]), strict=True):
            view.copy_(source)

    def _get_partition_views(self, span: slice) -> list[Tensor]:
        return [
            self.model_values[span],
            self.average[span],
            *self.moments[:, span],
            self.update_count,
            self.drop_counts,
            self.curve.view(-1),
        ]


class TrainingState(FlatState):
    """The flat state of a whole `model`, whose parameters and buffers become views of that state."""

    def __init__(self, model: nn.Module, groups: list[ParameterGroup], *, has_average: bool) -> None:
        trainable = {name: parameter for group in groups for name, parameter in group.parameters.items()}
        self.parameters = list(trainable.values())
        persistent = {
            name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)
        }
        constants = _remove_batch_counters(model)
        constants += [parameter for parameter in model.parameters() if not parameter.requires_grad]
        statistics: list[Tensor] = []
        non_averaged: list[Tensor] = []
        for buffer in model.buffers():
            (statistics if _is_statistic(buffer) else non_averaged).append(buffer)
        layout = StateLayout(
            weight_count=count_padded_elements(self.parameters),
            statistic_count=count_padded_elements(statistics),
            non_averaged_count=count_padded_bytes(non_averaged) // 2,
            moments_per_weight=max(group.moments_per_weight for group in groups),
            has_average=has_average,
        )
        device = self.parameters[0].device
        super().__init__(layout, torch.zeros(sum(layout.field_lengths), device=device))

        # Non-averaged buffers and constants can have any dtype, so the model accesses them in a separate byte buffer.
        averageable = [*self.parameters, *statistics]
        typed = [*non_averaged, *constants]
        self._byte_buffer = torch.zeros(count_padded_bytes(typed), dtype=torch.uint8, device=device)
        views = [*create_views(self.averageable_values, averageable), *create_typed_views(self._byte_buffer, typed)]
        for tensor, view in zip([*averageable, *typed], views, strict=True):
            tensor.data = view.copy_(tensor.data)
        #: The model's working copy of `non_averaged_buffers`, which is the source of truth between passes.
        self._non_averaged_bits = self._byte_buffer.view(torch.int16)[: layout.non_averaged_count]
        self.non_averaged_buffers.copy_(self._non_averaged_bits)
        if has_average:
            self.average.copy_(self.averageable_values)
        self.optimizer_adapters = create_optimizer_adapters(groups)
        self._model = model
        self._bindings = TensorBindings(model, persistent)
        self._tensors_by_name = self._build_tensor_index(persistent, trainable)

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """Views of the state by checkpoint name. With weight averaging, the model's names refer to the average."""
        self._refresh_non_averaged_buffers()
        return self._tensors_by_name

    @property
    def nbytes(self) -> int:
        """The approximate size of a checkpoint, assuming that an optimizer class stores two values per weight."""
        adapter_bytes = 2 * self.weights.nbytes if self.optimizer_adapters else 0
        return self.values.nbytes + self._byte_buffer.nbytes + adapter_bytes

    @contextmanager
    def capture_buffer_updates(self, statistics_delta: Tensor, non_averaged_buffers: Tensor) -> Iterator[None]:
        """Write the buffer updates of one pass to the two arguments, and leave the state unchanged."""
        self._refresh_non_averaged_buffers()
        previous_statistics = self.statistics.clone()
        try:
            yield
        finally:
            self._bindings.rebind_tensors()
            torch.sub(self.statistics, previous_statistics, out=statistics_delta)
            self.statistics.copy_(previous_statistics)
        if len(non_averaged_buffers):
            non_averaged_buffers.copy_(self._non_averaged_bits)

    def validate_tensor_names(self) -> None:
        """Raise `InputError` if the model's state dict has gained a tensor since this state was created."""
        if new_names := [name for name in get_state_tensors(self._model) if name not in self._tensors_by_name]:
            raise InputError(
                f"{new_names[0]} is created only during training, so checkpoints would not match the network: "
                "initialize it in the constructor, or register it with persistent=False if it is only a cache"
            )

    def get_checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return all tensors of a checkpoint. Most are views, which the next step modifies."""
        return self.named_tensors | self._export_adapter_tensors()

    def copy_to_host_async(self) -> Callable[[], dict[str, Tensor]]:
        """Start copying the checkpoint tensors to the host, and return a function that waits for and returns them."""
        device_tensors = self.named_tensors
        host_buffers = {
            _get_storage_address(flat): flat.to("cpu", non_blocking=True, copy=True)
            for flat in (self.values, self._byte_buffer)
        }
        copy_done = torch.get_device_module(self.values.device).Event()
        copy_done.record()
        adapter_tensors = self._export_adapter_tensors()

        def get_host_view(tensor: Tensor) -> Tensor:
            host_buffer = host_buffers.get(_get_storage_address(tensor))
            if host_buffer is None:  # a tensor computed by a custom state_dict()
                return tensor.cpu()
            return host_buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        def wait_for_tensors() -> dict[str, Tensor]:
            copy_done.synchronize()
            return {name: get_host_view(tensor) for name, tensor in device_tensors.items()} | adapter_tensors

        return wait_for_tensors

    def load_checkpoint_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Overwrite the state with `tensors`. Non-persistent buffers are optional, because format 1 omits them."""
        destinations = self.named_tensors
        names = [name for name in destinations if name in tensors or not name.startswith(_NON_PERSISTENT_PREFIX)]
        end_offsets = accumulate(destinations[name].nbytes for name in names)
        for _, chunk in groupby(zip(names, end_offsets, strict=True), lambda pair: pair[1] // _LOAD_CHUNK_BYTES):
            self._load_chunk({name: tensors[name] for name, _ in chunk})
        self.non_averaged_buffers.copy_(self._non_averaged_bits)
        for group_index, adapter in self.optimizer_adapters.items():
            prefix = _OPTIMIZER_PREFIX_FORMAT.format(group_index)
            adapter.load_state(
                {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
            )

    def _load_chunk(self, tensors: Mapping[str, Tensor]) -> None:
        for name, device_tensor in transfer_tensors(tensors, self.values.device).items():
            self._tensors_by_name[name].copy_(device_tensor)

    def _build_tensor_index(
        self, persistent: Mapping[str, Tensor], trainable: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        tensors = {name: tensor.detach() for name, tensor in persistent.items()}
        if self.layout.has_average:
            for name, tensor in list(tensors.items()):
                if _get_storage_address(tensor) == _get_storage_address(self.values):
                    average_offset = tensor.storage_offset() + len(self.model_values)
                    tensors[f"{TRAINER_PREFIX}live/{name}"] = tensor
                    tensors[name] = self.values.as_strided(tensor.shape, tensor.stride(), average_offset)
        for name, buffer in self._model.named_buffers():
            if name not in persistent:
                tensors[_NON_PERSISTENT_PREFIX + name] = buffer.detach()
        for order, moment in enumerate(self.moments, 1):
            for name, view in zip(trainable, create_views(moment, self.parameters), strict=True):
                tensors[f"{TRAINER_PREFIX}moment{order}/{name}"] = view
        return tensors | {
            f"{TRAINER_PREFIX}updates": self.update_count,
            DROPS_TENSOR_NAME: self.drop_counts,
            CURVE_TENSOR_NAME: self.curve,
        }

    def _export_adapter_tensors(self) -> dict[str, Tensor]:
        return {
            _OPTIMIZER_PREFIX_FORMAT.format(group_index) + name: tensor
            for group_index, adapter in self.optimizer_adapters.items()
            for name, tensor in adapter.export_state().items()
        }

    def _refresh_non_averaged_buffers(self) -> None:
        if len(self.non_averaged_buffers):
            self._non_averaged_bits.copy_(self.non_averaged_buffers)


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_statistic(buffer: Tensor) -> bool:
    return buffer.dtype == torch.float32 and bool((buffer.abs() < _MAX_STATISTIC).all())


def _remove_batch_counters(model: nn.Module) -> list[Tensor]:
    """Remove and return each `num_batches_tracked` that is never read, which saves one kernel per layer and step."""
    counters = []
    for layer in model.modules():
        if (
            isinstance(layer, _BATCH_NORM_TYPES)
            and type(layer).forward.__module__.startswith(("torch.", "timm."))
            and layer.momentum is not None
            and isinstance(layer.num_batches_tracked, Tensor)
        ):
            counters.append(layer.num_batches_tracked)
            layer.num_batches_tracked = None
    return counters
