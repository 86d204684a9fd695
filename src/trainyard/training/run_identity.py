"""Verifies that a resumed launcher or a joining worker matches the run, and selects the run's precision."""

from collections.abc import Collection

import torch

from trainyard.errors import InputError
from trainyard.models.checkpoints.layout import RunIdentity
from trainyard.models.custom_code import hash_source_files
from trainyard.runtime.device import resolve_compute_dtype
from trainyard.schemas.results.model import find_changed_sources
from trainyard.schemas.settings.recipe import Recipe
from trainyard.storage.redaction import redact_settings

_MAX_LISTED_DIFFERENCES = 8
_PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def fingerprint_custom_code(recipe: Recipe) -> dict[str, object]:
    """Hash the custom code that `recipe` references, and return the corresponding `RunIdentity` fields."""
    network_name = recipe.model.name
    other_code = {name: hash_source_files(name) for name in recipe.custom_references if name != network_name}
    return {"code": hash_source_files(network_name), "other_code": other_code}


def validate_resume_identity(recorded: RunIdentity, current: RunIdentity, run_location: object) -> None:
    """Raise `InputError` if the run stored at `run_location` differs from the requested run."""
    if differences := _find_differences(recorded, current):
        raise InputError(
            f"{run_location} holds another run, so it cannot be resumed: {'; '.join(differences)}. "
            "Revert these changes, or choose another output location"
        )


def validate_worker_identity(recorded: RunIdentity, current: RunIdentity) -> None:
    """Raise `InputError` if this worker has loaded different data, settings, code or initial weights than the run."""
    if differences := _find_differences(recorded, current):
        raise InputError(
            f"a worker's inputs differ from those recorded for the run: {'; '.join(differences)}. "
            "Revert these changes to resume the run"
        )


def _find_differences(recorded: RunIdentity, current: RunIdentity) -> list[str]:
    """Describe each difference that affects the weights. A fingerprint that either side lacks counts as equal."""
    differences = []
    if recorded.data.digest != current.data.digest:
        old_data, new_data = (f"{data.name} ({data.digest[:12]})" for data in (recorded.data, current.data))
        differences.append(f"the data was {old_data} and is now {new_data}")
    old_values = Recipe.parse_stored(recorded.recipe).weight_affecting_values
    new_values = Recipe.parse_stored(current.recipe).weight_affecting_values
    for key in old_values | new_values:
        if old_values.get(key) != new_values.get(key):
            old_value, new_value = (redact_settings(values).get(key) for values in (old_values, new_values))
            if old_value == new_value:
                differences.append(f"the credentials in {key} have changed")
            else:
                differences.append(f"{key} was {old_value} and is now {new_value}")
    if current.recipe["train_on"] == "all" and recorded.calibration_images != current.calibration_images:
        differences.append(f"train_on=all withheld up to {recorded.calibration_images} images for calibration")
    if differences:
        return differences[:_MAX_LISTED_DIFFERENCES]
    for name, hashes in {str(new_values["model.name"]): current.code, **current.other_code}.items():
        if changed_files := find_changed_sources(recorded.other_code.get(name, recorded.code), hashes):
            differences.append(f"the code of {name} has changed ({', '.join(changed_files[:_MAX_LISTED_DIFFERENCES])})")
    if recorded.initial_weights and current.initial_weights and recorded.initial_weights != current.initial_weights:
        differences.append(f"the weights in init.weights={new_values['init.weights']} have changed")
    return differences


def get_preferred_precision(device: torch.device, precision: str) -> str:
    """Return the precision to which the setting `precision` resolves for a single worker on `device`."""
    return _PRECISION_NAMES[resolve_compute_dtype(device, precision)]


def select_common_precision(preferred_precisions: Collection[str]) -> str:
    """Return one precision that is fast on every worker, because replicas with different precisions would diverge.

    Without bf16 support, a CPU prefers fp32 and a GPU prefers fp16.
    """
    return next(name for name in ("fp32", "fp16", "bf16") if name in preferred_precisions)
