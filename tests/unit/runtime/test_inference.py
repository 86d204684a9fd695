"""`OptimizedInferenceModel` reproduces the logits and input gradients of the original model."""

import copy
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

from trainyard.runtime.inference import OptimizedInferenceModel

PIXELS = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class ConvNormNetwork(nn.Module):
    """A convolution, a batch norm and a linear head. `compute_features(network, pixels)` connects the first two."""

    def __init__(self, compute_features):
        super().__init__()
        torch.manual_seed(0)
        self.compute_features = compute_features
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.norm = nn.BatchNorm2d(3, eps=1e-12, momentum=None)
        self.head = nn.Linear(192, 5)
        self.norm(self.conv(PIXELS))  # initializes the running statistics
        self.eval()

    def forward(self, pixels):
        return self.head(self.compute_features(self, pixels).flatten(1))


def apply_conv_norm(network, pixels):
    return network.norm(network.conv(pixels)).relu()


def apply_conv_norm_with_skip(network, pixels):
    features = network.conv(pixels)
    return network.norm(features) + 1e-5 * features


FOLDABLE_CASES = {
    "sequential": apply_conv_norm,
    "view_of_output": lambda network, x: apply_conv_norm(network, x).view(len(x), -1),
    "fp32_constant": lambda network, x: apply_conv_norm(network, x) @ torch.eye(8),
    "fp32_only_operator": lambda network, x: torch.fft.fft(apply_conv_norm(network, x)).real,
}
UNFOLDABLE_CASES = {
    "output_used_twice": apply_conv_norm_with_skip,
    "convolution_used_twice": lambda network, x: apply_conv_norm(network, x) + 1e-5 * network.conv(x),
    "norm_used_twice": lambda network, x: apply_conv_norm(network, x) + 1e-5 * network.norm(x),
    "pooling_before_norm": lambda network, x: network.norm(nn.functional.max_pool2d(network.conv(x), 3, 1, 1)),
    "data_dependent_branch": lambda network, x: apply_conv_norm(network, x) if x.mean() > 0.1 else network.conv(x),
}
ALL_CASES = FOLDABLE_CASES | UNFOLDABLE_CASES


def optimize_model(model, dtype):
    return OptimizedInferenceModel(model, dtype, PIXELS)


def profile_operator_names(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(PIXELS)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("case", ALL_CASES)
def test_optimized_model_matches_the_original_without_modifying_it(case, dtype, tolerance):
    model = ConvNormNetwork(ALL_CASES[case])
    initial_state = copy.deepcopy(model.state_dict())
    optimized = optimize_model(model, dtype)
    pixels = PIXELS.clone().requires_grad_()

    logits, expected_logits = optimized(pixels), model(pixels)
    (gradient,) = torch.autograd.grad(logits.sum(), pixels)
    (expected_gradient,) = torch.autograd.grad(expected_logits.sum(), pixels)

    torch.testing.assert_close(logits, expected_logits, rtol=tolerance, atol=tolerance)
    assert torch.cosine_similarity(gradient.flatten(), expected_gradient.flatten(), 0) > 0.98
    assert ("aten::batch_norm" in profile_operator_names(optimized)) == (case in UNFOLDABLE_CASES)
    assert not optimized(PIXELS).requires_grad
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


def test_preprocessing_and_logits_stay_in_fp32():
    observations = []

    def record_dtypes(network, pixels):
        features = apply_conv_norm(network, pixels)
        observations.append((pixels.dtype, features.dtype, features.is_contiguous(memory_format=torch.channels_last)))
        return features

    logits = optimize_model(ConvNormNetwork(record_dtypes), torch.bfloat16)(PIXELS)
    assert observations[-1] == (torch.float32, torch.bfloat16, True)
    assert not torch.equal(logits, logits.bfloat16().float())


def test_model_that_overflows_fp16_falls_back_to_fp32():
    model = ConvNormNetwork(lambda network, pixels: network.conv(pixels * 1e6) / 1e6)
    torch.testing.assert_close(optimize_model(model, torch.float16)(PIXELS), model(PIXELS))


@pytest.mark.parametrize("compute_features", [apply_conv_norm, apply_conv_norm_with_skip])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_sync_weights_loads_the_updated_weights(compute_features, dtype):
    model = ConvNormNetwork(compute_features)
    optimized = optimize_model(model, dtype)
    initial_logits = optimized(PIXELS)
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand(tensor.shape).to(tensor.dtype) / 10 if tensor.is_floating_point() else 1)
    assert torch.equal(optimized(PIXELS), initial_logits)
    optimized.sync_weights()
    assert torch.equal(optimized(PIXELS), optimize_model(model, dtype)(PIXELS))
    assert not torch.equal(optimized(PIXELS), initial_logits)


def test_model_optimized_in_inference_mode_computes_input_gradients():
    model = ConvNormNetwork(apply_conv_norm)
    with torch.inference_mode():
        optimized = optimize_model(model, torch.float32)
    pixels = PIXELS.clone().requires_grad_()
    assert torch.autograd.grad(optimized(pixels).sum(), pixels)[0].any()


def test_uncopyable_model_runs_unoptimized():
    model = ConvNormNetwork(apply_conv_norm)
    model.lock = threading.Lock()
    assert torch.equal(optimize_model(model, torch.bfloat16)(PIXELS), model(PIXELS))
    assert model.conv.weight.requires_grad


def test_exported_program_can_be_optimized():
    model = ConvNormNetwork(apply_conv_norm)
    program = torch.export.export(model, (PIXELS,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()
    torch.testing.assert_close(optimize_model(program, torch.bfloat16)(PIXELS), model(PIXELS), rtol=0.05, atol=0.05)


def test_optimization_does_not_import_dynamo():
    script = """
import sys, torch
from trainyard.runtime.inference import OptimizedInferenceModel

model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Flatten()).eval()
OptimizedInferenceModel(model, torch.bfloat16, torch.rand(2, 3, 4, 4))
sys.exit("torch._dynamo" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
