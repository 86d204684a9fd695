"""Turns paired estimates into the results that a report stores, each with its interval and its significance."""

from trainyard.release.promotion.effect_sizes import Mask, PairedEstimate, estimate_accuracies
from trainyard.schemas.results.release import PairedResult

#: The confidence of the intervals that are reported, and that a promotion relies on.
CONFIDENCE = 0.95
#: A rejection fails the run, and a year of nightly runs has many chances of a false one, so it needs more confidence.
_REJECTION_CONFIDENCE = 0.999


def partition_outcomes(reference_correct: Mask, candidate_correct: Mask) -> tuple[Mask, Mask, Mask]:
    """Return the masks of the images that both models, only the reference, and only the candidate get correct."""
    return (
        reference_correct & candidate_correct,
        reference_correct & ~candidate_correct,
        ~reference_correct & candidate_correct,
    )


def pair_accuracies(
    name: str, reference_correct: Mask, candidate_correct: Mask, margin: float, comparison_count: int = 1
) -> PairedResult:
    kept, lost, gained = (int(mask.sum()) for mask in partition_outcomes(reference_correct, candidate_correct))
    estimate = estimate_accuracies(reference_correct, candidate_correct)
    return build_paired_result(name, [len(candidate_correct), kept, lost, gained], estimate, margin, comparison_count)


def build_paired_result(
    name: str, counts: list[int], estimate: PairedEstimate, margin: float, comparison_count: int
) -> PairedResult:
    """Build a result from `estimate`, and from the `counts` of all, kept, lost and gained images."""
    image_count, kept, lost, gained = counts
    interval = estimate.compute_interval(CONFIDENCE, comparison_count)
    return PairedResult(
        name=name,
        count=image_count,
        kept=kept,
        lost=lost,
        gained=gained,
        production=estimate.reference,
        candidate=estimate.candidate,
        interval=interval,
        worse=estimate.compute_interval(_REJECTION_CONFIDENCE, comparison_count)[1] < -margin,
        better=interval[0] > 0,
    )
