"""The default pipeline."""

from pipelines.stages import PipelineBuilder, define_pipeline


@define_pipeline("train_and_audit")
def train_and_audit(builder: PipelineBuilder) -> None:
    """Prepares the data, trains as an elastic job, evaluates the checkpoints, and attacks and exports the best one."""
    run = builder.add_training(builder.parameters["recipe"])
    builder.add_audit(builder.add_evaluation(run=run))
