"""The export step."""

from typing import Any

from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.results.model import ExportResult
from trainyard.schemas.settings.model_steps import ExportSettings
from trainyard.steps.base import ModelArgument, OutputArgument, Step, TaskContext
from trainyard.storage import parse_storage_path


class Export(ExportSettings, Step[ExportResult]):
    """Export a model as safetensors, ONNX and a torch.export program, and verify each file."""

    model: ModelArgument
    out: OutputArgument

    def compute_result(self) -> ExportResult:
        with suspend_gc_for_imports():
            from trainyard.models.export.exporter import export_model

        return export_model(str(self.model), parse_storage_path(self.out), self.extract_settings(ExportSettings))

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        """Allow the pipeline's custom networks to be imported. The export task receives no settings from preflight."""
        return {"network": ",".join(context.networks)} | values if context.networks else values

    @classmethod
    def format_result(cls, result: ExportResult, output_uri: str) -> list[str]:
        return [*super().format_result(result, output_uri), *(f"not exported: {name}" for name in result.left_out)]
