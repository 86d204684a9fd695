"""Settings of the training launcher, and of the doctor, tune and profile commands."""

import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from trainyard.errors import InputError
from trainyard.schemas.settings.base import (
    CommaSeparated,
    NonNegativeInteger,
    Number,
    PositiveInteger,
    PositiveNumber,
    Settings,
    require_pattern,
)
from trainyard.schemas.settings.model_steps import DeviceName, ImageShape
from trainyard.schemas.settings.parsing import flatten_settings, parse_yaml, redact_credentials, split_pairs

MAX_WORKERS = 256
MAX_TRIALS = 1000
MAX_SEARCH_KEYS = 32
MAX_PARALLEL_TRIALS = 64
#: The number of trials if `trials` is unset and the search has a range.
DEFAULT_TRIAL_COUNT = 12
#: The maximum number of value combinations that are searched exhaustively if `trials` is unset.
MAX_GRID_SIZE = 64

_LABEL_KEY_PATTERN = r"([a-z0-9.-]+/)?[A-Za-z0-9][\w.-]{0,62}"
_LABEL_VALUE_PATTERN = r"[\w.-]{0,63}"
_TOLERATION_PATTERN = (
    rf"(?P<key>{_LABEL_KEY_PATTERN})(=(?P<value>{_LABEL_VALUE_PATTERN}))?"
    r"(:(?P<effect>NoSchedule|PreferNoSchedule|NoExecute))?"
)
_RANGE_PATTERN = re.compile(r"([\d.eE/+-]+?)\.\.([\d.eE/+-]+)")

