"""Loads a model from a run, a step's output, a checkpoint, a state dict, a graph file or a custom function.

A graph file is an ONNX file or a torch.export archive.
"""

import logging
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.architectures.adapters import ImportedModel, LogitsAdapter
from trainyard.models.architectures.builder import (
    build_model,
    infer_class_count,
    resolve_network_options,
    validate_model_shapes,
    wrap_network,
)
from trainyard.models.architectures.model_zoo import drop_auxiliary_heads, validate_transform_input
from trainyard.models.checkpoints.layout import resolve_run_link
from trainyard.models.checkpoints.reader import RunReader
from trainyard.models.checkpoints.serialization import (
    Checkpoint,
    CheckpointMetadata,
    deserialize_checkpoint,
    parse_checkpoint_metadata,
)
from trainyard.models.checkpoints.training_hashes import find_training_images_file, read_training_images_file
from trainyard.models.custom_code import hash_source_files, parse_option_values
from trainyard.models.export.served_metadata import restrict_graph_metadata
from trainyard.models.loading.external_files import (
    align_tensor_names,
    is_safetensors,
    list_zip_members,
    read_state_dict,
    reject_tensorflow_checkpoint,
)
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.models.loading.pt2_model import Pt2Model, is_pt2_archive
from trainyard.models.spec import ModelSpec, Shape
from trainyard.models.state_dict import get_state_tensors, load_state_tensors
from trainyard.runtime.rng import fork_rng, is_stochastic
from trainyard.schemas.results.model import MODEL_FILE
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.settings.model_steps import ModelSettings, StandaloneModelSettings
from trainyard.schemas.settings.parsing import parse_pairs
from trainyard.schemas.settings.registry import NETWORKS, is_custom_reference
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import RESULT_FILE, BaseResult
from trainyard.storage.model_repository import resolve_current_version
from trainyard.storage.path import StoragePath
from trainyard.storage.reader import ArtifactReader
from trainyard.storage.redaction import MASK, redact_settings

log = logging.getLogger(__name__)

#: The values of `ModelSpec.network` for a model that was imported from a graph file.
ONNX_FORMAT, PT2_FORMAT = "ONNX", "torch.export"

_GRAPH_FORMATS = (ONNX_FORMAT, PT2_FORMAT)
#: A checkpoint embeds a graph file as a uint8 tensor of this name, so that evaluate can pass it to later steps.
_GRAPH_TENSOR_NAME = "file"
_ONNX_FIRST_BYTE = b"\x08"  # the protobuf tag of `ir_version`
_DEFAULT_IMAGE_SHAPE = (3, 32, 32)
_DEFAULT_CLASS_COUNT = 10


def load_model(reference: str, settings: ModelSettings, image_shape: Shape, classes: list[str]) -> LoadedModel:
    """Load the model at `reference`. `image_shape` and `classes` apply if the model does not record its own."""
    if is_custom_reference(reference):
        return _load_from_function(reference, settings, image_shape, classes)
    location = parse_storage_path(reference)
    content = _read_checkpoint_or_bytes(location)
    if isinstance(content, Checkpoint):
        return restore_model(content, settings, location)
    if graph_format := _detect_graph_format(content, location):
        return _load_from_graph_file(graph_format, content, location, settings, image_shape, classes)
    tensors = read_state_dict(content, location, settings.weights_key)
    return _load_from_state_dict(tensors, location, settings, image_shape, classes)


def load_model_for_dataset(reference: str, settings: ModelSettings, dataset: PrepareResult) -> LoadedModel:
    """Load the model at `reference`, and verify that it matches the image shape and classes of `dataset`."""
    model = load_model(reference, settings, dataset.image_shape, dataset.classes)
    model.validate_dataset(dataset)
    return model.with_dataset_preprocessing(dataset)


def load_standalone_model(reference: str, settings: StandaloneModelSettings) -> LoadedModel:
    """Load the model at `reference` without a dataset, using the image shape and class count in `settings`."""
    channels, height, width = settings.image_shape or _DEFAULT_IMAGE_SHAPE
    classes = generate_class_names(settings.classes or _DEFAULT_CLASS_COUNT)
    model = load_model(reference, settings, (channels, height, width), classes)
    if settings.image_shape not in (None, model.spec.image_shape):
        raise InputError(f"image_shape cannot be applied: the model takes images of shape {model.spec.image_shape}")
    if settings.classes not in (None, len(model.spec.classes)):
        raise InputError(f"classes={settings.classes} cannot be applied: the model has {len(model.spec.classes)}")
    return model


def generate_class_names(class_count: int) -> list[str]:
    """Return placeholder names for a model that does not record its class names."""
    return [f"class {index}" for index in range(class_count)]


