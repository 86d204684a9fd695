"""The search space of the tune step: the searched recipe keys, and the recipe for each combination of values."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trainyard.errors import InputError
from trainyard.schemas.formatting import format_settings
from trainyard.schemas.settings.parsing import flatten_settings, merge_settings, unflatten_settings
from trainyard.schemas.settings.recipe import Recipe
from trainyard.schemas.settings.training import (
    DEFAULT_TRIAL_COUNT,
    MAX_GRID_SIZE,
    SearchDimension,
    SearchRange,
    parse_search_dimension,
)
from trainyard.training.plan import resolve_recipe

#: One value for each searched key, by dotted key.
TrialParameters = dict[str, Any]
#: Loads the base recipe with overrides.
RecipeLoader = Callable[[Mapping[str, Any]], Recipe]

_LEARNING_RATE_KEY = "optimizer.lr"


class SearchSpace:
    """A set of recipes that all hold out the validation split, and are ranked on it by one `selection_metric`.

    `search` maps each searched key to the text of its values or range. If it is empty, the learning rate is searched.
    """

    def __init__(
        self, search: Mapping[str, str], fixed_overrides: Mapping[str, Any], load_recipe: RecipeLoader
    ) -> None:
        if {"train_on", "select_by"} & search.keys() or fixed_overrides.get("train_on") == "all":
            raise InputError(
                "all trials are ranked by one metric on the validation split: "
                "train_on and select_by cannot be searched, and train_on cannot be all"
            )
        if conflicting_keys := sorted(search.keys() & flatten_settings(fixed_overrides).keys()):
            raise InputError(f"{conflicting_keys[0]} is both set and searched: remove it from set or from search")
        self._load_recipe = load_recipe
        self._fixed_overrides = {**fixed_overrides, "train_on": "train"}
        self.dimensions: dict[str, SearchDimension] = {
            key: parse_search_dimension(key, text) for key, text in search.items()
        }
        if not search:
            self.dimensions = {_LEARNING_RATE_KEY: _get_default_learning_rate_range(load_recipe(self._fixed_overrides))}
        self.selection_metric = self._resolve_selection_metric()
        self._fixed_overrides["select_by"] = self.selection_metric

    @property
    def combination_count(self) -> int | None:
        """The size of the grid, or None if any dimension is a range."""
        if any(isinstance(dimension, SearchRange) for dimension in self.dimensions.values()):
            return None
        return math.prod(map(len, self.dimensions.values()))

    @property
    def covering_samples(self) -> list[TrialParameters]:
        """A few samples that together contain every listed value and both bounds of every range."""
        sample_count = max(map(len, self.dimensions.values()))
        return [
            {
                key: _convert_integral_float(dimension[min(index, len(dimension) - 1)])
                for key, dimension in self.dimensions.items()
            }
            for index in range(sample_count)
        ]

    def build_recipe(self, parameters: TrialParameters, **overrides: Any) -> Recipe:
        """Build the recipe of one trial. Keyword arguments override top-level recipe keys."""
        try:
            return self._load_recipe(merge_settings(self._fixed_overrides, unflatten_settings(parameters)) | overrides)
        except InputError as error:
            raise InputError(f"with {format_settings(parameters)}: {error}") from None

    def resolve_trial_count(self, requested_count: int | None) -> int:
        """Return the number of trials. Raise `InputError` if a grid exceeds `MAX_GRID_SIZE` and no count is set."""
        if not self.combination_count:
            return requested_count or DEFAULT_TRIAL_COUNT
        if not requested_count and self.combination_count > MAX_GRID_SIZE:
            raise InputError(
                f"the search has {self.combination_count:,} combinations, which is more than {MAX_GRID_SIZE}: "
                "set trials to the number to sample"
            )
        return min(requested_count or self.combination_count, self.combination_count)

    def is_integer_parameter(self, key: str) -> bool:
        """Return whether the range of `key` holds integers. `0..1` is ambiguous, so the recipe's type decides."""
        bounds = [_convert_integral_float(bound) for bound in self.dimensions[key]]
        recipe = resolve_recipe(self.build_recipe(self.covering_samples[0]), default_shard_count=1)
        resolved_value = flatten_settings(recipe.model_dump()).get(key)
        return all(isinstance(bound, int) for bound in bounds) and not isinstance(resolved_value, float)

    def _resolve_selection_metric(self) -> str:
        metrics = {self.build_recipe(parameters).selection_metric for parameters in self.covering_samples}
        if "robustness" not in metrics:
            return "balanced" if "balanced" in metrics else "accuracy"
        if len(metrics) > 1 or {"adversary", "adversary.epsilon", "adversary.norm"} & self.dimensions.keys():
            raise InputError("trials with different adversaries cannot be ranked by robustness: set select_by")
        return "robustness"


def _get_default_learning_rate_range(recipe: Recipe) -> SearchRange:
    if recipe.optimizer.is_custom_class and "lr" not in recipe.optimizer.model_fields_set:
        raise InputError(f"the recipe has no learning rate to search around: set search={_LEARNING_RATE_KEY}=LOW..HIGH")
    return SearchRange(recipe.optimizer.lr / 10, recipe.optimizer.lr * 10)


def _convert_integral_float(value: Any) -> Any:
    """Convert a float such as 4.0 to an int, and return any other value unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
