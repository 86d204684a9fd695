"""Loading a format 1 result derives the fields that were added in format 2."""

import json

import pytest

from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.errors import CorruptDataError
from trainyard.schemas.results.evaluation import EvaluateResult
from trainyard.schemas.results.model import ExportResult, ModelIdentity
from trainyard.schemas.results.prepare import PrepareResult, Preprocessing
from trainyard.schemas.settings.parsing import flatten_settings

FORMATS_DIRECTORY = REPOSITORY_ROOT / "tests/fixtures/formats"


def load_result(result_class, format_version=1, **replaced_fields):
    path = FORMATS_DIRECTORY / str(format_version) / result_class.model_fields["kind"].default / "result.json"
    return result_class.parse_document(json.dumps(json.loads(path.read_bytes()) | replaced_fields), path)


def test_preprocessing_is_derived_from_image_shape_and_fit():
    result = load_result(PrepareResult, image_shape=[1, 8, 6], settings={"fit": "pad"})
    assert result.preprocessing == Preprocessing(channels=1, height=8, width=6, fit="pad")


def test_confusion_cells_are_derived_from_the_dense_matrix():
    result = load_result(EvaluateResult, confusion=[[6, 0, 0], [3, 3, 0], [0, 0, 6]])
    assert result.confusion_cells == [(0, 0, 6), (1, 0, 3), (1, 1, 3), (2, 2, 6)]
    assert result.balanced_accuracy == pytest.approx(5 / 6)


def test_model_identity_is_derived_from_input_digests():
    result = load_result(ExportResult, inputs={"model": "weights-digest", "code": "package-digest"})
    assert result.model_metadata.identity == ModelIdentity(weights="weights-digest", code={"code": "package-digest"})


@pytest.mark.parametrize("result_class", [PrepareResult, EvaluateResult, ExportResult])
def test_format_2_result_keeps_every_stored_value(result_class):
    result = load_result(result_class, format_version=2)
    stored_content = (FORMATS_DIRECTORY / "2" / result.kind / "result.json").read_bytes()
    stored_values = flatten_settings(json.loads(stored_content))
    loaded_values = flatten_settings(result.model_dump(mode="json"))
    assert {key: loaded_values[key] for key in stored_values} == stored_values


@pytest.mark.parametrize(
    ("result_class", "field_name", "value"),
    [
        (PrepareResult, "image_shape", [8]),
        (PrepareResult, "settings", []),
        (EvaluateResult, "confusion", 3),
        (ExportResult, "inputs", None),
    ],
)
def test_malformed_field_is_reported_as_corrupt_data(result_class, field_name, value):
    with pytest.raises(CorruptDataError, match=field_name):
        load_result(result_class, **{field_name: value})
