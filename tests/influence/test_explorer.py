import pytest
import torch

from orderless import Explainer
from orderless.influence.explorer import CELLS, Explorer


@pytest.fixture
def explorer(make_net, train_set):
    explainer = Explainer.fit(make_net(), train_set, l2=1e-3, class_names=["<b>a", "$b$", "c"])
    return Explorer(explainer, [(torch.rand(3, 24, 48), 0), (torch.rand(3, 20, 20), 1), (None, 0)])


def test_a_click_explains_the_region_under_it(explorer):
    explorer.target.value, explorer.side.value = 0, 50
    explorer.cells[2 * CELLS + 9].click()
    e = explorer.explanation
    assert e.target == 0 and e.question.region == pytest.approx((32, -1, 44, 11))
    assert len(explorer.matches.children) == len(e.reasons)
    assert "The score for &lt;b&gt;a is" in explorer.status.value
    explorer.photo.value = 1
    assert (
        explorer.explanation.question.region is None and explorer.explanation.image.shape[1] == 20
    )


def test_an_error_is_shown(explorer):
    explorer.photo.value = 2
    assert "must be a float RGB tensor" in explorer.status.value and not explorer.matches.children


def test_the_rows_are_the_reasons_and_the_true_class_is_given(explorer):
    for explorer.target.value in range(3):
        for row, reason in zip(
            explorer.matches.children, explorer.explanation.reasons, strict=True
        ):
            assert row.value.count("<img") == 1 + len(reason.matches) > 1
            assert "<b>a" not in row.value
    right = explorer.explanation.prediction == 0
    assert ("That is right" if right else "The true class is &lt;b&gt;a") in explorer.status.value


def test_the_slider_works_before_any_click(explorer):
    explorer.side.value = 50
    x0, y0, x1, y1 = explorer.explanation.question.region
    assert (x1 - x0, y1 - y0) == pytest.approx((12, 12))
