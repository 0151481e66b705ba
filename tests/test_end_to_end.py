"""Every kind of pool trains, and the trained net is explained. `make gpu-check` runs this too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from orderless import (
    AlphaNet,
    Explainer,
    GlobalSortedPool,
    KthMaxPool2d,
    SortedPool2d,
    param_groups,
)

KINDS = {
    "k-th max": (lambda: KthMaxPool2d(3, 2, k=2), {"alpha": None}),
    "sorted": (lambda: SortedPool2d(16, 3, 2), {"alpha": None}),
    "global sorted": (lambda: nn.MaxPool2d(3, 2), {"pool": GlobalSortedPool(16)}),
    "full": (lambda: nn.MaxPool2d(3, 2), {}),
    "compact": (lambda: nn.MaxPool2d(3, 2), {"dim": 64}),
}


def marked(count):
    """Noise with a square whose colour is the class, and that square's centre."""
    images, labels = 0.5 * torch.rand(count, 3, 48, 48), torch.arange(count) % 3
    corners = torch.randint(4, 32, (count, 2))
    for image, label, (x, y) in zip(images, labels, corners, strict=True):
        image[:, y : y + 12, x : x + 12] = torch.eye(3)[label, :, None, None]
    return images, labels, corners + 6


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_its_reason_is_the_mark(kind, device):
    window, head = KINDS[kind]
    backbone = nn.Sequential(nn.Conv2d(3, 16, 2, 2), nn.BatchNorm2d(16), nn.ReLU(), window())
    net = AlphaNet(backbone, 16, 3, **copy.deepcopy(head)).to(device)
    groups = param_groups(net, lr=0.02, weight_decay=0)
    pooling = [p for group in groups[1:] for p in group["params"]]
    starts, optimiser = [p.detach().clone() for p in pooling], torch.optim.Adam(groups)
    images, labels, _ = marked(24)
    for _ in range(40):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(net(images.to(device)), labels.to(device))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    assert loss < 0.3
    assert len(pooling) == (kind != "k-th max") and not any(map(torch.equal, pooling, starts))

    explainer = Explainer.fit(net, [*zip(images, labels, strict=True)], l2=1e-3, progress=False)
    for image, label, centre in zip(*marked(3), strict=True):
        e = explainer.explain(image)
        middle = torch.tensor(e.reasons[0].box).view(2, 2).mean(0)
        assert e.prediction == label and (middle - centre).abs().max() <= 9  # a cell on its edge
