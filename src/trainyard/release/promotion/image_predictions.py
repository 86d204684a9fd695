"""A model's prediction and attack outcome for each test image, which is the input of the comparison."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from trainyard.release.formatting import format_threat_model
from trainyard.schemas.results.attack_outcomes import AttackOutcomes
from trainyard.schemas.results.evaluation import OUTCOMES_FILE, AttackResult, EvaluateResult
from trainyard.schemas.results.predictions import read_stored_predictions
from trainyard.schemas.results.release import IMAGE_PREDICTIONS_FILE
from trainyard.storage.reader import ArtifactReader

#: The class index of an unknown label, and of a prediction from NaN logits or of a class that the data lacks.
NO_CLASS = -1


@dataclass(frozen=True)
class ImagePredictions:
    """Arrays with one entry per distinct image. Duplicates are dropped, because they are not independent samples."""

    #: Ascending digests of the source images, which do not depend on file names or preprocessing.
    digests: NDArray[np.uint64]
    #: For an earlier version, the labels that it was published with, so that changed labels can be detected.
    labels: NDArray[np.int64]
    predicted: NDArray[np.int64]
    attacked: NDArray[np.bool_]
    #: Whether each image is correct under attack, by the threat model's description. The largest epsilon is last.
    robust: dict[str, NDArray[np.bool_]]
    #: Whether the attack left gradient masking unresolved, in which case `robust` may be overstated.
    masked: bool = False

    @classmethod
    def from_rows(cls, digests: NDArray[np.uint64], labels: NDArray[np.int64], predicted: NDArray[np.int64]) -> Self:
        """Build the predictions of a model that was not attacked, from one row per image in any order."""
        digests, first_rows = np.unique(digests, return_index=True)
        return cls(digests, labels[first_rows], predicted[first_rows], np.zeros(len(digests), bool), robust={})

    @classmethod
    def from_artifacts(
        cls, evaluation: ArtifactReader[EvaluateResult], attack: ArtifactReader[AttackResult] | None
    ) -> Self | None:
        """Combine the outputs of evaluate and attack. Return None if `evaluation` stores no per-image predictions."""
        if (rows := read_stored_predictions(evaluation)) is None:
            return None
        class_indices = {name: index for index, name in enumerate(evaluation.result.classes)}
        predictions = cls.from_rows(
            np.array([int(row.digest, 16) for row in rows], np.uint64),
            np.array([class_indices[row.true_label] for row in rows]),
            np.array([class_indices.get(row.label, NO_CLASS) for row in rows]),
        )
        if attack and OUTCOMES_FILE in attack.result.files:
            return predictions.with_attack_outcomes(attack)
        return predictions

    def with_attack_outcomes(self, attack: ArtifactReader[AttackResult]) -> Self:
        outcomes = AttackOutcomes.read(attack)
        steps = attack.result.settings.get("steps")
        threats = [
            format_threat_model(result) + (f", {steps} steps" if steps else "") for result in attack.result.results
        ]
        robust = dict(zip(threats, outcomes.robust, strict=True))
        return self._with_robustness(outcomes.digests[:, 0], robust, masked=attack.result.masking == "unresolved")

    def with_attack_outcomes_of(self, other: Self) -> Self:
        """Copy the attack outcomes of the same model from `other`, for the images that both have."""
        robust = {threat: values[other.attacked] for threat, values in other.robust.items()}
        return self._with_robustness(other.digests[other.attacked], robust, masked=other.masked)

    def _with_robustness(
        self, attacked_digests: NDArray[np.uint64], robust: dict[str, NDArray[np.bool_]], *, masked: bool
    ) -> Self:
        return replace(
            self,
            attacked=np.isin(self.digests, attacked_digests),
            robust={threat: np.isin(self.digests, attacked_digests[values]) for threat, values in robust.items()},
            masked=masked,
        )

    def with_labels_of(self, other: Self | None) -> Self:
        """Replace the labels with those in `other`, and with `NO_CLASS` for the images that `other` lacks."""
        labels = np.full(len(self.digests), NO_CLASS)
        if other:
            _, rows, other_rows = np.intersect1d(self.digests, other.digests, assume_unique=True, return_indices=True)
            labels[rows] = other.labels[other_rows]
        return replace(self, labels=labels)

    def reindex_classes(self, old_classes: list[str], new_classes: list[str]) -> Self:
        """Convert the indices into `old_classes` to indices of the same names in `new_classes`."""
        new_indices = {name: index for index, name in enumerate(new_classes)}
        # The last entry maps `NO_CLASS` to itself.
        mapping = np.array([*(new_indices.get(name, NO_CLASS) for name in old_classes), NO_CLASS])
        return replace(self, labels=mapping[self.labels], predicted=mapping[self.predicted])

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return self.predicted == self.labels

    @classmethod
    def read(cls, artifact: ArtifactReader[Any], file_name: str = IMAGE_PREDICTIONS_FILE) -> Self | None:
        """Read the predictions of a baseline, a report or a published version, or return None if it has none."""
        if file_name not in artifact.result.files:
            return None
        arrays = load(artifact.read(file_name))
        threats = json.loads(arrays.pop("threats").tobytes())
        robust = dict(zip(threats, arrays.pop("robust"), strict=True))
        masked = bool(arrays.pop("masked")[0])
        return cls(**arrays, robust=robust, masked=masked)

    def to_bytes(self) -> bytes:
        """Serialize as safetensors. The field names are the stored tensor names."""
        threats = np.frombuffer(json.dumps(list(self.robust)).encode(), np.uint8)
        robust = np.array(list(self.robust.values()), bool).reshape(len(self.robust), len(self.digests))
        return save(vars(self) | {"threats": threats, "robust": robust, "masked": np.array([self.masked])})

    def select_images(self, digests: NDArray[np.uint64]) -> Self:
        """Return the entries for `digests`, which must be a subset of `self.digests`."""
        rows = np.searchsorted(self.digests, digests)
        return replace(
            self,
            digests=digests,
            labels=self.labels[rows],
            predicted=self.predicted[rows],
            attacked=self.attacked[rows],
            robust={threat: values[rows] for threat, values in self.robust.items()},
        )

    def intersect(self, other: Self) -> tuple[Self, Self]:
        """Return the entries of `self` and of `other` for the images that both have."""
        digests = np.intersect1d(self.digests, other.digests, assume_unique=True)
        return self.select_images(digests), other.select_images(digests)
