"""Reads, loads and selects the tensors of a state dict."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainyard.errors import InputError
from trainyard.runtime.device_transfer import transfer_tensors

NETWORK_PREFIX = "network."

#: Packages whose layers never change the shape or dtype of a buffer.
_LIBRARY_MODULE_PREFIXES = ("torch.", "torchvision.", "timm.", "trainyard.")
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_EXAMPLE_COUNT = 6


def strip_wrapper_prefixes(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Remove the name prefixes that DistributedDataParallel and torch.compile add."""
    return {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in tensors.items()}


def get_state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `model` without non-tensor extra state."""
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def load_state_tensors(model: nn.Module, tensors: Mapping[str, Tensor], origin: object) -> None:
    """Copy `tensors` into `model`. Raise `InputError`, which names `origin`, if their names or shapes differ."""
    sources = strip_wrapper_prefixes(tensors)
    _materialize_tensors(model, sources)
    targets = strip_wrapper_prefixes(get_state_tensors(model))
    mismatches = {
        "missing": [name for name in targets if name not in sources and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in sources if name not in targets],
        "with a different shape": [
            name for name in targets if name in sources and sources[name].shape != targets[name].shape
        ],
    }
    if messages := [f"{len(names)} {kind} ({', '.join(names[:3])})" for kind, names in mismatches.items() if names]:
        raise InputError(f"the tensors of {origin} do not fit the network: {'; '.join(messages)}")
    device = next((tensor.device for tensor in targets.values()), torch.device("cpu"))
    for name, tensor in transfer_tensors(sources, device).items():
        targets[name].copy_(tensor)


def _materialize_tensors(model: nn.Module, sources: Mapping[str, Tensor]) -> None:
    """Give lazy tensors, and buffers that custom layers reassign in training, the shape and dtype of `sources`."""
    for name, source in sources.items():
        path, _, attribute = name.rpartition(".")
        try:
            layer = model.get_submodule(path)
            target = getattr(layer, attribute)
        except AttributeError:
            continue
        if is_lazy(target):
            target.materialize(source.shape)
        elif is_custom_buffer(layer, attribute) and (target is None or target.shape != source.shape):
            setattr(layer, attribute, source.float() if source.is_floating_point() else source.clone())
        elif is_custom_buffer(layer, attribute) and source.is_floating_point() != target.is_floating_point():
            setattr(layer, attribute, target.to(torch.float32 if source.is_floating_point() else source.dtype))


def is_custom_buffer(layer: nn.Module, name: str) -> bool:
    """Return whether `name` is a buffer of a user-defined `layer`, including a buffer registered as None."""
    if type(layer).__module__.startswith(_LIBRARY_MODULE_PREFIXES):
        return False
    with suppress(AttributeError):
        layer.get_buffer(name)
        return True
    return False


def select_tensors(
    names: Iterable[str], patterns: Iterable[str], setting: str, *, match_substrings: bool = False
) -> set[str]:
    """Return the `names` that `patterns` select.

    Args:
        names: The names of all tensors.
        patterns: Each adds its matches, or after a `!` removes them. A first pattern with `!` starts from all names.
            A pattern may omit `NETWORK_PREFIX`.
        setting: The name of the setting that holds `patterns`, for the error message.
        match_substrings: Whether a pattern that matches no whole name matches the names that contain it.

    Raises:
        InputError: A pattern matches no name.
    """
    short_names = {name: name.removeprefix(NETWORK_PREFIX) for name in names}
    selected: set[str] = set()
    for index, pattern in enumerate(patterns):
        glob = pattern.removeprefix("!")
        matches = {
            name
            for name, short_name in short_names.items()
            if fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(short_name, glob)
        }
        if match_substrings and not matches:
            matches = {name for name in short_names if glob in name}
        if not matches:
            candidates = list(short_names.values())
            examples = dict.fromkeys([*candidates[:: len(candidates) // _EXAMPLE_COUNT + 1], *candidates[-1:]])
            raise InputError(f"{setting}: {pattern!r} matches no tensor; names look like {', '.join(examples)}")
        if glob == pattern:
            selected |= matches
        else:
            selected = (selected if index else set(short_names)) - matches
    return selected
