"""The baseline component."""

from kfp.dsl import Artifact, Dataset, Input, Output

from components import DATA_INPUT_DESCRIPTIONS, RESOURCE_INPUT_DESCRIPTIONS, define_component


@define_component(
    **DATA_INPUT_DESCRIPTIONS,
    **RESOURCE_INPUT_DESCRIPTIONS,
    production="The model repository that publish writes to, which may be empty. Disable caching for this task.",
)
def baseline(
    baseline: Output[Artifact],
    production: str,
    data: Input[Dataset] = None,
    data_location: str = "",
    norm: str = "linf",
    epsilon: str = "",
    limit: int = 0,
    overrides: str = "",
    store: str = "",
    gpus: str = "0",
    task_config: str = "",
    cpu: str = "",
    memory: str = "",
) -> None:
    from trainyard.kubeflow import tasks

    device = tasks.select_task_device(gpus)
    tasks.run_task("baseline", locals(), data=data or data_location, device=device, out=baseline)
