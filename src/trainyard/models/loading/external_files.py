"""Extracts state dicts from third-party checkpoints, without executing any code that a file references."""

import io
import logging
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from trainyard.errors import InputError
from trainyard.models.state_dict import strip_wrapper_prefixes
from trainyard.storage import parse_storage_path
from trainyard.storage.path import StoragePath

log = logging.getLogger(__name__)

StateDict = dict[str, Tensor]

_MAX_COMPRESSION_RATIO = 20
_MAX_LISTED_KEYS = 12
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_AVERAGED_KEY = re.compile(r"(^|[._])(ema|swa|avg|averaged?)([._]|$)", re.IGNORECASE)
_TENSOR_REBUILD_FUNCTIONS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
#: No training script pickles these globals, so a file that references one is malicious.
_BLOCKED_GLOBAL = re.compile(
    r"(os|posix|nt|sys|subprocess|shutil|socket|runpy)\.\w+|(builtins|__builtin__)\.(eval|exec|open)"
)
_PICKLED_MODEL_HINT = "A file that needs code to load is rejected: save model.state_dict() instead"
_TENSORFLOW_FILENAME = re.compile(r".*(\.(index|meta|pb|h5|keras|data-\d+-of-\d+)|\.ckpt-\d+)")
#: The last bytes of a single-file checkpoint of TensorFlow 1 or TF-Slim.
_TENSORFLOW_MAGIC = bytes.fromhex("57fb808b247547db")


def read_state_dict(content: bytes, origin: object, weights_key: str | None = None) -> StateDict:
    """Extract a state dict from the safetensors or `torch.save` file `content`.

    `weights_key` selects a state dict or a tensor name prefix. Without it, averaged (EMA or SWA) weights take
    precedence. Raises `InputError`, which names `origin`, if the file is unreadable or the selection is ambiguous.
    """
    if any(name.endswith("/constants.pkl") for name in list_zip_members(content, origin)):
        raise InputError(
            f"{origin} is a TorchScript file, which contains code: pass a function that loads it with torch.jit.load"
        )
    try:
        checkpoint = safetensors.torch.load(content) if is_safetensors(content) else _unpickle_checkpoint(content)
    except Exception:  # unpickling a corrupt file can raise any exception
        raise InputError(
            f"{origin} is corrupt, or is not a safetensors, PyTorch checkpoint, torch.export or ONNX file. "
            f"{_PICKLED_MODEL_HINT}"
        ) from None
    if not (state_dicts := _find_state_dicts(checkpoint)):
        raise InputError(f"{origin} contains no state dict. {_PICKLED_MODEL_HINT}")
    if weights_key:
        return _select_state_dict_by_key(state_dicts, weights_key, origin)
    return _select_default_state_dict(state_dicts, origin)


def is_safetensors(content: bytes) -> bool:
    return content[8:9] == b"{" and int.from_bytes(content[:8], "little") < len(content)


def list_zip_members(content: bytes, origin: object) -> list[str]:
    """Return the member names of the zip archive `content`, or an empty list if it is not a zip archive.

    Raises `InputError` for a decompression bomb. PyTorch never writes compressed archives, but it does read them.
    """
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_COMPRESSION_RATIO * len(content):
            raise InputError(f"{origin} unpacks to more than the limit of {_MAX_COMPRESSION_RATIO} times its size")
        return archive.namelist()
    return []


