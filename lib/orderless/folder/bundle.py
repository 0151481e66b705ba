"""An explainer with all that it needs to be rebuilt, in one folder. See docs/formats.md."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from orderless.alpha import AlphaNet
from orderless.atomic import replacing
from orderless.folder.reading import PhotoSet
from orderless.folder.survey import COPIES
from orderless.influence import Explainer
from orderless.influence.fitting import head_of
from orderless.influence.mending import unblinded

FORMAT, VERSION, INDEX = "orderless.folder", 1, "model.json"
ELSEWHERE, ARCHITECTURE = ("hf-hub:", "hf_hub:", "local-dir:"), "backbone"
FIELDS = {"explainer", "backbone", "options", "size", "class_names", "photos"}


def save(explainer: Explainer, output: str | os.PathLike, backbone: str, **options: Any) -> None:
    """For an explainer of a `PhotoSet`, and of `AlphaNet.from_timm(backbone, …, **options)`."""
    with saving(explainer, Path(output).expanduser(), backbone, options) as switch:
        switch()


@contextmanager
def saving(
    explainer: Explainer, folder: Path, backbone: str, options: dict[str, Any]
) -> Iterator[Callable[[], Any]]:
    """Write everything beside any earlier model. The function then switches to it in one step."""
    photos = explainer.train_set
    if not isinstance(photos, PhotoSet):
        raise TypeError("this saves explainers of a survey's photos; for others use explainer.save")
    _check_rebuilds(explainer, backbone, options)
    for copy in photos.copies:
        if not (own := folder / COPIES / copy.name).exists():
            with replacing(own) as partial:
                shutil.copyfile(copy, partial)
    # The index names the weights and is replaced last, so a killed save leaves the old model whole.
    weights = f"explainer-{uuid.uuid4().hex[:8]}.safetensors"
    rows = zip(photos.copies, photos.names, photos.labels.tolist(), strict=True)
    index = {
        "format": FORMAT,
        "version": VERSION,
        "explainer": weights,
        "backbone": backbone,
        "options": options,
        "size": photos.size,
        "class_names": photos.class_names,
        "photos": [{"copy": c.name, "name": name, "label": label} for c, name, label in rows],
    }
    text = json.dumps(index, ensure_ascii=False, indent=1)
    earlier = _index(folder)["explainer"] if (folder / INDEX).exists() else None
    if backbone.startswith(ELSEWHERE):  # its name alone would need the network, or that folder
        with replacing(folder / ARCHITECTURE / "config.json") as partial:
            shutil.copyfile(_configuration(backbone), partial)
    with replacing(folder / weights, like=folder / Path(earlier or weights).name) as partial:
        explainer.save(partial)
    with replacing(pending := folder / f".{INDEX}.next", like=folder / INDEX) as partial:
        partial.write_text(text, "utf-8")
    yield lambda: pending.replace(folder / INDEX)
    for path in set(folder.glob(f"explainer-{'[0-9a-f]' * 8}.safetensors")) - {folder / weights}:
        path.unlink()


def _check_rebuilds(explainer: Explainer, backbone: str, options: dict[str, Any]) -> None:
    def outline(net: Any) -> Any:
        sketch = getattr(getattr(net, "pool", None), "dim", None)
        return head_of(net), sketch, {key: each.shape for key, each in net.state_dict().items()}

    with torch.random.fork_rng(devices=[]):
        given = options | {"pretrained": False}
        rebuilt = AlphaNet.from_timm(backbone, len(explainer.class_names), **given)
    if outline(rebuilt) != outline(unblinded(explainer.net)):
        raise ValueError(
            f"{backbone!r} with the options {options} is not this explainer's net, so it could not "
            "be loaded. Nothing was written. Pass every option that from_timm was given."
        )


def _configuration(backbone: str) -> str | Path:
    from huggingface_hub import hf_hub_download

    kind, _, place = backbone.partition(":")
    if kind == "local-dir":
        return Path(place, "config.json")
    repository, _, revision = place.partition("@")
    return hf_hub_download(repository, "config.json", revision=revision or None)


def load(
    output: str | os.PathLike, device: torch.device | str = "cpu", *, progress: bool = True
) -> Explainer:
    """Its `net` is the model. This needs neither the original photos nor any download."""
    folder = Path(output).expanduser().resolve()
    index = _index(folder)
    copies, names, labels = ([row[k] for row in index["photos"]] for k in ("copy", "name", "label"))
    paths, classes = [folder / COPIES / name for name in copies], index["class_names"]
    if missing := [path for path in paths if not path.is_file()]:
        raise FileNotFoundError(f"{missing[0]} is missing; keep {COPIES} beside {INDEX}")
    kept = index["backbone"].startswith(ELSEWHERE) and (folder / ARCHITECTURE).is_dir()
    backbone = f"local-dir:{folder / ARCHITECTURE}" if kept else index["backbone"]
    net = AlphaNet.from_timm(backbone, len(classes), **index["options"] | {"pretrained": False})
    photos = PhotoSet(paths, names, labels, classes, index["size"])
    return Explainer.load(folder / index["explainer"], net.to(device), photos, progress=progress)


def _index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {INDEX}; name the folder that a model was saved to"
        )
    try:
        index = json.loads(path.read_bytes())
        kind, version = index["format"], float(index["version"])
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged on line {error.lineno}: {error.msg}") from None
    except (ValueError, KeyError, TypeError):
        kind = None
    if kind != FORMAT or (version == VERSION and not index.keys() >= FIELDS):
        raise ValueError(f"{path} is damaged, or was not written by orderless; use another folder")
    if version != VERSION:
        raise ValueError(
            f"{path} has format version {version:g}, but this orderless reads version {VERSION}. "
            "Upgrade orderless to open newer files."
        )
    return index
