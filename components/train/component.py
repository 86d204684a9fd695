"""The train component."""

from kfp.dsl import Dataset, Input, Metrics, Model, Output

from components import TRAINING_INPUT_DESCRIPTIONS, define_component


@define_component(**TRAINING_INPUT_DESCRIPTIONS)
def train(
    run: Output[Model],
    metrics: Output[Metrics],
    data: Input[Dataset] = None,
    data_location: str = "",
    recipe: str = "auto",
    workers: str = "1",
    gpus: int = 0,
    cpu: float = 2.0,
    memory: str = "8Gi",
    overrides: str = "",
    store: str = "",
    fingerprint: str = "",
    task_config: str = "",
) -> None:
    from trainyard.kubeflow import tasks

    result = tasks.run_task("train", locals(), data=data or data_location, out=run)
    metric_names = {"steps", "seconds", "images_per_second", "loss", "validation_accuracy", "dropped_steps"}
    tasks.log_metrics(metrics, **result.model_dump(include=metric_names))
