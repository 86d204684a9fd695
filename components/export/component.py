"""The export component."""

from kfp.dsl import Input, Model, Output

from components import define_component


@define_component(model="Output of evaluate.")
def export(
    model: Input[Model],
    export: Output[Model],
    tensors: str = "",
    network: str = "",
    overrides: str = "",
    task_config: str = "",
) -> None:
    from trainyard.kubeflow import tasks

    result = tasks.run_task("export", locals(), out=export)
    export.metadata.update(parameters=result.parameters, step=result.step)
