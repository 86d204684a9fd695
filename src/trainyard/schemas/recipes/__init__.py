"""Recipe loading, with inheritance and overrides. The built-in recipes are the YAML files in this directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainyard.errors import InputError
from trainyard.schemas.settings.base import format_suggestion
from trainyard.schemas.settings.optimizer import COMMON_OPTIMIZER_KEYS
from trainyard.schemas.settings.parsing import MAX_DOCUMENT_BYTES, expand_section_name, merge_settings, parse_yaml
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.registry import is_custom_reference
from trainyard.storage import parse_storage_path

BUILTIN_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
AUTO_RECIPE = "auto"
_CIFAR_AREA = 32 * 32


def resolve_recipe_candidates(reference: str, image_shape: Sequence[int] | None = None) -> tuple[str, ...]:
    """Return the recipes that `reference` can resolve to. Only `auto` without an `image_shape` has more than one."""
    if reference != AUTO_RECIPE:
        return (reference,)
    if not image_shape:
        return ("speedrun", "finetune")
    return ("finetune" if image_shape[-2] * image_shape[-1] > _CIFAR_AREA else "speedrun",)


def load_recipe(
    reference: str, overrides: Mapping[str, Any] | None = None, image_shape: Sequence[int] | None = None
) -> Recipe:
    """Load and validate a recipe.

    Args:
        reference: `auto`, the name of a built-in recipe, a path, an object URI, or inline YAML in braces.
        overrides: Nested recipe keys that replace the recipe's values.
        image_shape: Channels, height and width of the data, which resolve `auto`.

    Raises:
        InputError: The recipe does not exist or is invalid.
    """
    return Recipe.parse(_read_with_overrides(resolve_recipe_candidates(reference, image_shape)[0], overrides or {}))


def _read_with_overrides(reference: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = _read_recipe_values(reference)
    if reference in BUILTIN_RECIPES and "model" in overrides:
        # The title of a built-in recipe names its network, so the title would be wrong for another network.
        values["title"] = f"The {reference} recipe, with a changed network"
    return _apply_overrides(values, overrides)


def _read_recipe_values(reference: str) -> dict[str, Any]:
    """Read the unvalidated values of a recipe, merged into those of the recipe that it `extends`."""
    if reference.lstrip().startswith("{"):
        values = parse_yaml(reference, "the recipe")
    else:
        path = parse_storage_path(BUILTIN_RECIPES.get(reference, reference))
        if not path.exists():
            suggestion = format_suggestion(reference, [AUTO_RECIPE, *BUILTIN_RECIPES])
            raise InputError(f"{reference!r} is neither a file nor a built-in recipe: {suggestion}")
        with path.open() as stream:
            values = parse_yaml(stream.read(MAX_DOCUMENT_BYTES + 1), reference)
    if not isinstance(values, dict):
        raise InputError(f"{reference} is not a recipe: expected a YAML mapping of `key: value` lines")
    if (base_name := values.pop("extends", None)) is None:
        return _apply_overrides({}, values)
    if str(base_name) not in BUILTIN_RECIPES:
        suggestion = format_suggestion(str(base_name), BUILTIN_RECIPES)
        raise InputError(f"extends={base_name!r} is not a built-in recipe: {suggestion}")
    return _read_with_overrides(base_name, values)


def _apply_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into `base`, after removing the values of `base` that the overrides invalidate."""
    base, overrides = dict(base), dict(overrides)
    if overrides.get("steps") or overrides.get("epochs"):
        base |= {"steps": None, "epochs": None, "epochs_at": None}
    if "freeze" in overrides:
        base.pop("freeze_share", None)
    if "batch_size" in overrides:
        base.pop("shrink_batch", None)
    if overrides.get("loss", "cross-entropy") != "cross-entropy":
        base.pop("label_smoothing", None)
    if "model" in overrides:
        overrides["model"] = expand_section_name(overrides["model"])
        if _is_different_network(base.get("model"), overrides["model"]):
            del base["model"]  # Network options are specific to one architecture.
    if "optimizer" in overrides:
        overrides["optimizer"] = expand_section_name(overrides["optimizer"])
        base["optimizer"] = _drop_replaced_optimizer_keys(base.get("optimizer", {}), overrides["optimizer"])
    return merge_settings(base, overrides)


def _is_different_network(base: Any, overrides: Any) -> bool:
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return False
    return overrides.get("name") not in (None, base.get("name"))


def _drop_replaced_optimizer_keys(base: Any, overrides: Any) -> Any:
    """Keep only `COMMON_OPTIMIZER_KEYS` of `base`, and of each group, where `overrides` switch to or from a class."""
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return base
    old_name = str(base.get("name"))
    new_name = str(overrides.get("name", old_name))
    if old_name != new_name and (is_custom_reference(old_name) or is_custom_reference(new_name)):
        base = {key: value for key, value in base.items() if key in COMMON_OPTIMIZER_KEYS}
    groups, group_overrides = base.get("groups"), overrides.get("groups")
    if isinstance(groups, dict) and isinstance(group_overrides, dict):
        groups = {name: _drop_replaced_optimizer_keys(rule, group_overrides.get(name)) for name, rule in groups.items()}
        base = base | {"groups": groups}
    return base
