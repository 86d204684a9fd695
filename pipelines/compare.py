"""The compare pipeline."""

from kfp import dsl

from components.compare.component import compare
from pipelines.stages import PipelineBuilder, define_pipeline


@define_pipeline("compare")
def compare_recipes(builder: PipelineBuilder) -> None:
    """Trains several recipes in parallel, and compares their accuracy, robustness and cost."""
    # The condition is always true. kfp.local replaces a task output with the loop item if the output enters a loop
    # directly, but not if it passes through an enclosing subgraph.
    with dsl.If(builder.parameters["image"] != "", name="recipes"):
        with dsl.ParallelFor(builder.parameters["recipes"]) as recipe:
            evaluation = builder.add_evaluation(run=builder.add_training(recipe))
            attack = builder.add_attack(evaluation)
        builder.add_inference_task(
            compare,
            resources_of="attack",
            data=builder.data,
            evaluations=dsl.Collected(evaluation),
            attacks=dsl.Collected(attack),
        )
