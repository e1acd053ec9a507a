"""A small network to train from scratch, for images of any size."""

from torch import nn


def build_small_cnn(
    channels: int, class_count: int, activation: type[nn.Module] = nn.ReLU
) -> nn.Module:
    return nn.Sequential(
        build_conv_block(channels, 16, 1, activation),
        build_conv_block(16, 32, 2, activation),
        build_conv_block(32, 64, 2, activation),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(64 * 16, 128),
        activation(),
        nn.Linear(128, class_count),
    )


def build_conv_block(
    in_channels: int, out_channels: int, stride: int = 1, activation: type[nn.Module] = nn.ReLU
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        activation(),
    )
