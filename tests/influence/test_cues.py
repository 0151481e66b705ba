import pytest
import torch
from torch import nn
from torch.testing import assert_close

from orderless import AlphaNet, Explainer

MARK = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(1)).round()


def photos(count, marked):
    """Noisy, and faintly tinted by class. The classes in `marked` carry a mark at some cell."""
    data = []
    for k in range(count):
        image = 0.3 + 0.4 * torch.rand(3, 32, 32)
        image[k % 3] += 0.04
        if k % 3 in marked:
            image[:, 8 * (k % 4) :, 8:][:, :8, :8] = MARK
        data.append((image, k % 3))
    return data


def build(kind):
    body = nn.Sequential(nn.Conv2d(3, 48, 8, stride=8), nn.ReLU())
    if kind == "own":
        return nn.Sequential(body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 3))
    return AlphaNet(
        body, 48, 3, **{"mean": {"alpha": None}, "full": {}, "compact": {"dim": 256}}[kind]
    )


KINDS = ["mean", "full", "compact", "own"]


def fitted(kind, data):
    return Explainer.fit(
        build(kind), data, refit=True, class_names=["$a", "b", "c"], progress=False
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_mark_is_the_first_cue_and_can_be_taken_away(kind):
    explainer = fitted(kind, photos(90, marked={0}))
    cue = (cues := explainer.cues())[0]
    assert (cue.label, cue.coverage) == (0, 1) and 0 < cue.share <= 1
    for each in cue.examples:
        x0, y0, x1, y1 = each.train_box
        assert x0 <= 12 <= x1 and y0 <= 8 * (each.index % 4) + 4 <= y1
    assert repr(cues).startswith("0. $a: ") and cues._repr_png_().startswith(b"\x89PNG")

    fooling = [pair for pair in photos(60, marked={1, 2}) if pair[1]]
    before = explainer.predict(fooling)
    after = explainer.without(cue).predict(fooling)
    assert (after == 0).sum() < (before == 0).sum() / 2 and (before == 0).sum() > 5
    assert explainer.predict(fooling).equal(before)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mended_explainer_adds_up_saves_and_mends_again(kind, tmp_path):
    data, image = photos(18, marked={0}), torch.rand(3, 32, 40)
    once = (explainer := fitted(kind, data)).without(explainer.cues()[0])
    twice = once.without(*once.cues()[:2])
    e = twice.explain(image)
    tolerance = 1e-3 * float(e.influence.abs().sum())
    assert sum(r.amount for r in e.reasons) + e.rest + e.bias == pytest.approx(
        e.score, abs=tolerance
    )
    sums = torch.stack([twice.gamma(image, k).sum() for k in range(18)])
    assert_close(sums, e.influence, rtol=0, atol=tolerance)
    twice.save(tmp_path / "mended.safetensors")
    loaded = Explainer.load(tmp_path / "mended.safetensors", build(kind), data)
    assert repr(loaded.explain(image)) == repr(e)


def test_only_its_own_cues_are_taken():
    explainer, other = fitted("mean", photos(18, {0})), fitted("mean", photos(19, {1})[1:])
    with pytest.raises(ValueError, match="another training set"):
        explainer.without(other.cues()[0])
    with pytest.raises(ValueError, match=r"without\(cues\[0\]"):
        explainer.without(0)
