"""The report component."""

from kfp.dsl import HTML, Artifact, Input, Model, Output

from components import define_component


@define_component(
    gate_task="For the built-in pipelines: the task to skip if the model passes and `publish_to` is empty.",
    publish_to="For the built-in pipelines: the model repository that `gate_task` publishes to.",
)
def report(
    evaluation: Input[Model],
    report: Output[Artifact],
    page: Output[HTML],
    attack: Input[Artifact] = None,
    export: Input[Model] = None,
    baseline: Input[Artifact] = None,
    promotion: str = "not-worse",
    min_accuracy: float = 0.0,
    min_balanced_accuracy: float = 0.0,
    min_class_accuracy: float = 0.0,
    min_robust_accuracy: float = 0.0,
    overrides: str = "",
    task_config: str = "",
    gate_task: str = "",
    publish_to: str = "",
) -> str:
    from trainyard.kubeflow import tasks

    result = tasks.run_task("report", locals(), out=report)
    tasks.write_html_artifact(report, page)
    if result.passed and not publish_to:
        tasks.skip_downstream_task(gate_task, report)
    return "passed" if result.passed else "failed"
