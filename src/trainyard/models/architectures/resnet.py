"""Pre-activation ResNets for small images (He et al., arXiv 1603.05027), and wide ResNets (arXiv 1605.07146)."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from trainyard.models.spec import Shape
from trainyard.schemas.settings.base import Fraction, PositiveInteger, PositiveNumber, Settings


class ResNetConfig(Settings):
    depth: Annotated[PositiveInteger, Field(le=1202)] = 32
    """Number of weight layers: 6n+2, or 9n+2 with bottlenecks, for three stages of n units."""
    width: Annotated[PositiveInteger, Field(le=32)] = 1
    """Multiplier of the stages' 16, 32 and 64 channels."""
    stages: Annotated[PositiveInteger, Field(le=5)] = 3
    """Number of stages. Each stage after the first halves the resolution and doubles the channels."""
    stem: Annotated[PositiveInteger, Field(le=1024)] = 16
    """Output channels of the first convolution."""
    block: Literal["basic", "bottleneck"] = "basic"
    """Residual unit: two 3x3 convolutions, or a 1x1, 3x3 and 1x1 bottleneck with four times the output channels."""
    stride_on: Literal["first", "3x3"] = "first"
    """Which convolution of a bottleneck has the stride."""
    shortcut: Literal["pad", "project", "project-each-stage", "pool-and-project"] = "pad"
    """Shortcut of a unit that changes the shape: average pooling with zero-padded channels, or a 1x1 convolution."""
    leak: Fraction = 0
    """Negative slope of the leaky ReLU."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0
    """Dropout probability before each unit's last convolution."""
    bn_eps: PositiveNumber = 1e-5
    """BatchNorm's epsilon."""
    bn_momentum: Fraction = 0.1
    """Weight of the newest batch in BatchNorm's running statistics."""

    @model_validator(mode="after")
    def _validate_depth(self) -> Self:
        if self.depth <= 2 or (self.depth - 2) % self.depth_increment:
            valid_depth = max(1, (self.depth - 2) // self.depth_increment) * self.depth_increment + 2
            raise ValueError(f"depth must be {self.depth_increment}n+2, such as {valid_depth}, not {self.depth}")
        return self

    @property
    def depth_increment(self) -> int:
        """The number of layers that one more unit in every stage adds."""
        return self.stages * (2 if self.block == "basic" else 3)


class ResNet(nn.Sequential):
    config_class = ResNetConfig

    def __init__(self, config: ResNetConfig, image_shape: Shape, class_count: int) -> None:
        super().__init__()
        channels = config.stem
        self.stem = _build_conv(image_shape[0], channels, 3)
        for stage_index in range(config.stages):
            width = 16 * 2**stage_index * config.width * (1 if config.block == "basic" else 4)
            units = [
                _ResidualUnit(config, width if unit_index else channels, width, stage_index, unit_index)
                for unit_index in range((config.depth - 2) // config.depth_increment)
            ]
            self.add_module(f"stage{stage_index + 1}", nn.Sequential(*units))
            channels = width
        self.bn = _build_batch_norm(config, channels)
        self.activation = _build_activation(config)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.head = nn.Linear(channels, class_count)


class _ResidualUnit(nn.Module):
    def __init__(
        self, config: ResNetConfig, in_channels: int, out_channels: int, stage_index: int, unit_index: int
    ) -> None:
        super().__init__()
        stride = 2 if stage_index and not unit_index else 1
        self.bn = _build_batch_norm(config, in_channels)
        self.activation = _build_activation(config)
        self.branch = _build_residual_branch(config, in_channels, out_channels, stride)
        needs_shortcut_layer = (
            in_channels != out_channels or stride > 1 or (config.shortcut == "project-each-stage" and not unit_index)
        )
        self.shortcut = (
            _build_shortcut(config, in_channels, out_channels, stride) if needs_shortcut_layer else nn.Identity()
        )
        self.is_shortcut_preactivated = stage_index == unit_index == 0 or (
            needs_shortcut_layer and config.shortcut != "pad"
        )

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activation(self.bn(features))
        return self.branch(activated).add_(self.shortcut(activated if self.is_shortcut_preactivated else features))


def _build_residual_branch(config: ResNetConfig, in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    if config.block == "basic":
        convolutions = [_build_conv(in_channels, out_channels, 3, stride), _build_conv(out_channels, out_channels, 3)]
    else:
        bottleneck_channels = out_channels // 4
        first_stride, second_stride = (stride, 1) if config.stride_on == "first" else (1, stride)
        convolutions = [
            _build_conv(in_channels, bottleneck_channels, 1, first_stride),
            _build_conv(bottleneck_channels, bottleneck_channels, 3, second_stride),
            _build_conv(bottleneck_channels, out_channels, 1),
        ]
    branch = nn.Sequential()
    for layer_number, convolution in enumerate(convolutions, 1):
        if layer_number > 1:
            branch.add_module(f"bn{layer_number}", _build_batch_norm(config, convolution.in_channels))
            branch.add_module(f"activation{layer_number}", _build_activation(config))
        if layer_number == len(convolutions) and config.dropout:
            branch.add_module("dropout", nn.Dropout(config.dropout))
        branch.add_module(f"conv{layer_number}", convolution)
    return branch


def _build_shortcut(config: ResNetConfig, in_channels: int, out_channels: int, stride: int) -> nn.Module:
    pool = nn.AvgPool2d(stride, ceil_mode=True) if stride > 1 else nn.Identity()
    if config.shortcut == "pad":
        return nn.Sequential(pool, _ChannelPadding(out_channels - in_channels))
    if config.shortcut == "pool-and-project":
        return nn.Sequential(pool, _build_conv(in_channels, out_channels, 1))
    return _build_conv(in_channels, out_channels, 1, stride)


class _ChannelPadding(nn.Module):
    def __init__(self, added_channels: int) -> None:
        super().__init__()
        self.padding = (0, 0, 0, 0, added_channels // 2, added_channels - added_channels // 2)

    def forward(self, features: Tensor) -> Tensor:
        return functional.pad(features, self.padding)


def _build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return convolution


def _build_batch_norm(config: ResNetConfig, channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, config.bn_eps, config.bn_momentum)


def _build_activation(config: ResNetConfig) -> nn.Module:
    return nn.LeakyReLU(config.leak, inplace=True) if config.leak else nn.ReLU(inplace=True)