def read_checkpoint_or_state_dict(location: StoragePath, step: int | None = None) -> Checkpoint | dict[str, Tensor]:
    """Read the weights of a run, an output or a file. For a run, `step` defaults to that of the best checkpoint."""
    if step is not None:
        run = RunReader(resolve_run_link(location))
        return _attach_run_status(run.read_step(step), run)
    if isinstance(content := _read_checkpoint_or_bytes(location), Checkpoint):
        return content
    if graph_format := _detect_graph_format(content, location):
        raise InputError(
            f"{location} is a traced graph ({graph_format}), whose tensors fit no network: use a state dict"
        )
    return read_state_dict(content, location)


def restore_model(checkpoint: Checkpoint, settings: ModelSettings, origin: object) -> LoadedModel:
    """Rebuild the model in `checkpoint`. Custom code runs only if `settings.network` names it."""
    spec = checkpoint.metadata.model
    if is_custom_reference(spec.network) and spec.network not in (settings.network or "").split(","):
        raise InputError(
            f"{origin} requires the code in {spec.network}, and trainyard never runs code that a file names. "
            f"If you trust that code, pass --network {spec.network}, or overrides=network={spec.network} to a component"
        )
    if is_custom_reference(spec.network):
        spec = _restore_credentials(spec, settings, origin)
    _reject_conflicting_settings(spec, settings, origin)
    checkpoint = checkpoint.with_metadata(model=spec)
    return _create_loaded_model(restore_module(None, checkpoint, origin), checkpoint)


def _restore_credentials(spec: ModelSpec, settings: ModelSettings, origin: object) -> ModelSpec:
    """Return `spec` with the credentials in `settings.network_options`, if an export has removed them from it."""
    field_name = "arguments" if spec.options is None else "options"
    stored_options = getattr(spec, field_name)
    options = stored_options | parse_option_values(parse_pairs(settings.network_options))
    if redact_settings(options) != stored_options:
        return spec
    if masked_names := ", ".join(name for name, value in options.items() if MASK in str(value)):
        log.warning("%s does not store %s. If the network needs it, pass it in --network-options", origin, masked_names)
    return spec.model_copy(update={field_name: options})


def restore_module(module: nn.Module | None, checkpoint: Checkpoint, origin: object) -> nn.Module:
    """Return a module in evaluation mode with the weights of `checkpoint`.

    An existing `module` of the same architecture is reused only for a built-in network, because other networks may
    cache values that they derived from their previous weights.
    """
    spec = checkpoint.metadata.model
    if spec.network in _GRAPH_FORMATS:
        module = wrap_network(_open_graph(spec.network, get_embedded_graph(checkpoint), origin), spec)
        infer_class_count(module, spec.image_shape)
        return module
    if module is None or spec.network not in NETWORKS:
        module = _build_eval_module(spec)
    _load_weights(module, _get_serialized_submodule(module, spec), checkpoint.model_tensors, spec, origin)
    return module


def get_embedded_graph(checkpoint: Checkpoint) -> bytes:
    """Return the graph file that the `checkpoint` of an imported model embeds."""
    return checkpoint.tensors[_GRAPH_TENSOR_NAME].numpy().tobytes()


def _read_checkpoint_or_bytes(location: StoragePath) -> Checkpoint | bytes:
    """Return the checkpoint at `location`, or the raw content of a file in any other format."""
    if not location.exists():
        return _read_directory_checkpoint(resolve_current_version(resolve_run_link(location)))
    content = location.read()
    if parse_checkpoint_metadata(content, location):
        checkpoint = deserialize_checkpoint(content, location)
        trained_on = checkpoint.metadata.trained_on or find_training_images_file(location, content)
        checkpoint = checkpoint.with_metadata(trained_on=trained_on)
        run = RunReader.from_checkpoint_path(location)
        return _attach_run_status(checkpoint, run) if run else checkpoint
    reject_tensorflow_checkpoint(location, content)
    return content


def _read_directory_checkpoint(directory: StoragePath) -> Checkpoint:
    run = RunReader(directory)
    if checkpoint := run.read_best_checkpoint():
        return _attach_run_status(checkpoint, run)
    if RESULT_FILE in run.files:
        artifact = ArtifactReader.open(directory, BaseResult)
        if MODEL_FILE in artifact.result.files:
            checkpoint = deserialize_checkpoint(artifact.read(MODEL_FILE), directory / MODEL_FILE)
            trained_on = checkpoint.metadata.trained_on or read_training_images_file(artifact)
            return checkpoint.with_metadata(trained_on=trained_on)
    reject_tensorflow_checkpoint(directory, None)
    raise InputError(
        f"there is no model at {directory}: specify a run with a checkpoint, a finished output of evaluate or export, "
        "a weights file, or package.module:function"
    )


