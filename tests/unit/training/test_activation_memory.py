"""Activation offloading and recomputation save memory without changing any result."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torchvision import models

from trainyard.models.architectures import capsules, cnn, resnet
from trainyard.training import activation_memory
from trainyard.training.activation_memory import ActivationOffloader, enable_activation_checkpointing
from trainyard.training.profiling import measure_peak_bytes

IMAGE_SHAPE = (3, 32, 32)
CPU = torch.device("cpu")


def build_in_place_network():
    """Build blocks that overwrite their input, so that recomputing one would give a different result."""
    blocks = (nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Conv2d(3, 3, 3), nn.Dropout(0.2)) for _ in range(9))
    return nn.Sequential(nn.Conv2d(3, 3, 1), *blocks, nn.Flatten())


NETWORK_FACTORIES = {
    "resnet": lambda: resnet.ResNet(resnet.ResNetConfig(depth=20, dropout=0.2), IMAGE_SHAPE, 10),
    "cnn": lambda: cnn.Cnn(cnn.CnnConfig(widths=(4, 4), hidden=8), IMAGE_SHAPE, 10),
    "capsules": lambda: capsules.CapsuleNetwork(capsules.CapsuleNetworkConfig(widths=(4, 2, 2, 2)), IMAGE_SHAPE, 10),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8),
    "transformer": lambda: models.VisionTransformer(32, 8, 3, 2, 8, 16, dropout=0.1),
    "in_place": build_in_place_network,
}


@pytest.fixture(autouse=True)
def offload_small_tensors(monkeypatch):
    monkeypatch.setattr(activation_memory, "MIN_OFFLOAD_BYTES", 1)
    monkeypatch.setattr(activation_memory, "OFFLOAD_WINDOW_BYTES", 2**14)


def run_forward_backward(forward, model, pixels):
    """Return the gradients and buffers of `model` after one pass through `forward`."""
    torch.manual_seed(1)
    loss = (forward(pixels) - 1).square().sum()
    return [*torch.autograd.grad(loss, list(model.parameters())), *model.buffers()]


@pytest.mark.parametrize("network_name", NETWORK_FACTORIES)
@pytest.mark.parametrize("mode", ["recompute", "offload"])
def test_gradients_and_batch_norm_statistics_are_bit_identical(network_name, mode):
    torch.manual_seed(0)
    reference = NETWORK_FACTORIES[network_name]().to(memory_format=torch.channels_last)
    pixels, model = torch.rand(4, *IMAGE_SHAPE), copy.deepcopy(reference)
    if mode == "recompute":
        enable_activation_checkpointing(model, pixels[:2])
    forward = ActivationOffloader(model, CPU) if mode == "offload" else model
    for _ in range(2):
        actual = run_forward_backward(forward, model, pixels)
        torch.testing.assert_close(actual, run_forward_backward(reference, reference, pixels), rtol=0, atol=0)


def test_recomputation_reduces_peak_memory_below_one_third():
    model, pixels = resnet.ResNet(resnet.ResNetConfig(depth=56), IMAGE_SHAPE, 10), torch.rand(16, *IMAGE_SHAPE)
    baseline_bytes = measure_peak_bytes(lambda: run_forward_backward(model, model, pixels), CPU)
    enable_activation_checkpointing(model, pixels[:2])
    assert measure_peak_bytes(lambda: run_forward_backward(model, model, pixels), CPU) < baseline_bytes / 3


def test_offload_frees_early_activations_and_copies_each_storage_once(monkeypatch):
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.ReLU())))
    storage_refs = []
    for relu in model[1::2]:
        relu.register_forward_hook(
            lambda _, _inputs, output: storage_refs.append(weakref.ref(output.untyped_storage()))
        )
    start_copy = activation_memory._OffloadHooks._start_copy
    copy_count = 0

    def count_copy(*arguments):
        nonlocal copy_count
        copy_count += 1
        start_copy(*arguments)

    monkeypatch.setattr(activation_memory._OffloadHooks, "_start_copy", count_copy)

    logits = ActivationOffloader(model, CPU)(torch.rand(64, 64))

    assert [reference() is not None for reference in storage_refs] == [False] * 6 + [True] * 2
    assert copy_count == 9  # the input, and each ReLU's output, which two layers save
    logits.sum().backward()
    assert copy_count == 9 + 7  # all but the last two activations, which stayed in memory, are copied back
