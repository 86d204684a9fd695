"""The gate step. It is separate from report, because KFP discards the outputs of a task that fails."""

from trainyard.release.promotion.decision import RejectedModelError, decide_promotion
from trainyard.schemas.results.release import ReportResult
from trainyard.steps.base import PathOrUri, Step
from trainyard.steps.report import Report
from trainyard.storage import parse_storage_path
from trainyard.storage.reader import ArtifactReader


class Gate(Step[ReportResult]):
    """Fail if the decision on the model in a report is `rejected`."""

    is_cacheable = False
    concludes_run = True

    report: PathOrUri
    """Output of report."""

    def compute_result(self) -> ReportResult:
        report = ArtifactReader.open(parse_storage_path(self.report), ReportResult).result
        result = report.with_decision(decide_promotion(report))
        if result.decision and not result.passed:
            raise RejectedModelError(result.decision, result)
        return result

    @property
    def output_uri(self) -> str:
        return str(parse_storage_path(self.report))

    @classmethod
    def format_result(cls, result: ReportResult, output_uri: str) -> list[str]:
        return Report.format_result(result, output_uri)
