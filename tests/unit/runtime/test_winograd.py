"""Winograd convolution and its gradients, with direct convolution as the reference."""

import copy
import random
from collections import Counter
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from trainyard.runtime.inference import OptimizedInferenceModel
from trainyard.runtime.winograd import convolution
from trainyard.runtime.winograd.convolution import WinogradMode, WinogradPlan, enable_winograd, has_wide_layers
from trainyard.runtime.winograd.tiling import INTERPOLATION_POINTS, TileAxis, Tiling
from trainyard.training.activation_memory import enable_activation_checkpointing

TILE_SIZE_PAIRS = list(product(INTERPOLATION_POINTS, repeat=2))


@pytest.fixture(autouse=True)
def seeded_rng():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def kernel_calls(monkeypatch):
    """Use the Winograd algorithm for every 3x3 layer with at least 4 channels, and count the calls of its kernels.

    The key "convolution" counts forward passes and input gradients, and "weight_gradient" counts weight gradients.
    """
    monkeypatch.setattr(convolution, "is_wide_filter", lambda shape: tuple(shape[2:]) == (3, 3) and min(shape[:2]) >= 4)
    force_tile_sizes(monkeypatch, (4, 4))
    call_counts = Counter()

    def count_calls(function_name, key):
        function = getattr(convolution, function_name)

        def call_function(*args, **kwargs):
            call_counts[key] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(convolution, function_name, call_function)

    count_calls("_convolve_tiles", "convolution")
    count_calls("_compute_weight_gradient", "weight_gradient")
    return call_counts


def force_tile_sizes(monkeypatch, tile_sizes):
    """Replace the cost model with one that always selects the (height, width) `tile_sizes`."""

    def select_plan(input_shape, _weight_shape, padding, _is_channels_first):
        return WinogradPlan(Tiling(*map(TileAxis, input_shape[2:], padding, tile_sizes)), use_for_weight_gradient=True)

    monkeypatch.setattr(convolution, "select_plan", select_plan)


def create_images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def build_model_pair(*layers):
    """Return two copies of a sequential model: one with Winograd convolution, and the reference without it."""
    reference = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    model = copy.deepcopy(reference)
    enable_winograd(model)
    return model, reference


