import pytest
import torch
from torch import nn

from orderless import AlphaNet


@pytest.fixture
def make_net():
    def make(signed=False, classes=3, **options):
        layers = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.Tanh() if signed else nn.ReLU()
        net = AlphaNet(nn.Sequential(*layers), 8, classes, **options)
        net(torch.rand(8, 3, 16, 16))  # gives the batch norms statistics
        return net

    return make


@pytest.fixture
def train_set():
    """Images of different sizes, tinted by class."""
    tints = 0.3 * torch.eye(3)[:, :, None, None]
    return [(0.7 * torch.rand(3, 16 + k, 24) + tints[k % 3], k % 3) for k in range(12)]
