"""Runs iterative attacks against a target model, with batching, early stopping and resumption."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from trainyard.errors import InputError
from trainyard.evaluation.attacks.gradient_masking import MaskingDiagnosis, MaskingIndicator, create_indicator_counts
from trainyard.evaluation.attacks.iterative_attack import BatchedAttacks, IterativeAttack, margin_loss
from trainyard.evaluation.attacks.state import AttackState, ReplayLog
from trainyard.evaluation.attacks.target_model import ModelEvaluation, SurrogateMode, TargetModel
from trainyard.evaluation.attacks.threat_model import ExampleVerifier, ThreatModel
from trainyard.runtime.device_transfer import transfer_tensor
from trainyard.runtime.rng import seed_generators

#: The outcome of a row whose image has a verified adversarial example.
MISCLASSIFIED = torch.inf
#: On a GPU, `AttackRunner.run` never splits an aligned group of this many rows of one image across chunks.
ROW_GROUP_SIZE = 4
_MAX_TARGET_COUNT = 9


class StepChunkResult(NamedTuple):
    """The result of consecutive steps, per row. Only `candidates` is on the device."""

    #: The largest fp32 margin, or NaN if a gradient was zero.
    margins: Tensor
    #: Whether the surrogate indicates that the candidate is misclassified.
    should_verify: Tensor
    #: The iterate with the highest `ModelEvaluation.candidate_priority`.
    candidates: Tensor


@dataclass(frozen=True)
class _Stage:
    """The part of an attack that runs under one threat model. A replay reconstructs it, so it is not stored."""

    threat_model: ThreatModel
    robust_mask: Tensor
    zero_gradient_mask: Tensor
    #: The position of the replay log when the stage began.
    start_position: int


def create_initial_state(target_model: TargetModel, images: Tensor, labels: Tensor) -> AttackState:
    """Classify the clean `images` and rank their target classes.

    Raises:
        InputError: A logit is NaN, or a label is outside the model's classes.
    """
    logits = target_model.compute_reference_logits(images)
    class_count = logits.shape[1]
    if logits.isnan().any():
        raise InputError("the model returns NaN logits for clean images")
    if labels.min() < 0 or labels.max() >= class_count:
        raise InputError(f"labels range from {labels.min()} to {labels.max()}, but the model has {class_count} classes")
    predicted = logits.argmax(1)
    clean_correct = predicted == labels
    if target_model.diagnosis.surrogate_config.changes_logits:
        logits = target_model.compute_surrogate_logits(images)
    margins = (logits - logits.gather(1, labels[:, None])).nan_to_num().scatter(1, labels[:, None], -torch.inf)
    top_margins, top_classes = margins.topk(min(_MAX_TARGET_COUNT, class_count - 1))
    return AttackState(
        clean_correct=clean_correct,
        target_classes=torch.cat([labels[:, None], top_classes], 1),
        clean_margins=torch.cat([top_margins[:, :1], top_margins], 1),
        margin_slopes=torch.full_like(top_margins, torch.nan),
        adversarial=images,
        predicted=predicted,
        minimum_norms=torch.zeros(len(labels), dtype=torch.float64).masked_fill(clean_correct, torch.inf),
        minimum_norm_searched=torch.zeros_like(clean_correct),
        saturation_batch_size=target_model.saturation_batch_size,
        pass_counts=target_model.pass_counts,
        replay_log=ReplayLog(logits.new_empty(0)),
    )


class AttackRunner:
    """Executes the `run` calls of an attack, and passes every candidate to an `ExampleVerifier`.

    To be resumable, an attack must choose its `run` calls only from the results of earlier calls and from the
    properties of the runner (see `ReplayLog`). The properties are read-only: callers change the runner through its
    methods. Indices, masks and margins are on the host, and only images are on the device.

    Args:
        target_model: The model under attack.
        state: A new or restored state, which the runner updates in place.
        images: The clean images.
        threat_models: All threat models of the attack, in ascending order of epsilon.
        seed: The base seed of all random sampling.
        on_progress: Called with the runner and the completed fraction at each point where the attack can be resumed.
    """

    def __init__(
        self,
        target_model: TargetModel,
        state: AttackState,
        images: Tensor,
        threat_models: Sequence[ThreatModel],
        seed: int,
        on_progress: Callable[["AttackRunner", float], None],
    ) -> None:
        self._target_model = target_model
        self._state = state
        self._images = images
        self._seed = seed
        epsilons = [threat_model.epsilon for threat_model in threat_models]
        labels = state.target_classes[:, 0]
        self._verifier = ExampleVerifier(target_model.compute_reference_logits, images, labels, epsilons, state)
        self._stage = self._create_stage(threat_models[-1], state.clean_correct)

        self._warnings = list(target_model.diagnosis.warnings)
        self._masking_indicator_counts = create_indicator_counts()
        self._is_gradient_masked = False

        self._on_progress = on_progress
        self._progress = 0.0
        self._stage_end_progress = 1.0

    # The model and the clean images

    @property
    def device(self) -> torch.device:
        return self._images.device

    @property
    def image_shape(self) -> torch.Size:
        return self._images.shape[1:]

    @property
    def diagnosis(self) -> MaskingDiagnosis:
        return self._target_model.diagnosis

    @property
    def batch_size(self) -> int:
        return self._target_model.batch_size

    @property
    def saturation_batch_size(self) -> int:
        return self._state.saturation_batch_size

    @property
    def clean_correct(self) -> Tensor:
        return self._state.clean_correct

    @property
    def clean_margins(self) -> Tensor:
        """The margin at each clean image, with one column per target rank (see `AttackState.target_classes`)."""
        return self._state.clean_margins

    @property
    def target_rank_count(self) -> int:
        return self._state.target_classes.shape[1]

    def get_clean_images(self, image_indices: Tensor) -> Tensor:
        return self._images[transfer_tensor(image_indices, self.device)]

    def get_labels_and_targets(self, image_indices: Tensor, target_ranks: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return the labels of the images and their classes at `target_ranks`, both on the device."""
        target_classes = self._state.target_classes
        labels = transfer_tensor(target_classes[image_indices, 0], self.device)
        return labels, transfer_tensor(target_classes[image_indices, target_ranks], self.device)

    def compute_margin_slopes(self, image_indices: Tensor, target_count: int = _MAX_TARGET_COUNT) -> Tensor:
        """Return d(margin)/d(epsilon) at the clean images, for target ranks 1 to `target_count`. Results are cached."""
        cache = self._state.margin_slopes[:, :target_count]
        self.reseed_generators(f"slopes {self._state.replay_log.position}")
        uncached_indices = image_indices[cache[image_indices].isnan().any(1)]
        for chunk in filter(len, uncached_indices.split(2 * self.batch_size)):
            labels, targets = self.get_labels_and_targets(chunk, slice(1, target_count + 1))
            clean = self.get_clean_images(chunk)
            slopes = self._target_model.compute_margin_slopes(clean, labels, targets, self.threat_model).nan_to_num()
            cache[chunk] = slopes.where(cache[chunk].isnan(), cache[chunk])
        return cache[image_indices]

    def compute_linear_estimates(self, image_indices: Tensor, target_count: int = _MAX_TARGET_COUNT) -> Tensor:
        """Return the epsilon at which the linearized model prefers each of the target ranks 1 to `target_count`."""
        margins = self.clean_margins[image_indices, 1 : target_count + 1]
        return (-margins / self.compute_margin_slopes(image_indices, target_count)).nan_to_num()

    # Stages

    @property
    def threat_model(self) -> ThreatModel:
        """The threat model of the current or most recent stage."""
        return self._stage.threat_model

    @property
    def robust_mask(self) -> Tensor:
        """The images of the current or most recent stage that have no verified example in that stage."""
        return self._stage.robust_mask

    def get_robust_indices(self) -> Tensor:
        return self.robust_mask.nonzero()[:, 0]

    @contextmanager
    def open_stage(
        self, threat_model: ThreatModel, image_mask: Tensor, progress_fraction: float, is_final: bool = True
    ) -> Iterator[None]:
        """Attack the images in `image_mask` under `threat_model`, independently of earlier stages.

        `progress_fraction` estimates the stage's fraction of the remaining work. If `is_final`, the images that remain
        robust will be reported as robust, so they count toward the masking indicators.
        """
        self._stage = self._create_stage(threat_model, image_mask)
        self._stage_end_progress = self._progress + (1 - self._progress) * progress_fraction
        yield
        if is_final:
            robust_mask = self.robust_mask
            self.record_masking_indicator(MaskingIndicator.ZERO_GRADIENT, self._stage.zero_gradient_mask, robust_mask)
            self.record_masking_indicator(
                MaskingIndicator.UNRELIABLE_GRADIENT, robust_mask & self.diagnosis.is_unrecoverable, robust_mask
            )
        self._progress, self._stage_end_progress = self._stage_end_progress, 1.0

    def _create_stage(self, threat_model: ThreatModel, image_mask: Tensor) -> _Stage:
        return _Stage(threat_model, image_mask.clone(), torch.zeros_like(image_mask), self._state.replay_log.position)

    # The attack loop

    def run(
        self,
        attack_class: type[IterativeAttack] | Sequence[type[IterativeAttack]],
        steps: int,
        image_indices: Tensor | None = None,
        target_ranks: Tensor | int = 0,
        *,
        surrogate_mode: SurrogateMode = "fast",
        progress_fraction: float = 1.0,
    ) -> Tensor:
        """Run an iterative attack with one row for each entry of `image_indices`.

        Args:
            attack_class: One class for all rows, or one class per row.
            steps: The number of updates.
            image_indices: The images to attack, which may repeat. The default is all robust images.
            target_ranks: One target rank for all rows, or one per row. Rank 0 is untargeted.
            surrogate_mode: The surrogate that provides losses and gradients.
            progress_fraction: An estimate of this call's fraction of the stage's remaining work.

        Returns:
            The outcome of each row: `MISCLASSIFIED` if its image has a verified example, NaN if it encountered a zero
            gradient, and otherwise its largest fp32 margin.

        Raises:
            InputError: The attack uses gradients, and the model is not differentiable.
        """
        if image_indices is None:
            image_indices = self.get_robust_indices()
        row_count = len(image_indices)
        attack_classes = attack_class if isinstance(attack_class, Sequence) else [attack_class] * row_count
        target_ranks = torch.as_tensor(target_ranks).expand(row_count)
        replay_log = self._state.replay_log

        outcomes = torch.full((row_count,), MISCLASSIFIED)
        replayed_outcomes = replay_log.replay(row_count)
        start = len(replayed_outcomes)
        outcomes[:start] = replayed_outcomes
        self._stage.robust_mask[image_indices[:start][replayed_outcomes == MISCLASSIFIED]] = False

        while start < row_count:
            chunk_size = self._get_chunk_size(steps)
            rows = start + self.robust_mask[image_indices[start:]].nonzero()[:chunk_size, 0]
            stop = int(rows[-1]) + 1 if len(rows) == chunk_size else row_count
            if len(rows):
                chunk_classes = [attack_classes[row] for row in rows.tolist()]
                try:
                    outcomes[rows] = self._attack_chunk(
                        chunk_classes, steps, image_indices[rows], target_ranks[rows], surrogate_mode
                    )
                except RuntimeError as error:
                    self._target_model.recover_from_out_of_memory(error)
                    continue
            replay_log.append(outcomes[start:stop])
            start = stop
            self._on_progress(self, self._compute_progress(progress_fraction * (stop / row_count)))
        self._progress = self._compute_progress(progress_fraction)

        if outcomes.isnan().any():
            self._stage.zero_gradient_mask[image_indices[outcomes.isnan()]] = True
            self.add_warning(
                "The gradient was zero for some images, so a gradient attack alone overstates their robustness."
            )
        return outcomes

    def _attack_chunk(
        self,
        attack_classes: list[type[IterativeAttack]],
        steps: int,
        image_indices: Tensor,
        target_ranks: Tensor,
        surrogate_mode: SurrogateMode,
    ) -> Tensor:
        """Alternate between running steps and verifying candidates, and return the outcomes that `run` describes."""
        if attack_classes[0].uses_gradient and not self.diagnosis.is_differentiable:
            raise InputError("this attack needs gradients, but the model has none: use --attack auto or square")
        generator = self.reseed_generators(str(self._state.replay_log.position - self._stage.start_position))
        attacks = BatchedAttacks(
            attack_classes, self.threat_model, self.get_clean_images(image_indices), steps, generator
        )
        best_margins = torch.full(image_indices.shape, -torch.inf)
        rows = torch.arange(len(image_indices))
        step = 0
        while step <= steps and len(rows):
            stop = step + self._get_verification_interval(step, steps, len(rows))
            if stop == steps and self._images.is_cuda:
                stop += 1  # avoids a separate synchronization for the final iterate
            labels, targets = self.get_labels_and_targets(image_indices[rows], target_ranks[rows])
            result = self._run_steps(attacks, range(step, min(stop, steps + 1)), labels, targets, surrogate_mode)
            best_margins[rows] = best_margins[rows].maximum(result.margins)
            if result.should_verify.any():
                selected = result.should_verify.nonzero()[:, 0]
                candidate_indices = image_indices[rows[selected]]
                is_misclassified = self._verifier.verify_at_epsilon(
                    self.threat_model, candidate_indices, result.candidates[transfer_tensor(selected, self.device)]
                )
                self._stage.robust_mask[candidate_indices[is_misclassified]] = False
                is_robust = self.robust_mask[image_indices[rows]]
                rows = rows[is_robust]
                attacks.keep_rows(is_robust)
            step = stop
        # `nan_to_num` makes an infinite margin finite, so that an unverified row never equals `MISCLASSIFIED`.
        return best_margins.nan_to_num(torch.nan).masked_fill(~self.robust_mask[image_indices], MISCLASSIFIED)

    def _run_steps(
        self, attacks: BatchedAttacks, step_range: range, labels: Tensor, targets: Tensor, surrogate_mode: SurrogateMode
    ) -> StepChunkResult:
        """Run the iterations in `step_range`, with a single device synchronization at the end."""
        for step in step_range:
            is_last = step == attacks.steps
            use_fp32 = surrogate_mode == "fast" and (is_last or attacks.requires_fp32)
            points = attacks.concatenate_points()
            evaluation = self._target_model.evaluate_surrogate(
                points,
                labels,
                targets,
                "fp32" if use_fp32 else surrogate_mode,
                attacks.loss_function,
                compute_gradient=attacks.uses_gradient and not is_last,
            )
            if step == step_range.start:
                margins = evaluation.margin
                priorities = evaluation.candidate_priority
                candidates = points
            else:
                is_better = evaluation.candidate_priority > priorities
                if is_last and not attacks.requires_fp32:
                    # A misclassification in fp32 takes precedence over any earlier one in low precision.
                    is_better |= evaluation.candidate_priority > 0
                margins = margins.maximum(evaluation.margin)
                priorities = evaluation.candidate_priority.where(is_better, priorities)
                candidates = points.where(is_better.view(-1, 1, 1, 1), candidates)
            if not is_last:
                attacks.update_points(step, evaluation.loss, evaluation.gradient)
        margins, priorities = torch.stack([margins, priorities]).cpu()
        return StepChunkResult(margins, priorities > -torch.inf, candidates)

    def _get_chunk_size(self, steps: int) -> int:
        """Return the rows per chunk: several batches, so that batches stay full as rows are removed.

        A long attack gets smaller chunks, because progress is saved only between chunks.
        """
        chunk_size = self.batch_size * (8 if steps <= 100 and self._images.is_cpu else 2)
        return chunk_size + -chunk_size % ROW_GROUP_SIZE if self.saturation_batch_size else chunk_size

    def _get_verification_interval(self, step: int, steps: int, row_count: int) -> int:
        """Return the number of steps until the next verification, which synchronizes a GPU."""
        if self._images.is_cpu:
            return 1
        if row_count <= self.saturation_batch_size:  # removing rows would not make a step faster
            return 100
        return 4 if step == 0 and steps > 10 else 20  # most successful rows succeed in the first few steps

    # The minimum-norm search, which does not use `run`

    @property
    def minimum_norm_searched(self) -> Tensor:
        return self._state.minimum_norm_searched

    def mark_minimum_norm_searched(self, image_indices: Tensor) -> None:
        self._state.minimum_norm_searched[image_indices] = True

    def evaluate_margins(
        self, points: Tensor, labels: Tensor, targets: Tensor, surrogate_mode: SurrogateMode, compute_gradient: bool
    ) -> ModelEvaluation:
        """Evaluate `margin_loss` on a surrogate, without synchronizing."""
        return self._target_model.evaluate_surrogate(
            points, labels, targets, surrogate_mode, margin_loss, compute_gradient
        )

    def verify_at_measured_norm(self, image_indices: Tensor, candidates: Tensor) -> Tensor:
        """Pass `candidates` to `ExampleVerifier.verify_at_measured_norm`, and return its mask."""
        return self._verifier.verify_at_measured_norm(self.threat_model, image_indices, candidates)

    # Gradient masking

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    @property
    def masking_indicator_counts(self) -> Tensor:
        return self._masking_indicator_counts

    @property
    def is_gradient_masked(self) -> bool:
        """Whether the attack has shown that the model's gradients are misleading."""
        return self._is_gradient_masked

    def mark_gradient_masked(self) -> None:
        self._is_gradient_masked = True

    def add_warning(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.append(warning)

    def record_masking_indicator(
        self, indicator: MaskingIndicator, affected_mask: Tensor, eligible_mask: Tensor
    ) -> None:
        """Count the affected images among the eligible ones, unless no robust image remains to be overstated."""
        if self.robust_mask.any():
            counts = torch.stack([(affected_mask & eligible_mask).sum(), eligible_mask.sum()])
            self._masking_indicator_counts[indicator] += counts

    # Resumption and progress

    def snapshot_state(self) -> AttackState:
        """Return a copy of the current state, on the host."""
        return replace(self._state.copy_to(torch.device("cpu")), pass_counts=self._target_model.pass_counts)

    def reseed_generators(self, key: str) -> torch.Generator:
        """Seed the global generators, and return a new seeded generator on the device.

        The seeds depend only on the base seed and `key`, so a resumed attack samples the same numbers.
        """
        seed_source = random.Random(f"{self._seed} {key}")
        seed_generators(self.device, seed_source.getrandbits(63))
        return torch.Generator(self.device).manual_seed(seed_source.getrandbits(63))

    def report_progress(self, progress_fraction: float) -> None:
        """Report that `progress_fraction` of the remaining work was completed outside `run`, and is resumable."""
        self._progress = self._compute_progress(progress_fraction)
        self._on_progress(self, self._progress)

    def _compute_progress(self, progress_fraction: float) -> float:
        return self._progress + (self._stage_end_progress - self._progress) * progress_fraction
