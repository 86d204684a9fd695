"""Computes confidence intervals for accuracies, without importing PyTorch or SciPy."""

import math
from statistics import NormalDist


def compute_wilson_interval(successes: int, count: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the Wilson score interval, which, unlike the normal approximation, remains valid at 0% and 100%."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    center = (successes + z**2 / 2) / (count + z**2)
    half_width = z * math.sqrt(successes * (count - successes) / count + z**2 / 4) / (count + z**2)
    return max(center - half_width, 0), min(center + half_width, 1)
