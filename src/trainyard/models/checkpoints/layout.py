"""The file layout of a training run's directory, and links to runs."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field

from trainyard.errors import InputError
from trainyard.schemas.results.model import SourceDigests
from trainyard.schemas.results.prepare import DataInfo
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import VersionedDocument
from trainyard.storage.path import StoragePath
from trainyard.storage.writer import RunWriter

RUN_IDENTITY_FILE = "run.json"
FAILURE_FILE = "failure.txt"
SCALE_FILE = "workers.txt"  # the requested worker count, while local workers are running
RUN_LINK_FILE = "run-link.json"
_STEP_DIGITS = 10
_MAX_LINK_DEPTH = 8


@dataclass(frozen=True)
class StepFilePattern:
    """A file name template whose placeholder is a zero-padded training step."""

    template: str

    @property
    def glob_pattern(self) -> str:
        return self.template.format("[0-9]" * _STEP_DIGITS)

    def format_name(self, step: int) -> str:
        return self.template.format(f"{step:0{_STEP_DIGITS}}")

    def parse_steps(self, names: Iterable[str]) -> list[int]:
        """Return the sorted steps of the `names` that match the template."""
        return sorted(int(re.findall(r"\d+", name)[0]) for name in fnmatch.filter(names, self.glob_pattern))


CHECKPOINT_FILES = StepFilePattern("checkpoints/step-{}.safetensors")
#: Saved at wall-clock intervals. Selection ignores them, so that the selected model is independent of hardware speed.
RECOVERY_FILES = StepFilePattern("recovery/step-{}.safetensors")
EVENT_FILES = StepFilePattern("tensorboard/events.out.tfevents.{}.trainyard")

RUN_FILE_PATTERNS = [
    RUN_IDENTITY_FILE,
    FAILURE_FILE,
    SCALE_FILE,
    CHECKPOINT_FILES.glob_pattern,
    RECOVERY_FILES.glob_pattern,
    EVENT_FILES.glob_pattern,
]


class RunIdentity(VersionedDocument):
    """The inputs that define a run. It is written first, and a run resumes only if these inputs are unchanged."""

    recipe: dict[str, Any]
    data: DataInfo
    code: SourceDigests = Field(default_factory=dict)  # of a custom network
    #: The digests of each custom optimizer, loss and transform, by its reference.
    other_code: dict[str, SourceDigests] = Field(default_factory=dict)
    initial_weights: str | None = None  # the digest of `init.weights`
    pretrained_licenses: dict[str, str] | None = None  # inherited from `init.weights`, if trainyard wrote them
    precision: str | None = None  # the precision that the first worker group resolved
    smooth_shrinking: bool = False  # whether downsampling is antialiased; always False in format 1
    calibration_images: int = 0  # the most validation images that `train_on=all` withholds; 0 in trainyard 0.1 and 0.2

    @classmethod
    def read(cls, run_directory: StoragePath) -> Self:
        file = run_directory / RUN_IDENTITY_FILE
        return cls.parse_document(file.read(), file)

    def write(self, output: RunWriter) -> None:
        output.write(RUN_IDENTITY_FILE, self.model_dump_json(indent=1).encode())

    @property
    def inputs(self) -> dict[str, str]:
        """The input digests that the run's result records."""
        inputs = {"data": self.data.digest}
        if self.initial_weights:
            inputs["initial_weights"] = self.initial_weights
        return inputs


class RunLink(VersionedDocument):
    """A pointer to a run. It replaces the run as a KFP artifact, because KFP downloads every input in full."""

    location: str


def resolve_run_link(location: StoragePath) -> StoragePath:
    """Follow the chain of run links from `location`. A relative target is resolved against its link's directory."""
    directory = location
    for _ in range(_MAX_LINK_DEPTH + 1):
        if not (link_file := directory / RUN_LINK_FILE).exists():
            return directory
        target = RunLink.parse_document(link_file.read(), link_file).location
        directory = parse_storage_path(target) if "://" in target or target.startswith("/") else directory / target
    raise InputError(f"{location} leads through more than {_MAX_LINK_DEPTH} run links, which probably form a cycle")


def get_artifact_run_uri(artifact_uri: str) -> str:
    """Return the run URI for a KFP artifact. KFP downloads by prefix, so `artifact_uri` must not be a prefix of it."""
    return f"{artifact_uri.rpartition('/')[0]}/files"


def find_run(reference: str) -> StoragePath:
    """Return the run directory for a path, run link or KFP artifact URI. Raise `InputError` if there is none."""
    location = parse_storage_path(reference)
    # KFP does not upload the link of a failed step, but the run directory still exists.
    for directory in (resolve_run_link(location), parse_storage_path(get_artifact_run_uri(str(location)))):
        if (directory / RUN_IDENTITY_FILE).exists():
            return directory
    raise InputError(f"there is no run at {reference}")
