"""The attack component."""

from kfp.dsl import Artifact, Dataset, Input, Metrics, Model, Output

from components import RESOURCE_INPUT_DESCRIPTIONS, define_component


@define_component(
    model="Output of evaluate or export.",
    method="The attack: `auto`, `fgsm`, `pgd`, `apgd`, `apgd-targeted` or `square`.",
    **RESOURCE_INPUT_DESCRIPTIONS,
)
def attack(
    data: Input[Dataset],
    model: Input[Model],
    attack: Output[Artifact],
    metrics: Output[Metrics],
    method: str = "auto",
    norm: str = "linf",
    epsilon: str = "",
    limit: int = 0,
    network: str = "",
    overrides: str = "",
    store: str = "",
    gpus: str = "0",
    task_config: str = "",
    cpu: str = "",
    memory: str = "",
) -> None:
    from trainyard.kubeflow import tasks

    device = tasks.select_task_device(gpus)
    if result := tasks.run_task("attack", locals(), attack=method, device=device, out=attack):
        at_max_epsilon = result.results[-1].model_dump(include={"robust_accuracy", "epsilon"})
        clean_accuracy = result.clean_correct / result.count
        tasks.log_metrics(metrics, clean_accuracy=clean_accuracy, images=result.count, **at_max_epsilon)
