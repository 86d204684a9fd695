"""The publish component."""

from kfp.dsl import Artifact, Input, Model

from components import define_component


@define_component(to="The model repository. Empty: do nothing. Disable caching for this task.")
def publish(export: Input[Model], report: Input[Artifact], to: str = "", store: str = "") -> None:
    from trainyard.kubeflow import tasks

    if to:
        tasks.run_task("publish", locals())
