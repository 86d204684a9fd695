"""Settings of the steps that consume a trained model: evaluate, attack, baseline, compare, export, predict, report."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trainyard.schemas.settings.base import (
    CommaSeparated,
    Fraction,
    Lowercase,
    NonNegativeInteger,
    NonNegativeNumber,
    Number,
    PositiveInteger,
    PositiveNumber,
    Settings,
    require_choice,
)
from trainyard.schemas.settings.registry import ATTACKS

DEFAULT_ROBUST_IMAGE_COUNT = 500
#: The iterations of the `auto` attack if `steps` is unset. A result with fewer cannot meet a robustness threshold.
DEFAULT_AUTO_STEPS = 100
_DEFAULT_MARGIN = 0.02

DeviceName = Literal["auto", "cpu", "cuda"]
ImageShape = Annotated[tuple[PositiveInteger, ...], CommaSeparated, Field(min_length=3, max_length=3)]
PromotionPolicy = Literal["not-worse", "better", "force"]


def validate_epsilon_units(norm: str, epsilon: float) -> None:
    """Raise a `ValueError` for a linf `epsilon` that appears to be in 8-bit pixel units."""
    if norm == "linf" and epsilon >= 1:
        raise ValueError(
            f"epsilon={epsilon:g} allows any image, because pixel values are in [0, 1]: write {epsilon:g}/255"
        )


def _parse_class_thresholds(value: object) -> object:
    """Convert `cat=0.8,dog=0.7`, or a list of such strings, to a dict.

    A class name may contain commas, so only a comma that follows a threshold is a separator.
    """
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple):
        return value
    thresholds: dict[str, str] = {}
    for text in value:
        *tokens, remainder = re.split(r"=\s*([0-9][0-9./e-]*|\.[0-9]+)\s*(?:,|$)", str(text))
        if remainder.strip():
            raise ValueError("expected NAME=FRACTION, such as cat=0.8,dog=0.7")
        thresholds |= dict(zip(map(str.strip, tokens[::2]), tokens[1::2], strict=True))
    return thresholds


class ModelSettings(Settings):
    """Settings for loading a custom network, or an external model: one that was not trained by trainyard."""

    network: str | None = None
    """Architecture of a plain state dict. To load a custom network, repeat its `package.module:function` here."""
    network_options: Annotated[tuple[str, ...], CommaSeparated] = ()
    """For a plain state dict or a `package.module:function`: options of the network, each as `key=value`."""
    mean: Annotated[tuple[Number, ...], CommaSeparated] = ()
    """For an external model: per-channel mean of its input normalization, for pixel values in [0, 1]. 0 for none."""
    std: Annotated[tuple[PositiveNumber, ...], CommaSeparated] = ()
    """For an external model: per-channel standard deviation of its input normalization. 1 for none."""
    weights_key: str | None = None
    """For an external checkpoint: key or prefix of the weights to load. Unset: the averaged weights, if any."""
    assume_unseen: bool = False
    """For a model without a record of its training images (external, or format 1): assume none is in this data."""


class StandaloneModelSettings(ModelSettings):
    """Model settings of a step that has no dataset to provide the image shape and the classes."""

    image_shape: ImageShape | None = None
    """Input channels, height and width of a model that does not record them. Unset: 3,32,32."""
    classes: PositiveInteger | None = None
    """For a plain state dict: the number of classes. Unset: 10."""


class EvaluateSettings(ModelSettings):
    """Settings of the evaluate step."""

    checkpoints: str = "all"
    """Checkpoints to evaluate, comma-separated: `all`, `latest`, a step, part of one file name, or a glob pattern."""
    follow: bool = False
    """Evaluate checkpoints as a running training job writes them, until the job ends."""
    idle_timeout_seconds: NonNegativeNumber = 900
    """With `follow`: fail if no file of the run changes for this many seconds."""
    limit: PositiveInteger | None = None
    """Evaluate only the first `limit` images of each split. Unset: all images."""
    select_by: Literal["auto", "accuracy", "balanced", "robustness"] = "auto"
    """Validation metric that selects the checkpoint. `balanced` is the mean per-class accuracy, `auto` the recipe's."""
    robust_images: PositiveInteger = DEFAULT_ROBUST_IMAGE_COUNT
    """Number of validation images for robust accuracy, under PGD-10 at the recipe's threat model or else linf 8/255."""
    top_k: PositiveInteger = 5
    """The k of top-k accuracy."""
    tta: bool | None = None
    """Also evaluate the selected checkpoint on six flipped and shifted views per image. Unset: the recipe's `tta`."""
    precision: Literal["auto", "fp32"] = "auto"
    """Floating-point format. `auto` uses the device's fastest format, and recomputes near-ties in fp32."""
    device: DeviceName = "auto"
    """Compute device. `auto` uses a GPU if one is available."""


