"""The digest of everything that a model serves."""

import pytest

from tests.fixtures.commands import REPOSITORY_ROOT
from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.digests import compute_calibration_digest
from trainyard.schemas.results.model import ModelIdentity, ModelResult

PARTS = ["weights", "network", "options", "preprocessing", "pictures", "classes", "calibration"]
IDENTITY = ModelIdentity(**dict.fromkeys(PARTS, "a"))


@pytest.mark.parametrize("part", PARTS)
def test_change_of_any_part_makes_another_model(part):
    changed = IDENTITY.model_copy(update={part: "b"})
    assert IDENTITY.serves_same_as(IDENTITY.model_copy())
    assert not IDENTITY.serves_same_as(changed)
    assert changed.digest != IDENTITY.digest
    assert bool(IDENTITY.find_differences(changed)) == (part not in ("classes", "calibration"))


@pytest.mark.parametrize("part", PARTS[1:])
def test_missing_part_equals_nothing(part):
    incomplete = IDENTITY.model_copy(update={part: None})
    assert incomplete.digest is None
    assert not incomplete.serves_same_as(IDENTITY)
    assert not IDENTITY.serves_same_as(incomplete)
    assert not incomplete.serves_same_as(incomplete)


def test_new_calibration_field_changes_the_digest_only_if_it_is_used():
    class ExtendedScaling(TemperatureScaling):
        bias: float = 0

    digest = compute_calibration_digest(TemperatureScaling(temperature=2))
    assert compute_calibration_digest(ExtendedScaling(temperature=2)) == digest
    assert compute_calibration_digest(ExtendedScaling(temperature=2, bias=1)) != digest


@pytest.mark.parametrize("name", ["evaluate", "export", "publish", "publish/model/1"])
def test_format_2_results_of_one_model_have_one_digest(name):
    content = (REPOSITORY_ROOT / "tests/fixtures/formats/2" / name / "result.json").read_bytes()
    digest = ModelResult.parse_document(content, name).model.identity.digest
    assert digest == "fafa96e0f48294699dd7b15992e20fccb23c77b8e9747701dfe66127b0444e38"
