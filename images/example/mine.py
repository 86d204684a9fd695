"""An example of a custom network, which recipe.yaml selects as `mine:build_network`."""

from torch import nn


def build_network(num_classes: int, width: int = 32) -> nn.Module:
    """Build a small CNN. trainyard passes `num_classes` and prepends input normalization; the recipe sets `width`."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(3, width), (width, 2 * width), (2 * width, 4 * width)]:
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, num_classes))
