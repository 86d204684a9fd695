"""Upgrades of documents that earlier releases stored, applied once when a document is loaded.

A migration derives the fields that an older document lacks from the fields that the document has. Fields that cannot
be derived keep their declared default, which is None or empty. Format 1 has no such data as per-image predictions,
attack outcomes, calibration, class counts or version numbers. The `format` field keeps its stored value.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import model_validator

from trainyard.schemas.results.calibration import TemperatureScaling
from trainyard.schemas.results.digests import compute_calibration_digest, compute_preprocessing_digest
from trainyard.storage.documents import BaseResult, compute_json_digest, strip_backup_directory
from trainyard.storage.redaction import redact_settings

_REMOVED_RECIPE_KEYS = {"kernels"}


class MigratedResult(BaseResult):
    """Base class of the results whose schema has changed since format 1."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_document(cls, document: Any) -> Any:
        try:
            migrated = document | _derive_model(document) | _derive_preprocessing(document)
            return migrated | _derive_served_parts(migrated) | _derive_confusion(migrated) | _redact_recipe(migrated)
        except (AttributeError, KeyError, TypeError, ValueError):
            return document  # The document is malformed, and field validation reports the invalid field.


def migrate_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored recipe `values` without the keys that recipes no longer have."""
    return {key: value for key, value in values.items() if key not in _REMOVED_RECIPE_KEYS}


def _derive_model(document: dict[str, Any]) -> dict[str, Any]:
    """Derive `model` from `inputs`, where format 1 stores the digests of the weights and of the custom package."""
    inputs = document.get("inputs", {})
    if document.get("model") is not None or "model" not in inputs:
        return {}
    source_digests = {"code": inputs["code"]} if "code" in inputs else {}
    return {"model": {"identity": {"weights": inputs["model"], "code": source_digests}}}


def _derive_served_parts(document: dict[str, Any]) -> dict[str, Any]:
    """Derive the fields of `model` that format 2 lacks, from the recipe, class names, calibration and preprocessing."""
    from trainyard.schemas.results.prepare import Preprocessing  # that module imports this one

    model = document.get("model")
    if not isinstance(model, dict) or "calibration" in model["identity"]:
        return {}
    identity = model["identity"] | {"calibration": _derive_calibration_digest(document)}
    if classes := document.get("classes"):
        identity["classes"] = compute_json_digest(classes)
    if not identity.get("pictures") and (preprocessing := document.get("preprocessing")):
        identity["pictures"] = compute_preprocessing_digest(Preprocessing(**preprocessing))
    is_adversarial = bool(recipe.get("adversary")) if (recipe := document.get("recipe")) else None
    return {"model": model | {"identity": identity, "adversarial": is_adversarial}}


def _derive_calibration_digest(document: dict[str, Any]) -> str | None:
    """Return the digest of a result's calibration.json, or of the calibration that an evaluation passes to export.

    An evaluation does not record whether a model outputs probabilities, so that of such a model matches no export.
    """
    if document["kind"] == "evaluate" and (metrics := document.get("calibration")):
        temperature = metrics["temperature"]
        is_fitted = metrics["fitted_on"] > 0 or temperature != 1
        return compute_calibration_digest(TemperatureScaling(temperature=temperature, fitted=is_fitted))
    file_digests = {strip_backup_directory(path): digest for path, digest in document.get("files", {}).items()}
    return file_digests.get("calibration.json")


def _derive_preprocessing(document: dict[str, Any]) -> dict[str, Any]:
    """Derive a prepare result's `preprocessing`. In format 1, only the image shape and `fit` were configurable."""
    if document.get("kind") != "prepare" or "preprocessing" in document:
        return {}
    channels, height, width = document["image_shape"]
    fit = document.get("settings", {}).get("fit", "crop")
    return {"preprocessing": {"channels": channels, "height": height, "width": width, "fit": fit}}


def _redact_recipe(document: dict[str, Any]) -> dict[str, Any]:
    """Remove the credentials that format 2 stores in an evaluate result's `recipe`, which a report displays."""
    return {"recipe": redact_settings(document["recipe"])} if "recipe" in document else {}


def _derive_confusion(document: dict[str, Any]) -> dict[str, Any]:
    """Derive an evaluate result's sparse `confusion_cells` from the dense matrix that format 1 stores."""
    if "confusion" not in document or "confusion_cells" in document:
        return {}
    rows = enumerate(document["confusion"] or [])
    cells = [(label, predicted, count) for label, row in rows for predicted, count in enumerate(row) if count]
    return {"confusion_cells": cells}
