"""The classifiers that people already have."""

import copy
from collections import OrderedDict

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from orderless import AlphaNet, Explainer


def photos(count=9, size=(64, 64), classes=3, channels=3):
    tints = torch.eye(3)[:, :channels, None, None]
    return [
        (torch.randn(channels, *size) / 3 + tints[k % classes], k % classes) for k in range(count)
    ]


def fit(model, data, **options):
    return Explainer.fit(model, data, **{"progress": False, "normalize": (0.5, 0.25)} | options)


def shaken(model):
    """Zeros and ones at the start would hide a wrong shift or scale."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (1 if parameter.dim() < 2 else 0.2)
    return model


def check(explainer, model, image, tolerance=1e-4):
    e = explainer.explain(image)
    with torch.no_grad():
        logits = model.eval()(image[None].to(next(model.parameters()))).flatten()
    scale = tolerance * max(float(logits.abs().max()), float(e.evidence.abs().sum()))
    assert_close(e.logits, logits.to(e.logits), rtol=0, atol=scale)
    assert sum(r.amount for r in e.reasons) + e.rest + e.bias == pytest.approx(e.score, abs=scale)
    loose = scale + 1e-5 * float(e.influence.abs().sum())
    for parts in (e.influence, e.specific):
        assert float(parts.sum()) + e.leftover + e.bias == pytest.approx(e.score, abs=loose)
    return e


def vision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=3, **options)


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=3, **options)


MEANS = {
    **{name: vision(name) for name in ("resnet18", "efficientnet_b0", "regnet_y_400mf")},
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 2, 2, 2), 16, num_classes=3),
    **{name: vision(name) for name in ("convnext_tiny", "swin_t")},
    **{
        f"timm {name}": from_timm(name)
        for name in ("resnet10t", "tf_efficientnet_b0", "regnetx_002")
    },
    **{f"timm {name}": from_timm(name) for name in ("densenet121", "convnext_atto", "dpn68")},
    "timm swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, depths=(1, 1, 1, 1)),
}
SMALL = {"img_size": 56, "depth": 2, "embed_dim": 48, "num_heads": 3}
TOKENS = {
    "torchvision": lambda: torchvision.models.VisionTransformer(
        56, 14, 2, 3, 48, 64, num_classes=3
    ),
    "timm": from_timm("vit_tiny_patch16_224", patch_size=14, **SMALL),
    "dinov2": from_timm("vit_small_patch14_dinov2", **SMALL),
    "registers": from_timm("vit_small_patch14_reg4_dinov2", **SMALL),
}


@pytest.mark.parametrize("family", MEANS)
@pytest.mark.slow
def test_a_mean_head_needs_no_configuration(family):
    model = shaken(MEANS[family]())
    e = check(fit(model, photos()), model, photos(1)[0][0])
    assert e.cells.grids == [(2, 2)] and e.unlocated == 0


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", TOKENS)
def test_a_class_token_says_what_has_no_location(family, fused):
    model = shaken(TOKENS[family]())
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused
    e = check(fit(model, photos(size=(56, 56))), model, torch.randn(3, 56, 56))
    assert e.cells.boxes[5].tolist() == [14, 14, 28, 28]
    assert e.unlocated != 0 and e.evidence.std() > 0 and "a part in no region" in repr(e)


def test_a_patchs_evidence_is_its_own():
    """With one block, no MLP and even attention, a patch's term is linear in its own token."""
    model = timm.create_model(
        "vit_tiny_patch16_224", num_classes=3, patch_size=14, **SMALL | {"depth": 1}
    )
    model.blocks[0].attn.qkv.weight.data[:96], model.pos_embed.data[:] = 0, 0
    image = torch.zeros(3, 56, 56)
    image[:, 14:28, 42:] = 2
    evidence = fit(model, photos(size=(56, 56))).explain(image).evidence
    assert ((evidence - evidence.median()).abs() > 1e-6).nonzero().tolist() == [[7]]


class Own(nn.Module):
    def __init__(
        self, pool=lambda x: x.mean((2, 3)), width=8, outputs=3, after=lambda x: x, channels=3
    ):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, 8, 3, 4, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.pool, self.last, self.after = pool, nn.Linear(width, outputs), after

    def forward(self, x):
        return self.after(self.last(self.pool(self.body(x))))


def normed(*norms):
    return Own(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *norms))


