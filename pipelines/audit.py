"""The audit pipeline."""

from pipelines.stages import PipelineBuilder, define_pipeline


@define_pipeline("audit")
def audit(builder: PipelineBuilder) -> None:
    """Evaluates, attacks and exports an existing run or model."""
    builder.add_audit(builder.add_evaluation(model=builder.parameters["model"]))