class AttackSettings(ModelSettings):
    """Settings of the attack step."""

    attack: Annotated[str, Lowercase, require_choice(ATTACKS)] = "auto"
    """`auto` (a cascade of attacks), `fgsm`, `pgd`, `apgd`, `apgd-targeted` or `square`."""
    norm: Annotated[Literal["linf", "l2"], Lowercase] = "linf"
    """Norm that bounds the perturbation."""
    epsilon: Annotated[tuple[NonNegativeNumber, ...], CommaSeparated, Field(max_length=64)] = ()
    """Maximum perturbation norm, or a list of them, for pixel values in [0, 1]. Unset: 8/255 for linf, 0.5 for l2."""
    limit: PositiveInteger | None = None
    """Attack only the first `limit` test images."""
    sample: PositiveInteger | None = None
    """Number of randomly sampled test images to attack. Unset: 11,000 at 32x32 pixels, down to 1,000 if larger."""
    curve_images: NonNegativeInteger | None = None
    """Number of images in `auto`'s minimum-norm search. Unset: 200, or 50 above 64x64 pixels. 0 disables the curve."""
    steps: PositiveInteger | None = None
    """Number of iterations, or of queries for `square`. Unset: the default of the attack."""
    seed: NonNegativeInteger = 0
    """Random seed of the attack's starting points."""
    precision: Annotated[Literal["auto", "fp32"], Lowercase] = "auto"
    """Floating-point format of the short searches. `auto` is the device's fastest. Examples are verified in fp32."""
    replay: str | None = None
    """An earlier output of attack, whose adversarial examples are evaluated on this model at its norm and epsilons."""
    progress: str | None = None
    """Location for the checkpoints from which an interrupted attack resumes. Unset: the output location."""
    device: DeviceName = "auto"
    """Compute device. `auto` uses a GPU if one is available."""

    @model_validator(mode="after")
    def _validate_epsilons(self) -> Self:
        validate_epsilon_units(self.norm, max(self.epsilons))
        return self

    @model_validator(mode="after")
    def _validate_image_selection(self) -> Self:
        if self.sample and (self.limit or self.replay):
            raise ValueError(f"sample and {'limit' if self.limit else 'replay'} both select the images: give only one")
        return self

    @property
    def epsilons(self) -> list[float]:
        """The distinct values of `epsilon` in ascending order, or the default for `norm`."""
        return sorted(set(self.epsilon)) or [8 / 255 if self.norm == "linf" else 0.5]


class BaselineSettings(AttackSettings):
    """The attack settings of the candidate model. Settings that describe that model, such as `mean`, are ignored."""

    skip_attack: bool = False
    """Evaluate the published model without attacking it."""


class CompareSettings(ModelSettings):
    """Settings of the compare step."""

    device: DeviceName = "auto"
    """Compute device. `auto` uses a GPU if one is available."""


class ExportSettings(StandaloneModelSettings):
    """Settings of the export step."""

    tensors: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Also write the tensors whose names match these glob patterns or substrings. A leading `!` excludes matches."""
    tensors_format: Literal["npz", "mat"] = "npz"
    """File format for `tensors`: NumPy or MATLAB."""


class PredictSettings(StandaloneModelSettings):
    """Settings of the predict step."""

    skip_unreadable: bool = False
    """Skip corrupt images instead of failing, and list them in the result's `unreadable`."""
    device: DeviceName = "auto"
    """Compute device. For an export, `auto` uses ONNX Runtime on the CPU, which starts much faster than PyTorch."""


class ReportSettings(Settings):
    """Settings of the report step, which decides whether a model passes the gate."""

    promotion: Annotated[PromotionPolicy, Lowercase] = "not-worse"
    """Condition for replacing the published model. `force` overrides the comparison, but not the thresholds."""
    margin: Fraction | None = None
    """Largest acceptable loss of accuracy, as a fraction. Unset: 0.02, or half of production's error rate if less."""
    class_margin: Fraction = 0.1
    """Largest acceptable loss of any one class's F1 score against production, as a fraction."""
    min_accuracy: Fraction = 0
    """Minimum test accuracy to pass the gate, as a fraction."""
    min_balanced_accuracy: Fraction = 0
    """Minimum mean per-class test accuracy to pass the gate, as a fraction."""
    min_class_accuracy: Fraction = 0
    """Minimum test accuracy of every class to pass the gate, as a fraction."""
    class_floors: Annotated[dict[str, Fraction], BeforeValidator(_parse_class_thresholds)] = Field(default_factory=dict)
    """Per-class thresholds that override `min_class_accuracy`, as in `cat=0.8,dog=0.7`."""
    min_robust_accuracy: Fraction = 0
    """Minimum robust accuracy at the largest epsilon to pass the gate, as a fraction."""
    run_name: str = ""
    """Name of the run in the report and the published version. Unset: the location that was passed to evaluate."""

    @property
    def accuracy_margin(self) -> float:
        return _DEFAULT_MARGIN if self.margin is None else self.margin
