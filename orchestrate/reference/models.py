"""The models of conf/model. `shape` is an image's channels, height and width."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import nn


def mlp(shape: Sequence[int], classes: int, hidden: Sequence[int], dropout: float = 0.0) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    widths = [math.prod(shape), *hidden]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def cnn(shape: Sequence[int], classes: int, channels: Sequence[int], hidden: int, dropout: float = 0.0) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([shape[0], *channels]):
        layers += [_convolution(inputs, outputs), nn.MaxPool2d(2), nn.ReLU()]
    features = (channels[-1], *(side >> len(channels) for side in shape[1:]))
    return nn.Sequential(*layers, nn.Dropout(dropout), mlp(features, classes, [hidden], dropout))


def resnet(shape: Sequence[int], classes: int, channels: Sequence[int]) -> nn.Module:
    blocks = [_Residual(*pair) for pair in itertools.pairwise([channels[0], *channels])]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], classes)]
    return nn.Sequential(_convolution(shape[0], channels[0]), nn.ReLU(), *blocks, *head)


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    """A residual block, which halves the image where it adds channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(_convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs))
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))
