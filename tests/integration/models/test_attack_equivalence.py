"""A model has one robust accuracy, whether it is loaded as code, as a torch.export program or as an ONNX file."""

import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional

from tests.fixtures.toy_models import (
    IMAGE_SHAPE,
    LambdaLayer,
    compute_boundary_distances,
    make_linear_model,
    make_random_images,
)
from trainyard.evaluation.attacks.api import attack_model
from trainyard.models.architectures.adapters import get_max_image_area
from trainyard.models.architectures.builder import infer_class_count, wrap_network
from trainyard.models.export import formats
from trainyard.models.loading.onnx_model import OnnxModel
from trainyard.models.loading.pt2_model import Pt2Model
from trainyard.models.spec import ModelSpec

EPSILON = 0.006
SPEC = ModelSpec(network="test:network", options=None, image_shape=IMAGE_SHAPE, classes=list("0123456789"))


def cast_to_integers(pixels):
    return (pixels * 30000).to(torch.int16) / 30000


def round_most_rows(pixels):
    """Apply a straight-through estimator, which loses its gradient when ONNX removes the `detach`."""
    rounded = pixels + ((pixels * 30000).round() / 30000 - pixels).detach()
    return torch.cat([pixels[:, :, :3], rounded[:, :, 3:]], 2)


def copy_without_gradient(values):
    with torch.no_grad():
        return values.flip(1).flip(1)


def detach_most_rows(pixels):
    return torch.cat([pixels[:, :, :3], pixels[:, :, 3:].detach()], 2)


class InPlaceIdentity(torch.autograd.Function):
    """An export inlines `forward`, which overwrites a tensor that autograd needs."""

    @staticmethod
    def forward(_context, values):
        return values.exp().log_()

    @staticmethod
    def backward(_context, gradient):
        return gradient


def saturate_logits(logits):
    return (logits * 1e4).softmax(1)


def encode_prediction(logits):
    return functional.one_hot(logits.argmax(1), 10).float()


def build_defended_model(preprocess, postprocess):
    """Return a model with the predictions of `make_linear_model`, and a parameter before its first weighted layer."""
    identity = nn.PReLU()
    return nn.Sequential(LambdaLayer(preprocess), identity, make_linear_model(), LambdaLayer(postprocess))


def adapt_network(network):
    model = wrap_network(network, SPEC)
    infer_class_count(model, IMAGE_SHAPE)
    return model


def assert_exact_robustness(model):
    """Check the attack on 17 images, so that some batches have a single image, against the exact solution."""
    images = make_random_images(17)
    labels = make_linear_model()(images).argmax(1)
    expected = compute_boundary_distances(make_linear_model(), images, "linf") > EPSILON
    output = attack_model(model, images, labels, attack="auto", norm="linf", epsilons=[EPSILON], steps=5)
    assert 0 < expected.sum() < len(images)
    assert torch.equal(output.robust[0], expected)
    assert output.masking != "unresolved"
    assert not any("gradient-free" in warning for warning in output.warnings)


@pytest.mark.parametrize(
    ("preprocess", "postprocess"),
    [
        (cast_to_integers, saturate_logits),
        (round_most_rows, encode_prediction),
        (detach_most_rows, copy_without_gradient),
    ],
)
def test_masking_is_overcome_in_every_format(preprocess, postprocess):
    model = adapt_network(build_defended_model(preprocess, postprocess))
    assert_exact_robustness(model)
    model.always_pad = True  # the graph's layers then get more rows than there are images
    program = formats.trace_model(model, torch.zeros(2, *IMAGE_SHAPE))
    assert_exact_robustness(adapt_network(Pt2Model(formats.encode_program(program, {}), "model.pt2")))
    onnx_content = formats.convert_to_onnx(program).SerializeToString()
    assert_exact_robustness(adapt_network(OnnxModel(onnx_content, "model.onnx")))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_masking_is_overcome_in_program_with_fixed_batch_size(batch_size):
    network = build_defended_model(cast_to_integers, saturate_logits).eval()
    program = torch.export.export(network, (torch.zeros(batch_size, *IMAGE_SHAPE),))
    assert_exact_robustness(adapt_network(Pt2Model(formats.encode_program(program, {}), "model.pt2")))


def test_inlined_autograd_function_keeps_its_gradient():
    model = adapt_network(build_defended_model(InPlaceIdentity.apply, torch.clone))
    program = formats.trace_model(model, torch.zeros(2, *IMAGE_SHAPE))
    assert_exact_robustness(adapt_network(Pt2Model(formats.encode_program(program, {}), "model.pt2")))


def build_rounding_network(num_classes, image_shape):
    rounding = LambdaLayer(lambda pixels: (pixels * 30000).round() / 30000)
    return nn.Sequential(rounding, nn.Flatten(), nn.Linear(torch.Size(image_shape).numel(), num_classes))


def test_every_reference_to_a_model_gets_the_same_attack(cli, load_reference, brightness_data, tmp_path):
    network = f"{__name__}:build_rounding_network"
    overrides = [f"model={network}", "resize=16", "standardise=channel", "steps=8", "batch_size=8"]
    cli("train", data=brightness_data, recipe="mlp", set=overrides, out=tmp_path / "run")
    cli("evaluate", data=brightness_data, run=tmp_path / "run", network=network, out=tmp_path / "evaluation")
    cli("export", model=tmp_path / "evaluation", network=network, out=tmp_path / "export")
    results = []
    for reference in ("run", "evaluation", "export", "export/model.pt2", "export/model.onnx"):
        settings = {"epsilon": 0.17, "steps": 1, "sample": 12, "precision": "fp32", "network": network}
        result = cli("attack", data=brightness_data, model=tmp_path / reference, out=tmp_path / "attack", **settings)
        outcomes = load_file(tmp_path / "attack/outcomes.safetensors")
        results.append((result.masking, outcomes["digests"].tolist(), outcomes["robust"].tolist()))
        # The area determines the batch size, and thus the random numbers of each image.
        model = load_reference(tmp_path / reference, network=network)
        assert get_max_image_area(model.module, make_random_images(1)) == 16 * 16
        assert 0 < result.results[0].robust_correct < result.clean_correct
    assert results == results[:1] * 5
