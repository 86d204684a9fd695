"""Tests attacks on the simulated GPU."""

import copy

import pytest
import torch
from torch import nn

from tests.fakes.gpu.install import simulate
from tests.fixtures import cuda_graph_networks as networks
from tests.fixtures.cuda_graph_checks import assert_same_attack_output, attack_new_network, disable_cuda_graphs
from tests.fixtures.toy_models import LambdaLayer, compute_boundary_distances, make_labeled_images, make_linear_model
from tests.unit.evaluation.attacks.test_gradient_masking import DEFENSES, EPSILON
from trainyard.errors import TrainyardError
from trainyard.evaluation.attacks.api import attack_model
from trainyard.evaluation.attacks.target_model import PaddedBatchExecutor, estimate_batch_limits
from trainyard.runtime.device import initialize_device
from trainyard.runtime.device_transfer import transfer_module
from trainyard.schemas.settings.registry import ATTACKS


def attack_on_gpu(model, images, labels, **options):
    device = initialize_device("cuda")
    options = {"attack": "auto", "norm": "linf", "epsilons": [EPSILON]} | options
    return attack_model(transfer_module(model, device), images.to(device), labels, **options)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", ATTACKS)
def test_attack_with_graphs_matches_eager(gpu, attack, norm):
    options = {"attack": attack, "norm": norm, "epsilons": [0.002 if norm == "linf" else 0.1]}
    output = attack_new_network(networks.build_deterministic, **options)
    assert (gpu.captures > 0, gpu.failed_captures) == (True, 0)
    with disable_cuda_graphs():
        assert_same_attack_output(output, attack_new_network(networks.build_deterministic, **options))


@pytest.mark.parametrize("build_network", [networks.build_with_device_rng, *networks.HOST_DEPENDENT])
def test_attack_on_stochastic_or_stateful_network_matches_eager(gpu, build_network):
    output = attack_new_network(build_network)
    assert gpu.failed_captures == 0
    assert output.robust.sum() < output.clean_correct.sum()
    with disable_cuda_graphs():
        assert_same_attack_output(output, attack_new_network(build_network))


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_auto_finds_exact_robust_set_with_bounded_calls_and_syncs(gpu, monkeypatch, norm):
    model, calls, original_call = make_linear_model(), [], PaddedBatchExecutor.__call__
    monkeypatch.setattr(
        PaddedBatchExecutor, "__call__", lambda *arguments: calls.append(1) or original_call(*arguments)
    )
    images, labels = make_labeled_images(model, 200)
    boundary_distances = compute_boundary_distances(model, images, norm)
    epsilon = float(boundary_distances.quantile(0.5))
    output = attack_on_gpu(model, images, labels, norm=norm, epsilons=[epsilon])
    assert len(calls) <= 250
    assert gpu.syncs.total() <= 30
    assert torch.equal(output.robust[0].cpu(), boundary_distances > epsilon)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_minimum_norm_attack_has_bounded_sync_count(gpu, norm):
    images, labels = make_labeled_images(make_linear_model(), 50)
    output = attack_on_gpu(
        make_linear_model(), images, labels, norm=norm, epsilons=[0], minimum_norm_mask=torch.ones(50, dtype=torch.bool)
    )
    assert (gpu.syncs.total() <= 30, gpu.failed_captures) == (True, 0)
    assert (output.minimum_norms / compute_boundary_distances(make_linear_model(), images, norm)).median() < 1.005


@pytest.mark.parametrize("defense", ["rounding", "reversed", "saturated probabilities"])
def test_auto_overcomes_gradient_masking_on_gpu(gpu, defense):
    images, labels = make_labeled_images(make_linear_model(), 30)
    vulnerable = compute_boundary_distances(make_linear_model(), images, "linf") < 0.9 * EPSILON
    output = attack_on_gpu(copy.deepcopy(DEFENSES[defense][0]), images, labels, steps=10)
    assert (output.masking, gpu.failed_captures) == ("overcome", 0)
    assert vulnerable.any() and not output.robust[0].cpu()[vulnerable].any()


def test_gpu_attack_state_resumes_on_cpu():
    images, labels = make_labeled_images(make_linear_model(), 40)
    boundary_distances, states = compute_boundary_distances(make_linear_model(), images, "linf"), []
    options = {"attack": "auto", "norm": "linf", "epsilons": [float(boundary_distances.quantile(0.5))], "steps": 20}
    with simulate():
        attack_on_gpu(
            make_linear_model(), images, labels, on_checkpoint=lambda get_state: states.append(get_state()), **options
        )
    output = attack_model(make_linear_model(), images, labels, resume_state=states[1], **options)
    assert torch.equal(output.robust[0], boundary_distances > options["epsilons"][0])


def build_wide_linear_model(width):
    """Build the linear test model with an intermediate activation `width` times the size of an image."""
    return nn.Sequential(
        LambdaLayer(lambda pixels: pixels[:, None].repeat(1, width, 1, 1, 1).mean(1)), make_linear_model()
    ).eval()


def test_batch_size_depends_on_activation_size_and_gpu_memory(gpu):
    def estimate_batch_size(width):
        return estimate_batch_limits(
            build_wide_linear_model(width).cuda(), torch.rand(2, 3, 8, 8, device="cuda")
        ).batch_size

    wide_batch_size = estimate_batch_size(2**12)
    assert wide_batch_size < estimate_batch_size(1)
    assert wide_batch_size * 2**12 * 768 <= gpu.total_memory / 8
    gpu.total_memory //= 4
    assert estimate_batch_size(2**12) == wide_batch_size // 4


@pytest.mark.parametrize("max_batch_size", [5, 20])
def test_out_of_memory_halves_batch_and_is_not_reported_as_masking(gpu, max_batch_size):
    images, labels = make_labeled_images(make_linear_model(), 60)
    boundary_distances = compute_boundary_distances(make_linear_model(), images, "linf")
    epsilon = float(boundary_distances.quantile(0.5))
    gpu.largest_tensor = max_batch_size * 16 * images[0].nbytes
    output = attack_on_gpu(build_wide_linear_model(16), images, labels, epsilons=[epsilon], steps=10)
    assert (output.warnings, output.masking) == ([], "none")
    assert torch.equal(output.robust[0].cpu(), boundary_distances > epsilon)


def test_persistent_out_of_memory_in_backward_raises(gpu):
    class OutOfMemoryInBackward(torch.autograd.Function):
        @staticmethod
        def forward(_, values):
            return values.clone()

        @staticmethod
        def backward(*_):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 TiB")

    with pytest.raises(TrainyardError, match="even one image"):
        attack_on_gpu(
            make_linear_model().append(LambdaLayer(OutOfMemoryInBackward.apply)),
            *make_labeled_images(make_linear_model(), 8),
        )
