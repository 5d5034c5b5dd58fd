"""The CIFAR ResNets of He et al. (2016), with parameter-free shortcuts."""

from torch import Tensor, nn
from torch.nn.functional import pad, relu


class ResNet(nn.Module):
    """6 × blocks + 2 layers deep."""

    def __init__(self, blocks: int, classes: int, channels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(channels, 16), nn.BatchNorm2d(16), nn.ReLU())
        widths = [16] * blocks + [32] * blocks + [64] * blocks
        self.blocks = nn.Sequential(*map(_Block, [16, *widths], widths))
        self.head = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, stride=2 if self.added else 1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            _convolution(outputs, outputs),
            nn.BatchNorm2d(outputs),
        )

    def forward(self, maps: Tensor) -> Tensor:
        shortcut = pad(maps[..., ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else maps
        return relu(self.branch(maps).add_(shortcut), inplace=True)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
