"""Compares the CPU time of Winograd and direct convolution.

Usage: python -m benchmarks.winograd layers|step|networks

Set OMP_NUM_THREADS=1. `ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2` emulates an
older processor.
"""

import copy
import math
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import trainyard
from benchmarks.harness import TRIAL_COUNT, describe_hardware
from trainyard.data.prepared_dataset import PreparedDataset
from trainyard.runtime.device import initialize_device
from trainyard.runtime.winograd import convolution
from trainyard.runtime.winograd.convolution import enable_winograd, winograd_conv2d
from trainyard.schemas.recipes import load_recipe
from trainyard.storage import parse_storage_path
from trainyard.training.builder import build_trainer, create_data_loader
from trainyard.training.plan import TrainingPlan, resolve_recipe
from trainyard.training.worker_group import WorkerGroup

BATCH_SIZE = 400
#: (batch size, input channels, output channels, image size). The lines hold the layers of `speedrun`, of ResNet-32 and
#: a wide ResNet, and of a ResNet at 224 pixels.
LAYER_SHAPES = [
    *[(100, 24, 64, 31), (100, 64, 64, 15), (100, 64, 256, 15), (200, 256, 256, 7), (400, 256, 256, 3)],
    *[(128, 64, 64, 8), (16, 160, 160, 32), (32, 640, 640, 8)],
    *[(8, 64, 64, 56), (16, 128, 128, 28), (16, 256, 256, 14), (8, 512, 512, 7), (32, 512, 512, 7)],
]


def measure_cpu_times(*functions: Callable[[], object], warmup_count: int = 2) -> list[float]:
    """Return the median CPU seconds of each function, over interleaved trials."""

    def time_once(function: Callable[[], object]) -> float:
        start_time = time.process_time()
        function()
        return time.process_time() - start_time

    trials = [list(map(time_once, functions)) for _ in range(warmup_count + TRIAL_COUNT)][warmup_count:]
    return list(map(statistics.median, zip(*trials, strict=True)))


