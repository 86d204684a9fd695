"""The result of the predict step, and the per-image prediction CSV files of predict and evaluate."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.model import ModelResult
from trainyard.storage.reader import ArtifactReader

PREDICTIONS_FILE = "predictions.csv"
PROBABILITY_DIGITS = 6

_ESCAPE_PREFIX = "'"
#: Matches text that a spreadsheet could evaluate as a formula. It also matches the prefix, so escaping is reversible.
_UNSAFE_CELL_PATTERN = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]|['\t\r\n]")


def encode_csv(columns: Sequence[str], rows: Iterable[Iterable[str | float]]) -> bytes:
    """Encode `rows` as UTF-8 CSV in which file and class names remain plain text when a spreadsheet opens the file.

    Text that resembles a formula is escaped. All text is quoted, so that a semicolon or tab cannot start a new cell.
    """
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerow(columns)
    row_writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    row_writer.writerows(map(_escape_cell, row) for row in rows)
    content = stream.getvalue().encode(errors="backslashreplace")
    return content if content.isascii() else codecs.BOM_UTF8 + content  # Excel needs the BOM to detect UTF-8.


def decode_csv(content: bytes) -> Iterator[dict[str, str]]:
    """Yield each row of the output of `encode_csv` as unescaped text by column name."""
    for row in csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")):
        yield {column: cell.removeprefix(_ESCAPE_PREFIX) for column, cell in row.items()}


def _escape_cell(cell: str | float) -> str | float:
    return _ESCAPE_PREFIX + cell if isinstance(cell, str) and _UNSAFE_CELL_PATTERN.match(cell) else cell


@dataclass(frozen=True, slots=True)  # Uses a third of the memory of a pydantic model.
class Prediction:
    """The predicted class of one image."""

    file: str
    label: str
    """Empty if the logits contain NaN."""
    probability: float


class PredictResult(ModelResult):
    """The predictions for a set of unlabeled images."""

    kind: Literal["predict"] = "predict"
    temperature: float
    unreadable: list[str]
    """One error message per skipped image."""
    predictions: list[Prediction]


def encode_predict_csv(predictions: Iterable[Prediction]) -> bytes:
    """Encode the CSV file of the predict step."""
    rows = ((prediction.file, prediction.label, prediction.probability) for prediction in predictions)
    return encode_csv(("file", "label", "probability"), rows)


class StoredPrediction(NamedTuple):
    """A row of the evaluate step's CSV file. The first three columns are those of the predict step."""

    file: str
    """Name of the image in the source."""
    label: str
    """The predicted class. Empty if the logits contain NaN."""
    probability: float
    """Calibrated probability of the predicted class."""
    true_label: str
    correct: bool
    digest: str
    """Digest of the source image, which is independent of the file name and of the prepare settings."""


def encode_stored_predictions(predictions: Iterable[StoredPrediction]) -> bytes:
    """Encode the CSV file of the evaluate step."""
    return encode_csv(StoredPrediction._fields, predictions)


def read_stored_predictions(evaluation: ArtifactReader[EvaluateResult]) -> list[StoredPrediction] | None:
    """Read the predictions in the order of the test split, or return None if `evaluation` has no predictions file."""
    if PREDICTIONS_FILE not in evaluation.result.files:
        return None
    return [
        StoredPrediction(
            file=row["file"],
            label=row["label"],
            probability=float(row["probability"]),
            true_label=row["true_label"],
            correct=row["correct"] == "True",
            digest=row["digest"],
        )
        for row in decode_csv(evaluation.read(PREDICTIONS_FILE))
    ]