def _attach_run_status(checkpoint: Checkpoint, run: RunReader) -> Checkpoint:
    """Record whether `run` finished, which was unknown when `checkpoint` was saved."""
    return checkpoint.with_metadata(unfinished=run.get_unfinished_reason())


def _load_from_function(reference: str, settings: ModelSettings, image_shape: Shape, classes: list[str]) -> LoadedModel:
    if settings.network and reference not in settings.network.split(","):
        _reject_settings(["network"], f"{reference}, which builds the network")
    if settings.weights_key:
        _reject_settings(["weights_key"], f"{reference}, which loads the weights")
    arguments = parse_option_values(parse_pairs(settings.network_options))
    spec = ModelSpec(network=reference, options=None, arguments=arguments, image_shape=image_shape, classes=classes)
    spec = _add_normalization(spec, settings)
    module = _build_eval_module(spec)
    return _snapshot_module(module, _resolve_classes(module, spec))


def _detect_graph_format(content: bytes, file: StoragePath) -> str | None:
    if is_safetensors(content):
        return None
    if is_pt2_archive(list_zip_members(content, file)):
        return PT2_FORMAT
    return ONNX_FORMAT if content.startswith(_ONNX_FIRST_BYTE) or file.name.endswith(".onnx") else None


def _open_graph(graph_format: str, content: bytes, origin: object) -> ImportedModel:
    if graph_format == PT2_FORMAT:
        list_zip_members(content, origin)  # rejects a decompression bomb
        return Pt2Model(content, origin)
    from trainyard.models.loading.onnx_model import OnnxModel

    return OnnxModel(content, origin)


def _load_from_graph_file(
    graph_format: str,
    content: bytes,
    file: StoragePath,
    settings: ModelSettings,
    image_shape: Shape,
    classes: list[str],
) -> LoadedModel:
    if graph_format == ONNX_FORMAT:
        from trainyard.models.loading.onnx_model import inline_external_data

        content = inline_external_data(content, file)
    graph = _open_graph(graph_format, content, file)
    export_metadata = CheckpointMetadata.parse_document(graph.metadata_json, file) if graph.metadata_json else None
    if export_metadata:
        _reject_conflicting_settings(export_metadata.model, settings, file)
        classes = export_metadata.model.classes
    else:
        inapplicable_names = [name for name in ("network", "network_options", "weights_key") if getattr(settings, name)]
        _reject_settings(inapplicable_names, f"{file}, which contains a complete model")
        classes = graph.classes or classes
    image_shape = graph.resolve_image_shape(image_shape)
    spec = ModelSpec(network=graph_format, options=None, image_shape=image_shape, classes=classes)
    if not export_metadata:
        spec = _add_normalization(spec, settings)
    module = wrap_network(graph, spec)
    spec = _resolve_classes(module, spec)
    if export_metadata:
        # The code digests and test metrics describe the source checkpoint, not this converted file.
        changes = {"model": spec, "code": {}, "test_accuracy": None, "test_images": None}
        trained_on = export_metadata.trained_on or find_training_images_file(file, content)
        metadata = export_metadata.model_copy(update=changes | {"trained_on": trained_on})
        content = restrict_graph_metadata(content, export_metadata)
    else:
        metadata = CheckpointMetadata(model=spec)
    tensors = {_GRAPH_TENSOR_NAME: torch.from_numpy(np.frombuffer(content, np.uint8).copy())}
    return _create_loaded_model(module, Checkpoint(metadata, tensors))


def _load_from_state_dict(
    tensors: dict[str, Tensor], origin: StoragePath, settings: ModelSettings, image_shape: Shape, classes: list[str]
) -> LoadedModel:
    if not (settings.network and settings.mean and settings.std):
        raise InputError(
            f"{origin} is a plain state dict, so pass its --network and the --mean and --std that it was trained with "
            "(0 and 1 if the network takes raw pixels in [0, 1])"
        )
    options = resolve_network_options(settings.network, parse_pairs(settings.network_options))
    spec = ModelSpec(network=settings.network, options=options, image_shape=image_shape, classes=classes)
    spec = _add_normalization(spec, settings)
    validate_transform_input(spec)
    try:
        return _build_with_state_dict(tensors, spec, origin)
    except InputError:
        if len(classes) == 2:  # a binary classifier may have a single output
            with suppress(InputError):
                return _build_with_state_dict(tensors, spec.model_copy(update={"one_logit": True}), origin)
        raise


def _build_with_state_dict(tensors: dict[str, Tensor], spec: ModelSpec, origin: StoragePath) -> LoadedModel:
    module = _build_eval_module(spec)
    network = module.get_submodule("network")
    tensors = drop_auxiliary_heads(spec.network, align_tensor_names(tensors, network.state_dict()))
    _load_weights(module, network, tensors, spec, origin)
    validate_model_shapes(module, spec.image_shape, len(spec.classes))
    return _snapshot_module(module, spec)


