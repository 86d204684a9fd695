"""The prepare component."""

from typing import NamedTuple

from kfp.dsl import Dataset, Output

from components import define_component


@define_component()
def prepare(
    data: Output[Dataset],
    dataset: str = "cifar10",
    source: str = "",
    image_size: int = 0,
    overrides: str = "",
    store: str = "",
    fingerprint: str = "",
    task_config: str = "",
) -> NamedTuple("Outputs", [("location", str)]):
    from trainyard.kubeflow import tasks

    result = tasks.run_task("prepare", locals(), out=data)
    data.metadata.update(dataset=result.name, synthetic=result.synthetic, classes=len(result.classes), **result.splits)
    return (data.uri,)
