"""Construction of built-in and model zoo networks from a `ModelSpec`."""

import socket

import pytest
import torch

from trainyard.errors import InputError
from trainyard.models.architectures.builder import build_model, resolve_network_options
from trainyard.models.spec import ModelSpec

RGB_SHAPE, GRAYSCALE_SHAPE = (3, 32, 32), (1, 32, 32)
WIDE_RESNET_OPTIONS = {"depth": 26, "width": 10}  # WRN-28-10, whose paper counts two more layers


def build_test_model(network, options, shape=RGB_SHAPE, class_count=10, **spec_fields):
    class_names = list(map(str, range(class_count)))
    options = resolve_network_options(network, options)
    return build_model(
        ModelSpec(network=network, options=options, image_shape=shape, classes=class_names, **spec_fields)
    )


@pytest.mark.parametrize(
    ("network", "options", "shape", "class_count", "expected_count"),
    [
        ("resnet", {"depth": 20}, RGB_SHAPE, 10, 269_722),
        ("resnet", {"depth": 32}, RGB_SHAPE, 10, 464_154),
        ("resnet", {"depth": 56}, RGB_SHAPE, 10, 853_018),
        ("resnet", {"depth": 110}, RGB_SHAPE, 10, 1_727_962),
        ("resnet", {"depth": 164, "block": "bottleneck", "shortcut": "project"}, RGB_SHAPE, 10, 1_703_258),
        ("resnet", WIDE_RESNET_OPTIONS, RGB_SHAPE, 10, 36_220_634),
        ("resnet", WIDE_RESNET_OPTIONS | {"shortcut": "project"}, RGB_SHAPE, 10, 36_479_194),
        *(
            ("resnet", {"depth": depth, "shortcut": "project-each-stage"}, RGB_SHAPE, 10, count)
            for depth, count in {20: 272_538, 32: 466_970, 50: 758_618, 56: 855_834, 110: 1_730_778}.items()
        ),
        ("mlp", {}, RGB_SHAPE, 10, 308_310),
        ("cnn", {}, GRAYSCALE_SHAPE, 5, 4_252_549),
        ("capsules", {}, GRAYSCALE_SHAPE, 5, 67_154),
        ("capsules", {}, RGB_SHAPE, 10, 71_644),
        ("capsules", {"widths": "32,32,32,32"}, GRAYSCALE_SHAPE, 5, 316_394),
    ],
)
def test_parameter_count_matches_reference_implementation(network, options, shape, class_count, expected_count):
    with torch.device("meta"):
        model = build_test_model(network, options, shape, class_count)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected_count


@pytest.mark.parametrize(
    "network", ["mlp", "cnn", "capsules", "timm/test_resnet", "timm/test_vit", "torchvision/squeezenet1_1"]
)
def test_network_accepts_non_square_grayscale_images(network):
    assert build_test_model(network, {}, (1, 48, 32), class_count=3).train()(torch.rand(2, 1, 48, 32)).shape == (2, 3)


def test_downsampling_is_antialiased():
    stripes = (torch.arange(48) % 3 == 1).float().expand(1, 1, 48, 48)
    downsampled = build_test_model("mlp", {}, (1, 48, 48), resize=16, smooth=True)[:-1](stripes)
    torch.testing.assert_close(downsampled[..., 1:-1], torch.full((1, 1, 16, 14), 1 / 3))


def test_model_includes_crop_and_resize_layers():
    model = build_test_model("mlp", {}, (1, 48, 48), crop=2 / 3, resize=8, standardise="image")
    pixels = torch.rand(2, 1, 48, 48)
    pixels_with_new_border = torch.rand(2, 1, 48, 48)
    pixels_with_new_border[..., 8:40, 8:40] = pixels[..., 8:40, 8:40]
    assert model[:-1](pixels).shape == (2, 1, 8, 8)
    assert torch.equal(model(pixels), model(pixels_with_new_border))


@pytest.mark.parametrize("network", ["timm/resnet18.a1_in1k", "torchvision/resnet18.IMAGENET1K_V1"])
def test_building_network_with_pretrained_tag_downloads_nothing(network, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the builder attempted a DNS lookup"))
    first, second = build_test_model(network, {}), build_test_model(network, {})
    assert not torch.equal(first.network.conv1.weight, second.network.conv1.weight)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        ("timm/resnet1", {}, "did you mean 'resnet1"),
        ("timm/resnet18.a1_in1", {}, "did you mean 'a1_in1k'"),
        ("timm/hf-hub:someone/model", {}, "is not a name such as"),
        ("timm/resnet18", {"pretrained": "true"}, "unknown key 'model.pretrained'"),
        ("timm/resnet18", {"checkpoint_path": "weights.pt"}, "unknown key"),
        ("torchvision/fasterrcnn_resnet50_fpn", {}, "has no network"),
        ("torchvision/resnet18", {"dropout": "0.1"}, "cannot be built with these options"),
        ("resnet18", {}, "timm/NAME"),
    ],
)
def test_unknown_model_zoo_names_and_options_are_rejected(network, options, message):
    with pytest.raises(InputError, match=message):
        build_test_model(network, options)


@pytest.mark.parametrize(
    ("options", "expected_extra"), [({}, {}), ({"transform_input": "false"}, {"transform_input": False})]
)
def test_transform_input_is_stored_only_when_set(options, expected_extra):
    """The identities of stored models contain a digest of exactly these keys."""
    expected = {"dropout": None, "drop_path": None, **expected_extra}
    assert resolve_network_options("torchvision/googlenet", options) == expected
