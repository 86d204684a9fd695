"""The prepare step."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trainyard.errors import InputError
from trainyard.schemas.results.preflight import PreflightResult
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.settings.base import PositiveInteger
from trainyard.schemas.settings.model_steps import ReportSettings
from trainyard.schemas.settings.parsing import unflatten_settings
from trainyard.schemas.settings.prepare import CUSTOM_DATASETS, PrepareSettings
from trainyard.steps.base import OutputArgument, Step, TaskContext, format_dataset_name
from trainyard.storage import parse_storage_path
from trainyard.storage.documents import compute_json_digest
from trainyard.storage.path import StoragePath
from trainyard.storage.uri import redact_uri

_MAX_LISTED_CLASSES = 30
#: An earlier output can be reused only if it has the same values for these settings.
_REUSE_KEY_SETTINGS = ("source", "image_size", "channels", "fit")


class _Thresholds(ReportSettings):
    """The thresholds of the report step, and the `limit` of the evaluate step that measures them."""

    limit: PositiveInteger | None = None


class Prepare(PrepareSettings, Step[PrepareResult]):
    """Read a dataset and hold out a validation split."""

    depends_on_networks = False
    cache_exempt_settings = ("thresholds", "preferred_image_size")

    thresholds: Annotated[dict[str, Any], BeforeValidator(unflatten_settings)] = Field(default_factory=dict)
    """Fail if the test split is too small for these settings of report, or evaluate's `limit`, each as `key=value`."""
    out: OutputArgument

    def compute_result(self) -> PrepareResult:
        from trainyard.data.preparation import prepare_dataset

        thresholds = _Thresholds.parse(self.thresholds, prefix="thresholds.")
        output_directory = parse_storage_path(self.out)
        result = prepare_dataset(output_directory, self.extract_settings(PrepareSettings))
        _validate_test_split(output_directory, thresholds)
        return result

    @classmethod
    def validate_cached_output(cls, output: StoragePath, values: Mapping[str, Any]) -> None:
        _validate_test_split(output, _Thresholds.parse(values.get("thresholds", {})))

    @classmethod
    def apply_task_context(cls, values: dict[str, Any], context: TaskContext) -> dict[str, Any]:
        """Default `reuse` to a directory that all runs on the same custom dataset share.

        Each run has a new output URI, so it could not otherwise find the images that an earlier run has decoded.
        """
        if not context.cache_directory or values.get("dataset") not in CUSTOM_DATASETS:
            return values
        digest = compute_json_digest([redact_uri(str(values.get(name))) for name in _REUSE_KEY_SETTINGS])
        return {"reuse": str(context.cache_directory / f"prepared/{digest[:16]}")} | values

    @classmethod
    def finalize_task(cls, result: PrepareResult, context: TaskContext) -> None:
        """Point each `reuse` directory to the URI that KFP uploads to. The step only knew its path in the pod."""
        if not context.pod:
            return
        from trainyard.data.incremental import record_latest_output

        for directory in result.settings["reuse"]:
            record_latest_output(parse_storage_path(directory), parse_storage_path(context.output_uri))

    @classmethod
    def get_content_fingerprint(cls, plan: PreflightResult) -> str:
        return plan.data_fingerprint

    @classmethod
    def format_result(cls, result: PrepareResult, output_uri: str) -> list[str]:
        dataset = format_dataset_name(result.data_info)
        split_sizes = ", ".join(f"{count:,} {split}" for split, count in result.splits.items())
        shape = "x".join(map(str, result.image_shape))
        return [
            *_format_class_table(result),
            *(f"excluded as {reason}: {count:,}" for reason, count in result.left_out if count),
            f"{dataset}: {len(result.classes)} classes; {split_sizes}; each stored as {shape}",
        ]


def _validate_test_split(data: StoragePath, thresholds: _Thresholds) -> None:
    """Raise `InputError` if the test images of `data`, or the first `limit` of them, cannot measure `thresholds`."""
    if not thresholds.model_fields_set:
        return
    from trainyard.data.prepared_dataset import PreparedDataset
    from trainyard.release.promotion.thresholds import validate_thresholds

    dataset = PreparedDataset(data)
    result = dataset.metadata
    validate_thresholds(result, thresholds)
    if not thresholds.limit or thresholds.limit >= result.splits["test"]:
        return
    counts = Counter(dataset.read_labels("test")[: thresholds.limit].tolist())
    limited_fields = {
        "splits": result.splits | {"test": thresholds.limit},
        "class_counts": result.class_counts | {"test": [counts[label] for label in range(len(result.classes))]},
    }
    try:
        validate_thresholds(result.model_copy(update=limited_fields), thresholds)
    except InputError:
        raise InputError(
            f"evaluate.limit={thresholds.limit} leaves too few test images to measure the thresholds: raise or unset it"
        ) from None


def _format_class_table(result: PrepareResult) -> list[str]:
    lines = ["".join(f"{split:>11}" for split in result.class_counts) + "  class"]
    for label, name in enumerate(result.classes[:_MAX_LISTED_CLASSES]):
        counts = "".join(f"{split[label]:11,}" for split in result.class_counts.values())
        lines.append(f"{counts}  {name if name.isprintable() else repr(name)}")
    if (unlisted_count := len(result.classes) - _MAX_LISTED_CLASSES) > 0:
        lines.append(f"and {unlisted_count:,} more classes, which result.json lists")
    return lines
