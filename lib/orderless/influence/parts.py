"""Add up the matches between two images part by part, without forming the pairs."""

from functools import cached_property

import torch
from torch import Tensor

from orderless.alpha.locations import full_precision
from orderless.influence.datasets.examples import checked_image
from orderless.influence.model import Model, regions_of


class Parts:
    """An image (3, H, W) as `net` describes it, divided by masks (P, H, W).

    A mask is boolean, or a weight from 0 to 1. Masks may overlap, be empty or leave gaps. A
    location belongs to a part as far as the mask covers its cell. `area` (P,) is each part's share
    of the locations, and `descriptor` what the last layer sees.
    """

    @torch.no_grad()
    def __init__(self, net: Model, image: Tensor, masks: Tensor) -> None:
        pixels = checked_image(image)
        _check_masks(masks, image)
        if net.training:
            raise ValueError("the net is in training mode; call its eval() first")
        means = getattr(getattr(net, "norm", None), "running_mean", None)
        if means is not None and means.any():
            raise ValueError(
                "a batch-norm head shifts the descriptor, which no part accounts for; "
                "pass explainer.net, in which the shift is part of the bias"
            )
        self._net = net
        self._regions = regions_of(net, pixels)
        self.descriptor = self._regions.descriptor
        self._weights = self._regions.cells.coverage(masks.cpu().double()).to(self.descriptor)
        self.area = self._weights.mean(1)

    @cached_property
    def _terms(self) -> Tensor:
        return self._regions.terms.sums(self._weights)


@torch.no_grad()
def part_matrix(test: Parts, train: Parts, *, exact: bool = True) -> Tensor:
    """(test parts, training parts): what each pair of parts adds to two images' likeness.

    If both sets of masks cover their image once, it sums to the descriptors' inner product; times a
    training image's β, that is its influence. `exact=False` gives the kernel of the paper's Eq. 5.

    >>> from orderless import AlphaNet
    >>> net = AlphaNet(torch.nn.Conv2d(3, 8, 4, stride=4), 8, num_classes=2).eval()
    >>> left = (torch.arange(32) < 10).expand(32, 32)
    >>> a, b = (Parts(net, torch.rand(3, 32, 32), torch.stack([left, ~left])) for _ in range(2))
    >>> torch.allclose(part_matrix(a, b).sum(), a.descriptor @ b.descriptor)
    True
    """
    if test._net is not train._net:
        raise ValueError("the two images were described by different nets")
    with full_precision(test.descriptor.device):
        if exact:
            return (test._terms.cpu().double() @ train._terms.cpu().double().T).to(test.descriptor)
        kernel = test._regions.terms.raw_kernel(train._regions.terms)
        return test._weights @ kernel @ train._weights.T


def _check_masks(masks: Tensor, image: Tensor) -> None:
    wanted = f"the masks of this image must be a tensor (parts, {image.shape[1]}, {image.shape[2]})"
    if not isinstance(masks, Tensor):
        raise ValueError(f"{wanted}, not a {type(masks).__name__}; torch.stack makes one")
    if masks.shape[1:] != image.shape[1:] or not len(masks):
        raise ValueError(f"{wanted}, not {tuple(masks.shape)}")
    if masks.dtype != torch.bool and not ((masks >= 0) & (masks <= 1)).all():
        raise ValueError(
            "masks must be boolean or lie in [0, 1]: divide 8-bit masks by 255, and give each "
            "number of a label map a mask of its own"
        )
