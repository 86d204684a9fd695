"""Recipe keys for data augmentation, the loss and class balancing."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trainyard.schemas.settings.base import (
    CommaSeparated,
    Fraction,
    NonNegativeInteger,
    NonNegativeNumber,
    PositiveInteger,
    PositiveNumber,
    Settings,
    format_suggestion,
)
from trainyard.schemas.settings.registry import is_custom_reference

_BUILTIN_LOSSES = ("cross-entropy", "spread")


def _validate_function_reference(reference: str) -> str:
    if not is_custom_reference(reference):
        raise ValueError("expected package.module:function")
    return reference


def _validate_loss_name(name: str) -> str:
    if name not in _BUILTIN_LOSSES and not is_custom_reference(name):
        raise ValueError(f"{format_suggestion(name, _BUILTIN_LOSSES)} (name a custom loss as package.module:function)")
    return name


def _validate_class_weights(weights: object) -> object:
    if weights is not None and not isinstance(weights, dict):
        raise ValueError(
            "expected weights by name, as in {cat: 2, dog: 0.5}; balance=weights computes them from the class counts"
        )
    return weights or {}


class AugmentationSettings(Settings):
    """The `augment` section of a recipe."""

    transform: Annotated[str, AfterValidator(_validate_function_reference)] | None = None
    """`package.module:function` that returns a custom transform, which is applied first to each uint8 image tensor."""
    pad: Annotated[NonNegativeInteger, Field(le=256)] = 0
    """Padding in pixels on each edge, followed by a random crop to the original size."""
    pad_mode: Literal["zeros", "reflect"] = "zeros"
    """How the padding is filled."""
    flip: Literal["none", "random", "alternate"] = "none"
    """Horizontal flipping. `alternate` flips each image in every second epoch."""
    cutout: NonNegativeInteger = 0
    """Size in pixels of a gray square that masks a random position of each image. 0 disables cutout."""
    area: Annotated[Fraction, Field(gt=0)] = 1
    """Minimum fraction of the image area in a random resized crop, with aspect ratio 3:4 to 4:3. 1 disables it."""
    brightness: Fraction = 0
    """Maximum random offset that is added to pixel values in [0, 1]."""
    saturation: Fraction = 0
    """Saturation is scaled by a random factor between `1 - saturation` and `1 + saturation`."""
    randaugment: Annotated[NonNegativeNumber, Field(le=10)] = 0
    """RandAugment magnitude, up to 10. 9 equals timm's `rand-m9-mstd0.5-inc1`, and 0 disables RandAugment."""
    operations: Annotated[PositiveInteger, Field(le=8)] = 2
    """Number of RandAugment operations per image. Each is applied with probability 0.5."""
    erase: Fraction = 0
    """Probability of random erasing, which fills a random rectangle of an image with noise."""
    mixup: Annotated[NonNegativeNumber, Field(le=100)] = 0
    """Mixup alpha: pairs of images are blended with a weight sampled from Beta(alpha, alpha). 0 disables mixup."""
    cutmix: Annotated[NonNegativeNumber, Field(le=100)] = 0
    """CutMix alpha: a rectangle of another image is pasted in, with an area fraction sampled from Beta(alpha, alpha).
    If `mixup` is also set, each method is used for half of the batches. 0 disables CutMix."""
    mix_chance: Fraction = 1
    """Probability that `mixup` or `cutmix` is applied to a batch."""
    offset: NonNegativeNumber = 0
    """Maximum random offset that is added to the standardized image."""
    gain: Fraction = 0
    """The contrast of the standardized image is scaled by a random factor between `1 - gain` and `1 + gain`."""


class InputAndLossSettings(Settings):
    """The recipe keys that define the training inputs and the loss."""

    augment: AugmentationSettings = AugmentationSettings()
    """Data augmentation of the training images."""
    loss: Annotated[str, AfterValidator(_validate_loss_name)] = "cross-entropy"
    """`cross-entropy`, `spread` for capsule networks, or a `package.module:function` that maps logits and labels to
    the mean loss."""
    margin: Annotated[tuple[NonNegativeNumber, NonNegativeNumber], CommaSeparated] = (0.2, 0.99)
    """For `loss=spread`: the margin rises from near the first value to near the second, and reaches their midpoint
    at 40% of the run."""
    label_smoothing: Fraction = 0
    """Label smoothing of the cross-entropy loss. Overriding `loss` with another loss clears this key."""
    balance: Literal["none", "sampling", "weights", "scores"] = "none"
    """Class balancing. `sampling` samples all classes equally often, `weights` weights their losses, and `scores`
    applies logit adjustment in the loss."""
    class_weights: Annotated[dict[str, PositiveNumber], BeforeValidator(_validate_class_weights)] = Field(
        default_factory=dict
    )
    """Loss weights by class name, as in `{cat: 2}`. Unlisted classes have weight 1."""

    @model_validator(mode="after")
    def _validate_loss_options(self) -> Self:
        if self.loss != "cross-entropy" and self.label_smoothing:
            raise ValueError(f"label_smoothing is only for the cross-entropy loss, not for loss={self.loss}")
        if self.loss == "spread" and self.balance == "scores":
            raise ValueError("balance=scores needs logits, which loss=spread does not have: set balance=sampling")
        if is_custom_reference(self.loss) and (self.balance == "weights" or self.class_weights):
            raise ValueError(
                f"loss={self.loss} gives only a mean over the batch, so classes cannot be weighted: apply the weights "
                "inside the loss function, or set balance=sampling or balance=scores"
            )
        return self

    @property
    def custom_references(self) -> list[str]:
        """The `package.module:name` references to user code."""
        return [name for name in (self.loss, self.augment.transform) if name and is_custom_reference(name)]

    @property
    def has_class_balancing(self) -> bool:
        """Whether training gives rare classes the same total weight as frequent classes."""
        return self.balance != "none"
