import pytest
import torch
from torch.testing import assert_close

from orderless.products import LARGE, product

SIDE = round(LARGE ** (1 / 3)) + 1
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("stack", [(), (0,), (1,), (3,)])
@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_large_product_has_float32_precision_in_any_layout(stack, left, right, device):
    a = torch.randn(*stack, SIDE, SIDE + 3, device=device)
    b = torch.randn(*stack, SIDE + 3, SIDE + 5, device=device)
    found = product(LAYOUTS[left](a), LAYOUTS[right](b))
    assert_close(found, (a.double() @ b.double()).float(), rtol=0, atol=2e-4)
