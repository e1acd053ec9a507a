"""Networks for small images, to pass as `--model adapters_lib.classifier.networks:NAME`."""

from torch import Tensor, nn

from adapters_lib.runner import training


def build_small_cnn(class_count: int) -> nn.Module:
    return training.build_small_cnn(3, class_count, nn.SiLU)


def build_small_gray_cnn(class_count: int) -> nn.Module:
    return training.build_small_cnn(1, class_count, nn.SiLU)


def build_preact_resnet18(class_count: int) -> nn.Module:
    """He et al.'s (2016) pre-activation ResNet-18 for 32 x 32 images, with SiLU."""
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 3, padding=1, bias=False)]
    for in_channels, out_channels in (64, 64), (64, 128), (128, 256), (256, 512):
        layers += [
            _PreActBlock(in_channels, out_channels),
            _PreActBlock(out_channels, out_channels),
        ]
    pooling = nn.BatchNorm2d(512), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, *pooling, nn.Linear(512, class_count))


class _PreActBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.activation = nn.Sequential(nn.BatchNorm2d(in_channels), nn.SiLU())
        self.residual = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.SiLU(),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        )
        self.projection = (
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False) if stride > 1 else None
        )

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        return (self.projection(activated) if self.projection else x).add(self.residual(activated))
