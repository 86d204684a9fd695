"""Defines the serializable state from which an interrupted attack resumes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


class ReplayLog:
    """The outcomes of all `AttackRunner.run` calls, in call order.

    An attack's control flow depends only on these outcomes. A resumed attack therefore restarts from its first line,
    receives the recorded outcomes without recomputing them, and reaches the point of interruption. No attack needs
    resume logic.
    """

    def __init__(self, recorded_outcomes: Tensor) -> None:
        self._recorded_outcomes = recorded_outcomes
        self._new_outcomes: list[Tensor] = []
        #: The number of outcomes that have been replayed or appended.
        self.position = 0

    def replay(self, count: int) -> Tensor:
        """Return the next `count` recorded outcomes, or fewer if the recording ends."""
        outcomes = self._recorded_outcomes[self.position : self.position + count]
        self.position += len(outcomes)
        return outcomes

    def append(self, outcomes: Tensor) -> None:
        self._new_outcomes.append(outcomes)
        self.position += len(outcomes)

    def to_tensor(self) -> Tensor:
        return torch.cat([self._recorded_outcomes, *self._new_outcomes])


@dataclass(frozen=True, eq=False)
class AttackState:
    """The progress of an attack on N images, each with up to T = 9 target classes.

    `ExampleVerifier` updates `adversarial`, `predicted` and `minimum_norms` in place, and `AttackRunner` updates the
    rest. Only `adversarial` may be on a GPU, so that an attack's control flow never synchronizes with the device.
    """

    #: bool[N]: the model classifies the clean image correctly.
    clean_correct: Tensor
    #: int64[N, 1 + T], indexed by target rank. Rank 0 holds the label, which denotes an untargeted attack, and rank k
    #: holds the k-th most likely incorrect class.
    target_classes: Tensor
    #: float32[N, 1 + T]: the margin of each target at the clean image.
    clean_margins: Tensor
    #: float32[N, T]: the derivatives of the margins of ranks 1 to T with respect to epsilon. NaN until computed.
    margin_slopes: Tensor
    #: float32[N, C, H, W]: the first example verified at the smallest successful epsilon, or else the clean image.
    adversarial: Tensor
    #: int64[N]: the model's prediction for `adversarial`.
    predicted: Tensor
    #: float64[N]: the smallest norm bound of a verified example, or infinity. An attack must not branch on this
    #: tensor, because during a replay it already holds the results of later calls.
    minimum_norms: Tensor
    #: bool[N]: the minimum-norm search has finished for the image.
    minimum_norm_searched: Tensor
    #: See `BatchLimits`. Attacks branch on this value, so a resumed attack keeps it even on another device.
    saturation_batch_size: int
    #: The forward and backward pass counts when the state was created or snapshotted.
    pass_counts: tuple[int, int]
    replay_log: ReplayLog

    @property
    def image_count(self) -> int:
        return len(self.clean_correct)

    def copy_to(self, device: torch.device) -> Self:
        """Return an independent copy, with `adversarial` on `device` and the replay log rewound."""
        return replace(
            self,
            margin_slopes=self.margin_slopes.clone(),
            adversarial=self.adversarial.to(device, copy=True, memory_format=torch.contiguous_format),
            predicted=self.predicted.clone(),
            minimum_norms=self.minimum_norms.clone(),
            minimum_norm_searched=self.minimum_norm_searched.clone(),
            replay_log=ReplayLog(self.replay_log.to_tensor()),
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize the state. The keys are part of the stored format."""
        return {
            "clean": self.clean_correct,
            "goals": self.target_classes,
            "clean_margins": self.clean_margins,
            "adversarial": self.adversarial,
            "predicted": self.predicted,
            "smallest": self.minimum_norms,
            "searched": self.minimum_norm_searched,
            "slopes": self.margin_slopes,
            "spare_rows": torch.tensor(self.saturation_batch_size),
            "passes": torch.tensor(self.pass_counts),
            "outcomes": self.replay_log.to_tensor(),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Deserialize the result of `to_tensors`."""
        forward_passes, backward_passes = tensors["passes"].tolist()
        return cls(
            clean_correct=tensors["clean"],
            target_classes=tensors["goals"],
            clean_margins=tensors["clean_margins"],
            margin_slopes=tensors["slopes"],
            adversarial=tensors["adversarial"],
            predicted=tensors["predicted"],
            minimum_norms=tensors["smallest"],
            minimum_norm_searched=tensors["searched"],
            saturation_batch_size=int(tensors["spare_rows"]),
            pass_counts=(forward_passes, backward_passes),
            replay_log=ReplayLog(tensors["outcomes"]),
        )
