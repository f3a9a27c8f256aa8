"""ResNet-18 (He, Zhang, Ren and Sun, 2016), in its usual form for images of 32 x 32."""

from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3)
        )
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.relu(self.path(x) + self.shortcut(x))


class _AsCifar(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.pad(images, (2, 2, 2, 2)).expand(-1, 3, -1, -1)


def resnet18() -> nn.Module:
    """Build ResNet-18. It pads Fashion-MNIST to CIFAR-10's shape, so that the work is the same."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        _AsCifar(),
        _convolution(3, 64, 3),
        nn.ReLU(),
        *map(_Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 10),
    )
