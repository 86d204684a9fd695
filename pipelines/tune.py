"""The tune pipeline."""

from components.tune.component import tune
from pipelines.stages import PipelineBuilder, define_pipeline


@define_pipeline("tune")
def tune_and_audit(builder: PipelineBuilder) -> None:
    """Searches a recipe's hyperparameters on the validation split, and attacks and exports the best trial's model."""
    run = builder.add_training(builder.parameters["recipe"], component=tune)
    builder.add_audit(builder.add_evaluation(run=run))
