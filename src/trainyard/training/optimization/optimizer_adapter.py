"""Runs a `torch.optim.Optimizer` class that a recipe names, from PyTorch, a library or custom code.

The optimizer's state is serialized as JSON and tensors, because loading a pickle can execute code.
"""

import inspect
import json
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainyard.errors import InputError
from trainyard.models.custom_code import import_callable
from trainyard.runtime.out_of_memory import is_out_of_memory
from trainyard.runtime.rng import fork_rng, seed_generators
from trainyard.schemas.settings.base import find_equivalent_key, format_suggestion
from trainyard.schemas.settings.optimizer import UpdateRuleSettings

_STRUCTURE_TENSOR_NAME = "outline"
_DRY_RUN_STEPS = 8
_DRY_RUN_SHAPE = (32, 16, 3, 3, 3)
_SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class OptimizerAdapter:
    """Adds transactional steps and serialization to the optimizer class of `rule`.

    The class updates contiguous copies of the parameters, since many classes assume contiguity. Weight decay applies
    to the parameters in `decayed`, and not to those in `undecayed`.
    """

    def __init__(self, rule: UpdateRuleSettings, decayed: Sequence[Tensor], undecayed: Sequence[Tensor] = ()) -> None:
        self.rule = rule
        self.parameters = [*decayed, *undecayed]
        self._device = self.parameters[0].device
        self._copies = [nn.Parameter(_clone_contiguous(parameter)) for parameter in self.parameters]
        self._rollback_state: tuple[Any, list[Tensor]] | None = None
        factory = _import_optimizer_factory(rule.name)
        options, l2_penalty = _resolve_options(rule, factory)
        self._l2_penalties = [l2_penalty] * len(decayed) + [0] * len(undecayed)
        with _translate_optimizer_errors(rule):
            self._optimizer = _validate_instance(rule, factory(list(self._copies), **options))
            if undecayed and self._optimizer.defaults.get("weight_decay"):
                groups: list[dict[str, Any]] = [
                    {"params": self._copies[: len(decayed)]},
                    {"params": self._copies[len(decayed) :], "weight_decay": 0.0},
                ]
                groups = [group for group in groups if group["params"]]
                self._optimizer = _validate_instance(rule, factory(groups, **options))
        if any(group.get("lr") is None for group in self._optimizer.param_groups):
            raise InputError(f"{rule.name} has no `lr` in its param_groups: add one, so that the schedule can set it")
        self._peak_learning_rates = [float(group["lr"]) for group in self._optimizer.param_groups]

    def begin_step(self, gradients: Mapping[Tensor, Tensor], lr_multiplier: float, seed: int) -> bool:
        """Update the parameter copies, and return whether they are finite. The caller must then call `end_step`."""
        self._rollback_state = self._encode_state()
        for parameter, copy, l2_penalty in zip(self.parameters, self._copies, self._l2_penalties, strict=True):
            copy.data.copy_(parameter.detach())
            copy.grad = _clone_contiguous(gradients[parameter])  # the optimizer may retain this tensor
            if l2_penalty:
                copy.grad.add_(copy.detach(), alpha=l2_penalty)
        for group, peak_learning_rate in zip(self._optimizer.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * lr_multiplier
        if lr_multiplier:  # some classes change the weights even with lr=0
            seed_generators(self._device, seed)  # a stochastic optimizer must sample the same noise on every worker
            self._optimizer.step()
        for copy in self._copies:
            copy.grad = None
        return bool(torch.stack([copy.detach().sum() for copy in self._copies]).sum().isfinite())

    def end_step(self, *, commit: bool) -> None:
        """Copy the updated values to the parameters if `commit`, and otherwise roll back the optimizer's state."""
        assert self._rollback_state
        if commit:
            for parameter, copy in zip(self.parameters, self._copies, strict=True):
                parameter.detach().copy_(copy.detach())
        else:
            self._restore_state(*self._rollback_state)
        self._rollback_state = None

    def export_state(self) -> dict[str, Tensor]:
        """Return a copy of the optimizer's state as CPU tensors, for a checkpoint."""
        structure, tensors = self._encode_state()
        encoded_structure = torch.frombuffer(bytearray(json.dumps(structure).encode()), dtype=torch.uint8)
        return {_STRUCTURE_TENSOR_NAME: encoded_structure} | {
            str(index): tensor.cpu() for index, tensor in enumerate(tensors)
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the state that `export_state` returned."""
        structure = json.loads(tensors[_STRUCTURE_TENSOR_NAME].numpy().tobytes())
        self._restore_state(structure, [tensors[str(index)] for index in range(len(tensors) - 1)])

    def _encode_state(self) -> tuple[Any, list[Tensor]]:
        # Custom classes often count their steps in an attribute, which `state_dict` omits.
        attributes = {name: value for name, value in vars(self._optimizer).items() if isinstance(value, int | float)}
        tensors: list[Tensor] = []
        with _translate_optimizer_errors(self.rule):
            return _encode_value((self._optimizer.state_dict(), attributes), tensors), tensors

    def _restore_state(self, structure: Any, tensors: Sequence[Tensor]) -> None:
        optimizer = self._optimizer
        state_dict, attributes = _decode_value(structure, tensors, self._device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            optimizer.load_state_dict(state_dict)
        vars(optimizer).update(attributes)
        # `load_state_dict` casts each tensor to its parameter's dtype, which would change later steps. Revert the cast.
        parameters = [copy for group in optimizer.param_groups for copy in group["params"]]
        for key, state in state_dict.get("state", {}).items():
            if isinstance(key, int):
                optimizer.state[parameters[key]] = state


def validate_optimizer(rule: UpdateRuleSettings, tensor_ranks: Sequence[int]) -> None:
    """Dry-run the class of `rule` on one parameter for each number of dimensions in `tensor_ranks`.

    Raises `InputError` if the class fails, or if saving and loading its state changes its updates.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_tensors() -> list[Tensor]:
        return [torch.randn(_DRY_RUN_SHAPE[:rank], generator=generator) for rank in tensor_ranks]

    weights = sample_tensors()
    with fork_rng(None, torch.device("cpu")), _translate_optimizer_errors(rule):
        uninterrupted, resumed = (OptimizerAdapter(rule, [weight.clone() for weight in weights]) for _ in range(2))
        for step in range(_DRY_RUN_STEPS):
            saved_state = resumed.export_state()
            resumed = OptimizerAdapter(rule, resumed.parameters)
            resumed.load_state(saved_state if step else uninterrupted.export_state())
            gradients = sample_tensors()
            for adapter in (uninterrupted, resumed):
                is_finite = adapter.begin_step(dict(zip(adapter.parameters, gradients, strict=True)), 1, seed=step)
                adapter.end_step(commit=is_finite)
    if not all(map(torch.equal, uninterrupted.parameters, resumed.parameters)):
        raise InputError(
            f"{rule.name} computes different updates after its state is saved and loaded, so a run could not be "
            "resumed or resized: store all state in `self.state`, and sample only from PyTorch's global generator"
        )


def validate_optimizer_for_any_shape(rule: UpdateRuleSettings) -> None:
    """Validate the class of `rule` before the network is known. Supporting only matrices or only vectors suffices."""
    for tensor_ranks in ([2], [1]):
        with suppress(InputError):
            validate_optimizer(rule, tensor_ranks)
            return
    validate_optimizer(rule, [1, 2])


def _clone_contiguous(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _import_optimizer_factory(reference: str) -> Callable[..., object]:
    module_name, _, attribute = reference.partition(":")
    if module_name != "torch.optim":
        return import_callable(reference)
    class_names = [name for name in dir(torch.optim) if name[0].isupper() and name != "Optimizer"]
    if attribute not in class_names:
        case_corrected = next((name for name in class_names if name.lower() == attribute.lower()), attribute)
        raise InputError(f"torch.optim has no {attribute}: {format_suggestion(case_corrected, class_names)}")
    return getattr(torch.optim, attribute)


def _resolve_options(rule: UpdateRuleSettings, factory: Callable[..., object]) -> tuple[dict[str, Any], float]:
    """Return the keyword arguments of `factory`, and the L2 penalty to apply if `factory` has no `weight_decay`."""
    options: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in rule.options.items()
    }
    if "lr" in rule.model_fields_set:
        options["lr"] = rule.lr
    with _translate_optimizer_errors(rule):
        _, *parameters = inspect.signature(factory).parameters.values()
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return options, 0
    accepted_names = [parameter.name for parameter in parameters]
    l2_penalty = 0 if "weight_decay" in accepted_names else options.pop("weight_decay", 0)
    if unknown_names := [name for name in options if name not in accepted_names]:
        name = unknown_names[0]
        recipe_key, _ = find_equivalent_key(name) or ("", "")
        is_key_accepted = recipe_key.rpartition(".")[2] in accepted_names
        hint = f"did you mean {recipe_key!r}?" if is_key_accepted else format_suggestion(name, accepted_names)
        raise InputError(f"{rule.name} has no option {name!r}: {hint}")
    return options, l2_penalty


def _validate_instance(rule: UpdateRuleSettings, optimizer: object) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"{rule.name} returned {type(optimizer).__name__}, not a torch.optim.Optimizer")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(f"{rule.name} needs a closure to recompute the loss, but a step computes only one gradient")
    return optimizer


@contextmanager
def _translate_optimizer_errors(rule: UpdateRuleSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a custom class can raise any exception
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        options = ", ".join(f"{name}={value}" for name, value in rule.options.items())
        options_clause = f" with {options}" if options else ""
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{rule.name} cannot train{options_clause}: {type(error).__name__}: {cause}") from None


def _encode_value(value: object, tensors: list[Tensor]) -> Any:
    """Return the JSON structure of `value`, and append copies of its tensors to `tensors`.

    The structure's keys are part of the checkpoint format. Raises `TypeError` for an unsupported type.
    """
    match value:
        case Tensor() if value.layout == torch.strided:
            tensors.append(copy := value.detach().clone())
            # Strides can affect rounding. PyTorch keeps step counters on the host, regardless of the device.
            return {"tensor": len(tensors) - 1, "stride": copy.stride(), "host": copy.is_cpu and copy.ndim == 0}
        case np.number():
            return {"numpy": value.item(), "dtype": value.dtype.name}
        case None | bool() | int() | float() | str():
            return value
        case dict():
            return {"dict": [[_encode_value(element, tensors) for element in pair] for pair in value.items()]}
        case deque():
            return {"deque": [_encode_value(item, tensors) for item in value], "most": value.maxlen}
        case list() | tuple():
            type_name = "list" if isinstance(value, list) else "tuple"
            return {"sequence": [_encode_value(item, tensors) for item in value], "kind": type_name}
        case torch.dtype():
            return {"torch": str(value)}
    raise TypeError(f"the state contains a {type(value).__name__}, but only tensors, numbers and strings can be saved")


def _decode_value(structure: Any, tensors: Sequence[Tensor], device: torch.device) -> Any:
    """Invert `_encode_value`, and allocate the tensors on `device`."""

    def decode_child(child: Any) -> Any:
        return _decode_value(child, tensors, device)

    match structure:
        case {"tensor": index, "stride": stride, "host": is_on_host}:
            stored = tensors[index]
            target_device = "cpu" if is_on_host else device
            return torch.empty_strided(stored.shape, stride, dtype=stored.dtype, device=target_device).copy_(stored)
        case {"numpy": scalar, "dtype": dtype}:
            return np.dtype(dtype).type(scalar)
        case {"dict": pairs}:
            return {decode_child(key): decode_child(item) for key, item in pairs}
        case {"deque": items, "most": max_length}:
            return deque(map(decode_child, items), max_length)
        case {"sequence": items, "kind": type_name}:
            return _SEQUENCE_TYPES[type_name](map(decode_child, items))
        case {"torch": dtype_name}:
            return _DTYPES[dtype_name]
    return structure
