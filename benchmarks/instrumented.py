"""A small network and a loss that append a timestamp to the file in `PASS_LOG_FILE` on each training pass."""

import os
import time

import torch
from torch import Tensor, nn


def _log_pass(tag: int) -> None:
    with open(os.environ["PASS_LOG_FILE"], "a") as file:  # noqa: PTH123
        file.write(f"{time.time()} {tag}\n")


def _log_and_sleep(module: nn.Module, _inputs: object) -> None:
    if module.training:
        _log_pass(os.getpid())
        time.sleep(0.01)


def build_network(num_classes: int) -> nn.Module:
    """Build a network that logs its process ID and sleeps for 10 ms on each training pass."""
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(1024, num_classes)
    )
    model.register_forward_pre_hook(_log_and_sleep)
    return model


def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy loss, and log the RNG seed, which identifies the step and the shard."""
    _log_pass(torch.initial_seed())
    return nn.functional.cross_entropy(logits, labels)
