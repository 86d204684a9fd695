"""The preflight step."""

from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.settings.pipeline import PipelineParameters
from trainyard.steps.base import PathOrUri, Step, resolve_optional_path


class Preflight(PipelineParameters, Step[PreflightResult]):
    """Validate a pipeline's parameters, and derive each step's settings."""

    is_cacheable = False  # The step fingerprints files that can change between runs.

    out: PathOrUri = ""
    """Output directory, which receives one settings file per step."""

    def compute_result(self) -> PreflightResult:
        with suspend_gc_for_imports():
            from trainyard.steps.pipeline_planning import plan_pipeline

        return plan_pipeline(self.extract_settings(PipelineParameters), resolve_optional_path(self.out))

    @classmethod
    def format_result(cls, result: PreflightResult, output_uri: str) -> list[str]:
        return ["the parameters are valid"]
