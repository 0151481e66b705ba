"""An explainer with all that it needs to be rebuilt, in one folder. See docs/formats.md."""

import filecmp
import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from orderless.alpha import AlphaNet
from orderless.explainer import Explainer
from orderless.files import replacing, status_of
from orderless.folder.copies import COPIES, COPY_NAME, check_copy
from orderless.folder.index import FORMAT, INDEX, read_index
from orderless.folder.ownership import (
    CONFIG,
    ELSEWHERE,
    check_folder,
    check_output,
    file_digest,
    is_readable_file,
    our_files,
)
from orderless.folder.reading import FULL_RANGE, PhotoSet, Reading
from orderless.influence.mending import unblinded
from orderless.influence.storage import head_of

WEIGHTS = f"explainer-{'[0-9a-f]' * 8}.safetensors"  # a glob


def save(explainer: Explainer, output: str | os.PathLike, backbone: str, **options: Any) -> None:
    """For an explainer of a `PhotoSet`, and of `AlphaNet.from_timm(backbone, …, **options)`."""
    write_folder(explainer, Path(output).expanduser(), backbone, options, results={}, outdated=[])


def check_room(folder: Path, backbone: str, results: Iterable[str]) -> None:
    """Raise an error if a model with these results would replace a file that is not ours."""
    check_folder(folder / COPIES)
    check_output(folder, [*results, *_new_config(folder, backbone)])


def write_folder(
    explainer: Explainer,
    folder: Path,
    backbone: str,
    options: dict[str, Any],
    results: dict[str, bytes],
    outdated: Iterable[str],
) -> None:
    """Write a model and its `results`, and delete those of the `outdated` names that are ours.

    Everything is first written beside the earlier model. Then the earlier results go, the index is
    replaced, and the new results appear, so a killed save leaves no mix of two runs.
    """
    photos = explainer.train_set
    if not isinstance(photos, PhotoSet):
        raise TypeError("this saves explainers of a survey's photos; for others use explainer.save")
    check_room(folder, backbone, results)
    _check_rebuilds(explainer, backbone, options)

    contents = results | _new_config(folder, backbone)
    digests = our_files(folder)
    stale = []
    for name in [*outdated, *contents]:
        if digests.pop(name, None):
            stale.append(folder / name)
    for name, content in contents.items():
        digests[name] = hashlib.sha256(content).hexdigest()

    _write_copies(photos, folder / COPIES)
    earlier_weights = None
    if (folder / INDEX).exists():
        earlier_weights = folder / read_index(folder)["explainer"]
    weights = _write_weights(explainer, folder, earlier_weights)
    index = {
        "format": FORMAT,
        "version": photos.reading.version,
        "explainer": weights.name,
        "backbone": backbone,
        "options": options,
        "size": photos.size,
        "white": photos.reading.white,
        "class_names": photos.class_names,
        "files": digests,
        "photos": _photo_rows(photos),
    }
    with ExitStack() as pending:  # the last file to enter is the first to take its place
        for name, content in contents.items():
            file = pending.enter_context(replacing(folder / name))
            file.write(content)
            file.flush()  # a full disk must show before anything is deleted
        file = pending.enter_context(replacing(folder / INDEX))
        file.write(json.dumps(index, ensure_ascii=False, indent=1).encode())
        file.flush()
        for path in stale:
            path.unlink()

    for path in folder.glob(WEIGHTS):
        if path == weights or not is_readable_file(path):
            continue
        if path == earlier_weights or path.name == _weights_name(path):
            path.unlink()


def _write_copies(photos: PhotoSet, folder: Path) -> None:
    for copy in photos.copies:
        place = folder / copy.name
        if place.exists():
            if filecmp.cmp(copy, place, shallow=False):
                continue
            if not place.match(COPY_NAME):  # under our own digest, it can only be a damaged copy
                raise FileExistsError(f"{place} is another picture; choose another output folder")
        check_copy(copy)
        with replacing(place, tidy=False) as file:
            file.write(copy.read_bytes())