KubernetesName = Annotated[
    str, require_pattern(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a Kubernetes name, such as my-name")
]
ContainerImage = Annotated[
    str, require_pattern(r"[A-Za-z0-9][\w./:@-]*", "an image, such as registry.example.com/team/trainyard:1")
]
MemoryQuantity = Annotated[str, require_pattern(r"\d+(\.\d+)?[MGT]i?", "a quantity with a unit, such as 8Gi")]
ProfilePart = Literal["layers", "input", "network", "trace", "dump"]
_EndpointUrl = Annotated[str, require_pattern(r"https?://[\w.:\[\]-]+/?", "an address, such as http://host:9000")]
_NodeLabel = Annotated[str, require_pattern(f"{_LABEL_KEY_PATTERN}={_LABEL_VALUE_PATTERN}", "label=value")]
_Toleration = Annotated[str, require_pattern(_TOLERATION_PATTERN, "key[=value][:effect]")]


def _validate_worker_range(text: str) -> str:
    minimum, _, maximum = text.partition(":")
    maximum = maximum or minimum
    if not (minimum.isdecimal() and maximum.isdecimal() and 1 <= int(minimum) <= int(maximum) <= MAX_WORKERS):
        raise ValueError(f"expected N or MIN:MAX, with 1 <= MIN <= MAX <= {MAX_WORKERS}")
    return text


def validate_worker_count(workers: int, min_workers: int, max_workers: int) -> None:
    """Raise an `InputError` unless a request for `workers` is within the range that the job was started with."""
    if not min_workers <= workers <= max_workers:
        raise InputError(f"the job was started for {min_workers} to {max_workers} workers, not {workers}")


class StoreSettings(Settings):
    """How pods connect to the object store."""

    store_endpoint: _EndpointUrl | None = None
    """URL of the object store inside the cluster. Unset: from the configuration of Kubeflow Pipelines."""
    store_region: KubernetesName | None = None
    """Region of the object store. Unset: from the configuration of Kubeflow Pipelines."""
    store_secret: KubernetesName | None = None
    """Secret with the object store's `accesskey` and `secretkey`. Unset: the one that Kubeflow Pipelines uses."""


class LaunchSettings(StoreSettings):
    """Where training runs, and with which resources."""

    workers: Annotated[str, BeforeValidator(str), AfterValidator(_validate_worker_range)] = "1"
    """Number of workers: `N`, or `MIN:MAX` to start with MIN and add workers as they become available."""
    on: Literal["local", "kubernetes"] = "local"
    """Where to train: on this machine, or as a job in a Kubernetes cluster."""
    device: DeviceName = "auto"
    """Compute device. `auto` uses a GPU if one is available."""
    gpus: NonNegativeInteger = 0
    """GPUs per worker, with one process per GPU. With `on=local`, 0 still uses a GPU if one is available."""
    resume_from: str | None = None
    """Location of another run, whose checkpoints are copied to the output to resume from."""
    frozen_seconds: PositiveNumber = 15
    """Heartbeat timeout in seconds. A worker that sends nothing for this long is removed and replaced."""
    start_seconds: PositiveNumber = 900
    """Timeout in seconds for the minimum number of workers to start, excluding time in a queue."""
    timeout_seconds: PositiveNumber = 7 * 24 * 3600
    """Maximum run time of the workers, in seconds."""
    image: ContainerImage | None = None
    """Kubernetes: container image of the workers. Unset: the image of the launching pod."""
    cpu: PositiveNumber = 2
    """Kubernetes: CPU cores per worker."""
    memory: MemoryQuantity = "8Gi"
    """Kubernetes: memory per worker, with a unit."""
    namespace: KubernetesName | None = None
    """Kubernetes: namespace of the job. Unset: the current namespace."""
    service_account: KubernetesName | None = None
    """Kubernetes: service account of the job. Unset: the launching pod's, or `trainyard` outside the cluster."""
    node_selector: Annotated[tuple[_NodeLabel, ...], CommaSeparated] = ()
    """Kubernetes: labels that a worker's node must have, each as `label=value`."""
    tolerations: Annotated[tuple[_Toleration, ...], CommaSeparated] = ()
    """Kubernetes: taints to tolerate, each as `key[=value][:effect]`."""
    pull_secrets: Annotated[tuple[KubernetesName, ...], CommaSeparated] = ()
    """Kubernetes: image pull secrets, in addition to those of the launching pod."""
    queue: KubernetesName | None = None
    """Kubernetes: the Kueue queue to submit the job to."""
    dry_run: bool = False
    """Kubernetes: print the job's manifest without submitting the job."""

    @property
    def min_workers(self) -> int:
        return int(self.workers.partition(":")[0])

    @property
    def max_workers(self) -> int:
        return int(self.workers.rstrip(":").rpartition(":")[2])

    @property
    def processes_per_worker(self) -> int:
        return max(self.gpus, 1)

    @property
    def worker_device(self) -> DeviceName:
        """The workers' device. One with GPUs must not fall back to the CPU, nor a pod without GPUs use its node's."""
        if self.gpus:
            return "cuda"
        return "cpu" if self.on == "kubernetes" else self.device

    @property
    def node_labels(self) -> dict[str, str]:
        """`node_selector` in the format of a pod spec."""
        return dict(pair.split("=") for pair in self.node_selector)

    @property
    def toleration_specs(self) -> list[dict[str, str]]:
        """`tolerations` in the format of a pod spec."""
        matches = filter(None, (re.fullmatch(_TOLERATION_PATTERN, text) for text in self.tolerations))
        specs = [{key: value for key, value in match.groupdict().items() if value} for match in matches]
        return [{**spec, "operator": "Equal" if "value" in spec else "Exists"} for spec in specs]


class DoctorSettings(StoreSettings):
    """Settings of `trainyard doctor`."""

    namespace: KubernetesName | None = None
    """Namespace of the pipeline runs: `kubeflow`, or your profile's. Unset: the current namespace."""
    service_account: KubernetesName | None = None
    """Service account of the runs. Unset: the first of `pipeline-runner`, `default-editor`, `trainyard` that exists."""
    image: ContainerImage | None = None
    """Your trainyard container image, to test the store from a pod. Unset: test it locally, at AWS_ENDPOINT_URL."""
    root: str | None = None
    """Location at which to test write access. Unset: the pipeline root."""


class SearchRange(NamedTuple):
    """A continuous range of values for a recipe key."""

    low: float
    high: float


#: The candidate values of one recipe key in a hyperparameter search.
SearchDimension = list[Any] | SearchRange


def parse_search_dimension(key: str, text: str) -> SearchDimension:
    """Parse the candidates of `key`: a range `0.01..1`, values `a,b` or `[a, b]`, or list values `[1,2],[3,4]`."""
    if match := _RANGE_PATTERN.fullmatch(text.strip()):
        try:
            low, high = (TypeAdapter(Number).validate_python(bound) for bound in match.groups())
        except ValidationError:
            raise InputError(f"{key}={text}: expected a range of numbers, such as 0.01..1") from None
        if not -math.inf < low < high < math.inf:
            raise InputError(f"{key}={text}: a range must go from a lower number to a higher one")
        return SearchRange(low, high)
    values = parse_yaml(f"[{text}]", f"the values of {key}")
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    distinct_values = [value for index, value in enumerate(values) if value not in values[:index]]
    if len(distinct_values) < 2:
        raise InputError(
            f"{redact_credentials(f'{key}={text}')} leaves nothing to choose: "
            "set at least two distinct values, as in 0.1,0.2, or a range, as in 0.01..1"
        )
    return distinct_values


def _parse_search_setting(search: object) -> object:
    """Convert a mapping, a list of pairs or a string of pairs to the text of each key's candidates."""
    if isinstance(search, Mapping):
        return {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in flatten_settings(search).items()
        }
    pairs = split_pairs(search) if isinstance(search, str) else search
    if not isinstance(pairs, list | tuple):
        return search
    text_by_key = {}
    for pair in map(str, pairs):
        key, separator, text = pair.partition("=")
        key = key.strip().replace("-", "_")
        if not separator or "://" in key:
            raise InputError(
                f"expected key=a,b or key=low..high, with no space inside, and got {redact_credentials(pair)!r}"
            )
        if key in text_by_key:
            raise InputError(f"{key} is given twice: list all of its values in one pair, as in {key}=a,b")
        text_by_key[key] = text
    return text_by_key


class TuneSettings(Settings):
    """Settings of the hyperparameter search."""

    search: Annotated[dict[str, str], BeforeValidator(_parse_search_setting), Field(max_length=MAX_SEARCH_KEYS)] = (
        Field(default_factory=dict)
    )
    """Recipe keys to search, as `key=a,b,c` or `key=low..high`. Unset: 0.1 to 10 times the recipe's learning rate."""
    trials: Annotated[PositiveInteger, Field(le=MAX_TRIALS)] | None = None
    """Number of trials. Unset: one per combination of the values, up to 64; or 12 if `search` has a range."""
    parallel: Annotated[PositiveInteger, Field(le=MAX_PARALLEL_TRIALS)] = 4
    """Kubernetes: number of trials that train concurrently, each as a separate job."""


class ProfileSettings(Settings):
    """Settings of the profile step."""

    parts: Annotated[tuple[ProfilePart, ...], CommaSeparated, Field(min_length=1)] = ("layers", "input", "network")
    """Any of `layers` (per-layer costs), `input` and `network` (the throughput of each alone), `trace` and `dump`."""
    repeats: PositiveInteger = 10
    """Number of training steps to time."""
    image_shape: ImageShape = (3, 32, 32)
    """Without `data`: channels, height and width of the synthetic images."""
    classes: Annotated[PositiveInteger, Field(ge=2, le=100_000)] = 10
    """Without `data`: the number of classes."""
    device: DeviceName = "auto"
    """Compute device. `auto` uses a GPU if one is available."""
