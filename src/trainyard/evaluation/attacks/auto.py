"""The default attack: a cascade of gradient attacks with pruning, cross-checked by a gradient-free attack.

The unit of work is a *pair* of an image and a target rank. A pair's *gain* is the increase of its best margin over its
clean margin, and its *gap* is the remaining distance to a zero margin divided by the gain. The gap depends neither on
the scale of the logits nor on epsilon. Each round of the cascade runs a longer attack on the pairs with smaller gaps.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainyard.evaluation.attacks.gradient_masking import MaskingIndicator
from trainyard.evaluation.attacks.iterative_attack import IterativeAttack, compute_cosine_step_size
from trainyard.evaluation.attacks.pgd import Apgd
from trainyard.evaluation.attacks.runner import MISCLASSIFIED, AttackRunner
from trainyard.evaluation.attacks.square import run_accelerated_square
from trainyard.evaluation.attacks.target_model import SurrogateMode
from trainyard.schemas.settings.model_steps import DEFAULT_AUTO_STEPS

#: Maps `(image_indices, target_ranks)` to one `AttackRunner.run` outcome per pair.
PairAttack = Callable[[Tensor, Tensor], Tensor]

_MIN_PAIRS_PER_ROUND = 2
_GAIN_QUANTILE = 0.95
_RESTART_COUNT = 4
# Nearly every target gains as much as the untargeted attack, so an estimate below this fraction of that gain is wrong.
_MIN_PLAUSIBLE_GAIN_RATIO = 0.5

# The probe runs the Square attack on this fraction of the robust images, within these limits.
_PROBE_FRACTION = 1 / 24
_MIN_PROBE_IMAGES = 4
_MAX_PROBE_IMAGES = 32
# Thresholds on the Square attack's gain divided by the gradient attack's gain.
_COMPETITIVE_GAIN_RATIO = 0.7  # above this ratio, a longer Square attack might outperform the gradient attack
_SUPERIOR_GAIN_RATIO = 1.02  # above this ratio, the result is no longer a tie

# Each later round of the Square attack, as (queries in multiples of `steps`, gap threshold). The L2 thresholds are
# larger because the L2 attack makes slow initial progress.
_SQUARE_ROUNDS = {"linf": [(7, 1.5), (20, 0.45), (50, 0.12)], "l2": [(7, 3), (20, 1.2), (50, 0.35)]}
_SQUARE_SAFETY_FACTOR = 1.5  # the Square attack's gains are so large that a factor of 2 would prune almost no image


def run_auto_attack(runner: AttackRunner, steps: int = DEFAULT_AUTO_STEPS) -> None:
    """Run the cascade. `steps` is the length of its longest gradient attack, and all other budgets scale with it."""
    diagnosis = runner.diagnosis
    cascade = GradientCascade(runner, "fast", steps)
    if diagnosis.has_surrogate_gradient:
        cascade.run_all_rounds()

    # A stochastic model is not probed, because the best of many queries would mostly measure its noise.
    if diagnosis.is_discontinuous or (diagnosis.has_reliable_gradient and _probe_for_masking(runner, cascade, steps)):
        runner.mark_gradient_masked()
    if runner.is_gradient_masked:
        runner.add_warning(
            "The attack was repeated with gradients that bypass the model's preprocessing, and with Auto-PGD."
        )
        GradientCascade(runner, "bypass", steps).run_all_rounds()
        cascade.run_apgd_rounds()

    masked_images = (cascade.exempt_mask | runner.is_gradient_masked | diagnosis.has_zero_gradient) & runner.robust_mask
    if masked_images.any():
        runner.add_warning(
            "The Square attack was also run on the images with unreliable gradients. An adaptive attack on this "
            "defense may still reduce the robust accuracy."
        )
        _run_square_rounds(runner, masked_images, steps)
    # If the surrogate's gradients are usable, the Square attack succeeds on almost no additional image.
    runner.record_masking_indicator(MaskingIndicator.GRADIENT_FREE_SUCCESS, ~runner.robust_mask, masked_images)


class MarginTracker:
    """Tracks the best margin of each pair, and prunes the pairs whose gaps are too large to close.

    Margins, gaps and pair masks have the shape [images, target ranks]. Only the pairs in `pair_mask` are attacked.
    """

    def __init__(self, runner: AttackRunner, pair_mask: Tensor) -> None:
        self._runner = runner
        self._pair_mask = pair_mask
        self.best_margins = runner.clean_margins.clone()
        #: The images that are never pruned because their gaps are uninformative, as after a zero gradient.
        self.exempt_mask = torch.zeros_like(runner.robust_mask)

    def compute_gains(self, margins: Tensor | None = None) -> Tensor:
        """Return the gains of `margins`, which defaults to `best_margins`."""
        margins = self.best_margins if margins is None else margins
        return (margins - self._runner.clean_margins).clamp_min(1e-12)

    def compute_gaps(self, margins: Tensor | None = None) -> Tensor:
        """Return the gaps of `margins`, which defaults to `best_margins`. The gaps of an exempt image are 0."""
        margins = self.best_margins if margins is None else margins
        return (-margins / self.compute_gains(margins)).nan_to_num().masked_fill(self.exempt_mask[:, None], 0)

    def widen_threshold(
        self, gap_threshold: float, margins: Tensor | None = None, min_pair_count: int = _MIN_PAIRS_PER_ROUND
    ) -> float:
        """Increase `gap_threshold` to include `min_pair_count` pairs, so that a round always measures some gains."""
        smallest_gaps = self.compute_gaps(margins)[self._get_active_pairs()].sort().values[:min_pair_count]
        return max([gap_threshold, *smallest_gaps.tolist()])

    def exempt_images_without_gain(self) -> None:
        """Exempt the images whose untargeted margin has not increased, as with a model that returns only labels."""
        self.exempt_mask |= self.best_margins[:, 0] <= self._runner.clean_margins[:, 0]

    def attack_pairs(self, attack: PairAttack, pair_mask: Tensor, sort_keys: Tensor | None = None) -> None:
        """Attack the active pairs in `pair_mask`, in ascending order of `sort_keys`.

        The order saves work, because one success removes all remaining pairs of the same image.
        """
        pair_mask = pair_mask & self._get_active_pairs()
        pairs = pair_mask.nonzero()
        if sort_keys is not None:
            pairs = pairs[sort_keys[pair_mask].argsort(stable=True)]
        image_indices, target_ranks = pairs.unbind(1)
        outcomes = attack(image_indices, target_ranks)
        self.best_margins[image_indices, target_ranks] = self.best_margins[image_indices, target_ranks].fmax(outcomes)
        self.exempt_mask[image_indices[outcomes.isnan()]] = True

    def run_round(
        self,
        attack: PairAttack,
        gap_threshold: float,
        *,
        estimated_margins: Tensor | None = None,
        safety_factor: float = 2,
    ) -> None:
        """Attack every pair whose gap is at most `gap_threshold`, and extend the round while its gains justify that.

        After each pass, the threshold becomes `safety_factor` times a high quantile of the round's relative gains. The
        gaps are computed from `estimated_margins`, which defaults to `best_margins`.
        """
        initial_margins = self.best_margins.clone() if estimated_margins is None else estimated_margins
        gaps = self.compute_gaps(initial_margins)
        attacked_pairs = torch.zeros_like(self._pair_mask)
        while (selected_pairs := ~attacked_pairs & self._get_active_pairs() & (gaps <= gap_threshold)).any():
            self.attack_pairs(attack, selected_pairs, gaps)
            attacked_pairs |= selected_pairs
            relative_gains = (self.best_margins - initial_margins) / self.compute_gains(initial_margins)
            # A misclassified image has gained at least its smallest gap.
            min_gaps = gaps.masked_fill(~self._pair_mask, torch.inf).amin(1, keepdim=True)
            relative_gains = min_gaps.where(self.best_margins == MISCLASSIFIED, relative_gains)
            is_informative = attacked_pairs & ~self.exempt_mask[:, None] & (initial_margins != MISCLASSIFIED)
            if is_informative.any():
                gain_quantile = relative_gains[is_informative].nan_to_num().quantile(_GAIN_QUANTILE)
                gap_threshold = safety_factor * float(gain_quantile)
            else:
                gap_threshold = 0

    def _get_active_pairs(self) -> Tensor:
        return self._pair_mask & self._runner.robust_mask[:, None]


class GradientCascade(MarginTracker):
    """The gradient rounds of the attack. `steps` is the length of the longest round."""

    def __init__(self, runner: AttackRunner, surrogate_mode: SurrogateMode, steps: int) -> None:
        super().__init__(runner, torch.ones_like(runner.clean_margins, dtype=torch.bool))
        self._surrogate_mode = surrogate_mode
        self._steps = steps
        self._short_steps = math.ceil(steps / 25)
        self._initial_image_count = int(runner.robust_mask.sum())
        self._is_targeted = torch.arange(runner.target_rank_count) > 0

    def run_untargeted_round(self) -> None:
        """Run a short untargeted attack, which succeeds on most of the images that are not robust."""
        self.attack_pairs(self._create_attack(self._short_steps, _AnnealedPgd), ~self._is_targeted)

    def run_all_rounds(self) -> None:
        self.run_untargeted_round()
        self._run_targeted_round()
        for steps, attack_class, gap_threshold in (
            (4 * self._short_steps, _AnnealedPgd, 0.2),
            (10 * self._short_steps, _Fp32AnnealedPgd, 0.04),
        ):
            widened_threshold = self._widen_to_budget(self.widen_threshold(gap_threshold), steps)
            self.run_round(self._create_attack(steps, attack_class), widened_threshold)
        # The outcome of the pairs with the smallest gaps depends on the random start, so the last round has restarts.
        attack_classes: list[type[IterativeAttack]] = [Apgd, *[_Fp32AnnealedPgd] * _RESTART_COUNT]
        widened_threshold = self._widen_to_budget(0.012, self._steps * len(attack_classes))
        self.run_round(self._create_attack(self._steps, *attack_classes), widened_threshold)

    def run_apgd_rounds(self) -> None:
        """Run Auto-PGD on every image, and then on every pair with a moderate gap, for models that defeat annealing."""
        self.attack_pairs(self._create_attack(5 * self._short_steps, Apgd), ~self._is_targeted)
        self.run_round(self._create_attack(self._steps, Apgd), self.widen_threshold(0.3))

    def retry_images(self, image_indices: Tensor, steps: int) -> None:
        """Attack every pair of `image_indices` again, without pruning."""
        pair_mask = torch.zeros_like(self.exempt_mask).index_fill(0, image_indices, True)[:, None]
        self.attack_pairs(self._create_attack(steps, _Fp32AnnealedPgd), pair_mask)

    def _run_targeted_round(self) -> None:
        """Run a short attack on each target, except those that a reliable gradient shows to be too far away."""
        runner = self._runner
        attack = self._create_attack(self._short_steps, _AnnealedPgd)
        if self._surrogate_mode == "bypass" or not runner.diagnosis.has_reliable_gradient:
            self.attack_pairs(attack, self._is_targeted, -runner.clean_margins)
            return
        linear_gains = torch.zeros_like(self.best_margins)
        slopes = runner.compute_margin_slopes(runner.get_robust_indices())
        linear_gains[runner.robust_mask, 1:] = runner.threat_model.epsilon * slopes
        # If the untargeted attack gained more than its linear estimate, the margin is convex, possibly for any target.
        untargeted_gains = self.compute_gains()[:, :1]
        curvature_factor = (untargeted_gains / linear_gains[:, 1:2]).clamp_min(1)
        is_plausible = linear_gains >= _MIN_PLAUSIBLE_GAIN_RATIO * untargeted_gains
        estimated_gains = (linear_gains * curvature_factor).maximum(untargeted_gains).where(is_plausible, torch.inf)
        estimated_margins = (runner.clean_margins + estimated_gains).masked_fill(~self._is_targeted, -torch.inf)
        gap_threshold = self.widen_threshold(0.75, estimated_margins)
        gap_threshold = self._widen_to_budget(gap_threshold, self._short_steps, estimated_margins)
        self.run_round(attack, gap_threshold, estimated_margins=estimated_margins)

    def _widen_to_budget(self, gap_threshold: float, steps_per_pair: int, margins: Tensor | None = None) -> float:
        """Increase `gap_threshold` until the round uses a budget of one step per image that entered the cascade.

        If few images remain, almost none is then pruned. Those images are outliers, whose gaps are the least reliable.
        """
        return self.widen_threshold(gap_threshold, margins, self._initial_image_count // steps_per_pair)

    def _create_attack(self, steps: int, *attack_classes: type[IterativeAttack]) -> PairAttack:
        """Combine `attack_classes` into one batched attack, because the late rounds have too few pairs for a batch."""

        def run_attack(image_indices: Tensor, target_ranks: Tensor) -> Tensor:
            class_count = len(attack_classes)
            outcomes = self._runner.run(
                [attack_class for attack_class in attack_classes for _ in image_indices],
                steps,
                image_indices.repeat(class_count),
                target_ranks.repeat(class_count),
                surrogate_mode=self._surrogate_mode,
                progress_fraction=0.15,
            )
            return outcomes.view(class_count, len(image_indices)).amax(0)

        return run_attack


class _AnnealedPgd(IterativeAttack):
    """PGD with a cosine step size schedule."""

    velocity: Tensor

    def compute_next_point(self, step: int, loss: Tensor, gradient: Tensor) -> Tensor:
        threat_model = self.threat_model
        if threat_model.norm == "linf":
            # Momentum stabilizes the sign of the pixels whose gradient is near zero.
            gradient = self.velocity = gradient.add_(self.velocity, alpha=0.5) if step else gradient
        step_size = threat_model.epsilon * compute_cosine_step_size(threat_model.norm, step, self.steps)
        return self.project(self.point.add(threat_model.compute_ascent_direction(gradient), alpha=step_size))


class _Fp32AnnealedPgd(_AnnealedPgd):
    requires_fp32 = True  # the gaps in the late rounds are as small as the rounding error of bf16


def _run_square_rounds(runner: AttackRunner, image_mask: Tensor, steps: int) -> None:
    """Run a short Square attack on every image in `image_mask`, and longer ones on the images with small gaps."""

    def create_attack(query_count: int) -> PairAttack:
        return lambda indices, _: run_accelerated_square(runner, query_count, indices, progress_fraction=0.3)

    untargeted_pairs = image_mask[:, None] & (torch.arange(runner.target_rank_count) == 0)
    tracker = MarginTracker(runner, untargeted_pairs)
    tracker.attack_pairs(create_attack(2 * steps), untargeted_pairs)
    tracker.exempt_images_without_gain()
    for multiplier, gap_threshold in _SQUARE_ROUNDS[runner.threat_model.norm]:
        attack = create_attack(multiplier * steps)
        tracker.run_round(attack, tracker.widen_threshold(gap_threshold), safety_factor=_SQUARE_SAFETY_FACTOR)


def _probe_for_masking(runner: AttackRunner, cascade: GradientCascade, steps: int) -> bool:
    """Return whether the Square attack gains more than the gradient attack on a few images, and warn if it does.

    Comparing gains detects masking with far fewer queries than finding an adversarial example would take.
    """

    def compute_gain_ratios(image_indices: Tensor, square_margins: Tensor) -> Tensor:
        clean_margins = runner.clean_margins[image_indices, 0]
        gradient_gains = cascade.best_margins[image_indices].amax(1) - clean_margins
        return (square_margins - clean_margins) / gradient_gains.clamp_min(1e-12)

    image_indices = _select_probe_images(runner, cascade)
    for query_count in (steps, 10 * steps):
        square_margins = run_accelerated_square(runner, query_count, image_indices, progress_fraction=0.3)
        # Most images have had only a few gradient steps on a few targets, so strengthen that baseline first.
        for ratio_threshold, retry_steps in ((_COMPETITIVE_GAIN_RATIO, steps / 50), (_SUPERIOR_GAIN_RATIO, steps / 5)):
            should_retry = compute_gain_ratios(image_indices, square_margins) > ratio_threshold
            cascade.retry_images(image_indices[should_retry], math.ceil(retry_steps))
        gain_ratios = compute_gain_ratios(image_indices, square_margins)
        if (gain_ratios > _SUPERIOR_GAIN_RATIO).any() or not runner.robust_mask[image_indices].all():
            runner.add_warning(
                "A gradient-free attack outperformed the gradient attack, so the model's gradients are misleading."
            )
            return True
        top_ratios, top_rows = gain_ratios.topk(math.ceil(len(image_indices) / 8))
        image_indices = image_indices[top_rows[top_ratios > _COMPETITIVE_GAIN_RATIO]]
    return False


def _select_probe_images(runner: AttackRunner, cascade: GradientCascade) -> Tensor:
    """Return the indices of a few robust images: half with the smallest gaps, and half with the smallest gains."""
    image_indices = (runner.robust_mask & ~cascade.exempt_mask).nonzero()[:, 0]
    probe_count = min(max(math.ceil(_PROBE_FRACTION * len(image_indices)), _MIN_PROBE_IMAGES), _MAX_PROBE_IMAGES)
    smallest_gap_rows = cascade.compute_gaps()[image_indices].amin(1).argsort(stable=True)[: probe_count // 2]
    smallest_gain_rows = cascade.compute_gains()[image_indices].amax(1).argsort(stable=True)[: probe_count // 2]
    return image_indices[torch.cat([smallest_gap_rows, smallest_gain_rows]).unique()]
