"""The export step. A model file is written only after it has been reloaded and has reproduced the model's logits."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch.export import ExportedProgram

from trainyard.errors import TrainyardError
from trainyard.models.architectures.adapters import LogitsAdapter
from trainyard.models.checkpoints.serialization import Checkpoint, deserialize_checkpoint
from trainyard.models.checkpoints.training_hashes import encode_training_images_file
from trainyard.models.export import formats
from trainyard.models.export.auxiliary_files import (
    build_client_files,
    encode_tensor_arrays,
    render_model_card,
    select_tensor_arrays,
)
from trainyard.models.export.formats import VERIFICATION_BATCH_SIZES, ExportFormatError, LogitsVerifier
from trainyard.models.export.served_metadata import select_served_metadata
from trainyard.models.licenses import resolve_licenses
from trainyard.models.loading.loaded_model import LoadedModel
from trainyard.models.loading.loader import ONNX_FORMAT, get_embedded_graph, load_standalone_model, restore_module
from trainyard.models.loading.onnx_model import CLASSES_KEY, METADATA_KEY
from trainyard.models.loading.pt2_model import METADATA_FILE
from trainyard.runtime.inference import ForwardFunction
from trainyard.schemas.results.model import (
    EXPORT_FILES,
    MODEL_CARD_FILE,
    MODEL_FILE,
    ONNX_FILE,
    PROGRAM_FILE,
    TRAINING_IMAGES_FILE,
    ExportResult,
)
from trainyard.schemas.settings.model_steps import ExportSettings
from trainyard.storage.path import StoragePath
from trainyard.storage.writer import ArtifactWriter

log = logging.getLogger(__name__)


def export_model(reference: str, output_directory: StoragePath, settings: ExportSettings) -> ExportResult:
    """Export the model at `reference` in every format that supports it, with its model card and client files."""
    tensors_file = f"tensors.{settings.tensors_format}"
    file_names = [*EXPORT_FILES, tensors_file] if settings.tensors else EXPORT_FILES
    with ArtifactWriter(output_directory, "export", file_names) as output:
        model = load_standalone_model(reference, settings)
        warnings = model.warnings
        if model.changed_source_files:
            model = _discard_stale_metrics(model)
        model = _record_licenses(model)
        selected_arrays = select_tensor_arrays(model.checkpoint.model_tensors, settings.tensors)

        converted = _ConvertedModel(model)
        warnings += [f"{name} was not exported: {reason}." for name, reason in converted.failure_reasons.items()]
        for warning in warnings:
            log.warning("%s", warning)

        metadata = converted.graph_metadata
        files = converted.files | build_client_files(metadata, model.temperature_scaling)
        if (training_hashes := model.checkpoint.metadata.trained_on) is not None:
            files[TRAINING_IMAGES_FILE] = encode_training_images_file(training_hashes)
        files[MODEL_CARD_FILE] = render_model_card(
            metadata=metadata,
            identity=model.identity,
            parameter_count=model.parameter_count,
            preprocessing=metadata.served_preprocessing,
            calibration=model.temperature_scaling,
            max_differences=converted.max_differences,
            batch_sizes=VERIFICATION_BATCH_SIZES,
            warnings=warnings,
            has_training_images_file=TRAINING_IMAGES_FILE in files,
        )
        if selected_arrays:
            files[tensors_file] = encode_tensor_arrays(selected_arrays, settings.tensors_format)
        for name, content in files.items():
            output.write(name, content)
        return output.commit(
            ExportResult(
                settings=settings.model_dump(),
                inputs=model.identity.input_digests,
                model=model.info,
                step=metadata.step,
                parameters=model.parameter_count,
                classes=model.spec.classes,
                preprocessing=metadata.served_preprocessing,
                calibration=model.temperature_scaling,
                pretrained_licenses=resolve_licenses(metadata),
                largest_difference=converted.max_differences,
                left_out=converted.failure_reasons,
                tensors=list(selected_arrays),
                warnings=warnings,
            )
        )


def _discard_stale_metrics(model: LoadedModel) -> LoadedModel:
    """Remove the accuracy and temperature that were measured with an earlier version of the custom code."""
    checkpoint = model.checkpoint.with_metadata(
        test_accuracy=None, test_images=None, temperature=None, logit_offsets=[], code=model.source_hashes
    )
    return replace(model, checkpoint=checkpoint)


def _record_licenses(model: LoadedModel) -> LoadedModel:
    """Resolve the licenses, which may depend on recipe keys that an export omits."""
    licenses = resolve_licenses(model.checkpoint.metadata)
    return replace(model, checkpoint=model.checkpoint.with_metadata(pretrained_licenses=licenses))


class _ConvertedModel:
    """Serializes `model` to safetensors, torch.export and ONNX, and verifies each file.

    Attributes:
        files: The content of each verified file, by file name.
        max_differences: The largest absolute logit difference between each verified file and `model`.
        failure_reasons: The reason for each file that could not be exported.
        graph_metadata: The metadata that model.onnx and model.pt2 embed.
    """

    def __init__(self, model: LoadedModel) -> None:
        self.files: dict[str, bytes] = {}
        self.max_differences: dict[str, float] = {}
        self.failure_reasons: dict[str, str] = {}
        self._model = model
        metadata = model.checkpoint.metadata
        self.graph_metadata = select_served_metadata(metadata, is_graph=True)
        self._checkpoint = Checkpoint(select_served_metadata(metadata, is_graph=False), model.checkpoint.model_tensors)
        self._verifier = LogitsVerifier(model.module, model.spec.image_shape)

        self._add_file(MODEL_FILE, self._checkpoint.to_bytes, self._load_safetensors)
        if self.failure_reasons:
            raise TrainyardError(
                f"nothing was exported, because {MODEL_FILE} failed verification: {self.failure_reasons[MODEL_FILE]}"
            )
        if isinstance(model.module, LogitsAdapter) and not self._supports_single_image(model.module):
            model.module.always_pad = True
            self._verifier = LogitsVerifier(model.module, model.spec.image_shape)
        self._add_file(PROGRAM_FILE, self._serialize_pt2, formats.load_program)
        self._add_file(ONNX_FILE, self._serialize_onnx, formats.load_onnx)

    def _add_file(self, name: str, serialize: Callable[[], bytes], load: Callable[[bytes], ForwardFunction]) -> None:
        try:
            content = serialize()
            self.max_differences[name] = self._verifier.verify_logits(load(content))
            self.files[name] = content
        except ExportFormatError as error:
            self.failure_reasons[name] = str(error).rstrip(".")

    def _supports_single_image(self, module: LogitsAdapter) -> bool:
        """Return whether `module` handles a batch of one image without padding."""
        try:
            self._verifier.verify_logits(module.forward_unpadded)
        except Exception:  # custom code can raise any exception
            return False
        return True

    @cached_property
    def _trace_result(self) -> ExportedProgram | ExportFormatError:
        """The traced program or the tracing error. Both are cached, because two formats need the slow trace."""
        try:
            return formats.trace_model(self._model.module, torch.zeros(2, *self._model.spec.image_shape))
        except ExportFormatError as error:
            return error

    def _get_program(self) -> ExportedProgram:
        if isinstance(self._trace_result, ExportFormatError):
            raise self._trace_result
        return self._trace_result

    def _serialize_pt2(self) -> bytes:
        if self._model.spec.network == ONNX_FORMAT:
            raise ExportFormatError("the model was imported from an ONNX file")
        return formats.encode_program(self._get_program(), {METADATA_FILE: self.graph_metadata.model_dump_json()})

    def _serialize_onnx(self) -> bytes:
        metadata = self.graph_metadata
        if self._model.is_stochastic:
            raise ExportFormatError("the model is stochastic, so ONNX Runtime's logits cannot be verified against it")
        if metadata.model.network == ONNX_FORMAT:
            onnx_model = formats.adapt_onnx_interface(get_embedded_graph(self._checkpoint), metadata.model)
        else:
            onnx_model = formats.convert_to_onnx(self._get_program())
        properties = {
            CLASSES_KEY: json.dumps(metadata.model.classes),
            "preprocessing": metadata.served_preprocessing.model_dump_json(),
            "calibration": self._model.temperature_scaling.model_dump_json(),
            "pretrained_licenses": json.dumps(metadata.pretrained_licenses),
            METADATA_KEY: metadata.model_dump_json(),
        }
        return formats.encode_onnx(onnx_model, properties)

    def _load_safetensors(self, content: bytes) -> ForwardFunction:
        checkpoint = deserialize_checkpoint(content, MODEL_FILE)
        # The options are those of the source model, because the file has none of their credentials.
        return restore_module(None, checkpoint.with_metadata(model=self._model.spec), MODEL_FILE)