def align_tensor_names(tensors: Mapping[str, Tensor], network_tensors: Mapping[str, Tensor]) -> StateDict:
    """Strip the prefix, such as `model.`, that makes the names of `tensors` match those of `network_tensors`.

    Raises `InputError` if several prefixes match, or if stripping the prefix would discard layers.
    """
    tensors = strip_wrapper_prefixes(tensors)
    expected_names = set(strip_wrapper_prefixes(network_tensors))
    match_counts = Counter(
        prefix for name in tensors for prefix in _list_prefixes(name) if name.removeprefix(prefix) in expected_names
    )
    max_count = max(match_counts.values(), default=0)
    averaged_prefixes = [
        prefix for prefix, count in match_counts.items() if _AVERAGED_KEY.search(prefix) and 2 * count >= max_count
    ]
    regular_prefixes = [
        prefix for prefix, count in match_counts.items() if count == max_count and prefix not in averaged_prefixes
    ]
    if not match_counts or (regular_prefixes == [""] and not averaged_prefixes):
        return tensors
    if len(candidates := averaged_prefixes or regular_prefixes) > 1:
        keys = ", ".join(sorted(prefix.rstrip(".") for prefix in candidates))
        raise InputError(f"the checkpoint has several copies of the network. Select one with --weights-key: {keys}")
    prefix = candidates[0]
    unexpected_weights = [
        name
        for name, tensor in tensors.items()
        if tensor.ndim > 1 and name.endswith("weight") and not name.startswith((*averaged_prefixes, *regular_prefixes))
    ]
    if unexpected_weights:
        raise InputError(
            f"the checkpoint has layers outside {prefix!r}, such as {unexpected_weights[0]}. "
            f"If the network does not need them, pass --weights-key {prefix.rstrip('.')}"
        )
    if not averaged_prefixes:
        return _extract_by_prefix(tensors, prefix)
    log.info("using the averaged weights under %r", prefix)
    # Averaged weights may omit BatchNorm's running statistics, which then come from the regular weights.
    regular_tensors = _extract_by_prefix(tensors, regular_prefixes[0]) if regular_prefixes else {}
    fallback_tensors = {name: tensor for name, tensor in regular_tensors.items() if name in expected_names}
    return fallback_tensors | _extract_by_prefix(tensors, prefix)


def _list_prefixes(name: str) -> list[str]:
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))]


def _extract_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> StateDict:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _find_state_dicts(checkpoint: object) -> dict[str, StateDict]:
    """Return each state dict in `checkpoint` by its key. A bare state dict has the empty key."""
    if not isinstance(checkpoint, dict):
        return {}
    state_dicts = {key: tensors for key, value in checkpoint.items() if (tensors := _parse_state_dict(value))}
    for key, value in checkpoint.items():
        if isinstance(value, dict) and key not in state_dicts:
            for nested_key in _STATE_DICT_KEYS:
                if tensors := _parse_state_dict(value.get(nested_key)):
                    state_dicts[f"{key}.{nested_key}"] = tensors
    state_dicts.update(_find_callback_averages(checkpoint.get("callbacks")))
    return state_dicts or ({"": tensors} if (tensors := _parse_state_dict(checkpoint)) else {})


def _parse_state_dict(value: object) -> StateDict:
    """Return the tensors of `value` if it is a dict in which most entries are tensors, and otherwise an empty dict."""
    if not isinstance(value, dict):
        return {}
    items = {name: item for name, item in value.items() if isinstance(name, str) and not name.endswith("_extra_state")}
    tensors = {name: item.detach() for name, item in items.items() if isinstance(item, Tensor)}
    if 2 * len(tensors) <= len(items):
        return {}
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("n_averaged")}


def _find_callback_averages(callbacks: object) -> Iterator[tuple[str, StateDict]]:
    """Yield the key and tensors of each usable weight average in the callback states of a Lightning checkpoint."""
    states = [state for state in callbacks.values() if isinstance(state, dict)] if isinstance(callbacks, dict) else []
    for state in states:
        for key, value in state.items():
            tensors = _parse_state_dict(value) if _AVERAGED_KEY.search(str(key)) else {}
            # SWA computes BatchNorm's statistics only after training, when it copies its average to the state dict.
            has_batch_norm = any(name.endswith("running_mean") for name in tensors)
            is_incomplete = "n_averaged" in state and (has_batch_norm or not state["n_averaged"])
            if tensors and not is_incomplete:
                yield key, tensors


