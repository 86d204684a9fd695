"""Recipe keys for the optimizer and its parameter groups."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from trainyard.schemas.settings.base import (
    CommaSeparated,
    Fraction,
    NonNegativeNumber,
    Number,
    PositiveNumber,
    Settings,
    format_suggestion,
)
from trainyard.schemas.settings.registry import is_custom_reference

BUILTIN_OPTIMIZERS = ("sgd", "adam", "adamw", "muon")
#: The keys that have the same meaning for every optimizer.
COMMON_OPTIMIZER_KEYS = ("lr", "lr_per_image", "weight_decay", "until", "decay", "groups", "match")

#: The fields of the built-in optimizers that an optimizer class receives as constructor arguments instead.
_BUILTIN_HYPERPARAMETERS = ("momentum", "nesterov", "betas", "eps", "weight_decay")
_TORCH_CLASSES = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_KEYWORD_VALUES = {"true": True, "false": False, "none": None}

Patterns = Annotated[tuple[str, ...], CommaSeparated]
Momentum = Annotated[Fraction, Field(lt=1)]


def _validate_optimizer_name(name: str) -> str:
    if name in BUILTIN_OPTIMIZERS or is_custom_reference(name):
        return name
    canonical_names = {builtin_name: builtin_name for builtin_name in BUILTIN_OPTIMIZERS}
    canonical_names |= {class_name.lower(): f"torch.optim:{class_name}" for class_name in _TORCH_CLASSES}
    match = canonical_names.get(name.rpartition(".")[2].lower())
    suggestion = f"did you mean {match!r}?" if match else format_suggestion(name, BUILTIN_OPTIMIZERS)
    raise ValueError(f"{suggestion} (name any other optimizer as package.module:Class)")


def _validate_beta_count(betas: list[object]) -> list[object]:
    if len(betas) != 2:
        raise ValueError("expected two numbers, such as 0.9,0.999")
    return betas


def _parse_class_argument(value: Any) -> Any:
    """Infer the type of a constructor argument from its text, because optimizer classes declare no field types."""
    if isinstance(value, dict):
        return {key: _parse_class_argument(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_parse_class_argument(item) for item in value]
    if not isinstance(value, str):
        return value
    if "," in value:
        return _parse_class_argument([item.strip() for item in value.strip("()").split(",") if item.strip()])
    if not any(map(str.isdigit, value)):
        return _KEYWORD_VALUES.get(value.lower(), value)
    for number_type in (int, float):
        try:
            return number_type(value)
        except ValueError:
            continue
    return value


class UpdateRuleSettings(Settings):
    """An optimizer and its hyperparameters, for the whole model or for one parameter group."""

    name: Annotated[str, AfterValidator(_validate_optimizer_name)] = "sgd"
    """`sgd`, `adam`, `adamw`, `muon`, or a PyTorch optimizer class as `package.module:Class`, such as
    `torch.optim:NAdam`."""
    lr: PositiveNumber = 0.1
    """Peak learning rate, for the mean loss of a batch. Unset with an optimizer class: the default of the class."""
    lr_per_image: bool = False
    """Multiply `lr` by `batch_size`."""
    momentum: Momentum = 0.9
    """Momentum coefficient. For `adam` and `adamw`, the first beta."""
    nesterov: bool = False
    """Use Nesterov momentum."""
    betas: Annotated[tuple[Momentum, Momentum], BeforeValidator(_validate_beta_count), CommaSeparated] | None = None
    """For `adam` and `adamw`: decay rates of the first and second moment estimates. Unset: `momentum` and 0.999."""
    eps: Annotated[Number, Field(ge=1e-30)] = 1e-8
    """For `adam` and `adamw`: the term added to the square root of the second moment estimate."""
    weight_decay: NonNegativeNumber = 0
    """L2 penalty, added to the gradient. `adamw` uses decoupled decay, scaled by the learning rate, instead."""
    until: Annotated[Fraction, Field(gt=0)] = 1
    """Fraction of the run that the learning rate schedule spans. The parameters are not updated afterwards."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Constructor arguments of an optimizer class. Each can also be set directly, as in `optimizer.alpha=0.9`."""

    @model_validator(mode="before")
    @classmethod
    def _collect_class_options(cls, values: Any) -> Any:
        """Move the constructor arguments of an optimizer class into `options`."""
        if not isinstance(values, dict) or not is_custom_reference(str(values.get("name"))):
            return values
        if not isinstance(options := values.get("options") or {}, dict):
            raise ValueError("options must be a mapping of `key: value` pairs")
        fields = {
            key: value
            for key, value in values.items()
            if key in cls.model_fields and key not in _BUILTIN_HYPERPARAMETERS
        }
        inline_options = {key: value for key, value in values.items() if key not in fields}
        return fields | {"options": _parse_class_argument(options | inline_options)}

    @model_validator(mode="after")
    def _validate_applicable_keys(self) -> Self:
        if self.is_custom_class and "lr" in self.options:
            raise ValueError("set lr next to name, not in options")
        if not isinstance(weight_decay := self.options.get("weight_decay", 0), int | float) or weight_decay < 0:
            raise ValueError(f"weight_decay={weight_decay}: expected a number that is not negative")
        if self.options and not self.is_custom_class:
            raise ValueError(f"options are for a class, such as torch.optim:NAdam, and do not apply to {self.name}")
        if not self.is_adam and (self.betas or self.eps != UpdateRuleSettings.model_fields["eps"].default):
            raise ValueError(f"betas and eps do not apply to {self.name}: set the optimizer's name to adam or adamw")
        return self

    @model_serializer(mode="wrap")
    def _serialize_without_builtin_defaults(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Omit unset hyperparameters for an optimizer class, since stored values would override its defaults."""
        unset_keys = {"lr", *_BUILTIN_HYPERPARAMETERS} - self.model_fields_set if self.is_custom_class else set()
        return {key: value for key, value in serialize(self).items() if key not in unset_keys}

    @property
    def is_custom_class(self) -> bool:
        return self.name not in BUILTIN_OPTIMIZERS

    @property
    def is_adam(self) -> bool:
        return self.name in ("adam", "adamw")


class ParameterGroupSettings(UpdateRuleSettings):
    """One entry of `optimizer.groups`."""

    match: Patterns
    """Glob patterns for parameter names. A parameter belongs to the first group that matches its name."""


class OptimizerSettings(UpdateRuleSettings):
    """The `optimizer` section of a recipe."""

    decay: Literal["weights", "all"] = "weights"
    """Parameters that `weight_decay` applies to. `weights` excludes biases and normalization parameters."""
    groups: dict[str, ParameterGroupSettings] = Field(default_factory=dict)
    """Parameter groups by name. Each has `match`, a list of glob patterns for parameter names, and its own optimizer
    keys, which are not inherited from `optimizer`."""

    @property
    def custom_class_rules(self) -> list[UpdateRuleSettings]:
        """The update rules, including those of the groups, that name an optimizer class."""
        return [rule for rule in (self, *self.groups.values()) if rule.is_custom_class]