def run_forward_backward(model, images):
    """Return the output, the input gradient, and the gradient of each trainable parameter."""
    images = images.detach().requires_grad_()
    output = model(images)
    leaves = [images, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return [output, *torch.autograd.grad(output.square().sum(), leaves)]


def assert_tensors_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= 5e-5 * expected.norm()


@pytest.mark.parametrize("seed", range(50))
def test_random_shape_matches_direct_convolution(kernel_calls, monkeypatch, seed):
    randint = random.Random(seed).randint
    monkeypatch.setattr(convolution, "_POINTS_PER_CHUNK", randint(1, 1500))
    force_tile_sizes(monkeypatch, TILE_SIZE_PAIRS[seed % len(TILE_SIZE_PAIRS)])
    paddings = randint(0, 2), randint(0, 2)
    layer = nn.Conv2d(randint(4, 20), randint(4, 20), 3, padding=paddings, bias=bool(seed % 2))
    model, reference = build_model_pair(layer)
    image_count = randint(1, 7)
    spatial_sizes = [randint(max(3 - 2 * padding, 1), 17) for padding in paddings]
    images = create_images(image_count, layer.in_channels, *spatial_sizes)
    assert_tensors_close(run_forward_backward(model, images), run_forward_backward(reference, images))
    assert kernel_calls == {"convolution": 2, "weight_gradient": 1}


def test_cost_model_selects_winograd_for_a_wide_layer_and_results_are_deterministic():
    model, reference = build_model_pair(nn.Conv2d(128, 128, 3, padding=1))
    images = create_images(16, 128, 28, 28)
    actual, expected = run_forward_backward(model, images), run_forward_backward(reference, images)
    assert_tensors_close(actual, expected)
    assert not any(map(torch.equal, actual[:3], expected[:3]))  # different rounding shows that Winograd was used
    run_forward_backward(model, images[:11])  # another batch size must not affect the cached transforms
    assert all(map(torch.equal, actual, run_forward_backward(model, images)))
    assert torch.equal(model(images[:1]), reference(images[:1]))  # a single image uses direct convolution
    assert model.state_dict().keys() == reference.state_dict().keys()


@pytest.mark.parametrize(
    ("image_count", "in_channels", "out_channels", "spatial_size", "expected_tile_size"),
    [
        (400, 256, 256, 7, 7),
        (64, 256, 256, 7, 4),
        (400, 256, 256, 3, 3),
        (400, 64, 256, 15, 5),
        (16, 128, 128, 28, 4),
        (1, 256, 256, 56, 4),
        (400, 24, 64, 31, None),
        (128, 64, 64, 8, None),
        (32, 512, 512, 7, None),
        (0, 256, 256, 7, None),
        (1, 256, 256, 1024, None),
    ],
)
def test_plan_selection_is_stable(image_count, in_channels, out_channels, spatial_size, expected_tile_size):
    """A stored run resumes bit-identically only if the same shapes still select the same plan."""
    input_shape = (image_count, in_channels, spatial_size, spatial_size)
    plan = convolution.select_plan(input_shape, (out_channels, in_channels, 3, 3), (1, 1))
    if expected_tile_size is None:
        assert plan is None
    else:
        assert [axis.tile_size for axis in plan.tiling] == [expected_tile_size] * 2


class FunctionalConvolution(nn.Module):
    """Calls `conv2d` directly, with a computed weight."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(4, 4, 3, 3))

    def forward(self, images):
        return functional.conv2d(images, weight=self.filters - self.filters.mean(), padding=1)


@pytest.mark.parametrize(
    ("build_layer", "is_supported"),
    [
        pytest.param(lambda: nn.Conv2d(4, 4, 3, padding="same"), True, id="same_padding"),
        pytest.param(lambda: nn.Conv2d(4, 4, 3, padding="valid"), True, id="valid_padding"),
        pytest.param(lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), True, id="reflect_padding"),
        pytest.param(lambda: weight_norm(nn.Conv2d(4, 4, 3)), True, id="weight_norm"),
        pytest.param(FunctionalConvolution, True, id="functional"),
        pytest.param(lambda: nn.Conv2d(4, 4, 3, stride=(1, 2)), False, id="strided"),
        pytest.param(lambda: nn.Conv2d(4, 4, 3, dilation=2), False, id="dilated"),
        pytest.param(lambda: nn.Conv2d(4, 4, 3, padding=3), False, id="large_padding"),
        pytest.param(lambda: nn.Conv2d(4, 4, 3, groups=2), False, id="grouped"),
        pytest.param(lambda: nn.Conv2d(4, 4, (3, 1)), False, id="3x1_filter"),
        pytest.param(lambda: nn.ConvTranspose2d(4, 4, 3), False, id="transposed"),
    ],
)
def test_winograd_is_used_only_for_supported_layers(kernel_calls, build_layer, is_supported):
    model, reference = build_model_pair(build_layer(), nn.ReLU(inplace=True))
    images = create_images(2, 4, 8, 8)
    assert_tensors_close(run_forward_backward(model, images), run_forward_backward(reference, images))
    assert bool(kernel_calls) == is_supported


def test_autocast_vmap_unbatched_and_fp64_inputs_use_direct_convolution(kernel_calls):
    model, reference = build_model_pair(nn.Conv2d(4, 4, 3))
    images = create_images(2, 4, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(images), reference(images))
    assert torch.equal(torch.vmap(model)(images[None]), torch.vmap(reference)(images[None]))
    assert torch.equal(model(images[0]), reference(images[0]))
    assert torch.equal(model.double()(images.double()), reference.double()(images.double()))
    assert not kernel_calls


def test_channels_first_input_produces_channels_first_output(kernel_calls):
    with WinogradMode():
        output = nn.Conv2d(4, 4, 3)(torch.randn(2, 4, 8, 8))
    assert output.is_contiguous()
    assert kernel_calls


def test_only_requested_gradients_are_computed(kernel_calls):
    model, reference = build_model_pair(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3))
    images = create_images(2, 4, 8, 8).requires_grad_()
    torch.autograd.grad(model(images).sum(), images)
    assert kernel_calls == {"convolution": 4}

    kernel_calls.clear()
    for network in (model, reference):
        network[1].weight.requires_grad_(False)
        network(images.detach()).square().sum().backward()
    assert kernel_calls == {"convolution": 3, "weight_gradient": 1}
    assert_tensors_close([model[0].weight.grad, model[1].bias.grad], [reference[0].weight.grad, reference[1].bias.grad])


def test_double_backward_matches_direct_convolution(kernel_calls):
    images = create_images(2, 4, 8, 8).requires_grad_()

    def differentiate_gradient_penalty(network):
        leaves = [images, *network.parameters()]
        gradients = torch.autograd.grad(network(images).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)

    model, reference = build_model_pair(nn.Conv2d(4, 5, 3), nn.Tanh(), nn.Conv2d(5, 4, 3))
    assert_tensors_close(differentiate_gradient_penalty(model), differentiate_gradient_penalty(reference))
    assert kernel_calls


def test_forward_and_gradient_hooks_still_apply(kernel_calls):
    model, reference = build_model_pair(nn.Conv2d(4, 4, 3))
    for network in (model, reference):
        network[0].register_forward_hook(lambda _layer, _inputs, output: output.mul_(2))
        network[0].weight.register_hook(lambda gradient: gradient * 3)
    images = create_images(2, 4, 8, 8)
    assert_tensors_close(run_forward_backward(model, images), run_forward_backward(reference, images))
    assert kernel_calls


def test_activation_checkpointing_is_bit_identical(kernel_calls):
    model, _ = build_model_pair(*(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(16)))
    checkpointed_model = copy.deepcopy(model)
    images = create_images(2, 4, 8, 8)
    enable_activation_checkpointing(checkpointed_model, images)
    kernel_calls.clear()
    assert all(map(torch.equal, run_forward_backward(checkpointed_model, images), run_forward_backward(model, images)))
    assert kernel_calls["convolution"] > 2 * kernel_calls["weight_gradient"] == 64


def test_torch_compile_traces_direct_convolution_without_graph_breaks(kernel_calls):
    model, reference = build_model_pair(nn.Conv2d(4, 4, 3))
    images = create_images(2, 4, 8, 8)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(images), reference(images))
    assert not kernel_calls


@pytest.mark.parametrize("is_exported", [False, True], ids=["module", "exported_program"])
def test_optimized_inference_model_uses_winograd_without_affecting_the_original(kernel_calls, is_exported):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 3)).eval()
    images = create_images(4, 4, 8, 8).requires_grad_()
    if is_exported:
        model = torch.export.export(model, (images,)).module()
    assert has_wide_layers(model)
    optimized = OptimizedInferenceModel(model, torch.float32, images)

    def compute_logits_and_gradient(network):
        logits = network(images)
        return [logits, *torch.autograd.grad(logits.sum(), images)]

    kernel_calls.clear()
    expected = compute_logits_and_gradient(model)
    assert not kernel_calls
    assert_tensors_close(compute_logits_and_gradient(optimized), expected)
    assert kernel_calls == {"convolution": 2}
