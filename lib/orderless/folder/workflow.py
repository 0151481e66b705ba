"""From a folder of photos to a tested classifier, and what to act on."""

import copy
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Subset

from orderless.alpha import AlphaNet
from orderless.folder.findings import Findings, check_results, earlier_cues
from orderless.folder.reading import PhotoSet
from orderless.folder.survey import survey, unlabelled_files, unlabelled_photos
from orderless.influence import Cues, Explainer, describe_all, fit_dual
from orderless.influence.audit import copies_in, held_out_logits, listed, wrong_labels

BACKBONE = "convnext_tiny.fb_in22k"
ALPHAS = (1.0, 1.5, 2.0, 2.5, 3.0)
TRIAL_PHOTOS = 600  # about as many training photos choose α
MANY_PHOTOS = 2000  # beyond that they choose λ too, which would take most of the time
Folder = str | os.PathLike


def examine(
    folder: Folder,
    output: Folder,
    *,
    labels: Folder | None = None,
    unlabelled: Folder | None = None,
    ignore: Any = None,
    backbone: str = BACKBONE,
    size: int = 224,
    device: torch.device | str = "cpu",
    tune: Callable[[AlphaNet, PhotoSet], AlphaNet] | None = None,
    progress: bool = True,
) -> Findings:
    """Train and test a classifier, and audit its data. `Findings.save` writes the results.

    Args:
        labels: a CSV of file and class, and perhaps split, in place of subfolders.
        unlabelled: a folder of photos to label.
        ignore: numbers of cues from an earlier run on the same photos, to be blind to.
        tune: fine-tunes a net on the training photos.
    """
    numbers = _cue_numbers(ignore)
    place = Path(output).expanduser().resolve()
    table = None if labels is None else Path(labels).expanduser().resolve()
    check_results(place, backbone, table, labelling=unlabelled is not None)
    to_label = None if unlabelled is None else unlabelled_files(unlabelled, place, size)
    earlier = earlier_cues(place) if numbers else {}
    options: dict[str, Any] = {"dim": 8192, "learn": tune is not None}
    trial_net = AlphaNet.from_timm(backbone, 2, **options).eval().to(device)

    found = survey(folder, place, size, labels=labels, progress=progress)
    new_photos = None
    if to_label is not None:
        new_photos, unread = unlabelled_photos(*to_label, found.train, progress)
        found = found._replace(left_out=found.left_out | unread)

    copies = copies_in(found.train, found.test, progress=progress)
    train_groups, test_groups = copies.groups.split([len(found.train), len(found.test)])
    counted = test_groups == torch.arange(len(found.train), len(copies.groups))
    if not counted.any():
        raise ValueError("every test photo is a near-duplicate of a training photo; add others")

    distinct = _one_of_each(train_groups, found.train.labels)
    trial_labels, trials, l2s = _try_alphas(trial_net, found.train, distinct, progress)
    alpha = min(ALPHAS, key=lambda each: float(F.cross_entropy(trials[each], trial_labels)))
    net = AlphaNet(
        trial_net.backbone, trial_net.channels, len(found.train.class_names), alpha=alpha, **options
    )
    # Cross-validating among copies would reward learning them by heart.
    l2 = l2s[alpha] if len(found.train) > MANY_PHOTOS or not distinct.all() else None
    explainer = frozen = Explainer.fit(net.to(device), found.train, l2=l2, progress=progress)
    if tune is not None:
        explainer = Explainer.fit(
            tune(copy.deepcopy(frozen.net), found.train), found.train, progress=progress
        )
    cues = explainer.cues(progress=progress)
    if numbers:
        _check_cues(numbers, cues, earlier)
        explainer = explainer.without(*(cues[number] for number in numbers))

    test = explainer.describe(found.test, labelled=True)
    judge = explainer if tune is None else frozen
    # Fine-tuning learns wrong labels by heart, so the frozen backbone judges them.
    suspects = wrong_labels(judge, test if tune is None else found.test, cutoff=0)
    return Findings(
        output=place,
        survey=found,
        backbone=backbone,
        options=options,
        alpha=alpha,
        trials=trials,
        trial_labels=trial_labels,
        explainer=explainer,
        own_beta=judge.beta.cpu()[range(len(found.train)), found.train.labels],
        test=test,
        cues=cues,
        ignored=numbers,
        duplicates=listed(copies, len(found.train)),
        counted=counted,
        doubted=suspects,
        unlabelled=new_photos,
        labels=table,
    )


def _one_of_each(groups: Tensor, labels: Tensor) -> Tensor:
    """(N,): whether each photo is the first of its class among its copies."""
    firsts: dict[tuple[int, int], int] = {}
    for index, key in enumerate(zip(groups.tolist(), labels.tolist(), strict=True)):
        firsts.setdefault(key, index)
    return torch.isin(torch.arange(len(labels)), torch.tensor(list(firsts.values())))


def _try_alphas(
    net: AlphaNet, photos: PhotoSet, distinct: Tensor, progress: bool
) -> tuple[Tensor, dict[float, Tensor], dict[float, float]]:
    """Some `distinct` photos' labels, and at each α their cross-validated logits and λ."""
    classes = range(len(photos.class_names))
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))
    order = order[distinct[order]]
    each = max(3, TRIAL_PHOTOS // len(classes))
    some = torch.cat([order[photos.labels[order] == label][:each] for label in classes])

    def described(images: Tensor) -> Tensor:
        maps, pooled = net.features(images), []
        for alpha in ALPHAS:
            net.pool.alpha.fill_(alpha)
            pooled.append(net.describe(maps))
        return torch.stack(pooled, 1).cpu()

    device, labels = net.classifier.weight.device, photos.labels[some]
    z = describe_all(
        described,
        Subset(photos, some.tolist()),
        device=device,
        progress=progress and "Trying each α",
    )
    by_alpha = dict(zip(ALPHAS, z.transpose(0, 1).contiguous(), strict=True))
    l2s = {alpha: fit_dual(own, labels).l2 for alpha, own in by_alpha.items()}
    return labels, {a: held_out_logits(own, labels, l2s[a]) for a, own in by_alpha.items()}, l2s


def _cue_numbers(ignore: Any) -> list[int]:
    given = [] if ignore is None else ignore if isinstance(ignore, list | tuple) else [ignore]
    words = [word for each in given for word in re.split(r"[\s,;\[\]]+", str(each)) if word]
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"ignore={ignore!r} must be cue numbers from a report, such as 0 or 0,2")
    return sorted({*map(int, words)})


def _check_cues(numbers: list[int], cues: Cues, earlier: dict[int, str]) -> None:
    for number in numbers:
        if number >= len(cues):
            raise ValueError(
                f"ignore names cue {number}, but there are {len(cues)}, numbered from 0"
            )
        if (now := cues[number].examples[0].name) != earlier.get(number, now):
            raise ValueError(
                f"cue {number} was first seen in {earlier[number]} in the earlier report, but now "
                f"in {now}: the photos or settings have changed. Run without ignore first."
            )
