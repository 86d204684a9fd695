"""Lays out the report's line charts, which templates/plot.html renders as SVG.

Importing a plotting library would double the time that the report step takes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from trainyard.schemas.results.evaluation import (
    AttackResult,
    CalibrationMetrics,
    EvaluateResult,
    ReliabilityMetrics,
    RobustnessCurve,
)
from trainyard.schemas.results.training import TrainingHistory

Point = tuple[float, float]

# The size of a chart and the edges of its plot area, in SVG units.
WIDTH, HEIGHT = 500, 290
LEFT, RIGHT, TOP, BOTTOM = 62, WIDTH - 16, 10, HEIGHT - 44

_MAX_TICK_INTERVALS = 6
_MARKER_RADIUS = 3
#: More markers than this would hide their line.
_MAX_MARKER_COUNT = 60
#: A few images need a much larger perturbation than the rest, so the robustness curve ends at this fraction of its
#: initial accuracy.
_CURVE_CUTOFF_FRACTION = 0.02


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[Point]
    color: Literal["blue", "orange", "green", "gray"] = "blue"
    line_style: Literal["solid", "dashed", "none"] = "solid"
    marker_radius: float = 0


@dataclass(frozen=True)
class Axis:
    label: str
    format_tick: Callable[[float], str] = "{:g}".format
    #: Values that the axis includes regardless of the data.
    included_values: Sequence[float] = ()
    min_tick_interval: float = 1e-9


class Scale:
    """Maps data `values` linearly to SVG coordinates from `start` to `end`, with a round tick at both ends."""

    def __init__(self, axis: Axis, values: Iterable[float], start: float, end: float) -> None:
        self.label = axis.label
        all_values = [*values, *axis.included_values] or [0]
        low, high = min(all_values), max(all_values)
        interval = _round_up_interval(max((high - low) / _MAX_TICK_INTERVALS, axis.min_tick_interval))
        first_tick = math.floor(round(low / interval, 6))
        last_tick = max(math.ceil(round(high / interval, 6)), first_tick + 1)
        self._min_value = first_tick * interval
        self._start = start
        self._slope = (end - start) / ((last_tick - first_tick) * interval)
        tick_values = [index * interval for index in range(first_tick, last_tick + 1)]
        #: The coordinate and label of each tick.
        self.ticks = [(self.to_coordinate(value), axis.format_tick(value)) for value in tick_values]

    def to_coordinate(self, value: float) -> float:
        return round(self._start + (value - self._min_value) * self._slope, 1)


class Plot:
    def __init__(self, title: str, x_axis: Axis, y_axis: Axis, all_series: Iterable[Series]) -> None:
        self.title = title
        finite_series = [
            (series, [point for point in series.points if all(map(math.isfinite, point))]) for series in all_series
        ]
        self.x_scale = Scale(x_axis, (x for _, points in finite_series for x, _ in points), LEFT, RIGHT)
        self.y_scale = Scale(y_axis, (y for _, points in finite_series for _, y in points), BOTTOM, TOP)
        #: Each series that has finite points, with the SVG coordinates of those points.
        self.visible_series = [
            (series, [(self.x_scale.to_coordinate(x), self.y_scale.to_coordinate(y)) for x, y in points])
            for series, points in finite_series
            if points
        ]


def plot_training_history(history: TrainingHistory, metric: Literal["loss", "accuracy"]) -> Plot:
    training, validation = (
        [(point.step, getattr(point, metric)) for point in curve] for curve in (history.training, history.validation)
    )
    series = [
        Series("training batches", training, marker_radius=_MARKER_RADIUS if len(training) == 1 else 0),
        Series("validation", validation, "orange", marker_radius=_get_marker_radius(validation)),
    ]
    y_axis = Axis(metric, "{:.4g}".format, min_tick_interval=0.001) if metric == "loss" else _build_percent_axis(metric)
    return Plot(f"{metric.capitalize()} by step", _build_step_axis(), y_axis, series)


def plot_checkpoint_sweep(evaluation: EvaluateResult) -> Plot:
    def get_points(metric: str) -> list[Point]:
        return [(row.step, value) for row in evaluation.checkpoints if (value := getattr(row, metric)) is not None]

    radius = _get_marker_radius(get_points("test_accuracy"))
    series = [
        Series("test", get_points("test_accuracy"), marker_radius=radius),
        Series("validation", get_points("validation_accuracy"), "orange", marker_radius=radius),
        Series("validation under PGD", get_points("robust_validation_accuracy"), "orange", "dashed", radius),
        Series("selected", [(evaluation.selected_step, evaluation.accuracy)], "green", "none", 2 * _MARKER_RADIUS),
    ]
    return Plot("Accuracy of each checkpoint", _build_step_axis(), _build_percent_axis("accuracy"), series)


def plot_robustness_curve(attack: AttackResult) -> Plot:
    factor, unit = (255, ", in levels of 255") if attack.results[0].norm == "linf" else (1, "")
    measured_points = [(0.0, attack.clean_correct / attack.count)]
    measured_points += [(result.epsilon, result.robust_accuracy) for result in attack.results]

    def scale_epsilons(points: list[Point]) -> list[Point]:
        return [(epsilon * factor, accuracy) for epsilon, accuracy in points]

    series = [Series("in the table", scale_epsilons(measured_points), "orange", "none" if attack.curve else "solid", 4)]
    if attack.curve:
        curve_points = _build_step_function(attack.curve, min_end_epsilon=measured_points[-1][0])
        series.insert(0, Series("at every epsilon", scale_epsilons(curve_points)))
    x_axis = Axis(f"epsilon{unit}", min_tick_interval=0.001)
    return Plot("Accuracy under attack by epsilon", x_axis, _build_percent_axis("accuracy under attack", 0), series)


def plot_reliability_diagram(calibration: CalibrationMetrics) -> Plot:
    def get_points(metrics: ReliabilityMetrics) -> list[Point]:
        return [(confidence_bin.probability, confidence_bin.accuracy) for confidence_bin in metrics.bins]

    series = [Series("ideal", [(0, 0), (1, 1)], "gray", "dashed")]
    if calibration.before != calibration.after:
        series.append(
            Series("before calibration", get_points(calibration.before), "orange", marker_radius=_MARKER_RADIUS)
        )
    series.append(Series("as exported", get_points(calibration.after), marker_radius=_MARKER_RADIUS))
    x_axis, y_axis = _build_percent_axis("predicted probability"), _build_percent_axis("accuracy")
    return Plot("Accuracy by predicted probability", x_axis, y_axis, series)


def _build_step_function(curve: RobustnessCurve, min_end_epsilon: float) -> list[Point]:
    """Return the vertices of `curve` as a step function, up to its cutoff or `min_end_epsilon` if that is larger."""
    breakpoints = list(zip(curve.epsilons, curve.accuracies, strict=True))
    cutoff_accuracy = _CURVE_CUTOFF_FRACTION * breakpoints[0][1]
    cutoff = next((epsilon for epsilon, accuracy in breakpoints if accuracy <= cutoff_accuracy), breakpoints[-1][0])
    end = max(cutoff, min_end_epsilon)
    visible_breakpoints = [point for point in breakpoints[1:] if point[0] < end]
    vertices = breakpoints[:1]
    for epsilon, accuracy in [*visible_breakpoints, (end, curve.get_accuracy_at(end))]:
        vertices += [(epsilon, vertices[-1][1]), (epsilon, accuracy)]
    return vertices


def _round_up_interval(interval: float) -> float:
    """Round `interval` up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(interval))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= interval * (1 - 1e-9))


def _build_percent_axis(label: str, *included_values: float) -> Axis:
    return Axis(label, lambda fraction: f"{fraction * 100:.4g}%", included_values, min_tick_interval=0.001)


def _build_step_axis() -> Axis:
    return Axis("step", _format_step, included_values=[0], min_tick_interval=1)


def _format_step(step: float) -> str:
    for divisor, suffix in ((1e6, "M"), (1e3, "k")):
        if step >= divisor:
            return f"{step / divisor:g}{suffix}"
    return f"{step:g}"


def _get_marker_radius(points: Sequence[Point]) -> float:
    return _MARKER_RADIUS if len(points) <= _MAX_MARKER_COUNT else 0
