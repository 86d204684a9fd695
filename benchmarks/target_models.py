"""Small target models for the attack benchmarks. Each takes about a minute to train.

Usage: python -m benchmarks.target_models CIFAR_SOURCE OUTPUT_DIRECTORY

CIFAR_SOURCE must contain CIFAR-10 and CIFAR-100. With `TARGET_MODELS=OUTPUT_DIRECTORY`, each public function loads a
trained model and can be passed as `package.module:function`. A plain PyTorch loop trains the models, so that changes to
trainyard's training do not change the attack targets.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainyard.runtime.device import autocast, resolve_compute_dtype
from trainyard.schemas.settings.prepare import PrepareSettings
from trainyard.schemas.settings.registry import DATASETS

_BATCH_SIZE, _STEP_COUNT = 128, 700


class _LambdaLayer(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


class _ResidualBlock(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def _build_conv_block(
    in_channels: int, out_channels: int, stride: int = 1, activation: type[nn.Module] = nn.ReLU
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), activation()
    )


def _build_pooling_network(activation: type[nn.Module], class_count: int = 10) -> nn.Module:
    layers = [_build_conv_block(3, 16, 2, activation), _build_conv_block(16, 32, 1, activation), nn.MaxPool2d(2)]
    layers += [_build_conv_block(32, 48, 1, activation), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(768, class_count))


def _build_residual_network() -> nn.Module:
    layers = [
        _build_conv_block(3, 16, 2),
        _build_conv_block(16, 32, 2),
        _ResidualBlock(_build_conv_block(32, 32), _build_conv_block(32, 32)),
    ]
    layers += [_build_conv_block(32, 64, 2), _ResidualBlock(_build_conv_block(64, 64), _build_conv_block(64, 64))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def _build_strided_network(class_count: int) -> nn.Module:
    layers = [_build_conv_block(*channels, 2, nn.SiLU) for channels in [(3, 16), (16, 32), (32, 64)]]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, class_count))


class _Recipe(NamedTuple):
    build: Callable[[], nn.Module]
    epsilon: float = 0
    dataset: str = "cifar10"


_RECIPES = {
    "plain_pooling": _Recipe(lambda: _build_pooling_network(nn.ReLU)),
    "plain_residual": _Recipe(_build_residual_network),
    "robust_gelu": _Recipe(lambda: _build_pooling_network(nn.GELU), 8 / 255),
    "robust_cifar100": _Recipe(lambda: _build_strided_network(100), 3 / 255, "cifar100"),
}


def load_plain_pooling() -> nn.Module:
    """Load the only one of the four trained networks that was used to tune the attacks' hyperparameters."""
    return _load_trained_network("plain_pooling")


def load_plain_residual() -> nn.Module:
    return _load_trained_network("plain_residual")


def load_robust_gelu() -> nn.Module:
    return _load_trained_network("robust_gelu")


def load_robust_cifar100() -> nn.Module:
    return _load_trained_network("robust_cifar100")


def load_shattered_gradients() -> nn.Module:
    """Add a high-frequency sine to the input, which dominates the gradient but does not change the predictions."""
    return nn.Sequential(
        _LambdaLayer(lambda pixels: pixels + 1e-3 * torch.sin(3e4 * pixels)), load_robust_gelu()
    ).eval()


def load_zero_gradients() -> nn.Module:
    """Load a model that exposes logits but no useful gradient, like an ONNX model."""
    return nn.Sequential(load_robust_gelu(), _LambdaLayer(lambda logits: logits.detach() + 0 * logits)).eval()


def _load_trained_network(name: str) -> nn.Module:
    model = _RECIPES[name].build()
    model.load_state_dict(load_file(Path(os.environ["TARGET_MODELS"], f"{name}.safetensors")))
    return model.eval()


def _train_network(recipe: _Recipe, source: str) -> nn.Module:
    """Train the network of `recipe`, on N-FGSM examples if `recipe.epsilon` is nonzero."""
    torch.manual_seed(0)
    split = resolve_name(DATASETS[recipe.dataset])(PrepareSettings(source=(source,))).train
    images, labels = torch.tensor(split.read(np.arange(len(split)))), torch.tensor(split.labels)
    model = recipe.build().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=_STEP_COUNT)
    for indices in torch.randint(len(labels), (_STEP_COUNT, _BATCH_SIZE)):
        pixels = (images[indices] / 255).contiguous(memory_format=torch.channels_last)
        with autocast(pixels.device, resolve_compute_dtype(pixels.device)):
            if recipe.epsilon:
                pixels = (pixels + 2 * recipe.epsilon * torch.empty_like(pixels).uniform_(-1, 1)).requires_grad_()
                (gradient,) = torch.autograd.grad(cross_entropy(model(pixels), labels[indices]), pixels)
                pixels = (pixels.detach() + recipe.epsilon * gradient.sign()).clamp(0, 1)
            loss = cross_entropy(model(pixels), labels[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return model


if __name__ == "__main__":
    source, output_directory = sys.argv[1:]
    for name, recipe in _RECIPES.items():
        weights = {key: value.contiguous() for key, value in _train_network(recipe, source).state_dict().items()}
        save_file(weights, Path(output_directory, f"{name}.safetensors"))
