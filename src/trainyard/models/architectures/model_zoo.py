"""Builds timm and torchvision classifiers, such as `timm/resnet18`, and downloads their pretrained weights.

Only registered names and the fields of `ModelZooConfig` are passed to these libraries. The values may come from an
untrusted checkpoint, and other arguments can make the libraries read or download files.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from trainyard.errors import InputError, TrainyardError
from trainyard.models.spec import ModelSpec, Shape
from trainyard.schemas.settings.base import Fraction, Settings, format_suggestion
from trainyard.schemas.settings.registry import MODEL_ZOO_PREFIXES

_AUXILIARY_HEAD_PREFIXES = ("AuxLogits.", "aux1.", "aux2.")
_NETWORK_NAME = re.compile(r"(timm|torchvision)/(\w+)(?:\.([\w.-]+))?", re.ASCII)

#: The per-channel mean and standard deviation.
Normalization = tuple[tuple[float, ...], tuple[float, ...]]


class ModelZooConfig(Settings):
    dropout: Annotated[Fraction, Field(lt=1)] | None = None
    """Dropout probability before the last layer. Unset: the library's default for the network."""
    drop_path: Annotated[Fraction, Field(lt=1)] | None = None
    """Stochastic depth probability, for the networks that support it."""
    # Omitted from stored options when unset, because the model identity contains a digest of those options.
    transform_input: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    """For torchvision's Inception v3 and GoogLeNet: undo ImageNet normalization, as their pretrained variants do."""


@dataclass(frozen=True)
class _TimmEntry:
    architecture: str
    tag: str | None  # selects one of the architecture's pretrained weights

    @property
    def _full_name(self) -> str:
        return ".".join(filter(None, (self.architecture, self.tag)))

    def list_architectures(self) -> list[str]:
        import timm

        return timm.list_models()

    def list_tags(self) -> list[str]:
        import timm

        return [name.partition(".")[2] for name in timm.list_pretrained(f"{self.architecture}.*")]

    def build_network(self, config: ModelZooConfig, image_shape: Shape, class_count: int) -> nn.Module:
        import timm

        if config.transform_input is not None:
            raise TypeError("transform_input applies only to torchvision networks")
        pretrained_config = timm.get_pretrained_cfg(self._full_name, allow_unregistered=True)
        image_size = image_shape[1:] if getattr(pretrained_config, "fixed_input_size", False) else None
        arguments = _drop_none_values(drop_rate=config.dropout, drop_path_rate=config.drop_path, img_size=image_size)
        return timm.create_model(self._full_name, num_classes=class_count, **arguments)

    def get_normalization(self) -> Normalization:
        import timm

        pretrained_config = timm.get_pretrained_cfg(self._full_name)
        return pretrained_config.mean, pretrained_config.std

    def get_license(self) -> str | None:
        import timm

        return timm.get_pretrained_cfg(self._full_name).license

    def download_weights(self, image_shape: Shape) -> dict[str, Tensor]:
        import timm

        # Build a model, because timm converts legacy tensor names and resizes position embeddings while loading.
        arguments = {"img_size": image_shape[1:]} if timm.get_pretrained_cfg(self._full_name).fixed_input_size else {}
        return timm.create_model(self._full_name, pretrained=True, **arguments).state_dict()


@dataclass(frozen=True)
class _TorchvisionEntry:
    architecture: str
    tag: str | None  # selects one of the architecture's pretrained weights

    @property
    def is_inception(self) -> bool:
        return self.architecture in ("inception_v3", "googlenet")

    @property
    def _weights(self) -> Any:
        from torchvision import models

        return models.get_model_weights(self.architecture)[self.tag or "DEFAULT"]

    def list_architectures(self) -> list[str]:
        from torchvision import models

        return models.list_models(models)  # only classifiers, because building a detector downloads its backbone

    def list_tags(self) -> list[str]:
        from torchvision import models

        return list(models.get_model_weights(self.architecture).__members__)

    def build_network(self, config: ModelZooConfig, image_shape: Shape, class_count: int) -> nn.Module:
        from torchvision import models

        arguments = _drop_none_values(
            dropout=config.dropout, stochastic_depth_prob=config.drop_path, transform_input=config.transform_input
        )
        if self.is_inception:
            arguments |= {"aux_logits": False, "init_weights": False}
        if self.architecture.startswith("vit_"):
            arguments["image_size"] = image_shape[1]
        return models.get_model(self.architecture, num_classes=class_count, **arguments)

    def get_normalization(self) -> Normalization:
        if self.is_inception:  # these weights were ported from TensorFlow and expect inputs in [-1, 1]
            return (0.5,), (0.5,)
        transform = self._weights.transforms()
        return tuple(transform.mean), tuple(transform.std)

    def get_license(self) -> str | None:
        return self._weights.meta.get("license")

    def download_weights(self, image_shape: Shape) -> dict[str, Tensor]:
        from torchvision import models

        return models.get_model(self.architecture, weights=self._weights, progress=False).state_dict()


