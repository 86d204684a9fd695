"""EM routing, compared with a loop-based reference implementation of the paper."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from trainyard.errors import InputError
from trainyard.models.architectures import capsules

EPSILON = 1e-9


def run_reference_routing(connections, poses, activations, layer):
    """Route one parent at a time. `connections` maps a parent position to (child, matrices, vote offset) tuples."""
    votes = {
        position: torch.stack(
            [(poses[child] @ matrices).flatten(1) + vote_offset for child, matrices, vote_offset in receptive_field]
        )
        for position, receptive_field in connections.items()
    }
    logits = {position: torch.zeros(vote.shape[:2], dtype=torch.float64) for position, vote in votes.items()}
    for iteration in range(layer.iterations):
        logits_by_child = defaultdict(list)
        for position, receptive_field in connections.items():
            for (child, _, _), row in zip(receptive_field, logits[position], strict=True):
                logits_by_child[child].append(row)
        totals = {child: torch.cat(rows).logsumexp(0) for child, rows in logits_by_child.items()}
        parent_logits, new_poses, new_activations = {}, {}, {}
        for position, receptive_field in connections.items():
            assignments = (
                logits[position] - torch.stack([totals[child] for child, _, _ in receptive_field])[:, None]
            ).exp()
            weights = assignments * torch.stack([activations[child] for child, _, _ in receptive_field])[:, None]
            for type_index in range(layer.type_count):
                weight, vote = weights[:, type_index, None], votes[position][:, type_index]
                mean = (weight * vote).sum(0) / (weight.sum() + EPSILON)
                variance = (weight * (vote - mean) ** 2).sum(0) / (weight.sum() + EPSILON) + EPSILON
                cost_scale = 100 * layer.type_count / len(receptive_field)
                cost = cost_scale * weight.sum() * (layer.beta_v[type_index] + variance.log() / 2).sum()
                activation = torch.sigmoid(0.01 * (1 - 0.95 ** (iteration + 1)) * (layer.beta_a[type_index] - cost))
                log_density = -((vote - mean) ** 2 / (2 * variance) + (2 * math.pi * variance).log() / 2).sum(1)
                parent_logits.setdefault(position, []).append((activation + EPSILON).log() + log_density)
                new_poses[(*position, type_index)] = mean.view(4, 4)
                new_activations[(*position, type_index)] = activation
        logits = {position: torch.stack(columns, 1) for position, columns in parent_logits.items()}
    return new_poses, new_activations


def run_reference_layer(layer, image):
    """Apply `layer` to the capsules of one `image`. The input and output shapes are (type, value, row, column)."""
    type_count, _, height, width = image.shape
    children = list(itertools.product(range(height), range(width), range(type_count)))
    poses = {(y, x, type_index): image[type_index, :16, y, x].view(4, 4).T for y, x, type_index in children}
    activations = {(y, x, type_index): image[type_index, 16, y, x] for y, x, type_index in children}
    matrices = layer.transforms.unflatten(1, (-1, 4)).mT
    if isinstance(layer, capsules.ClassCapsules):
        rows = columns = 1
        basis = torch.eye(16, dtype=torch.float64)
        connections = {
            (0, 0): [
                ((y, x, type_index), matrices[type_index], basis[3] * (x + 0.5) / width + basis[7] * (y + 0.5) / height)
                for y, x, type_index in children
            ]
        }
    else:
        rows, columns = (height - 3) // layer.stride + 1, (width - 3) // layer.stride + 1
        kernel = list(enumerate(itertools.product(range(3), range(3), range(type_count))))
        connections = {
            (y, x): [
                ((y * layer.stride + dy, x * layer.stride + dx, type_index), matrices[index], 0)
                for index, (dy, dx, type_index) in kernel
            ]
            for y, x in itertools.product(range(rows), range(columns))
        }
    poses, activations = run_reference_routing(connections, poses, activations, layer)
    values = torch.stack([torch.cat([poses[key].T.flatten(), activations[key][None]]) for key in sorted(poses)])
    return values.view(rows, columns, layer.type_count, 17).permute(2, 3, 0, 1)


LAYERS = {
    "stride_1": lambda iterations: capsules.ConvCapsules(2, 3, iterations, stride=1),
    "stride_2": lambda iterations: capsules.ConvCapsules(2, 3, iterations, stride=2),
    "class_capsules": lambda iterations: capsules.ClassCapsules(2, 3, iterations),
}


@pytest.mark.parametrize("iterations", [1, 2, 3])
@pytest.mark.parametrize("layer_name", LAYERS)
def test_routing_matches_reference_values_and_gradients(layer_name, iterations):
    torch.manual_seed(0)
    layer = LAYERS[layer_name](iterations).double()
    input_capsules = torch.cat([torch.randn(2, 16, 2, 5, 6), torch.rand(2, 1, 2, 5, 6)], 1).double().requires_grad_()

    actual = layer(input_capsules)
    expected = torch.stack([run_reference_layer(layer, image) for image in input_capsules.unbind(2)], 2)

    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
    output_gradient, inputs = torch.randn_like(actual), [input_capsules, *layer.parameters()]
    gradients = [torch.autograd.grad(result, inputs, output_gradient) for result in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-10)


def build_small_network():
    torch.manual_seed(0)
    return capsules.CapsuleNetwork(capsules.CapsuleNetworkConfig(widths=(8, 2, 3, 3)), (1, 16, 16), 4).eval()


def test_output_is_independent_of_chunk_size_and_batch(monkeypatch):
    network, images = build_small_network().double(), torch.rand(5, 1, 16, 16).double()
    expected = network(images)
    monkeypatch.setitem(capsules._VOTES_PER_CHUNK, "cpu", 1)
    torch.testing.assert_close(network(images), expected)
    torch.testing.assert_close(network(images[3:4]), expected[3:4])


def test_identical_votes_have_finite_gradients():
    layer = capsules.ConvCapsules(2, 3, iterations=3, stride=1)
    input_capsules = torch.zeros(2, 17, 1, 4, 4)
    input_capsules[0, 16, 0, 1, 1] = 1
    layer(input_capsules.requires_grad_()).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (input_capsules, *layer.parameters()))


def test_routing_uses_fp32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        activations = build_small_network()(torch.rand(2, 1, 16, 16))
    assert activations.dtype == torch.float32
    assert ((activations >= 0) & (activations <= 1)).all()


def test_images_below_minimum_size_are_rejected():
    assert capsules.CapsuleNetwork(capsules.CapsuleNetworkConfig(), (1, 13, 13), 2)(torch.rand(2, 1, 13, 13)).shape == (
        2,
        2,
    )
    with pytest.raises(InputError, match="at least 13 pixels"):
        capsules.CapsuleNetwork(capsules.CapsuleNetworkConfig(), (1, 12, 40), 2)
