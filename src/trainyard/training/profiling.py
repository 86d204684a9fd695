"""Profiles a recipe on a single worker: layer costs, throughput, peak memory, a trace and a tensor dump."""

import functools
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.flop_counter import FlopCounterMode

from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.errors import InputError
from trainyard.models.architectures.builder import build_model, validate_model_shapes
from trainyard.models.loading.loader import generate_class_names
from trainyard.models.spec import Shape
from trainyard.runtime.device import initialize_device, resolve_compute_dtype
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.training import DUMP_FILE, TRACE_FILE, LayerCost, ProfileResult
from trainyard.schemas.settings.augmentation import AugmentationSettings
from trainyard.schemas.settings.recipe import Recipe, StrategySettings
from trainyard.schemas.settings.training import ProfileSettings
from trainyard.storage.path import StoragePath
from trainyard.storage.writer import ArtifactWriter
from trainyard.training.builder import build_trainer, create_data_loader, create_in_memory_loader
from trainyard.training.data_loading.loaders import DeviceDataLoader
from trainyard.training.finetuning import read_initial_weights
from trainyard.training.monitor import capture_step_tensors
from trainyard.training.plan import TrainingPlan, resolve_recipe
from trainyard.training.trainer import Trainer
from trainyard.training.worker_group import WorkerGroup

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler's start-up and missing-GPU messages on stderr

_LAYER_PROFILE_BATCH_SIZE = 2
_WARMUP_STEPS = 3  # on a GPU, the last warm-up step captures the CUDA graph
_TRACED_STEPS = 3


def profile_recipe(
    data_path: StoragePath | None, recipe: Recipe, output_path: StoragePath | None, settings: ProfileSettings
) -> ProfileResult:
    """Take the measurements listed in `settings.parts`, on random images if `data_path` is None.

    Raises `InputError` if a trace or a dump is requested without an `output_path`.
    """
    parts = settings.parts
    device = initialize_device(settings.device)
    writes_files = "trace" in parts or "dump" in parts
    if writes_files and not output_path:
        raise InputError("parts=trace and parts=dump write files, so they require --out")
    output = ArtifactWriter(output_path, "profile", [TRACE_FILE, DUMP_FILE]) if output_path else None
    dataset = PreparedDataset(data_path) if data_path else None
    recipe = resolve_recipe(recipe.model_copy(update={"strategy": StrategySettings()}), default_shard_count=1)
    metadata = dataset.metadata if dataset else _create_synthetic_metadata(recipe, settings)
    plan = TrainingPlan.fit_to_dataset(recipe, metadata)
    model = build_model(plan.model_spec)
    dtype = resolve_compute_dtype(device, recipe.precision)
    validate_model_shapes(model, plan.data.image_shape, len(plan.data.classes))

    @functools.cache
    def get_data_loader() -> DeviceDataLoader:
        return create_data_loader(plan, dataset, device) if dataset else _create_synthetic_loader(plan, device)

    result = ProfileResult(
        settings=settings.model_dump() | {"recipe": plan.identity.recipe},
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        precision=str(dtype).removeprefix("torch."),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        layers=_compute_layer_costs(model, plan.data.image_shape, dtype.itemsize) if "layers" in parts else [],
    )
    if "input" in parts:
        throughput = _measure_input_throughput(get_data_loader(), plan.recipe.batch_size, settings.repeats)
        result = result.model_copy(update={"input_images_per_second": throughput})
    if "network" in parts:
        result = result.model_copy(update=_measure_network(plan, device, settings.repeats))
    if output and writes_files:
        trainer = build_trainer(plan, get_data_loader(), read_initial_weights(plan.model_spec, plan.recipe))
        if "dump" in parts:
            output.write(DUMP_FILE, safetensors.torch.save(capture_step_tensors(trainer, _copy_for_dump)))
        if "trace" in parts:
            output.write(TRACE_FILE, _record_trace(trainer))
    return output.commit(result) if output else result


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Call `function`, and return its peak tensor memory on `device` in excess of the memory allocated before."""
    if device.type == "cuda":
        baseline_bytes = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        function()
        return torch.cuda.max_memory_allocated(device) - baseline_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    byte_deltas = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(byte_deltas), default=0)


def _create_synthetic_metadata(recipe: Recipe, settings: ProfileSettings) -> PrepareResult:
    channels, height, width = settings.image_shape
    return PrepareResult(
        dataset="noise",
        synthetic=True,
        classes=generate_class_names(settings.classes),
        splits={"train": 100 * recipe.batch_size, "validation": 0, "test": 0},
        image_shape=(channels, height, width),
        mean=[0.5],
        std=[0.25],
    )


def _create_synthetic_loader(plan: TrainingPlan, device: torch.device) -> DeviceDataLoader:
    """Create a loader over a single batch of random images."""
    batch_size = plan.recipe.batch_size
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (batch_size, *plan.data.image_shape), dtype=torch.uint8, generator=generator)
    return create_in_memory_loader(images.numpy(), np.arange(batch_size) % len(plan.data.classes), plan, device)


@dataclass
class _LayerStatistics:
    output_shape: tuple[int, ...] = ()
    flops: int = 0
    output_element_count: int = 0


def _compute_layer_costs(model: nn.Module, image_shape: Shape, element_bytes: int) -> list[LayerCost]:
    """Return each layer's cost per image. Multiply-accumulates cover convolutions and matrix products only."""
    called_layers = _collect_layer_statistics(model.eval(), torch.zeros(_LAYER_PROFILE_BATCH_SIZE, *image_shape))
    costs = []
    for name, layer in model.named_modules():
        statistics = called_layers.get(layer, _LayerStatistics())
        parameter_count = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
        if parameter_count or statistics.flops or (layer in called_layers and not list(layer.children())):
            costs.append(
                LayerCost(
                    name=name,
                    kind=type(layer).__name__,
                    output_shape=statistics.output_shape,
                    parameters=parameter_count,
                    multiply_accumulates=statistics.flops // (2 * _LAYER_PROFILE_BATCH_SIZE),
                    activation_bytes=statistics.output_element_count * element_bytes // _LAYER_PROFILE_BATCH_SIZE,
                )
            )
    return costs