def _write_weights(explainer: Explainer, folder: Path, earlier: Path | None) -> Path:
    """The new file, which has the permissions of the `earlier` one."""
    unnamed = folder / ".explainer.next"
    with replacing(unnamed, like=status_of(earlier) if earlier else None):
        pass  # an empty file, whose permissions the saved one takes
    explainer.save(unnamed)
    weights = folder / _weights_name(unnamed)
    unnamed.replace(weights)
    return weights


def _weights_name(path: Path) -> str:
    """A name from the contents, which tells what a killed save left from a user's own explainer."""
    return f"explainer-{file_digest(path)[:8]}.safetensors"


def _photo_rows(photos: PhotoSet) -> list[dict[str, Any]]:
    rows = []
    for copy, name, label in zip(photos.copies, photos.names, photos.labels.tolist(), strict=True):
        rows.append({"copy": copy.name, "name": name, "label": label})
    return rows


def _check_rebuilds(explainer: Explainer, backbone: str, options: dict[str, Any]) -> None:
    def outline(net: Any) -> Any:
        sketch_size = getattr(getattr(net, "pool", None), "dim", None)
        shapes = {name: tensor.shape for name, tensor in net.state_dict().items()}
        return head_of(net), sketch_size, shapes

    with torch.random.fork_rng(devices=[]):
        given = options | {"pretrained": False}
        rebuilt = AlphaNet.from_timm(backbone, len(explainer.class_names), **given)
    if outline(rebuilt) != outline(unblinded(explainer.net)):
        raise ValueError(
            f"{backbone!r} with the options {options} is not this explainer's net, so it could not "
            "be loaded. Nothing was written. Pass every option that from_timm was given."
        )


def _new_config(folder: Path, backbone: str) -> dict[str, bytes]:
    """The backbone's configuration by its name in the folder, if it is needed and not yet there."""
    if not backbone.startswith(ELSEWHERE):  # timm knows the others by their names
        return {}
    kind, _, place = backbone.partition(":")
    if kind == "local-dir":
        source = Path(place, "config.json")
    else:
        from huggingface_hub import hf_hub_download

        repository, _, revision = place.partition("@")
        source = Path(hf_hub_download(repository, "config.json", revision=revision or None))
    content = source.read_bytes()
    if (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes() == content:
        return {}
    return {CONFIG: content}


def load(
    output: str | os.PathLike, device: torch.device | str = "cpu", *, progress: bool = True
) -> Explainer:
    """The saved explainer, whose `net` is the model. It needs no original photo, or download."""
    folder = Path(output).expanduser().resolve()
    index = read_index(folder)
    photos = _saved_photos(folder, index)
    net = _untrained_net(folder, index).to(device)
    weights = folder / index["explainer"]
    try:
        return Explainer.load(weights, net, photos, progress=progress)
    except ValueError as error:
        if str(weights) in str(error):
            raise
        raise ValueError(f"{folder / INDEX} does not describe {weights.name}: {error}") from error


def _saved_photos(folder: Path, index: dict[str, Any]) -> PhotoSet:
    copies = []
    for row in index["photos"]:
        copy = folder / COPIES / row["copy"]
        if not copy.is_file():
            raise FileNotFoundError(f"{copy} is missing; keep {COPIES} beside {INDEX}")
        check_copy(copy)
        copies.append(copy)
    names = [row["name"] for row in index["photos"]]
    labels = [row["label"] for row in index["photos"]]
    reading = Reading(index.get("white", FULL_RANGE), index["version"])
    return PhotoSet(copies, names, labels, index["class_names"], index["size"], reading)


def _untrained_net(folder: Path, index: dict[str, Any]) -> AlphaNet:
    backbone = index["backbone"]
    sources = str(folder / INDEX)
    config = folder / CONFIG
    # Only a version 1 folder may lack its configuration, and have to look for it elsewhere.
    if backbone.startswith(ELSEWHERE) and (config.exists() or index["version"] > 1):
        backbone = f"local-dir:{config.parent}"
        sources += f" and {config}"
    options = index["options"] | {"pretrained": False}
    try:
        return AlphaNet.from_timm(backbone, len(index["class_names"]), **options)
    except Exception as error:  # damaged arguments can raise anything in timm
        raise ValueError(f"no net can be built from {sources}: {error}") from error
