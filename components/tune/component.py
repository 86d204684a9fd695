"""The tune component."""

from kfp.dsl import HTML, Dataset, Input, Metrics, Model, Output

from components import TRAINING_INPUT_DESCRIPTIONS, define_component


@define_component(
    **TRAINING_INPUT_DESCRIPTIONS,
    search="Space-separated recipe keys to tune: `optimizer.lr=0.01..1 label_smoothing=0,0.1`.",
)
def tune(
    run: Output[Model],
    page: Output[HTML],
    metrics: Output[Metrics],
    data: Input[Dataset] = None,
    data_location: str = "",
    recipe: str = "auto",
    search: str = "",
    trials: int = 0,
    parallel: int = 4,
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

    result = tasks.run_task("tune", locals(), data=data or data_location, out=run)
    tasks.write_html_artifact(run, page)
    best_accuracy = result.best_trial.runs[-1].score
    tasks.log_metrics(metrics, trials=len(result.trials), steps=result.steps, validation=best_accuracy)
