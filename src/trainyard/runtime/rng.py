"""Seeds, saves and inspects the global random number generators of Python, NumPy and PyTorch."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

_CPU = torch.device("cpu")
_MAX_REPEAT_COUNT = 16
_RELATIVE_TOLERANCE = 1e-5


def seed_generators(device: torch.device, seed: int) -> None:
    """Seed Python's and NumPy's generators, and PyTorch's on the CPU and on `device`, but on no other device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def fork_rng(seed: int | None = 0, device: torch.device = _CPU) -> Iterator[None]:
    """Call `seed_generators`, unless `seed` is None, and restore the generators' states on exit."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            if seed is not None:
                seed_generators(device, seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_cpu_rng_states() -> dict[str, object]:
    """Return a comparable state for each global CPU generator, by a name that is suitable for log messages."""
    return {
        "Python's generator": random.getstate(),
        "NumPy's generator": pickle.dumps(np.random.get_state(legacy=False)),
        "PyTorch's CPU generator": torch.get_rng_state().numpy().tobytes(),
    }


@torch.no_grad()
def is_stochastic(model: nn.Module, pixels: Tensor) -> bool:
    """Return whether `model`, on the CPU, returns different logits for the same `pixels`.

    The first call is repeated once, or up to `_MAX_REPEAT_COUNT` times if it advanced a global generator.
    """
    with fork_rng():
        initial_states = get_cpu_rng_states()
        logits = model(pixels.clone())
        repeat_count = 1 if get_cpu_rng_states() == initial_states else _MAX_REPEAT_COUNT
        tolerance = _RELATIVE_TOLERANCE * logits.abs().max()
        return any((model(pixels.clone()) - logits).abs().max() > tolerance for _ in range(repeat_count))
