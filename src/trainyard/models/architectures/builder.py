"""Builds a model from a `ModelSpec`."""

import pkgutil
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trainyard.errors import InputError
from trainyard.models.architectures import model_zoo
from trainyard.models.architectures.adapters import (
    CenterCrop,
    ChannelStandardization,
    GrayscaleToRgb,
    LogitsAdapter,
    PerImageStandardization,
    Resize,
    adapt_exported_programs,
)
from trainyard.models.custom_code import call_factory, parse_option_values
from trainyard.models.spec import ModelSpec, Shape
from trainyard.runtime.rng import fork_rng
from trainyard.schemas.settings.base import format_suggestion
from trainyard.schemas.settings.registry import MODEL_ZOO_PREFIXES, NETWORKS, is_custom_reference

_DRY_RUN_BATCH_SIZE = 3


def resolve_network_options(network: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `options` and add their defaults, so that a later change of a default cannot alter a stored model."""
    if is_custom_reference(network):
        return parse_option_values(options)
    if network.startswith(MODEL_ZOO_PREFIXES):
        model_zoo.find_zoo_entry(network)
        return model_zoo.ModelZooConfig.parse(options, prefix="model.").model_dump(mode="json")
    return _import_architecture(network).config_class.parse(options, prefix="model.").model_dump(mode="json")


def build_model(spec: ModelSpec) -> nn.Sequential:
    """Build a model with newly initialized weights. Call `validate_model_shapes` on the result before using it."""
    if spec.options is None:
        return wrap_network(_build_custom_network(spec.network, spec.arguments), spec)
    output_count = 1 if spec.one_logit else len(spec.classes)
    return wrap_network(_build_network(spec.network, spec.options, spec.input_shape, output_count), spec)


def wrap_network(network: nn.Module, spec: ModelSpec) -> nn.Sequential:
    """Prepend the preprocessing layers of `spec` to `network`. The layer names are part of the tensor names."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if spec.cropped_shape != spec.image_shape:
        layers["crop"] = CenterCrop(spec.image_shape[1:], spec.cropped_shape[1:])
    if spec.input_shape[0] != spec.image_shape[0]:
        layers["colour"] = GrayscaleToRgb()
    if spec.standardise == "channel":
        layers["standardise"] = ChannelStandardization(spec.mean, spec.std)
    elif spec.standardise == "image":
        layers["standardise"] = PerImageStandardization(spec.cropped_shape)
    if spec.resize and spec.input_shape[1:] != spec.cropped_shape[1:]:
        layers["resize"] = Resize(spec.resize, antialias=spec.smooth)
    layers["network"] = network
    is_registered = spec.network in NETWORKS or spec.network.startswith(MODEL_ZOO_PREFIXES)
    return nn.Sequential(layers) if is_registered and not spec.one_logit else LogitsAdapter(layers, len(spec.classes))


def infer_class_count(model: nn.Module, image_shape: Shape) -> int:
    """Run `model` on the CPU in evaluation mode and return its logit count. The pass initializes lazy layers."""
    pixels = torch.rand(_DRY_RUN_BATCH_SIZE, *image_shape, generator=torch.Generator().manual_seed(0))
    # Without a separate seed, lazy layers would sample the same random numbers as the next user of the generator.
    with fork_rng(torch.initial_seed() % 2**31 + 1):
        try:
            with torch.no_grad():
                class_count = model.eval()(pixels.clone()).shape[1]
            if isinstance(model, LogitsAdapter):
                model.inspect_outputs(pixels)
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            raise InputError(f"the model fails on images of shape {image_shape}: {error}") from None
    return class_count


def validate_model_shapes(model: nn.Module, image_shape: Shape, class_count: int) -> None:
    """Raise `InputError` unless `model` maps images of `image_shape` to `class_count` logits."""
    if (logit_count := infer_class_count(model, image_shape)) != class_count:
        raise InputError(f"the model gives {logit_count} scores per image, but the data has {class_count} classes")


def _build_network(name: str, options: dict[str, Any], image_shape: Shape, class_count: int) -> nn.Module:
    if is_custom_reference(name):
        return _build_custom_network(
            name, options, num_classes=class_count, in_channels=image_shape[0], image_shape=image_shape
        )
    if name.startswith(MODEL_ZOO_PREFIXES):
        config = model_zoo.ModelZooConfig.parse(options, prefix="model.")
        return model_zoo.build_zoo_network(name, config, image_shape, class_count)
    architecture = _import_architecture(name)
    return architecture(architecture.config_class.parse(options, prefix="model."), image_shape, class_count)


def _import_architecture(name: str) -> Any:
    if name not in NETWORKS:
        raise InputError(
            f"unknown network {name!r}: {format_suggestion(name, NETWORKS)} "
            "(other networks are named timm/NAME, torchvision/NAME or package.module:function)"
        )
    return pkgutil.resolve_name(NETWORKS[name])


def _build_custom_network(reference: str, options: Mapping[str, Any], **optional_arguments: object) -> nn.Module:
    network = adapt_exported_programs(call_factory(reference, options, **optional_arguments), reference)
    if not isinstance(network, nn.Module):
        raise InputError(f"{reference} returned {type(network).__name__}, not a torch.nn.Module")
    return network
