"""The attack step."""

from typing import Any

from trainyard.models.checkpoints.layout import get_artifact_run_uri
from trainyard.release.formatting import format_perturbation_size
from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.results.evaluation import AttackResult, RobustnessCurve
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.settings.model_steps import AttackSettings
from trainyard.steps.base import (
    DataArgument,
    ModelArgument,
    OutputArgument,
    Step,
    TaskContext,
    format_robustness_summary,
)
from trainyard.storage import is_s3_uri, parse_storage_path


class Attack(AttackSettings, Step[AttackResult]):
    """Measure a model's accuracy under adversarial attack."""

    data: DataArgument
    model: ModelArgument
    out: OutputArgument

    def compute_result(self) -> AttackResult:
        with suspend_gc_for_imports():
            from trainyard.evaluation.robustness import evaluate_robustness

        return evaluate_robustness(
            parse_storage_path(self.data),
            str(self.model),
            parse_storage_path(self.out),
            self.extract_settings(AttackSettings),
        )

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        """Save the attack's progress in the object store, because the local output directory is lost with the pod."""
        if not is_s3_uri(context.output_uri):
            return values
        return {"progress": get_artifact_run_uri(context.output_uri)} | values

    @classmethod
    def get_content_fingerprint(cls, plan: PreflightResult) -> str:
        return plan.replay_fingerprint

    @classmethod
    def format_result(cls, result: AttackResult, output_uri: str) -> list[str]:
        lines = [f"{result.clean_correct:,} of {result.count:,} images classified correctly before the attack"]
        if result.sampled_from:
            lines.append(f"the attacked images are a random sample of the {result.sampled_from:,} test images")
        if result.left_out:
            lines.append(f"excluded {result.left_out:,} test images that the model was trained on")
        lines += [format_robustness_summary(metrics, result.count) for metrics in result.results]
        if result.curve and result.curve.median is not None:
            lines.append(_format_median_perturbation(result.curve, result.curve.median, result.count))
        if result.masking == "unresolved":
            lines.append("the model masks its gradients, so the robust accuracy may be overestimated")
        return lines


def _format_median_perturbation(curve: RobustnessCurve, median: float, image_count: int) -> str:
    size = f"{curve.norm} {format_perturbation_size(median, curve.norm)}"
    note = f" (estimated from a search on {curve.searched:,} images)" if curve.searched < image_count else ""
    return f"median smallest perturbation that causes a misclassification: {size}{note}"