def make_random_tensor(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def benchmark_layers() -> None:
    """Time each layer's forward and backward pass, even where `select_plan` prefers direct convolution.

    Errors are relative to direct convolution in fp32.
    """
    print(
        "| Layer | Used in fp32 | Speedup | Error | Speedup in bf16 | Error | Error of direct bf16 |\n"
        + "|---" * 7
        + "|"
    )
    for batch_size, in_channels, out_channels, image_size in LAYER_SHAPES:
        tensors = (
            make_random_tensor(batch_size, in_channels, image_size, image_size),
            make_random_tensor(out_channels, in_channels, 3, 3),
            make_random_tensor(batch_size, out_channels, image_size, image_size),
        )
        shapes = tensors[0].shape, tensors[1].shape, (1, 1)
        selected_plan = convolution.select_plan(*shapes) if convolution.is_wide_filter(shapes[1]) else None
        plan = selected_plan or convolution.WinogradPlan(
            convolution.find_best_tiling(*shapes)[0], use_for_weight_gradient=True
        )
        convolutions = partial(torch.conv2d, padding=1), partial(_convolve_with_plan, plan)
        expected_results = _run_forward_backward(convolutions[0], *tensors)
        cells = [
            f"{batch_size} x {image_size}x{image_size}, {in_channels} to {out_channels}",
            f"tiles of {plan.tiling.width.tile_size}" if selected_plan else "no",
        ]
        for dtype in (torch.float32, torch.bfloat16)[: 1 + bool(torch.cpu.get_capabilities().get("avx512_bf16"))]:
            direct, winograd = (
                partial(_run_forward_backward, convolve, *(tensor.to(dtype) for tensor in tensors))
                for convolve in convolutions
            )
            direct_seconds, winograd_seconds = measure_cpu_times(direct, winograd)
            cells.append(f"{direct_seconds / winograd_seconds:.2f}x")
            for function in (winograd,) if dtype == torch.float32 else (winograd, direct):
                pairs = zip(function(), expected_results, strict=True)
                max_error = max((actual - expected).norm() / expected.norm() for actual, expected in pairs)
                cells.append(f"{max_error:.0e}")
        print(f"| {' | '.join(cells)} |", flush=True)


def _convolve_with_plan(plan: convolution.WinogradPlan, images: Tensor, weight: Tensor) -> Tensor:
    return winograd_conv2d(images, weight, None, plan)


def _run_forward_backward(
    convolve: Callable[..., Tensor], images: Tensor, weight: Tensor, gradient: Tensor
) -> list[Tensor]:
    leaves = [images.detach().requires_grad_(), weight.detach().requires_grad_()]
    result = convolve(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]


def benchmark_step() -> None:
    """Time a full training step, and compare it with the FLOP/s bound on direct convolution."""
    with tempfile.TemporaryDirectory() as data_directory:
        trainyard.prepare(dataset="sample", out=data_directory)
        dataset = PreparedDataset(parse_storage_path(data_directory))
        recipe = load_recipe("speedrun").copy_with_overrides(
            {"batch_size": BATCH_SIZE, "shrink_batch": False, "precision": "fp32"}
        )
        plan = TrainingPlan(resolve_recipe(recipe, 1), dataset.metadata)
        data_loader = create_data_loader(plan, dataset, torch.device("cpu"))
    with mock.patch("trainyard.training.trainer.enable_winograd"):
        direct = build_trainer(plan, data_loader)
    winograd = build_trainer(plan, data_loader)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        copy.deepcopy(direct.model)(data_loader.get_first_pixels(2))
    flop_count = 3 * BATCH_SIZE * counter.get_total_flops() / 2
    matrix = torch.randn(1024, 1024)
    features = make_random_tensor(16, 512, 32, 32)
    filters = make_random_tensor(512, 512, 1, 1)
    *step_times, matmul_seconds, onednn_seconds = measure_cpu_times(
        partial(direct.train_step, WorkerGroup()),
        partial(winograd.train_step, WorkerGroup()),
        lambda: [matrix @ matrix for _ in range(4)],
        lambda: functional.conv2d(features, filters),
    )
    matmul_rate = 4 * 2 * matrix.numel() * len(matrix) / matmul_seconds
    onednn_rate = 2 * features.numel() * len(filters) / onednn_seconds
    print(f"A matrix product runs at {matmul_rate / 1e9:.0f} GFLOP/s in torch.mm, {onednn_rate / 1e9:.0f} in oneDNN.")
    for name, step_seconds in zip(("direct", "Winograd"), step_times, strict=True):
        utilization = flop_count / max(matmul_rate, onednn_rate) / step_seconds
        print(f"{name}: {BATCH_SIZE / step_seconds:.0f} images/s, {utilization:.2f} of the limit at the higher rate")
    with torch.profiler.profile() as profile:
        winograd.train_step(WorkerGroup())
    operator_times = Counter({event.key: event.self_cpu_time_total for event in profile.key_averages()})
    print(
        ", ".join(
            f"{name} {cpu_time / math.fsum(operator_times.values()):.1%}"
            for name, cpu_time in operator_times.most_common(14)
        )
    )


def benchmark_networks() -> None:
    import torchvision

    from trainyard.models.architectures import speednet

    print("| Network | Training | Inference | Input gradient |\n|---|---|---|---|")
    for name, model, images in (
        (
            "speednet, 64 images",
            speednet.SpeedNet(speednet.SpeedNetConfig(), (3, 32, 32), 10),
            make_random_tensor(64, 3, 32, 32),
        ),
        ("ResNet-18, 32 images of 224 pixels", torchvision.models.resnet18(), make_random_tensor(32, 3, 224, 224)),
        ("VGG-11, 4 images of 224 pixels", torchvision.models.vgg11().features, make_random_tensor(4, 3, 224, 224)),
    ):
        speedups = [f"{direct / winograd:.2f}x" for direct, winograd in _time_workloads(model, images)]
        print(f"| {name} | {' | '.join(speedups)} |", flush=True)


def _time_workloads(direct: nn.Module, images: Tensor) -> list[list[float]]:
    winograd = copy.deepcopy(direct.to(memory_format=torch.channels_last))
    enable_winograd(winograd)

    def run_training(model: nn.Module) -> object:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.autograd.grad(model.train()(images).sum(), weights)

    def run_inference(model: nn.Module) -> object:
        with torch.no_grad():
            return model.eval()(images)

    def compute_input_gradient(model: nn.Module) -> object:
        pixels = images.detach().requires_grad_()
        return torch.autograd.grad(model.eval()(pixels).sum(), pixels)

    return [
        measure_cpu_times(partial(workload, direct), partial(workload, winograd))
        for workload in (run_training, run_inference, compute_input_gradient)
    ]


if __name__ == "__main__":
    initialize_device("cpu")
    print(describe_hardware())
    {"layers": benchmark_layers, "step": benchmark_step, "networks": benchmark_networks}[sys.argv[1]]()
