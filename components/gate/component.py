"""The gate component."""

from kfp.dsl import Artifact, Input, Model

from components import define_component


@define_component(
    export="With `publish_to`: output of export.",
    publish_to="A model repository to publish to if the gate passes. If set, disable caching for this task.",
)
def gate(report: Input[Artifact], export: Input[Model] = None, publish_to: str = "") -> None:
    from trainyard.kubeflow import tasks

    if publish_to:  # The publish step enforces the gate first.
        tasks.run_task("publish", locals(), to=publish_to, store="")
    else:
        tasks.run_task("gate", locals())
