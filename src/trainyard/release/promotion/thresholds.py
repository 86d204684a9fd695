"""Checks a model's metrics against the configured thresholds, and whether the data can measure them at all."""

import difflib
from collections.abc import Mapping

from trainyard.errors import InputError
from trainyard.evaluation.confidence_interval import compute_wilson_interval
from trainyard.release.formatting import format_count, format_name_list
from trainyard.schemas.formatting import format_percentage
from trainyard.schemas.results.evaluation import AttackResult, EvaluateResult
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.release import ACCURACY, BALANCED_ACCURACY, ROBUST_ACCURACY, ThresholdCheck
from trainyard.schemas.settings.model_steps import DEFAULT_AUTO_STEPS, ReportSettings

#: An accuracy that is measured on fewer images is no evidence for any threshold.
MIN_EVIDENCE_IMAGE_COUNT = 3
#: The mean over the classes tolerates this fraction of classes that have too few images to be evidence on their own.
_MAX_SPARSE_CLASS_FRACTION = 0.1

#: The number of test images by class name, without the placeholder classes.
ImageCounts = Mapping[str, int]


def validate_thresholds(data: PrepareResult, settings: ReportSettings) -> None:
    """Raise `InputError` if no model could meet a threshold in `settings`, because `data` has too few test images."""
    if not data.class_counts:
        return
    image_counts = {
        name: data.class_counts["test"][label]
        for label, name in enumerate(data.classes)
        if any(counts[label] for counts in data.class_counts.values())
    }
    _validate_class_names(data.classes, settings)
    named_counts = {name: image_counts.get(name, 0) for name, threshold in settings.class_floors.items() if threshold}
    shortages = {
        "min_accuracy": _describe_total_shortage(data.splits["test"]),
        "min_balanced_accuracy": _describe_balanced_shortage(image_counts),
        "min_class_accuracy": _describe_class_shortage(_exclude_named_classes(image_counts, settings)),
        "class_floors": _describe_class_shortage(named_counts),
        "min_robust_accuracy": _describe_total_shortage(data.splits["test"]),
    }
    for setting, reasons in shortages.items():
        if reasons and getattr(settings, setting):
            exemption = ", exempt a class with report.class_floors=NAME=0" if setting == "min_class_accuracy" else ""
            raise InputError(
                f"no model can meet {setting}, because {reasons[0]}. Add images{exemption}, or raise prepare.test"
            )


def check_thresholds(
    evaluation: EvaluateResult, attack: AttackResult | None, settings: ReportSettings
) -> list[ThresholdCheck]:
    """Return one check for each threshold in `settings`.

    Raises:
        InputError: A threshold names an unknown class, or needs the missing `attack`.
    """
    _validate_class_names(evaluation.classes, settings)
    image_counts = {
        name: count
        for name, count in zip(evaluation.classes, evaluation.class_counts.images, strict=True)
        if name not in evaluation.placeholder_classes
    }
    metrics = [
        (ACCURACY, evaluation.accuracy, settings.min_accuracy, _describe_total_shortage(evaluation.count)),
        (
            BALANCED_ACCURACY,
            evaluation.balanced_accuracy,
            settings.min_balanced_accuracy,
            _describe_balanced_shortage(image_counts),
        ),
    ]
    checks = [
        ThresholdCheck(name=name, value=value, floor=threshold, count=evaluation.count, objections=shortage)
        for name, value, threshold, shortage in metrics
        if threshold
    ]
    checks += _check_class_thresholds(evaluation, image_counts, settings)
    if evaluation.count + evaluation.left_out < evaluation.data_splits.get("test", 0):
        checks = list(map(_require_lower_bound, checks))
    if settings.min_robust_accuracy:
        checks.append(_check_robustness_threshold(attack, settings.min_robust_accuracy))
    return checks


def get_attack_rejection_reason(attack: str, steps: int | None, *, replayed: bool) -> str | None:
    """Return why an attack with these settings is too weak to satisfy a threshold, or None if it is strong enough."""
    if replayed:
        return "the examples were replayed, not searched for: attack this model with auto"
    if attack != "auto":
        return f"{attack} alone can overstate robustness: attack with auto"
    if steps and steps < DEFAULT_AUTO_STEPS:
        return f"auto was cut short by steps={steps}: leave steps unset"
    return None


def compute_lower_bound(check: ThresholdCheck) -> float:
    """Return the lower end of the 95% confidence interval of the value of `check`."""
    return compute_wilson_interval(round(check.value * check.count), check.count)[0] if check.count else 0


