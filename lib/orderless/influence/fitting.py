"""From a caller's model and training set to the fields of an explainer."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orderless import memory
from orderless.alpha import AlphaNet
from orderless.influence.classifier.wrapper import Classifier
from orderless.influence.copying import plain_copy
from orderless.influence.describing import describe_all
from orderless.influence.explanation import decided
from orderless.influence.model import regions_of
from orderless.influence.samples import class_names_of, normalize_of
from orderless.influence.solver.coordinates import working_bytes
from orderless.influence.solver.dual import count_classes, fit_dual
from orderless.influence.solver.imitate import imitate
from orderless.influence.training_set import Checked, fingerprint

NEARLY_NONE = 0.2  # of the training set right; two of twelve classes keep their place as text
Net = AlphaNet | Classifier


def explainable(own: nn.Module, train_set: Checked, layer: str | None) -> Net:
    """`own` is a plain copy."""
    if isinstance(own, AlphaNet):
        if layer is not None:
            raise ValueError("layer is for other models; an AlphaNet pools its backbone's map")
        return own
    like = next(own.parameters(), torch.zeros(()))
    return Classifier(own.requires_grad_(False), train_set[0][0].to(like), layer).eval()


def fitted_fields(
    model: nn.Module,
    data: Any,
    *,
    l2: float | None,
    class_names: Any,
    progress: bool,
    workers: int | None,
    refit: bool | None,
    normalize: Any,
    layer: str | None,
) -> dict[str, Any]:
    copied = plain_copy(model)
    is_alpha = isinstance(copied, AlphaNet)
    train_set = Checked(data, rgb=is_alpha and normalize is None)
    net = explainable(copied, train_set, layer)
    head, refit = net.classifier, is_alpha if refit is None else refit
    if refit and head.out_features == 1:
        raise ValueError("a single logit cannot be refitted: use two classes, or pass refit=False")
    names = class_names_of(class_names, data, max(2, head.out_features))
    _check_memory(head, len(train_set))
    some = train_set.some()
    count_classes(train_set.labels(some), len(names))
    colours = (
        None if train_set.rgb else normalize_of(normalize, data, [x for x, _ in some.values()])
    )

    trained = not isinstance(net, AlphaNet) or net.last_layer_is_trained()
    original, prints = _fold_shift(net), []
    regions_of(net, some[0][0])  # refuses wrong terms before the long pass
    descriptors = describe_all(
        lambda images: net.descriptors(images.to(head.weight)),
        train_set,
        device=head.weight.device,
        workers=workers,
        progress=progress and "Describing training images",
        seen=lambda _, sample: prints.append(fingerprint(*sample)),
    )
    if len(broken := (~descriptors.sum(1).isfinite()).nonzero()):
        raise ValueError(f"the net gives NaN or infinity for training image {int(broken[0])}")
    fingerprints = torch.stack(prints)
    labels = fingerprints[:, 0].long()
    count_classes(labels, len(names))

    if trained and (is_alpha or not refit):
        _warn_if_nearly_all_wrong(decided(F.linear(descriptors, *original)).cpu(), labels, names)

    if refit:
        dual = fit_dual(descriptors, labels, l2=l2, progress=progress)
        beta, (weight, bias) = dual.beta, (dual.weight, dual.bias)
    else:
        (beta, dual), (weight, bias) = (
            imitate(descriptors, labels, *original, l2, progress),
            original,
        )
    head.weight.copy_(weight.to(head.weight.dtype))
    head.bias.copy_(bias.to(head.bias.dtype))
    alike = head(descriptors).argmax(1) == F.linear(descriptors, *original).argmax(1)
    return {
        "net": net,
        "descriptors": descriptors,
        "beta": beta,
        "fingerprints": fingerprints,
        "original_weight": original[0],
        "original_bias": original[1],
        "class_names": names,
        "l2": dual.l2,
        "converged": dual.converged,
        "agreement": int(alike.sum()) / len(alike),
        "original_trained": trained,
        "refit_beta": None if refit else dual.beta,
        "normalize": colours,
    }


def _warn_if_nearly_all_wrong(decisions: Tensor, labels: Tensor, names: list[str]) -> None:
    wrong = decisions != labels
    if wrong.float().mean() < 1 - NEARLY_NONE:
        return
    label = int(labels[wrong].mode().values)
    decision = int(decisions[wrong & (labels == label)].mode().values)
    warnings.warn(
        f"the model gets {int(wrong.sum())} of its {len(labels)} training images wrong: those "
        f"labelled {names[label]!r} mostly go to {names[decision]!r}. Check that the classes are "
        "numbered as they were in training, that the images are prepared alike, and that the "
        "weights are loaded.",
        stacklevel=5,
    )


def _check_memory(head: nn.Linear, count: int) -> None:
    size, weight = head.in_features, head.weight
    descriptors = count * size * max(4, weight.itemsize)
    solver = working_bytes(count, size) + 8 * 4 * weight.numel()  # and float64 copies of W
    advice = "Build the net with a smaller dim, such as dim=8192, or fit on fewer images."
    what = f"Fitting {count:,} descriptors of {size:,} entries"
    memory.require(descriptors + solver, weight.device, what, advice)


def _fold_shift(net: Net) -> tuple[Tensor, Tensor]:
    """Make a batch-norm head a pure scaling, and return the last layer that decides as before."""
    weight, bias = net.classifier.weight.clone(), net.classifier.bias.clone()
    if isinstance(net, AlphaNet) and isinstance(net.norm, nn.BatchNorm1d):
        assert net.norm.running_mean is not None
        bias += weight @ net.norm(torch.zeros_like(weight[:1]))[0]
        net.norm.running_mean.zero_()
        net.norm.bias.zero_()
    return weight, bias


def head_of(net: Net) -> dict[str, Any]:
    """The settings that change a net's function without showing in its `state_dict`."""
    if isinstance(net, Classifier):
        return {"layer": net.layer}
    return {
        "scales": list(net.scales),
        "root_before_sketch": net.root_first,
        "eps": [getattr(part, "eps", None) for part in (net.pool, net.norm)],
    }
