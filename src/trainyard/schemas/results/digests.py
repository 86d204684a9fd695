"""Digests of the client-side parts of a model. Adding a schema field with a default changes none of them."""

import hashlib

from pydantic import BaseModel

from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.storage.documents import compute_json_digest

_FORMAT_2_CALIBRATION_FIELDS = {"temperature", "fitted", "scores_are_probabilities"}


def compute_preprocessing_digest(preprocessing: BaseModel) -> str:
    return compute_json_digest(preprocessing.model_dump(mode="json", exclude_defaults=True))


def compute_calibration_digest(calibration: TemperatureScaling) -> str:
    """Return a digest that equals the SHA-256 of a format 2 calibration.json, which is all that a version records."""
    field_names = _FORMAT_2_CALIBRATION_FIELDS | calibration.model_dump(exclude_defaults=True).keys()
    return hashlib.sha256(calibration.model_dump_json(indent=1, include=field_names).encode()).hexdigest()