def _select_default_state_dict(state_dicts: dict[str, StateDict], origin: object) -> StateDict:
    # Prefer dicts with layer weights, because metrics such as `avg_loss` are also saved as tensors.
    with_weights = {key: tensors for key, tensors in state_dicts.items() if any("weight" in name for name in tensors)}
    state_dicts = with_weights or state_dicts
    averaged_keys = [key for key in state_dicts if _AVERAGED_KEY.search(str(key))]
    standard_keys = [key for key in _STATE_DICT_KEYS if key in state_dicts]
    regular_keys = standard_keys[:1] or [key for key in state_dicts if key not in averaged_keys]
    if len(candidates := averaged_keys or regular_keys) > 1:
        raise InputError(f"{origin} has several state dicts. Select one with --weights-key: {_format_keys(candidates)}")
    if not averaged_keys:
        return state_dicts[regular_keys[0]]
    log.info("using the averaged weights under %r", averaged_keys[0])
    averaged = strip_wrapper_prefixes(state_dicts[averaged_keys[0]])
    regular = strip_wrapper_prefixes(state_dicts[regular_keys[0]]) if regular_keys else {}
    return regular | averaged if averaged.keys() < regular.keys() else averaged


def _select_state_dict_by_key(state_dicts: dict[str, StateDict], weights_key: str, origin: object) -> StateDict:
    """Select by `weights_key`, which is either the key of a state dict or a tensor name prefix within one."""
    if weights_key in state_dicts:
        return state_dicts[weights_key]
    for tensors in state_dicts.values():
        if matches := _extract_by_prefix(strip_wrapper_prefixes(tensors), f"{weights_key.rstrip('.')}."):
            return matches
    prefixes = [name.partition(".")[0] for tensors in state_dicts.values() for name in strip_wrapper_prefixes(tensors)]
    available_keys = _format_keys([*state_dicts, *prefixes])
    raise InputError(f"{origin} has no tensors under weights_key={weights_key!r}; available keys: {available_keys}")


def _format_keys(keys: Iterable[object]) -> str:
    return ", ".join([str(key) for key in dict.fromkeys(keys) if key][:_MAX_LISTED_KEYS])


def _unpickle_checkpoint(content: bytes) -> object:
    restricted_pickle = SimpleNamespace(
        __name__=__name__,
        Unpickler=_RestrictedUnpickler,
        load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
    )
    # `weights_only=True` fails on the first unknown object, such as the argparse.Namespace of a training script.
    return torch.load(io.BytesIO(content), map_location="cpu", pickle_module=restricted_pickle, weights_only=False)


class _RestrictedUnpickler(pickle.Unpickler):
    """Restores tensors and built-in containers. Every other global becomes a `_Placeholder` and is not imported."""

    def find_class(self, module: str, name: str) -> Any:
        if _BLOCKED_GLOBAL.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(name)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch._utils" and name in _TENSOR_REBUILD_FUNCTIONS:
            rebuild_tensor = pickle.Unpickler.find_class(self, module, name)
            # The wrapper keeps a pickle from setting attributes on PyTorch's function.
            return lambda *arguments: rebuild_tensor(*arguments)
        return type("Placeholder", (_Placeholder,), {})


class _Placeholder(dict[object, object]):
    """Accepts every unpickling operation, and retains only mapping items."""

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls)

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_: object) -> "_Placeholder":
        return _Placeholder()

    def _discard_value(self, _: object) -> None:
        pass

    __setstate__ = append = extend = add = _discard_value


def reject_tensorflow_filename(name: str) -> None:
    """Raise `InputError` if `name` has the suffix of a TensorFlow checkpoint."""
    if _TENSORFLOW_FILENAME.fullmatch(name):
        raise _create_tensorflow_error(name)


def reject_tensorflow_checkpoint(location: StoragePath, content: bytes | None) -> None:
    """Raise `InputError` for a TensorFlow checkpoint. `content` is None if `location` is a directory or a prefix."""
    reject_tensorflow_filename(str(location))
    if content is not None:
        is_tensorflow = content.endswith(_TENSORFLOW_MAGIC)
    else:
        has_index_file = parse_storage_path(f"{location}.index").exists()
        is_tensorflow = has_index_file or any(map(_TENSORFLOW_FILENAME.fullmatch, location.list_files()))
    if is_tensorflow:
        raise _create_tensorflow_error(location)


def _create_tensorflow_error(origin: object) -> InputError:
    return InputError(
        f"{origin} is a TensorFlow checkpoint, which trainyard does not read. Use PyTorch weights of the same network. "
        "For example, model=timm/inception_v3.tf_in1k init.weights=pretrained is a port of TF-Slim's Inception v3"
    )
