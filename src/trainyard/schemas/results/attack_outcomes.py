"""Per-image attack outcomes, stored in a file that can be read without PyTorch."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from trainyard.schemas.results.evaluation import OUTCOMES_FILE, AttackResult
from trainyard.storage.reader import ArtifactReader


@dataclass(frozen=True)
class AttackOutcomes:
    """Arrays over the N attacked images, in the order of the test split. The field names are the tensor names."""

    digests: NDArray[np.uint64]
    """Content digests of shape (N, 2). Duplicate images have equal digests."""
    labels: NDArray[np.int64]
    clean: NDArray[np.bool_]
    """Whether the unperturbed image is classified correctly."""
    robust: NDArray[np.bool_]
    """Whether the image is classified correctly under attack, with one row per entry of `AttackResult.results`."""
    smallest: NDArray[np.float64]
    """Norm of the smallest adversarial perturbation: 0 for a misclassified image, and infinity if none was found."""
    searched: NDArray[np.bool_]
    """Whether the minimum-norm search ran on the image. If not, `smallest` is only a loose upper bound."""

    @classmethod
    def read(cls, attack: ArtifactReader[AttackResult]) -> Self:
        """Read the outcomes of `attack`. Raises an `InputError` if the output has no outcomes file."""
        return cls(**load(attack.read(OUTCOMES_FILE)))

    def encode(self) -> bytes:
        """Serialize the arrays in the safetensors format."""
        return save({name: np.ascontiguousarray(array) for name, array in vars(self).items()})
