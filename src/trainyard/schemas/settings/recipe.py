"""The schema of a training recipe."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from trainyard.schemas.migrations import migrate_recipe
from trainyard.schemas.settings.augmentation import InputAndLossSettings
from trainyard.schemas.settings.base import (
    CommaSeparated,
    Fraction,
    NonNegativeInteger,
    PositiveInteger,
    PositiveNumber,
    Settings,
    require_choice,
)
from trainyard.schemas.settings.model_steps import validate_epsilon_units
from trainyard.schemas.settings.optimizer import BUILTIN_OPTIMIZERS, OptimizerSettings, Patterns
from trainyard.schemas.settings.parsing import expand_section_name, flatten_settings
from trainyard.schemas.settings.registry import STRATEGIES, is_custom_reference

PRETRAINED = "pretrained"

#: The keys that decide at which steps a run validates, and therefore at which step early stopping ends the run.
_VALIDATION_SCHEDULE_KEYS = {"checkpoint_every", "keep", "validate_every"}
#: The keys that do not affect the weights, so a resumed run may change them.
_OPERATIONAL_KEYS = {"title", "tta", "checkpoint_seconds", "threads", "activations", "compile", "histograms"}
_EPOCH_INTERVAL_PATTERN = re.compile(r"(\d*\.?\d+) ?epochs?")


def _validate_interval(value: object) -> object:
    if isinstance(value, str) and (match := _EPOCH_INTERVAL_PATTERN.fullmatch(value)) and float(match[1]) > 0:
        return value
    try:
        return TypeAdapter(PositiveInteger).validate_python(value)
    except ValidationError:
        raise ValueError("expected a positive number of steps, such as 500, or of epochs, such as '2 epochs'") from None


def _parse_compile_mode(value: object) -> object:
    """Convert YAML's spellings of true and false to `always` and `never`."""
    modes = {"true": "always", "yes": "always", "on": "always", "false": "never", "no": "never", "off": "never"}
    return modes.get(str(value).lower(), value)


Interval = Annotated[int | str, BeforeValidator(_validate_interval)]
Channels = Annotated[tuple[Fraction, ...], CommaSeparated]
SelectionMetric = Literal["accuracy", "balanced", "robustness"]


class NetworkSettings(Settings):
    """The `model` section of a recipe. Every key other than `name` is an option of the named architecture."""

    model_config = ConfigDict(extra="allow")

    name: str
    """`resnet`, `speednet`, `mlp`, `cnn`, `capsules`, `timm/NAME`, `torchvision/NAME`, or `package.module:function`."""


class InitSettings(Settings):
    """The `init` section of a recipe."""

    weights: str | None = None
    """`pretrained` for the published weights of a timm or torchvision network, or the location of a run, an export or
    a weights file. Unset: random initialization."""
    step: PositiveInteger | None = None
    """Step of the checkpoint to load if `weights` is a run. Unset: the best on validation, or else the last."""
    restore: Patterns = ("*",)
    """Glob patterns for the names of the tensors to load. A pattern that starts with `!` excludes its matches."""
    head: Literal["random", "probe"] = "random"
    """Initialization of a new classifier head. `probe` fits a linear probe on the features of the training images."""

    @model_validator(mode="after")
    def _validate_weights_source(self) -> Self:
        if self.step and self.weights in (None, PRETRAINED):
            raise ValueError(f"step={self.step} needs a run: set init.weights to the location of one")
        if not self.restore or (self.restore != ("*",) and not self.weights):
            raise ValueError("restore needs weights to be set, and at least one pattern")
        return self

    @property
    def is_warm_start(self) -> bool:
        """Whether `weights` is a location, as opposed to random or public pretrained weights."""
        return bool(self.weights) and self.weights != PRETRAINED


class ScheduleSettings(Settings):
    """The `schedule` section of a recipe."""

    kind: Literal["constant", "linear", "cosine", "step", "exponential"] = "cosine"
    """Learning rate decay after the warmup."""
    warmup: Annotated[Fraction, Field(lt=1)] = 0
    """Fraction of the run over which the learning rate rises from zero to its peak."""
    milestones: Annotated[tuple[Fraction, ...], CommaSeparated] = (0.5, 0.75)
    """For `kind=step`: fractions of the run at which the learning rate is multiplied by `factor`."""
    factor: PositiveNumber = 0.1
    """Learning rate multiplier: at each milestone for `kind=step`, and over the whole run for `kind=exponential`."""


