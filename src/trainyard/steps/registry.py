"""The registry of steps, from which the Python API, the commands, the components and the reference are derived."""

from collections.abc import Callable
from typing import Any, cast

from trainyard.steps.attack import Attack
from trainyard.steps.base import Step
from trainyard.steps.baseline import Baseline
from trainyard.steps.compare import Compare
from trainyard.steps.evaluate import Evaluate
from trainyard.steps.export import Export
from trainyard.steps.gate import Gate
from trainyard.steps.predict import Predict
from trainyard.steps.preflight import Preflight
from trainyard.steps.prepare import Prepare
from trainyard.steps.profile import Profile
from trainyard.steps.publish import Publish
from trainyard.steps.report import Report
from trainyard.steps.rollback import Rollback
from trainyard.steps.train import Train
from trainyard.steps.tune import Tune
from trainyard.steps.versions import Versions
from trainyard.storage.documents import BaseResult

STEPS: dict[str, type[Step[Any]]] = {}


def _register_step[**P, R: BaseResult](constructor: Callable[P, Step[R]]) -> Callable[P, R]:
    """Add a step class to `STEPS`, and return a function that takes its fields as keywords and executes it."""
    step_class = cast(type[Step[R]], constructor)
    name = step_class.__name__.lower()
    STEPS[name] = step_class

    def execute_step(**values: Any) -> R:
        return step_class.parse(values).execute()

    execute_step.__name__ = execute_step.__qualname__ = name
    execute_step.__module__ = "trainyard"
    execute_step.__doc__ = step_class.__doc__
    execute_step.__signature__ = step_class.build_signature()  # type: ignore[attr-defined]
    return cast(Callable[P, R], execute_step)


prepare = _register_step(Prepare)
train = _register_step(Train)
tune = _register_step(Tune)
evaluate = _register_step(Evaluate)
attack = _register_step(Attack)
export = _register_step(Export)
predict = _register_step(Predict)
baseline = _register_step(Baseline)
report = _register_step(Report)
gate = _register_step(Gate)
publish = _register_step(Publish)
rollback = _register_step(Rollback)
versions = _register_step(Versions)
compare = _register_step(Compare)
profile = _register_step(Profile)
preflight = _register_step(Preflight)

__all__ = [
    "attack",
    "baseline",
    "compare",
    "evaluate",
    "export",
    "gate",
    "predict",
    "preflight",
    "prepare",
    "profile",
    "publish",
    "report",
    "rollback",
    "train",
    "tune",
    "versions",
]
