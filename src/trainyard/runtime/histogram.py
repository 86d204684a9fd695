"""A compact histogram of a tensor's values."""

from typing import NamedTuple, Self

from torch import Tensor

_BIN_COUNT = 30


class Histogram(NamedTuple):
    """The `counts` of equal-width bins that span the range from `low` to `high`."""

    low: float
    high: float
    counts: list[float]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        """Compute the histogram of the finite values in `tensor`. A constant tensor produces a single bin."""
        values = tensor[tensor.isfinite()].double()
        low, high = map(float, values.aminmax()) if len(values) else (0.0, 0.0)
        return cls(low, high, values.histc(_BIN_COUNT, low, high).tolist() if low < high else [len(values)])