class AdversarySettings(Settings):
    """The `adversary` section of a recipe."""

    method: Literal["nfgsm", "pgd", "trades"] = "nfgsm"
    """Adversarial training method. `nfgsm` adds one forward and backward pass per training step, and `pgd` and
    `trades` add `adversary.steps` passes."""
    norm: Literal["linf", "l2"] = "linf"
    """Norm that bounds the perturbation."""
    epsilon: PositiveNumber = 8 / 255
    """Maximum perturbation norm, for pixel values in [0, 1]."""
    steps: Annotated[PositiveInteger, Field(le=100)] = 10
    """For `pgd` and `trades`: attack iterations per training step."""
    beta: PositiveNumber = 6
    """For `trades`: weight of the robustness term relative to the clean loss."""

    @model_validator(mode="after")
    def _validate_epsilon(self) -> Self:
        validate_epsilon_units(self.norm, self.epsilon)
        return self


class StrategySettings(Settings):
    """The `strategy` section of a recipe."""

    name: Annotated[str, require_choice(STRATEGIES)] = "all-reduce"
    """`all-reduce`, `local-sgd`, or parameter servers as `sync-servers` or `async-servers`."""
    period: PositiveInteger | None = None
    """Steps between synchronizations of all workers' state. Unset: 10 for `local-sgd`, 50 with parameter servers."""
    servers: Annotated[PositiveInteger, Field(le=64)] = 1
    """Number of parameter servers that the weights are partitioned across."""
    aggregate: PositiveInteger | None = None
    """For `sync-servers`: number of shard gradients that a step waits for. Later ones are discarded. Unset: all."""
    staleness: NonNegativeInteger | None = None
    """For `async-servers`: maximum age of a gradient, in weight updates. Unset: twice `shards`."""

    @model_validator(mode="after")
    def _validate_applicable_keys(self) -> Self:
        conflicts = {
            "period": self.period and self.name == "all-reduce",
            "servers": self.servers > 1 and not self.name.endswith("servers"),
            "aggregate": self.aggregate and self.name != "sync-servers",
            "staleness": self.staleness is not None and self.name != "async-servers",
        }
        for key, has_conflict in conflicts.items():
            if has_conflict:
                raise ValueError(f"{key} does not apply to {self.name}: remove the key, or set strategy.name")
        return self

    @property
    def steps_per_sync(self) -> int:
        """The value of `period`, or its default for this strategy."""
        return self.period or {"all-reduce": 1, "local-sgd": 10}.get(self.name, 50)


