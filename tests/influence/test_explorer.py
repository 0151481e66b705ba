import pytest
import torch

from orderless import Explainer
from orderless.views.explorer import CELLS, Explorer


@pytest.fixture
def explorer(make_net, train_set):
    explainer = Explainer.fit(make_net(), train_set, l2=1e-3, class_names=["<b>a", "$b$", "c"])
    return Explorer(explainer, [(torch.rand(3, 24, 48), 0), (torch.rand(3, 20, 20), 1), (None, 0)])


def test_a_click_explains_the_region_under_it(explorer):
    explorer.target.value, explorer.side.value = 0, 50
    explorer.cells[2 * CELLS + 9].click()
    e = explorer.explanation
    assert e.target == 0 and e.region == pytest.approx((32, -1, 44, 11))
    assert len(explorer.matches.children) == len(e.matches) > 0
    caption = explorer.matches.children[0].children[1].value
    assert "&lt;b&gt;a" in caption and "&lt;b&gt;a" in explorer.status.value
    explorer.photo.value = 1
    assert explorer.explanation.region is None and explorer.explanation.image.shape[1] == 20


def test_an_error_is_shown(explorer):
    explorer.photo.value = 2
    assert "must be a float RGB tensor" in explorer.status.value and not explorer.matches.children