def _collect_layer_statistics(model: nn.Module, pixels: Tensor) -> dict[nn.Module, _LayerStatistics]:
    """Run a forward pass, and attribute each operation to the innermost module that is running."""
    statistics_by_layer: dict[nn.Module, _LayerStatistics] = {}
    call_stack = [_LayerStatistics()]
    attributed_flops = 0
    # The outputs are retained, so that no later allocation reuses their addresses.
    outputs_by_address = {pixels.untyped_storage().data_ptr(): pixels}
    flop_counter = FlopCounterMode(display=False)

    def attribute_flops() -> None:
        nonlocal attributed_flops
        call_stack[-1].flops += flop_counter.get_total_flops() - attributed_flops
        attributed_flops = flop_counter.get_total_flops()

    def enter_layer(layer: nn.Module, _inputs: object) -> None:
        attribute_flops()
        call_stack.append(statistics_by_layer.setdefault(layer, _LayerStatistics()))

    def exit_layer(_layer: nn.Module, _inputs: object, output: object) -> None:
        attribute_flops()
        statistics = call_stack.pop()
        if isinstance(output, Tensor):
            has_batch_dimension = output.shape[:1] == (len(pixels),)
            statistics.output_shape = tuple(output.shape[1:] if has_batch_dimension else output.shape)
            address = output.untyped_storage().data_ptr()
            if address not in outputs_by_address:  # views and in-place results need no additional memory
                outputs_by_address[address] = output.detach()
                statistics.output_element_count += output.numel()

    # The math backend is required because the FLOP counter does not support every fused attention kernel.
    with ExitStack() as hooks, flop_counter, sdpa_kernel(SDPBackend.MATH):
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_pre_hook(enter_layer))
            hooks.enter_context(layer.register_forward_hook(exit_layer))
        model(pixels)
    return statistics_by_layer


def _measure_input_throughput(data_loader: DeviceDataLoader, batch_size: int, step_count: int) -> float:
    def load_batch(step: int) -> None:
        data_loader.load_batch(data_loader.get_sample_rows(step * batch_size, (step + 1) * batch_size))

    return batch_size / _measure_seconds_per_step(load_batch, step_count, data_loader.device)


def _measure_network(plan: TrainingPlan, device: torch.device, step_count: int) -> dict[str, float]:
    """Return the `ProfileResult` fields for training steps on random images, without augmentation."""
    plan = replace(plan, recipe=plan.recipe.model_copy(update={"augment": AugmentationSettings()}))
    trainer = build_trainer(plan, _create_synthetic_loader(plan, device))
    trainer.configure_execution(trainer.dtype)
    peak_bytes = measure_peak_bytes(trainer.compute_mean_gradients, device)
    step_seconds = _measure_seconds_per_step(lambda _: trainer.train_step(WorkerGroup()), step_count, device)
    return {"peak_step_bytes": peak_bytes, "network_images_per_second": plan.recipe.batch_size / step_seconds}


def _measure_seconds_per_step(run_step: Callable[[int], None], step_count: int, device: torch.device) -> float:
    def run_and_synchronize(steps: range) -> None:
        for step in steps:
            run_step(step)
        torch.get_device_module(device).synchronize()

    run_and_synchronize(range(_WARMUP_STEPS))
    start_time = time.perf_counter()
    run_and_synchronize(range(_WARMUP_STEPS, _WARMUP_STEPS + step_count))
    return (time.perf_counter() - start_time) / step_count


def _record_trace(trainer: Trainer) -> bytes:
    """Return a trace of a few training steps in Chrome's trace format, which Perfetto can open."""
    for _ in range(_WARMUP_STEPS):
        trainer.train_step(WorkerGroup())
    with profile(record_shapes=True, profile_memory=True) as profiler:
        for _ in range(_TRACED_STEPS):
            with record_function("step"):
                trainer.train_step(WorkerGroup())
    with tempfile.TemporaryDirectory() as directory:
        trace_path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(trace_path))
        return trace_path.read_bytes()


def _copy_for_dump(tensor: Tensor) -> Tensor:
    """Return a contiguous fp32 copy on the CPU, because NumPy cannot load bf16."""
    return tensor.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
