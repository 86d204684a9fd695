"""Formats metrics and promotion results as text, for both the terminal and the HTML report."""

import itertools
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from trainyard.schemas.formatting import format_percentage, format_settings
from trainyard.schemas.results.evaluation import ComparedModel, RobustnessMetrics
from trainyard.schemas.results.release import Decision, PairedResult, ThresholdCheck
from trainyard.schemas.settings.recipe import Recipe

_MAX_LISTED_NAMES = 5
_MAX_LISTED_SETTINGS = 4


def format_date(date: datetime) -> str:
    return f"{date.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with its noun, as in "3 images". `plural` defaults to `singular` with an s."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def format_name_list(names: Sequence[str]) -> str:
    """Join the first few `names` with commas, and count the remaining ones."""
    remainder = f" and {len(names) - _MAX_LISTED_NAMES:,} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(f'"{name}"' if "," in name else name for name in names[:_MAX_LISTED_NAMES]) + remainder


def format_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:].removesuffix('.')}."


def format_epsilon(epsilon: float, norm: str) -> str:
    """Format a configured `epsilon` exactly: as a multiple of 1/255 if it is one and `norm` is linf."""
    levels = round(epsilon * 255, 2)
    return f"{levels:g}/255" if norm == "linf" and epsilon and math.isclose(levels / 255, epsilon) else f"{epsilon:g}"


def format_perturbation_size(size: float, norm: str) -> str:
    """Format a measured perturbation norm with two significant digits."""
    return f"{float(f'{size * 255:.2g}'):g}/255" if norm == "linf" else f"{size:.2g}"


def format_threat_model(result: RobustnessMetrics) -> str:
    return f"{result.attack}, {result.norm} {format_epsilon(result.epsilon, result.norm)}"


def format_points(fraction: float) -> str:
    """Format a difference between two rates in percentage points."""
    return f"{round(fraction * 100, 2):g} {'point' if math.isclose(fraction, 0.01) else 'points'}"


def format_difference(result: PairedResult) -> str:
    """Format the candidate's lead in percentage points, with its confidence interval."""
    decimals = 1 if result.count < 10_000 else 2
    lead, *bounds = (f"{value * 100:+z.{decimals}f}" for value in (-result.loss, *(result.interval or ())))
    return f"{lead} points, 95% interval {' to '.join(bounds)}"


def format_paired_result(result: PairedResult) -> str:
    """Format the metric of the candidate and of the earlier version, and their difference."""
    candidate, production = (format_percentage(value, result.count) for value in (result.candidate, result.production))
    image_count = format_count(result.count, "image")
    return f"{candidate} against {production} on the same {image_count} ({format_difference(result)})"


def format_decision(decision: Decision) -> list[str]:
    """Return the outcome on one line, followed by one line for each reason."""
    lines = [*decision.reasons, *(f"Overridden by force: {reason}" for reason in decision.overridden)]
    return [f"decision: {decision.outcome}", *(f"- {line}" for line in lines)]


def format_threshold_check(check: ThresholdCheck) -> str:
    threshold = f"the threshold of {check.floor * 100:.6g}%"
    reasons = ", and ".join(check.objections)
    if check.count == 0:
        return f"{check.name} is unknown, so it cannot meet {threshold}: {reasons}"
    percentage = format_percentage(check.value, check.count)
    if (float(percentage.strip("<>%")) >= round(check.floor * 100, 9)) != (check.value >= check.floor):
        percentage = f"{check.value * 100:.6g}%"  # the rounded value is on the other side of the threshold
    metric = f"{check.name} {percentage}"
    if check.value < check.floor:
        verb = "is" if len(check.others) == 1 else "are"
        other_classes = f", as {verb} {format_name_list(check.others)}" if check.others else ""
        return f"{metric} is below {threshold}{other_classes}"
    if check.objections:
        return f"{metric} is no evidence for {threshold}, because {reasons}"
    return f"{metric} meets {threshold}"


def format_model_name(model: ComparedModel) -> str:
    """Format the title of `model`, with the first few settings in which it differs from the other compared models."""
    listed_settings = dict(itertools.islice(model.differences.items(), _MAX_LISTED_SETTINGS))
    if not listed_settings:
        return model.title
    omitted_count = len(model.differences) - len(listed_settings)
    remainder = f", and {omitted_count} more" if omitted_count else ""
    return f"{model.title} ({format_settings(listed_settings)}{remainder})"


def find_recipe_differences(recipes: Sequence[Mapping[str, Any] | None]) -> list[dict[str, Any]]:
    """For each stored recipe, return the settings that affect the weights and are not equal in all `recipes`."""
    flat_recipes = [Recipe.parse_stored(recipe).weight_affecting_values if recipe else {} for recipe in recipes]
    known_recipes = [recipe for recipe in flat_recipes if recipe]
    return [
        {key: value for key, value in recipe.items() if any(other.get(key) != value for other in known_recipes)}
        for recipe in flat_recipes
    ]
