"""A shallow, wide network with a whitening layer and near-identity filters (Jordan, arXiv 2404.00498)."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trainyard.models.spec import Shape
from trainyard.schemas.settings.base import CommaSeparated, PositiveInteger, Settings

_PATCH_SIZE = 2
_WHITENING_EPSILON = 5e-4


Width = Annotated[PositiveInteger, Field(le=4096)]


class SpeedNetConfig(Settings):
    widths: Annotated[tuple[Width, ...], CommaSeparated, Field(max_length=8)] = (64, 256, 256)
    """Output channels of each block. Every block halves the resolution."""


class SpeedNet(nn.Module):
    config_class = SpeedNetConfig

    def __init__(self, config: SpeedNetConfig, image_shape: Shape, class_count: int) -> None:
        super().__init__()
        widths = [2 * image_shape[0] * _PATCH_SIZE**2, *config.widths]
        self.whiten = nn.Conv2d(image_shape[0], widths[0], _PATCH_SIZE)
        self.whiten.weight.requires_grad_(False)
        self.blocks = nn.Sequential(*map(_Block, widths, config.widths))
        self.head = nn.Linear(widths[-1], class_count, bias=False)
        self.head.weight.data /= self.head.weight.data.std()

    def fit_to(self, images: Tensor) -> None:
        """Initialize the whitening layer so that it decorrelates the patches of `images`."""
        patches = functional.unfold(images, _PATCH_SIZE).transpose(1, 2).flatten(0, 1)
        # The covariance is at most 12x12, so the CPU finishes long before a GPU solver would have initialized.
        eigenvalues, eigenvectors = torch.linalg.eigh((patches.T @ patches / len(patches)).cpu().double())
        filters = (eigenvectors / (eigenvalues + _WHITENING_EPSILON).sqrt()).T
        # Include each filter with both signs, so that the following GELU discards no information.
        self.whiten.weight.data.copy_(torch.cat([filters, -filters]).view(self.whiten.weight.shape))

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(functional.gelu(self.whiten(images)))
        return self.head(features.amax((2, 3))) / self.head.in_features


class _Block(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = _build_near_identity_conv(in_channels, out_channels)
        self.pool = nn.MaxPool2d(2)
        self.bn1 = _build_bias_only_batch_norm(out_channels)
        self.activation1 = nn.GELU()
        self.conv2 = _build_near_identity_conv(out_channels, out_channels)
        self.bn2 = _build_bias_only_batch_norm(out_channels)
        self.activation2 = nn.GELU()


def _build_near_identity_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.data[:in_channels])
    return convolution


def _build_bias_only_batch_norm(channels: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels, eps=1e-12, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm
