"""Freezes parameters, and assigns each trainable parameter to an update rule."""

from dataclasses import dataclass

from torch import nn

from trainyard.errors import InputError
from trainyard.models.state_dict import select_tensors
from trainyard.schemas.settings.optimizer import OptimizerSettings, UpdateRuleSettings
from trainyard.schemas.settings.recipe import Recipe
from trainyard.training.optimization.optimizer_adapter import OptimizerAdapter, validate_optimizer


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters by name that use the same `rule`. The rule's weight decay applies only if `has_weight_decay`."""

    rule: UpdateRuleSettings
    parameters: dict[str, nn.Parameter]
    has_weight_decay: bool = True

    @property
    def moments_per_weight(self) -> int:
        """The number of moments in the flat state. An optimizer class stores its moments elsewhere."""
        if self.rule.is_custom_class:
            return 0
        return 2 if self.rule.is_adam else 1


def freeze_parameters(model: nn.Module, recipe: Recipe) -> None:
    """Apply the recipe's `freeze`, `freeze_share` and `freeze_statistics` to `model`.

    A frozen normalization layer is put in evaluation mode, so that its running statistics stay constant too.
    """
    frozen_names = select_tensors(model.state_dict(), recipe.freeze, "freeze")
    if recipe.init.weights:  # `freeze_share` does not apply to randomly initialized weights
        names = [name for name, _ in model.named_parameters()]
        frozen_names |= set(names[: int(recipe.freeze_share * len(names))])
    for name, parameter in model.named_parameters():
        if name in frozen_names:
            parameter.requires_grad_(False)
    for path, layer in model.named_modules():
        layer_names = {name for name, _ in layer.named_parameters(path, recurse=False)}
        is_frozen = f"{path}.running_mean" in frozen_names or (layer_names and layer_names <= frozen_names)
        if hasattr(layer, "track_running_stats") and (is_frozen or recipe.freeze_statistics):
            layer.eval()


def group_parameters(model: nn.Module, settings: OptimizerSettings) -> list[ParameterGroup]:
    """Assign each trainable parameter to the first matching entry of `settings.groups`, or to the default rule.

    Raises `InputError` if a pattern matches nothing, no parameter is trainable, or a rule cannot update its parameters.
    """
    all_parameters = dict(model.named_parameters())
    unassigned = {name: parameter for name, parameter in all_parameters.items() if parameter.requires_grad}
    groups = []
    for group_name, rule in settings.groups.items():
        try:
            matches = select_tensors(all_parameters, rule.match, f"optimizer.groups.{group_name}")
        except InputError as error:
            raise InputError(f"{error}. A recipe without groups, such as resnet32, suits any network") from None
        groups.append(
            ParameterGroup(rule, {name: unassigned.pop(name) for name in list(unassigned) if name in matches})
        )
    if settings.decay == "weights":
        vectors = {name: unassigned.pop(name) for name in list(unassigned) if unassigned[name].ndim < 2}
        groups.append(ParameterGroup(settings, vectors, has_weight_decay=False))
    groups = [group for group in [*groups, ParameterGroup(settings, unassigned)] if group.parameters]
    _validate_groups(groups, settings)
    return groups


def _validate_groups(groups: list[ParameterGroup], settings: OptimizerSettings) -> None:
    if not groups:
        raise InputError("the network has no parameter to train")
    for group in groups:
        for name, parameter in group.parameters.items():
            if group.rule.name == "muon" and parameter.ndim < 2:
                raise InputError(
                    f"muon updates only matrices: assign {name} and all other vectors to an entry of "
                    "optimizer.groups with another rule"
                )
    for rule in settings.custom_class_rules:
        ranks = {parameter.ndim for group in groups if group.rule is rule for parameter in group.parameters.values()}
        if ranks:
            validate_optimizer(rule, sorted(ranks))


def create_optimizer_adapters(groups: list[ParameterGroup]) -> dict[int, OptimizerAdapter]:
    """Create one adapter for each rule that names an optimizer class, keyed by the index of the rule's first group."""
    adapters: dict[int, OptimizerAdapter] = {}
    for index, group in enumerate(groups):
        if not group.rule.is_custom_class or any(adapter.rule is group.rule for adapter in adapters.values()):
            continue
        decayed: list[nn.Parameter] = []
        undecayed: list[nn.Parameter] = []
        for other in groups:
            if other.rule is group.rule:
                (decayed if other.has_weight_decay else undecayed).extend(other.parameters.values())
        adapters[index] = OptimizerAdapter(group.rule, decayed, undecayed)
    return adapters
