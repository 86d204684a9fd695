"""A multilayer perceptron on the raw pixels."""

import itertools
import math
from typing import Annotated

from pydantic import Field
from torch import nn

from trainyard.models.spec import Shape
from trainyard.schemas.settings.base import CommaSeparated, PositiveInteger, Settings

Width = Annotated[PositiveInteger, Field(le=65536)]


class MlpConfig(Settings):
    hidden: Annotated[tuple[Width, ...], CommaSeparated, Field(max_length=16)] = (100,)
    """Width of each hidden layer. An empty list gives logistic regression."""


class Mlp(nn.Sequential):
    config_class = MlpConfig

    def __init__(self, config: MlpConfig, image_shape: Shape, class_count: int) -> None:
        super().__init__()
        widths = [math.prod(image_shape), *config.hidden]
        self.flatten = nn.Flatten()
        for layer_number, (in_features, out_features) in enumerate(itertools.pairwise(widths), 1):
            self.add_module(f"dense{layer_number}", nn.Linear(in_features, out_features))
            self.add_module(f"activation{layer_number}", nn.ReLU(inplace=True))
        self.head = nn.Linear(widths[-1], class_count)
