"""Winograd 3x3 convolution, which needs about a third of the multiplications (Lavin and Gray, arXiv 1509.09308)."""

from trainyard.runtime.winograd.convolution import WinogradMode, enable_winograd, has_wide_layers

__all__ = ["WinogradMode", "enable_winograd", "has_wide_layers"]
