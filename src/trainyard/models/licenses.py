"""The licenses of the pretrained weights that a model derives from."""

from collections.abc import Mapping
from typing import Any

from trainyard.models.architectures.model_zoo import find_zoo_entry
from trainyard.models.checkpoints.serialization import CheckpointMetadata
from trainyard.schemas.settings.recipe import PRETRAINED

UNKNOWN_LICENSE = "unknown"
_EXTERNAL_WEIGHTS_NAME = "external weights"


def resolve_licenses(metadata: CheckpointMetadata) -> dict[str, str]:
    """Return the license of a model's pretrained weights by their name, or nothing if it was trained from scratch."""
    if metadata.pretrained_licenses is not None:
        return metadata.pretrained_licenses
    return derive_licenses(metadata.recipe) if metadata.recipe else {_EXTERNAL_WEIGHTS_NAME: UNKNOWN_LICENSE}


def derive_licenses(recipe: Mapping[str, Any]) -> dict[str, str]:
    """Return what the stored `recipe` alone shows about the license of its `init.weights`."""
    weights = recipe.get("init", {}).get("weights")
    if weights == PRETRAINED:
        network = recipe["model"]["name"]
        return {network: find_zoo_entry(network).get_license() or UNKNOWN_LICENSE}
    return {_EXTERNAL_WEIGHTS_NAME: UNKNOWN_LICENSE} if weights else {}