def _build_eval_module(spec: ModelSpec) -> nn.Module:
    with fork_rng():  # makes randomly initialized state that is not in the state dict reproducible
        return build_model(spec).to("cpu", torch.float32).eval()


def _load_weights(
    module: nn.Module, submodule: nn.Module, tensors: dict[str, Tensor], spec: ModelSpec, origin: object
) -> None:
    """Load `tensors` into `submodule` before the first forward pass of `module`, which may cache derived values."""
    if not isinstance(module, LogitsAdapter):
        load_state_tensors(submodule, tensors, origin)
        return
    try:
        load_state_tensors(submodule, tensors, origin)
    except InputError:  # a custom network may create layers in its first forward pass
        infer_class_count(module, spec.image_shape)
        load_state_tensors(submodule, tensors, origin)
        module.train()  # networks discard their cached values when they enter training mode
    infer_class_count(module, spec.image_shape)


def _get_serialized_submodule(module: nn.Module, spec: ModelSpec) -> nn.Module:
    """Return the module that a checkpoint stores. A function's model keeps its tensor names unless it is normalized."""
    return module.get_submodule("network") if spec.options is None and spec.standardise == "none" else module


def _create_loaded_model(module: nn.Module, checkpoint: Checkpoint) -> LoadedModel:
    spec = checkpoint.metadata.model
    pixels = torch.rand(2, *spec.image_shape, generator=torch.Generator().manual_seed(0))
    return LoadedModel(
        module,
        checkpoint,
        source_hashes=hash_source_files(spec.network),
        is_stochastic=isinstance(module, LogitsAdapter) and is_stochastic(module, pixels),
        outputs_probabilities=isinstance(module, LogitsAdapter) and _has_softmax_output(module, pixels),
    )


def _has_softmax_output(module: nn.Module, pixels: Tensor) -> bool:
    with torch.no_grad(), fork_rng():
        outputs = module(pixels.clone())
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def _snapshot_module(module: nn.Module, spec: ModelSpec) -> LoadedModel:
    """Pair `module` with a new checkpoint of its current weights."""
    state = get_state_tensors(_get_serialized_submodule(module, spec))
    tensors = {name: tensor.clone() for name, tensor in state.items()}
    return _create_loaded_model(module, Checkpoint(CheckpointMetadata(model=spec), tensors))


def _resolve_classes(module: nn.Module, spec: ModelSpec) -> ModelSpec:
    """Replace the class names of `spec` with placeholders if `module` outputs a different number of logits."""
    class_count = infer_class_count(module, spec.image_shape)
    if class_count == len(spec.classes):
        return spec
    return spec.model_copy(update={"classes": generate_class_names(class_count)})


def _add_normalization(spec: ModelSpec, settings: ModelSettings) -> ModelSpec:
    """Return `spec` with channel standardization by `settings.mean` and `settings.std`, if either is set."""
    if not settings.mean and not settings.std:
        return spec
    mean = settings.mean or (0.0,)
    std = settings.std or (1.0,)
    channels = spec.image_shape[0]
    if not {len(mean), len(std)} <= {1, 3} or max(mean + std) > 1:
        raise InputError(f"mean and std need 1 or {channels} values each, for pixels in [0, 1] rather than 0 to 255")
    return spec.model_copy(update={"standardise": "channel", "mean": mean, "std": std})


def _reject_conflicting_settings(spec: ModelSpec, settings: ModelSettings, origin: object) -> None:
    """Raise `InputError` for `settings` that differ from the stored `spec`. Repeating a stored value is allowed."""
    stored_options = spec.arguments if spec.options is None else spec.options
    requested_options = parse_pairs(settings.network_options)
    if requested_options and spec.network not in _GRAPH_FORMATS:
        requested_options = resolve_network_options(spec.network, stored_options | requested_options)
    # A custom reference only authorizes its code, and a pipeline passes the references of all its models together.
    networks = [name for name in (settings.network or "").split(",") if name and not is_custom_reference(name)]
    conflicts = {
        "network": networks and spec.network not in networks,
        "network_options": requested_options and requested_options != stored_options,
        "mean": settings.mean and settings.mean != (spec.mean or (0,)),
        "std": settings.std and settings.std != (spec.std or (1,)),
        "weights_key": settings.weights_key,
    }
    conflicting_names = [name for name, is_conflicting in conflicts.items() if is_conflicting]
    _reject_settings(conflicting_names, f"{origin}, which stores its configuration")


def _reject_settings(setting_names: list[str], model_description: str) -> None:
    if setting_names:
        raise InputError(f"{' and '.join(setting_names)} cannot be applied to {model_description}: remove the setting")
