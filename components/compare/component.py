"""The compare component."""

from kfp.dsl import HTML, Artifact, Dataset, Input, Model, Output

from components import RESOURCE_INPUT_DESCRIPTIONS, define_component


@define_component(**RESOURCE_INPUT_DESCRIPTIONS)
def compare(
    data: Input[Dataset],
    evaluations: Input[list[Model]],
    attacks: Input[list[Artifact]],
    report: Output[Artifact],
    page: Output[HTML],
    overrides: str = "",
    gpus: str = "0",
    task_config: str = "",
    cpu: str = "",
    memory: str = "",
) -> None:
    from trainyard.kubeflow import tasks

    tasks.run_task("compare", locals(), device=tasks.select_task_device(gpus), out=report)
    tasks.write_html_artifact(report, page)