HEADS = {
    "flattened": lambda: Own(lambda x: x.flatten(2).mean(-1)),
    "side by side": lambda: Own(lambda x: x.mean(3).mean(2)),
    "batch norm": lambda: normed(nn.BatchNorm1d(8), nn.Dropout()),
    "norms": lambda: normed(nn.BatchNorm1d(8), nn.GroupNorm(2, 8), nn.Linear(8, 8), nn.RMSNorm(8)),
    "cosine": lambda: Own(lambda x: 10 * F.normalize(x.mean((2, 3)))),
    "conv, then mean": lambda: nn.Sequential(
        Own().body, nn.Conv2d(8, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_heads_that_people_write(head, device):
    model = shaken(HEADS[head]()).to(device)
    model(torch.randn(4, 3, 16, 16, device=device))  # gives the batch norms statistics
    e = check(fit(model, photos(size=(16, 20))), model, torch.randn(3, 22, 30))
    assert e.cells.grids == [(6, 8)] and e.cells.boxes[9].tolist() == [2.5, 2.5, 6.5, 6.5]


def pruned(model):
    prune.l1_unstructured(model.body[0], "weight", 0.5)
    prune.l1_unstructured(model.last, "weight", 0.3)
    return model


def hooked(model):
    model.seen = OrderedDict()
    model.body.register_forward_hook(lambda _, __, output: model.seen.update(map=output))
    model(torch.randn(2, 3, 8, 8))
    return model


def compiled_inside(model):
    model.body = torch.compile(model.body, backend="eager")
    model.forward = torch.compile(model.forward, backend="eager")
    return model


STATES = {
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "compiled inside": compiled_inside,
    "parallel": nn.DataParallel,
    "half": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "pruned": pruned,
    "hooked": hooked,
}


@pytest.mark.parametrize("state", STATES)
def test_as_it_is_held_and_from_one_state_to_another(state, tmp_path):
    model, data, image = STATES[state](Own()), photos(), torch.randn(3, 16, 16)
    next(model.parameters()).grad = torch.ones_like(next(model.parameters()))

    def everything():
        hooks = [
            (m.training, [*m._forward_hooks], [*m._forward_pre_hooks]) for m in model.modules()
        ]
        return hooks, [(p.requires_grad, p.grad is None) for p in model.parameters()]

    facts, weights = everything(), copy.deepcopy(model.state_dict())
    explainer = fit(model, data)
    repr(explainer.explain(image))
    assert everything() == facts
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    e = check(explainer, model, image, 2e-2 if state in ("half", "bfloat16") else 1e-4)

    explainer.save(path := tmp_path / "saved.safetensors")
    plain = Explainer.load(path, Own(), data)
    plain.save(path)
    for loaded in (plain, Explainer.load(path, STATES[state](Own()), data)):
        assert repr(loaded.explain(image)) == repr(e) and repr(loaded) == repr(explainer)
        assert_close(loaded.removal(image), explainer.removal(image))
        assert_close(loaded.explain(image).image, 0.25 * image + 0.5)


def test_a_hook_that_changes_the_result_counts():
    model = Own()
    model.body.register_forward_hook(lambda _, __, output: output.square())
    check(fit(model, photos()), model, torch.randn(3, 16, 16))


def trained(model, data):
    images, labels = torch.stack([x for x, _ in data]), torch.tensor([y for _, y in data])
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimiser.zero_grad()
        logits = model(images)
        F.cross_entropy(
            F.pad(logits[:, None], (1, 0)) if logits.dim() == 1 else logits, labels
        ).backward()
        optimiser.step()
    return model


def test_the_training_images_account_for_the_logits():
    data, unseen = photos(60, (8, 8)), photos(30, (8, 8))
    explainer = fit(trained(Own(), data), data)
    each = [explainer.explain(x, target=0) for x, _ in unseen]
    scores, left = (torch.tensor([getattr(e, key) for e in each]) for key in ("score", "leftover"))
    assert 0 < left.square().mean() < 0.02 * scores.var()
    assert "a part that none of them accounts for" in repr(each[0])
    assert explainer.predict(unseen).tolist() == [y for _, y in unseen]
    assert explainer.predict(torch.stack([x for x, _ in unseen])).tolist() == [y for _, y in unseen]


def test_a_single_logit_has_two_classes():
    data = photos(20, (8, 8), classes=2)
    model = trained(Own(outputs=1, after=lambda x: x[:, 0]), data)
    explainer = fit(
        model, [(x, torch.tensor([float(y)])) for x, y in data], class_names=["no", "yes"]
    )
    assert explainer.predict(data).tolist() == [0, 1] * 10
    for image, label in data[:2]:
        e = check(explainer, model, image)
        assert e.target == label and e.score > 0 and e.probability > 0.5
        assert {match.label for match in e.reasons[0].matches} == {label}
        assert explainer.explain(image, target=1 - label).score == -e.score
        assert explainer.removal(image).argmax() % 2 == label
    with pytest.raises(ValueError, match="use two classes, or pass refit=False"):
        fit(model, data, refit=True)


def test_a_greyscale_model_is_drawn():
    model = Own(channels=1)
    e = check(fit(model, photos(channels=1)), model, torch.randn(1, 16, 16))
    assert e._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("head", [{}, {"dim": 19, "norm": "batch"}], ids=str)
def test_an_alphanet_can_keep_its_last_layer(make_net, train_set, head):
    net = make_net(**head)
    explainer = Explainer.fit(nn.DataParallel(net), train_set, refit=False)
    assert isinstance(explainer.net, AlphaNet)
    check(explainer, net, torch.rand(3, 20, 20))