class Recipe(InputAndLossSettings):
    """A network and the hyperparameters to train it with."""

    title: Annotated[str, BeforeValidator(lambda value: value or ""), Field(max_length=200)] = ""
    """Heading of the report and the model card."""
    model: NetworkSettings
    """The network architecture and its options."""
    standardise: Literal["channel", "image", "none"] = "channel"
    """Input standardization, which is the model's first layer. `channel` uses the per-channel mean and standard
    deviation of the training set, and `image` uses the statistics of each image."""
    mean: Channels = ()
    """For `standardise=channel`: 1 or 3 channel means, for pixel values in [0, 1]. Unset: those of the pretrained
    weights if there are any, or else those of the training set."""
    std: Channels = ()
    """Channel standard deviations, one for each value of `mean`."""
    crop: Annotated[Fraction, Field(gt=0)] = 1
    """Center crop inside the model, as a fraction of the image's height and width."""
    resize: Annotated[PositiveInteger, Field(le=8192)] | None = None
    """Size in pixels of the square that the model resizes images to, after `crop`. Unset: no resizing."""
    init: InitSettings = InitSettings()
    """Initial weights. The optimizer state and the schedule are not loaded with them."""
    freeze: Patterns = ()
    """Glob patterns for the tensors to freeze, such as `*,!head.*`. A frozen BatchNorm keeps its running statistics."""
    freeze_share: Annotated[Fraction, Field(lt=1)] = 0
    """Fraction of the parameter tensors to freeze, counted from the first. Overriding `freeze` clears this key."""
    freeze_statistics: bool = False
    """Freeze the running statistics of every BatchNorm, even one whose scale and shift are trained."""
    steps: PositiveInteger | None = None
    """Length of the run in training steps. Set either `steps` or `epochs`. Overriding one clears the other."""
    epochs: PositiveNumber | None = None
    """Length of the run in passes over the training images."""
    epochs_at: PositiveInteger | None = None
    """Number of training images that `epochs` refers to. For N images, `epochs` is scaled by `sqrt(epochs_at / N)`,
    but not reduced below 1. Overriding `steps` or `epochs` clears this key."""
    batch_size: PositiveInteger = 128
    """Global batch size: images per step, summed over all workers."""
    shrink_batch: bool = False
    """Reduce `batch_size` so that an epoch has at least 20 steps, and in proportion to the area of images larger than
    32x32 pixels. Overriding `batch_size` clears this key."""
    seed: NonNegativeInteger = 0
    """Random seed for weight initialization, sample order, augmentation and dropout."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Floating-point format of the forward and backward passes. `auto` is the fastest that the device supports."""
    train_on: Literal["train", "all"] = "train"
    """Splits to train on. `all` adds the validation split, except for up to 500 images for calibration, and selects the
    last checkpoint."""
    adversary: AdversarySettings | None = None
    """Adversarial training. Setting any key of this section enables it."""
    weight_average: Fraction = 0
    """Time constant of an exponential moving average of the weights, as a fraction of the run. Checkpoints hold the
    averaged weights. 0 disables averaging."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """The optimizer of all parameters that match none of `optimizer.groups`."""
    clip_norm: PositiveNumber | None = None
    """Maximum global L2 norm of the batch's mean gradient. A larger gradient is scaled down. Unset: no clipping."""
    schedule: ScheduleSettings = ScheduleSettings()
    """The learning rate schedule, which is scaled to the length of the run."""
    shards: PositiveInteger | None = None
    """Number of parts that each batch is split into, regardless of the number of workers. Unset: the maximum
    number of workers of the run's first job."""
    strategy: Annotated[StrategySettings, BeforeValidator(expand_section_name)] = StrategySettings()
    """The distributed training strategy."""
    activations: Literal["keep", "recompute", "offload"] = "keep"
    """Storage of activations. To save device memory, `recompute` recomputes them in the backward pass, and `offload`
    moves them to host memory."""
    compile: Annotated[Literal["auto", "always", "never"], BeforeValidator(_parse_compile_mode)] = "auto"
    """Use `torch.compile` and cuDNN's autotuner. `auto` enables each on a GPU if the run is long enough to amortize
    its startup time."""
    stream: Literal["auto", "always", "never"] = "auto"
    """Stream the data from storage instead of loading all of it onto the device. `auto` streams above 2 GiB."""
    histograms: bool = False
    """Write TensorBoard histograms of activations, weights, gradients and logits at each checkpoint."""
    tta: bool = False
    """Make evaluate also report the accuracy with test-time augmentation."""
    checkpoint_every: Interval | None = None
    """Checkpoint interval, in steps or as in `2 epochs`. Unset: a tenth of the run."""
    checkpoint_seconds: PositiveNumber = 60
    """Maximum seconds between saves. These recovery checkpoints are used only to resume, and are deleted later."""
    keep: PositiveInteger | None = None
    """Number of most recent checkpoints to keep, in addition to the best one. Unset: keep all."""
    validate_every: Interval | None = None
    """Validation interval, in steps or as in `2 epochs`. Unset: a tenth of the run. A run with at most 20 checkpoints
    also validates each of them."""
    select_by: Literal["auto", "accuracy", "balanced", "robustness"] = "auto"
    """Validation metric that selects the best checkpoint. `auto` is `robustness` if `adversary` is set, `balanced` if
    `balance` is set, and `accuracy` otherwise."""
    patience: PositiveInteger | None = None
    """Early stopping: end the run after this many consecutive validations without improvement in `select_by`."""
    threads: Annotated[PositiveInteger, Field(le=1024)] | None = None
    """CPU threads per worker. Unset: the available cores, divided among the workers."""

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set the length of the run as either steps or epochs")
        if self.shards and self.shards * 2 > max(self.batch_size, 2):
            raise ValueError(
                f"batch_size={self.batch_size} leaves fewer than 2 images for each of {self.shards} shards"
            )
        if self.shards and (self.strategy.aggregate or 0) > self.shards:
            raise ValueError(f"strategy.aggregate={self.strategy.aggregate} is more than the {self.shards} shards")
        if len(self.mean) != len(self.std) or len(self.mean) not in (0, 1, 3) or 0 in self.std:
            raise ValueError("mean and std need 1 or 3 values each, and std must not be 0")
        if self.mean and self.standardise != "channel":
            raise ValueError(f"mean and std require standardise=channel, not standardise={self.standardise}")
        if self.compile == "always" and self.activations != "keep":
            raise ValueError(f"compile=always is incompatible with activations={self.activations}")
        if self.train_on == "all" and self.needs_validation:
            raise ValueError("patience and select_by need a validation split, so set train_on=train")
        return self

    @model_validator(mode="after")
    def _validate_strategy_support(self) -> Self:
        if self.clip_norm and self.strategy.servers > 1:
            raise ValueError("clip_norm needs the whole gradient on one server, so set strategy.servers=1")
        if (rules := self.optimizer.custom_class_rules) and self.strategy.name != "all-reduce":
            raise ValueError(
                f"strategy={self.strategy.name} averages or partitions the optimizer state, which is not possible for "
                f"{rules[0].name}: use all-reduce, or one of the optimizers {', '.join(BUILTIN_OPTIMIZERS)}"
            )
        return self

    @classmethod
    def parse_stored(cls, values: Mapping[str, Any]) -> Self:
        """Migrate and validate the recipe `values` of a stored run, which an earlier release may have written."""
        return cls.parse(migrate_recipe(values))

    @property
    def content_references(self) -> list[str]:
        """The locations and user code whose content affects the result, so that a cache key must cover the content."""
        weights = [self.init.weights] if self.init.weights and self.init.is_warm_start else []
        return [*weights, *self.custom_references]

    @property
    def custom_references(self) -> list[str]:
        """The `package.module:name` references to user code: the network, optimizers, loss and transform."""
        network = [self.model.name] if is_custom_reference(self.model.name) else []
        optimizers = {rule.name for rule in self.optimizer.custom_class_rules if not rule.name.startswith("torch.")}
        return [*network, *sorted(optimizers), *super().custom_references]

    @property
    def needs_validation(self) -> bool:
        """Whether the recipe explicitly selects a checkpoint or stops early, which requires validation images."""
        return bool(self.patience) or self.select_by != "auto"

    @property
    def selection_metric(self) -> SelectionMetric:
        """The value of `select_by`, with `auto` resolved."""
        if self.select_by != "auto":
            return self.select_by
        if self.adversary:
            return "robustness"
        return "balanced" if self.has_class_balancing else "accuracy"

    @property
    def weight_affecting_values(self) -> dict[str, Any]:
        """The JSON values, by dotted key, that affect the trained weights and must not change when a run resumes."""
        excluded_keys = _OPERATIONAL_KEYS if self.patience else _OPERATIONAL_KEYS | _VALIDATION_SCHEDULE_KEYS
        return flatten_settings(self.model_dump(mode="json", exclude=excluded_keys))

    def compute_total_steps(self, image_count: int) -> int:
        """Return the length of the run in steps, for `image_count` training images."""
        epochs = self.epochs or 0
        if self.epochs_at and image_count:
            epochs = max(epochs * math.sqrt(self.epochs_at / image_count), min(epochs, 1))
        return self.steps or self._convert_epochs_to_steps(epochs, image_count)

    def compute_interval_steps(self, interval: int | str | None, image_count: int) -> int:
        """Convert `interval`, a value of `checkpoint_every` or `validate_every`, to steps."""
        if isinstance(interval, str):
            return self._convert_epochs_to_steps(float(interval.partition("epoch")[0]), image_count)
        return interval or math.ceil(self.compute_total_steps(image_count) / 10)

    def _convert_epochs_to_steps(self, epochs: float, image_count: int) -> int:
        return math.ceil(epochs * image_count / self.batch_size)
