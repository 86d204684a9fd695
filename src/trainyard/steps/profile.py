"""The profile step."""

from pydantic import Field

from trainyard.runtime.process import suspend_gc_for_imports
from trainyard.schemas.recipes import load_recipe
from trainyard.schemas.results.prepare import PrepareResult
from trainyard.schemas.results.training import LayerCost, ProfileResult
from trainyard.schemas.settings.pipeline import DEFAULT_RECIPE
from trainyard.schemas.settings.training import ProfileSettings
from trainyard.steps.base import PathOrUri, RecipeArgument, RecipeOverridesArgument, Step, resolve_optional_path
from trainyard.storage.reader import ArtifactReader


class Profile(ProfileSettings, Step[ProfileResult]):
    """Measure the cost and throughput of a recipe's network and data loader, trace a step, or dump its tensors."""

    recipe: RecipeArgument = DEFAULT_RECIPE
    set: RecipeOverridesArgument = Field(default_factory=dict)
    data: PathOrUri = ""
    """Output of prepare. Unset: random images."""
    out: PathOrUri = ""
    """Output directory for the result, the trace and the dump."""

    def compute_result(self) -> ProfileResult:
        data = resolve_optional_path(self.data)
        shape = ArtifactReader.open(data, PrepareResult).result.image_shape if data else self.image_shape
        recipe = load_recipe(str(self.recipe), self.set, shape)
        with suspend_gc_for_imports():
            from trainyard.training.profiling import profile_recipe

        return profile_recipe(data, recipe, resolve_optional_path(self.out), self.extract_settings(ProfileSettings))

    @classmethod
    def format_result(cls, result: ProfileResult, output_uri: str) -> list[str]:
        total = f"{result.parameters:,} parameters, in {result.precision} on {result.device}"
        lines = [*_format_layer_table(result.layers), total]
        if result.input_images_per_second:
            lines.append(f"data loader only: {result.input_images_per_second:,.0f} images/s")
        if result.network_images_per_second:
            memory = f"a step needs {(result.peak_step_bytes or 0) / 2**20:,.0f} MiB in addition to weights and data"
            lines.append(f"network only: {result.network_images_per_second:,.0f} images/s; {memory}")
        return [*lines, *(f"{output_uri}/{name}" for name in result.files)]


def _format_layer_table(layers: list[LayerCost]) -> list[str]:
    if not layers:
        return []
    labels = [
        (layer.name.removeprefix("network."), layer.kind, "x".join(map(str, layer.output_shape))) for layer in layers
    ]
    counts = [(layer.parameters, layer.multiply_accumulates, layer.activation_bytes) for layer in layers]
    labels.append(("total, per image", "", ""))
    totals = tuple(map(sum, zip(*counts, strict=True)))
    rows: list[tuple[str, ...]] = [("layer", "kind", "output", "parameters", "multiply-adds", "output bytes")]
    rows += [
        (*cells, *(f"{count:,}" for count in row_counts))
        for cells, row_counts in zip(labels, [*counts, totals], strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, "<<<>>>", widths, strict=True))
        for row in rows
    ]
