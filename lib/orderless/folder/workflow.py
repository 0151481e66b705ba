"""From a folder of photos to a tested classifier, and what to act on."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Subset

from orderless.alpha import AlphaNet
from orderless.explainer import Explainer
from orderless.explanation import Cues
from orderless.folder.findings import Findings, check_results, earlier_cues
from orderless.folder.reading import PhotoSet
from orderless.folder.survey import survey, unlabelled_files, unlabelled_photos
from orderless.folder.tuning import fine_tuned
from orderless.influence import describe_all, fit_dual
from orderless.influence.audit import copies_in, held_out_logits, listed, wrong_labels

BACKBONE = "convnext_tiny.fb_in22k"
ALPHAS = (1.0, 1.5, 2.0, 2.5, 3.0)
TRIAL_PHOTOS = 600  # about as many training photos choose α
MANY_PHOTOS = 2000  # beyond that they choose λ too, which would take most of the time
Folder = str | os.PathLike


class Trials(NamedTuple):
    """How each α does on some of the training photos."""

    labels: Tensor  # (photos,)
    logits: dict[float, Tensor]  # (photos, classes) at each α, cross-validated
    l2s: dict[float, float]  # the λ chosen at each α

    def loss(self, alpha: float) -> float:
        return F.cross_entropy(self.logits[alpha], self.labels).item()


def examine(
    folder: Folder,
    output: Folder,
    *,
    labels: Folder | None = None,
    unlabelled: Folder | None = None,
    ignore: Any = None,
    backbone: str = BACKBONE,
    size: int = 224,
    epochs: int = 0,
    device: torch.device | str = "cpu",
    progress: bool = True,
) -> Findings:
    """Train and test a classifier, and audit its data. `Findings.save` writes the results.

    Args:
        labels: a CSV of file and class, and perhaps split, in place of subfolders.
        unlabelled: a folder of photos to label.
        ignore: numbers of cues from an earlier run on the same photos, to remove from the model.
        epochs: of fine-tuning the whole network, on mirrored crops. 0 leaves the backbone frozen.
    """
    # What can fail at once comes before the photos are read.
    if type(epochs) is not int or epochs < 0:
        raise ValueError(f"epochs={epochs!r} must be a whole number, or 0 for no fine-tuning")
    ignored = _cue_numbers(ignore)
    place = Path(output).expanduser().resolve()
    table = None if labels is None else Path(labels).expanduser().resolve()
    check_results(place, backbone, table, labelling=unlabelled is not None)
    to_label = None if unlabelled is None else unlabelled_files(unlabelled, place, size)
    first_seen = earlier_cues(place) if ignored else {}
    options: dict[str, Any] = {"dim": 8192, "learn": epochs > 0}
    trial_net = AlphaNet.from_timm(backbone, 2, **options).eval().to(device)

    found = survey(folder, place, size, labels=labels, progress=progress)
    train = found.train
    new_photos = None
    if to_label is not None:
        new_photos, unread = unlabelled_photos(*to_label, train, progress)
        found = found._replace(left_out=found.left_out | unread)

    copies = copies_in(train, found.test, progress=progress)
    train_groups, test_groups = copies.groups.split([len(train), len(found.test)])
    counted = test_groups == torch.arange(len(train), len(copies.groups))
    if not counted.any():
        raise ValueError("every test photo is a near-duplicate of a training photo; add others")

    distinct = _one_of_each(train_groups, train.labels)
    trials = _try_alphas(trial_net, train, distinct, progress)
    alpha = min(ALPHAS, key=trials.loss)
    # Cross-validating among copies would reward learning them by heart.
    fixed_l2 = None if distinct.all() else trials.l2s[alpha]
    l2 = trials.l2s[alpha] if len(train) > MANY_PHOTOS else fixed_l2
    classes = len(train.class_names)
    net = AlphaNet(trial_net.backbone, trial_net.channels, classes, alpha=alpha, **options)
    frozen = Explainer.fit(net.to(device), train, l2=l2, progress=progress)
    explainer = frozen
    if epochs:
        assert isinstance(frozen.net, AlphaNet)
        tuned_net = fine_tuned(frozen.net, train, epochs, progress)
        explainer = Explainer.fit(tuned_net, train, l2=fixed_l2, progress=progress)

    cues = explainer.cues(progress=progress)
    if ignored:
        _check_cues(ignored, cues, first_seen)
        explainer = explainer.without(*(cues[number] for number in ignored))

    test = explainer.describe(found.test, labelled=True)
    if epochs:  # fine-tuning learns wrong labels by heart, so the frozen backbone judges them
        judge = frozen
        doubted = wrong_labels(judge, found.test, cutoff=0, groups=train_groups)
    else:
        judge = explainer
        doubted = wrong_labels(judge, test, cutoff=0, groups=train_groups)
    return Findings(
        output=place,
        survey=found,
        backbone=backbone,
        options=options,
        alpha=alpha,
        trials=trials.logits,
        trial_labels=trials.labels,
        explainer=explainer,
        own_beta=judge.beta.cpu()[range(len(train)), train.labels],
        test=test,
        cues=cues,
        ignored=ignored,
        duplicates=listed(copies, len(train)),
        counted=counted,
        doubted=doubted,
        unlabelled=new_photos,
        labels=table,
    )


def _one_of_each(groups: Tensor, labels: Tensor) -> Tensor:
    """(N,): whether each photo is the first of its class among its copies."""
    firsts: dict[tuple[int, int], int] = {}
    for index, key in enumerate(zip(groups.tolist(), labels.tolist(), strict=True)):
        firsts.setdefault(key, index)
    return torch.isin(torch.arange(len(labels)), torch.tensor(list(firsts.values())))


def _try_alphas(net: AlphaNet, photos: PhotoSet, distinct: Tensor, progress: bool) -> Trials:
    """How each α does on a sample of the `distinct` photos, from one pass through the backbone."""

    def at_each_alpha(images: Tensor) -> Tensor:
        maps = net.features(images)
        descriptors = []
        for alpha in ALPHAS:
            net.pool.alpha.fill_(alpha)
            descriptors.append(net.describe(maps))
        return torch.stack(descriptors, 1).cpu()  # (image, α, size)

    sample = _trial_sample(photos, distinct)
    described = describe_all(
        at_each_alpha,
        Subset(photos, sample.tolist()),
        device=net.classifier.weight.device,
        progress=progress and "Trying each α",
    )
    labels = photos.labels[sample]
    logits = {}
    l2s = {}
    for column, alpha in enumerate(ALPHAS):
        descriptors = described[:, column].contiguous()
        l2s[alpha] = fit_dual(descriptors, labels).l2
        logits[alpha] = held_out_logits(descriptors, labels, l2s[alpha])
    return Trials(labels, logits, l2s)


def _trial_sample(photos: PhotoSet, distinct: Tensor) -> Tensor:
    """The indices of about `TRIAL_PHOTOS` distinct photos, as many of each class as of another."""
    classes = len(photos.class_names)
    per_class = max(3, TRIAL_PHOTOS // classes)
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))
    order = order[distinct[order]]
    labels = photos.labels[order]
    return torch.cat([order[labels == label][:per_class] for label in range(classes)])


def _cue_numbers(ignore: Any) -> list[int]:
    """The sorted numbers in `ignore`, which may be one, a list, or a text such as "0,2"."""
    if ignore is None:
        return []
    items = ignore if isinstance(ignore, list | tuple) else [ignore]
    words = re.findall(r"[^\s,;\[\]]+", " ".join(map(str, items)))
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"ignore={ignore!r} must be cue numbers from a report, such as 0 or 0,2")
    return sorted({int(word) for word in words})


def _check_cues(numbers: list[int], cues: Cues, earlier: dict[int, str]) -> None:
    """Refuse a number that names no cue, or another cue than in the earlier report."""
    for number in numbers:
        if number >= len(cues):
            raise ValueError(
                f"ignore names cue {number}, but there are {len(cues)}, numbered from 0"
            )
        now = cues[number].examples[0].name
        if number in earlier and earlier[number] != now:
            raise ValueError(
                f"cue {number} was first seen in {earlier[number]} in the earlier report, but now "
                f"in {now}: the photos or settings have changed. Run without ignore first."
            )
