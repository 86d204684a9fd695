"""The evaluate component."""

from kfp.dsl import ClassificationMetrics, Dataset, Input, Metrics, Model, Output

from components import RESOURCE_INPUT_DESCRIPTIONS, define_component


@define_component(
    run="Output of train.",
    model="Instead of `run`: the URI of a run or a model, or `package.module:function`.",
    **RESOURCE_INPUT_DESCRIPTIONS,
)
def evaluate(
    data: Input[Dataset],
    evaluation: Output[Model],
    metrics: Output[Metrics],
    confusion: Output[ClassificationMetrics],
    run: Input[Model] = None,
    model: str = "",
    checkpoints: str = "all",
    limit: int = 0,
    network: str = "",
    overrides: str = "",
    store: str = "",
    fingerprint: str = "",
    gpus: str = "0",
    task_config: str = "",
    cpu: str = "",
    memory: str = "",
) -> None:
    from trainyard.kubeflow import tasks

    device = tasks.select_task_device(gpus)
    result = tasks.run_task("evaluate", locals(), run=run or model, device=device, out=evaluation)
    tasks.log_metrics(metrics, **result.model_dump(include={"accuracy", "tta_accuracy", "selected_step"}))
    tasks.log_confusion_matrix(confusion, result)
