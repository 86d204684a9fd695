"""A model that is ready for inference, with the identity and warnings that results record about it."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from trainyard.errors import InputError
from trainyard.models.checkpoints.serialization import Checkpoint
from trainyard.models.spec import ModelSpec
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.digests import compute_calibration_digest, compute_preprocessing_digest
from trainyard.schemas.results.model import ModelIdentity, ModelMetadata, SourceDigests, find_changed_sources
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.redaction import redact_settings

STOCHASTIC_MODEL_WARNING = (
    "The model is stochastic: its output depends on random numbers in evaluation mode. Its metrics are for one seed."
)


@dataclass(frozen=True)
class LoadedModel:
    """A runnable module and the checkpoint from which it can be rebuilt."""

    module: nn.Module  # on the CPU, in fp32 and in evaluation mode
    checkpoint: Checkpoint
    source_hashes: SourceDigests  # of the current custom code, which may differ from the code in `checkpoint`
    is_stochastic: bool
    outputs_probabilities: bool  # instead of logits, as many external models do
    load_warnings: tuple[str, ...] = ()

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.metadata.model

    @cached_property
    def identity(self) -> ModelIdentity:
        # Defaults are excluded, so that adding a field to the schema does not change existing identities.
        spec_values = self.spec.model_dump(mode="json", exclude_defaults=True, exclude={"network", "classes"})
        options = {name: spec_values.pop(name, None) for name in ("options", "arguments", "one_logit")}
        return ModelIdentity(
            weights=self.checkpoint.digest,
            network=self.spec.network,
            options=compute_json_digest({name: redact_settings(value) for name, value in options.items() if value}),
            preprocessing=compute_json_digest(spec_values),
            pictures=compute_preprocessing_digest(self.checkpoint.metadata.served_preprocessing),
            classes=compute_json_digest(self.spec.classes),
            calibration=compute_calibration_digest(self.temperature_scaling),
            code=self.source_hashes,
        )

    @property
    def info(self) -> ModelMetadata:
        """The `model` field of every result about this model."""
        return ModelMetadata(
            identity=self.identity,
            unfinished=self.checkpoint.metadata.unfinished,
            random=self.is_stochastic,
            adversarial=self.checkpoint.metadata.is_adversarial,
        )

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @cached_property
    def temperature_scaling(self) -> TemperatureScaling:
        """The stored calibration. A temperature that was fitted before a change of the custom code is ignored."""
        temperature = None if self.changed_source_files else self.checkpoint.metadata.temperature
        return TemperatureScaling(
            temperature=temperature or 1.0,
            fitted=temperature is not None,
            logit_offsets=[] if self.changed_source_files else self.checkpoint.metadata.logit_offsets,
            scores_are_probabilities=self.outputs_probabilities,
        )

    @property
    def changed_source_files(self) -> list[str]:
        """The custom source files that have changed since the model was trained or evaluated."""
        return find_changed_sources(self.checkpoint.metadata.code, self.source_hashes)

    @property
    def warnings(self) -> list[str]:
        """The warnings that every result about this model must include."""
        unfinished_reason = self.checkpoint.metadata.unfinished
        warnings = [unfinished_reason] if unfinished_reason else []
        if self.is_stochastic:
            warnings.append(STOCHASTIC_MODEL_WARNING)
        if changed_files := ", ".join(self.changed_source_files):
            warnings.append(f"{self.spec.network} has changed since these weights were saved: {changed_files}.")
        return [*warnings, *self.load_warnings]

    def with_dataset_preprocessing(self, dataset: PrepareResult) -> "LoadedModel":
        """Return a copy that records the preprocessing of `dataset`, with a warning if the model had another.

        Metrics on `dataset` hold only for images with that preprocessing, so an export must apply it too. For the
        same reason, an external model takes the class names of `dataset`.
        """
        previous = self.checkpoint.metadata.preprocessing
        current = dataset.preprocessing
        warnings = self.load_warnings
        if previous and previous != current:
            new_values = dict(current)
            changes = [f"{key} was {old} and is {new_values[key]}" for key, old in previous if old != new_values[key]]
            warnings += (f"The dataset's preprocessing differs from the model's: {', '.join(changes)}.",)
        is_external = not self.checkpoint.metadata.data
        spec = self.spec.model_copy(update={"classes": dataset.classes}) if is_external else self.spec
        checkpoint = self.checkpoint.with_metadata(model=spec, preprocessing=current)
        return replace(self, checkpoint=checkpoint, load_warnings=warnings)

    def validate_dataset(self, dataset: PrepareResult) -> None:
        """Raise `InputError` if the image shape or the classes of `dataset` differ from the model's."""
        if self.spec.image_shape != dataset.image_shape:
            raise InputError(
                f"the model takes images of shape {self.spec.image_shape}, but the data has {dataset.image_shape}"
            )
        if len(self.spec.classes) != len(dataset.classes):
            raise InputError(f"the model has {len(self.spec.classes)} classes, but the data has {len(dataset.classes)}")
        dataset_classes = set(dataset.classes)
        for index, (model_class, dataset_class) in enumerate(zip(self.spec.classes, dataset.classes, strict=True)):
            # An external model has only the class names of its last evaluation, so only a reordering is an error.
            if model_class != dataset_class and (self.checkpoint.metadata.data or model_class in dataset_classes):
                raise InputError(f"class {index} is {model_class!r} to the model, but {dataset_class!r} in the data")
