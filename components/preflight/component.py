"""The preflight component, which has one input for each pipeline parameter.

A dictionary input cannot hold pipeline parameters on every KFP backend, and KFP takes a component's inputs from the
source text of its function. That text is therefore generated from `PipelineParameters`.
"""

import linecache
from collections.abc import Callable
from typing import Any, NamedTuple

from kfp.dsl import Markdown, Output

from components import define_component, get_parameter_type
from trainyard.kubeflow.preflight_task import CONFIGURED_STEPS
from trainyard.schemas.settings.pipeline import PipelineParameters

_RESOURCE_OUTPUTS = [
    "prepare_cpu",
    "prepare_memory",
    *(f"{task}_{resource}" for task in ("evaluate", "attack", "baseline") for resource in ("cpu", "memory", "gpus")),
]
_OUTPUT_TYPES = dict.fromkeys([*CONFIGURED_STEPS, *_RESOURCE_OUTPUTS], str) | {
    "node_selector": dict,
    "tolerations": list,
}
_SOURCE_TEMPLATE = """\
def preflight(summary: Output[Markdown], {inputs}) -> NamedTuple("Outputs", [{outputs}]):
    parameters = dict(locals())
    from collections import namedtuple

    from trainyard.kubeflow.preflight_task import run_preflight_task

    outputs = run_preflight_task(parameters.pop("summary"), parameters)
    return namedtuple("Outputs", outputs)(**outputs)
"""


def _generate_function() -> Callable[..., Any]:
    inputs = [
        f"{name}: {get_parameter_type(field.default).__name__}"
        for name, field in PipelineParameters.model_fields.items()
        if name != "image"
    ]
    outputs = [f'("{name}", {output_type.__name__})' for name, output_type in _OUTPUT_TYPES.items()]
    source = _SOURCE_TEMPLATE.format(inputs=", ".join(inputs), outputs=", ".join(outputs))
    # KFP calls `inspect.getsource`, which finds the text in `linecache`.
    file_name = "<preflight component>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    namespace: dict[str, Any] = {"Markdown": Markdown, "NamedTuple": NamedTuple, "Output": Output}
    exec(compile(source, file_name, "exec"), namespace)
    return namespace["preflight"]


preflight = define_component(overrides="The pipeline's `overrides`.")(_generate_function())