def _validate_class_names(classes: list[str], settings: ReportSettings) -> None:
    if unknown_names := [name for name in settings.class_floors if name not in classes]:
        matches = difflib.get_close_matches(unknown_names[0], classes, n=1)
        hint = f"did you mean {matches[0]!r}?" if matches else f"it has {format_name_list(classes)}"
        raise InputError(f"class_floors names {unknown_names[0]!r}, which is not a class of the data: {hint}")


def _exclude_named_classes(image_counts: ImageCounts, settings: ReportSettings) -> ImageCounts:
    return {name: count for name, count in image_counts.items() if name not in settings.class_floors}


def _check_class_thresholds(
    evaluation: EvaluateResult, image_counts: ImageCounts, settings: ReportSettings
) -> list[ThresholdCheck]:
    accuracies = {name: value or 0 for name, value in zip(evaluation.classes, evaluation.class_accuracy, strict=True)}

    def check_weakest_class(label: str, counts: ImageCounts, threshold: float) -> ThresholdCheck:
        tested_names = [name for name, count in counts.items() if count]
        weakest, *others = sorted(tested_names, key=accuracies.__getitem__) or list(counts)[:1]
        return ThresholdCheck(
            name=f"accuracy of {label} ({weakest})",
            value=accuracies[weakest],
            floor=threshold,
            count=counts[weakest],
            others=[name for name in others if accuracies[name] < threshold],
            objections=_describe_class_shortage(counts),
        )

    checks = [
        check_weakest_class("a class", {name: image_counts.get(name, 0)}, threshold)
        for name, threshold in settings.class_floors.items()
        if threshold
    ]
    if settings.min_class_accuracy and (remaining_counts := _exclude_named_classes(image_counts, settings)):
        label = "the weakest other class" if settings.class_floors else "the weakest class"
        checks.append(check_weakest_class(label, remaining_counts, settings.min_class_accuracy))
    return checks


def _check_robustness_threshold(attack: AttackResult | None, threshold: float) -> ThresholdCheck:
    if not attack:
        raise InputError("min_robust_accuracy needs the output of attack")
    check = ThresholdCheck(
        name=ROBUST_ACCURACY,
        value=attack.results[-1].robust_accuracy,
        floor=threshold,
        count=attack.count,
        objections=_list_attack_defects(attack) or _describe_total_shortage(attack.count),
    )
    return _require_lower_bound(check) if attack.count == attack.settings.get("limit") else check


def _list_attack_defects(attack: AttackResult) -> list[str]:
    """Return the reasons why the robust accuracy in `attack` may be overstated."""
    name = attack.results[-1].attack
    if reason := get_attack_rejection_reason(name, attack.settings.get("steps"), replayed=name == "replay"):
        return [reason]
    if attack.masking == "unresolved":
        return ["the model masks its gradients in a way that auto could not circumvent"]
    if attack.masking is None and attack.warnings:
        return ["the attack has warnings, and its result does not record whether masking was resolved: attack again"]
    return []


def _require_lower_bound(check: ThresholdCheck) -> ThresholdCheck:
    """Fail a `check` on part of the test split unless its whole confidence interval meets the threshold."""
    lower_bound = compute_lower_bound(check)
    if not check.passed or lower_bound >= check.floor:
        return check
    reason = (
        f"limit left only {format_count(check.count or 0, 'image')}, on which the 95% interval starts at "
        f"{format_percentage(lower_bound, check.count)}"
    )
    return check.model_copy(update={"objections": [reason]})


def _describe_total_shortage(image_count: int) -> list[str]:
    if image_count >= MIN_EVIDENCE_IMAGE_COUNT:
        return []
    return [f"a threshold needs {MIN_EVIDENCE_IMAGE_COUNT} test images, and the data has {image_count}"]


def _describe_class_shortage(image_counts: ImageCounts) -> list[str]:
    names = [name for name, count in image_counts.items() if count < MIN_EVIDENCE_IMAGE_COUNT]
    return (
        [f"there are fewer than {MIN_EVIDENCE_IMAGE_COUNT} test images of {format_name_list(names)}"] if names else []
    )


def _describe_balanced_shortage(image_counts: ImageCounts) -> list[str]:
    if untested_names := [name for name, count in image_counts.items() if not count]:
        return [f"there is no test image of {format_name_list(untested_names)}"]
    sparse_class_count = sum(count < MIN_EVIDENCE_IMAGE_COUNT for count in image_counts.values())
    is_tolerable = sparse_class_count <= _MAX_SPARSE_CLASS_FRACTION * len(image_counts)
    return [] if is_tolerable else _describe_class_shortage(image_counts)