def find_zoo_entry(name: str) -> _TimmEntry | _TorchvisionEntry:
    """Look up `LIBRARY/ARCHITECTURE[.TAG]`. Raise `InputError` if the library has no such architecture or tag."""
    if not (match := _NETWORK_NAME.fullmatch(name)):
        raise InputError(f"{name!r} is not a name such as timm/resnet18, timm/resnet18.a1_in1k or torchvision/resnet18")
    library, architecture, tag = match.groups()
    entry = (_TimmEntry if library == "timm" else _TorchvisionEntry)(architecture, tag)
    if architecture not in (architectures := entry.list_architectures()):
        suggestion = format_suggestion(architecture, architectures)
        raise InputError(f"{library} has no network {architecture!r}: {suggestion:.200}")
    if tag and tag not in entry.list_tags():
        raise InputError(f"{architecture} has no weights {tag!r}: {format_suggestion(tag, entry.list_tags())}")
    return entry


def build_zoo_network(name: str, config: ModelZooConfig, image_shape: Shape, class_count: int) -> nn.Module:
    """Build the network `name` with newly initialized weights, even if `name` has a pretrained tag."""
    try:
        return find_zoo_entry(name).build_network(config, image_shape, class_count)
    except (TypeError, AssertionError) as error:
        raise InputError(
            f"{name} cannot be built with these options for images of shape {image_shape}: {error}"
        ) from None


def drop_auxiliary_heads(name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove the tensors of auxiliary classifiers, because Inception and GoogLeNet are built without them."""
    if not name.startswith(MODEL_ZOO_PREFIXES):
        return tensors
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(_AUXILIARY_HEAD_PREFIXES)}


def validate_transform_input(spec: ModelSpec) -> None:
    """Require an explicit `transform_input` for external Inception and GoogLeNet weights.

    torchvision enables the option implicitly for pretrained models, and a state dict does not record it.
    """
    entry = find_zoo_entry(spec.network) if spec.network.startswith(MODEL_ZOO_PREFIXES) else None
    if not (isinstance(entry, _TorchvisionEntry) and entry.is_inception) or "transform_input" in (spec.options or {}):
        return
    if set(spec.mean + spec.std) != {0.5}:  # a mean and std of 0.5 already produce the transform's output range
        raise InputError(
            f"a state dict of {spec.network} does not record transform_input. Pass --network-options "
            "transform_input=true if the network was built with pretrained weights, or transform_input=false otherwise"
        )


def get_pretrained_normalization(name: str) -> Normalization:
    """Return the mean and standard deviation that the pretrained weights expect, without downloading them."""
    if not (entry := find_zoo_entry(name)).list_tags():
        raise InputError(f"{name} has no pretrained weights")
    return entry.get_normalization()


def download_pretrained_weights(name: str, image_shape: Shape) -> dict[str, Tensor]:
    """Return the pretrained state dict of the network `name`, adapted to `image_shape`."""
    entry = find_zoo_entry(name)
    try:
        return entry.download_weights(image_shape)
    except Exception as error:  # the libraries and their HTTP clients have no common exception type
        raise TrainyardError(
            f"cannot download the weights of {name}: {str(error).strip().splitlines()[0]}. "
            "Without access to the model hub, set init.weights to a weights file"
        ) from None


def _drop_none_values(**arguments: object) -> dict[str, object]:
    return {name: value for name, value in arguments.items() if value is not None}
