"""A thin KFP component for each step. KFP ships only a function's source to the pod, so imports go in its body."""

import inspect
from collections.abc import Callable
from typing import Any

from kfp import dsl

from trainyard.distributed.kubernetes.names import PLACEHOLDER_IMAGE
from trainyard.steps.registry import STEPS

_COMMON_INPUT_DESCRIPTIONS = {
    "overrides": "Any of the step's settings, as space-separated `key=value` pairs.",
    "store": "Object store settings, if they differ from KFP's: `store_endpoint=... store_secret=...`.",
    "fingerprint": "Any text. Change it when the content behind an input changes, to invalidate KFP's cache.",
    "task_config": "For the built-in pipelines: the task's configuration as JSON.",
}
DATA_INPUT_DESCRIPTIONS = {
    "data": "Output of prepare. KFP copies the entire dataset into this pod, which `data_location` avoids.",
    "data_location": "Instead of `data`: the `location` output of prepare.",
}
TRAINING_INPUT_DESCRIPTIONS = DATA_INPUT_DESCRIPTIONS | {
    "overrides": "Recipe keys and launch settings, such as `epochs=20 launch.queue=research`.",
}
#: These inputs duplicate the pod's resource requests, because KFP forwards only a task's inputs into a loop.
RESOURCE_INPUT_DESCRIPTIONS = {
    "gpus": "Number of GPUs of this task's pod. If it is not 0, the task fails instead of falling back to the CPU.",
    "cpu": "For the built-in pipelines: the CPU request of this task's pod.",
    "memory": "For the built-in pipelines: the memory request of this task's pod.",
}


def define_component(**input_descriptions: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns a function into the component of the step with the same name.

    The step's docstrings describe the component and every input that is not in `input_descriptions`.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        step_class = STEPS[function.__name__]
        descriptions = {name: field.description for name, field in step_class.model_fields.items()}
        descriptions |= _COMMON_INPUT_DESCRIPTIONS | input_descriptions
        argument_lines = [
            f"    {name}: {descriptions[name]}"
            for name, parameter in inspect.signature(function).parameters.items()
            if "OutputAnnotation" not in str(parameter.annotation)
        ]
        function.__doc__ = "\n".join([inspect.getdoc(step_class) or "", "", "Args:", *argument_lines])
        return dsl.component(function, base_image=PLACEHOLDER_IMAGE, install_kfp_package=False, artifact_previews=False)

    return decorate


def get_parameter_type(default: object) -> type:
    """Return the KFP type of a pipeline parameter, given its `default` in `PipelineParameters`."""
    return list if isinstance(default, tuple) else type(default)
