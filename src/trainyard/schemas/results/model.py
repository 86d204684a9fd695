"""The identity and metadata of a model, which several results record, and the result of the export step."""

from typing import Literal, Self

from pydantic import Field, computed_field

from trainyard.errors import CorruptDataError
from trainyard.schemas.migrations import MigratedResult
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.prepare import Preprocessing
from trainyard.storage.documents import FrozenModel, compute_json_digest

MODEL_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
PROGRAM_FILE = "model.pt2"
MODEL_CARD_FILE = "model-card.md"
PREPROCESS_SCRIPT_FILE = "preprocess.py"
PREPROCESSING_FILE = "preprocessing.json"
CLASSES_FILE = "classes.json"
CALIBRATION_FILE = "calibration.json"
CLIENT_FILES = [PREPROCESS_SCRIPT_FILE, PREPROCESSING_FILE, CLASSES_FILE, CALIBRATION_FILE]
#: The hashes of the training images. It is the only file of an export that must not reach servers and clients.
TRAINING_IMAGES_FILE = "training-images.bin"
EXPORT_FILES = [MODEL_FILE, ONNX_FILE, PROGRAM_FILE, MODEL_CARD_FILE, *CLIENT_FILES, TRAINING_IMAGES_FILE]
#: The limits of ONNX Runtime 1.31, which is in the Triton image of a published serving manifest.
MAX_ONNX_IR_VERSION, MAX_ONNX_OPSET_VERSION = 13, 26

#: The digest of each source file of a custom network, by file name. Empty for a built-in network.
SourceDigests = dict[str, str]
#: The key in `SourceDigests` of the whole top-level package's digest, which may be the only entry.
PACKAGE_DIGEST_KEY = "code"

#: For each field of `ModelIdentity` that determines the logits for an image, its name in messages.
_LOGIT_PARTS = {
    "weights": "model's weights",
    "network": "network",
    "options": "network's options",
    "preprocessing": "preprocessing",
    "pictures": "preprocessing of images",
}
#: Likewise for the fields that determine how a client interprets the logits.
_OUTPUT_PARTS = {"classes": "class names", "calibration": "calibration"}
_SERVED_PARTS = _LOGIT_PARTS | _OUTPUT_PARTS


def find_changed_sources(previous: SourceDigests, current: SourceDigests) -> list[str]:
    """Return the names of the files whose digests differ, or an empty list if either argument is empty.

    Only files that both arguments record are compared, so adding an unrelated file is not a change. If they have no
    file in common, as with format 1 or an installed distribution, the package digests are compared instead.
    """
    if not previous or not current:
        return []
    common_names = _select_file_digests(previous).keys() & _select_file_digests(current).keys()
    if not common_names:
        return [] if previous[PACKAGE_DIGEST_KEY] == current[PACKAGE_DIGEST_KEY] else ["its package"]
    return sorted(name for name in common_names if previous[name] != current[name])


def _select_file_digests(digests: SourceDigests) -> SourceDigests:
    return {name: digest for name, digest in digests.items() if name != PACKAGE_DIGEST_KEY}


class ModelIdentity(FrozenModel):
    """Digests of everything that determines a model's predictions. None means that a digest was not recorded."""

    weights: str
    network: str | None = None
    options: str | None = None
    preprocessing: str | None = None
    """Digest of the model's input layers, which precede the network."""
    pictures: str | None = None
    """Digest of the image preprocessing that the prepare step applies."""
    classes: str | None = None
    calibration: str | None = None
    code: SourceDigests = Field(default_factory=dict)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def digest(self) -> str | None:
        """The digest of everything that is served, or None if a part was not recorded.

        It omits `code`, whose set of files depends on what a process has imported.
        """
        parts = {field: getattr(self, field) for field in _SERVED_PARTS}
        return compute_json_digest(parts) if all(parts.values()) else None

    @property
    def logit_digests(self) -> dict[str, object]:
        """The fields that determine the logits, and therefore the result of an attack."""
        return self.model_dump(include={*_LOGIT_PARTS, "code"})

    @property
    def input_digests(self) -> dict[str, str]:
        """The entries that identify this model in a result's `inputs`."""
        if not self.code:
            return {"model": self.weights}
        return {"model": self.weights, "code": compute_json_digest(_select_file_digests(self.code) or self.code)}

    def serves_same_as(self, other: Self) -> bool:
        """Return whether both identities record every served part, and agree in all of them."""
        return not self.find_serving_differences(other)

    def find_serving_differences(self, other: Self) -> list[str]:
        """Return the names of the served parts that differ. A part that either identity lacks equals nothing."""
        differences = []
        for field, name in _SERVED_PARTS.items():
            digest, other_digest = getattr(self, field), getattr(other, field)
            if not (digest and other_digest):
                differences.append(f"{name} (not recorded)")
            elif digest != other_digest:
                differences.append(name)
        return differences + self._find_code_differences(other)

    def find_differences(self, other: Self) -> list[str]:
        """Return the names of the parts that determine the logits, and that both record with different digests.

        This pairs results about one model. Only `serves_same_as` shows that one model can stand for another.
        """
        digest_pairs = {name: (getattr(self, field), getattr(other, field)) for field, name in _LOGIT_PARTS.items()}
        differences = [name for name, (first, second) in digest_pairs.items() if first and second and first != second]
        return differences + self._find_code_differences(other)

    def _find_code_differences(self, other: Self) -> list[str]:
        changed_sources = find_changed_sources(self.code, other.code)
        return [f"code ({', '.join(changed_sources)})"] if changed_sources else []


class ModelMetadata(FrozenModel):
    """A model's identity, and the properties of the model that the gate checks."""

    identity: ModelIdentity
    unfinished: str | None = None
    """The reason why the model's training run is incomplete, or None for a complete run."""
    random: bool = False
    """Whether the model is stochastic: repeated calls on the same image return different logits."""
    adversarial: bool | None = None
    """Whether the model was trained adversarially, or None if that was not recorded."""


class ModelResult(MigratedResult):
    """Base class of the results that describe one model."""

    model: ModelMetadata | None = None
    warnings: list[str] = Field(default_factory=list)

    @property
    def model_metadata(self) -> ModelMetadata:
        """The value of `model`. Raises a `CorruptDataError` if the result identifies no model."""
        if self.model is None:
            raise CorruptDataError(f"the result of {self.kind} has neither `model` nor `inputs.model`")
        return self.model

    def find_differences(self, other: "ModelResult") -> list[str]:
        """Return the names of the parts that make the logits differ between the results, and `data` if it differs."""
        differences = self.model_metadata.identity.find_differences(other.model_metadata.identity)
        data_digest, other_data_digest = self.inputs.get("data"), other.inputs.get("data")
        if data_digest and other_data_digest and data_digest != other_data_digest:
            differences.append("data")
        return differences


class ExportResult(ModelResult):
    """An exported model, and the verification of each export format."""

    kind: Literal["export"] = "export"
    step: int
    parameters: int
    classes: list[str] = Field(default_factory=list)
    preprocessing: Preprocessing | None = None
    calibration: TemperatureScaling = Field(default_factory=TemperatureScaling)
    pretrained_licenses: dict[str, str] = Field(default_factory=dict)
    """The license of the pretrained weights that the model derives from, by their name."""
    largest_difference: dict[str, float]
    """For each format, the maximum difference between its outputs and those of the source model."""
    left_out: dict[str, str] = Field(default_factory=dict)
    """For each format that could not be exported, the reason."""
    tensors: list[str]
