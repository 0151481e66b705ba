"""A model on a device that has no float64, as Apple's MPS has none.

The device is simulated: its tensors say that they are on "meta", and hold real ones.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from orderless import Explainer
from orderless.influence import audit
from orderless.influence.solver import dual

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")
aten = torch.ops.aten
CROSSES = {aten._to_copy.default, aten.copy_.default, aten.index.Tensor, aten.index_put_.default}


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        assert held.dtype != torch.float64, "this device has no float64"
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="meta", **layout
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError  # `Simulated` comes first

    def tolist(self):
        return self.held.tolist()

    def __setitem__(self, index, value):  # torch would make a list a true meta tensor
        super().__setitem__(torch.tensor(index) if isinstance(index, list) else index, value)


class Simulated(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        remote = any(isinstance(each, Remote) for each in tensors)
        assert all(isinstance(each, Remote) for each in tensors if each.is_meta), "not simulated"
        mixed = remote and any(each.is_cpu and each.dim() for each in tensors)
        assert not mixed or func in CROSSES, f"{func} got tensors on two devices"
        if func is aten.index.Tensor and not isinstance(args[0], Remote):
            assert not remote, "indices must be on the CPU or with the tensor"
        if kwargs.get("device") is not None:
            remote, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        args_, kwargs = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
        result = func(*args_, **kwargs)
        if not remote:
            return result
        result = tree_map_only(torch.Tensor, Remote, result)
        if func is aten.squeeze_.dim:  # as in a vector times a matrix; the wrapper's shape follows
            return return_and_correct_aliasing(func, args, kwargs, result)
        return args[0] if func.__name__.split(".")[0].endswith("_") else result


def everything(net, train_set, path, **options):
    Explainer.fit(net, train_set, progress=False, workers=0, **options).save(path)
    explainer, image = Explainer.load(path, net, train_set, progress=False), train_set[1][0]
    e = explainer.explain(image, order="removal")
    mended = explainer.without(explainer.cues()[0])
    return [
        e.influence.tolist(),
        [e.rest, e.bias, e.reasons[0].matches[0].amount, e.matches[0].share],
        explainer.removal(image).tolist(),
        mended.explain(image).logits.tolist(),
        [each.margin for each in audit.wrong_labels(explainer, cutoff=0)],
    ]


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.slow
def test_it_explains_as_on_the_cpu(make_net, train_set, refit, tmp_path, monkeypatch):
    net = make_net().eval()
    nn.init.normal_(net.classifier.weight)
    expected = everything(net, train_set, tmp_path / "here", refit=refit)
    monkeypatch.setattr(dual, "WITHOUT_FLOAT64", {"meta"})
    with Simulated():
        found = everything(
            copy.deepcopy(net).to("meta"), train_set, tmp_path / "there", refit=refit
        )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
