"""The two-layer convolutional baseline of the capsule network papers."""

from typing import Annotated

from pydantic import Field
from torch import nn

from trainyard.models.spec import Shape
from trainyard.schemas.settings.base import CommaSeparated, Fraction, PositiveInteger, Settings

Width = Annotated[PositiveInteger, Field(le=4096)]


class CnnConfig(Settings):
    widths: Annotated[tuple[Width, ...], CommaSeparated, Field(max_length=8)] = (32, 64)
    """Output channels of each 5x5 convolution. A 2x2 max pool follows each convolution."""
    hidden: Annotated[PositiveInteger, Field(le=65536)] = 1024
    """Number of units in the dense layer."""
    dropout: Annotated[Fraction, Field(lt=1)] = 0.5
    """Dropout probability before the last layer."""


class Cnn(nn.Sequential):
    config_class = CnnConfig

    def __init__(self, config: CnnConfig, image_shape: Shape, class_count: int) -> None:
        super().__init__()
        channels, height, width = image_shape
        for layer_number, out_channels in enumerate(config.widths, 1):
            self.add_module(f"conv{layer_number}", nn.Conv2d(channels, out_channels, 5, padding=2))
            self.add_module(f"pool{layer_number}", nn.MaxPool2d(2, ceil_mode=True))
            # ReLU commutes with max pooling, so it runs after the pooling, on a quarter as many elements.
            self.add_module(f"activation{layer_number}", nn.ReLU())
            channels = out_channels
            height = (height + 1) // 2
            width = (width + 1) // 2
        self.flatten = nn.Flatten()
        self.dense = nn.Linear(channels * height * width, config.hidden)
        self.activation = nn.ReLU(inplace=True)
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(config.hidden, class_count)
