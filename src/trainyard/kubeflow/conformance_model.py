"""A tiny model whose training speed the conformance tests control. It is here because they use the stock image."""

import time

import torch
from torch import Tensor, nn

from trainyard.storage import parse_storage_path


class _ThrottledLinear(nn.Linear):
    def __init__(self, class_count: int, throttle_file: str) -> None:
        super().__init__(3 * 32 * 32, class_count)
        self._throttle_file = throttle_file

    def forward(self, pixels: Tensor) -> Tensor:
        if self.training and self._throttle_file and parse_storage_path(self._throttle_file).exists():
            time.sleep(0.3)
        return super().forward(pixels.flatten(1))


def build_throttled_model(num_classes: int = 10, throttle_file: str = "") -> nn.Module:
    """Build a linear classifier that sleeps in each training forward pass while `throttle_file` exists."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return _ThrottledLinear(num_classes, throttle_file)
