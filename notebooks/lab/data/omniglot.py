"""Omniglot (Lake, Salakhutdinov and Tenenbaum), in the split of Vinyals et al., after Snell."""

import hashlib
import zlib
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lab.data.download import DataError, download
from lab.data.mnist import load_digits
from lab.data.splits import Splits
from lab.data.textfile import read_lines
from lab.paths import data_folder

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/"
MD5 = {
    "images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
}
SPLIT_URL = (
    "https://raw.githubusercontent.com/jakesnell/prototypical-networks/"
    "c9bb4d258267c11cb6e23f0a19242d24ca98ad8a/data/omniglot/splits/vinyals/"
)
SPLIT_MD5 = {
    "train": "433d1fcc2b20dcee2983ceb524586f7f",
    "val": "78c535fa427b12b6596908376a0b3f34",
    "trainval": "888433268015439fd05fb6e9006ead50",
    "test": "43534e6d5f9e74acbb7de1b4874abad8",
}
SPLITS = {"omniglot": ("trainval", "test"), "omniglot-validation": ("train", "val")}
OMNIGLOT = "Omniglot (Lake, Salakhutdinov, Tenenbaum) in four rotations"
DESCRIPTIONS = {
    "omniglot": f"{OMNIGLOT}, 1,200 training and 423 test characters",
    "omniglot-validation": f"{OMNIGLOT}, 1,028 training and 172 validation characters",
    "mnist-sample": "MNIST's 0–4 to train and 5–9 to test, in four rotations, in place of Omniglot",
}
DRAWINGS, SIDE = 20, 28


@cache
def load_characters(name: str) -> Splits[Tensor]:
    """The training and test classes of a set in `DESCRIPTIONS`.

    Each is uint8 (classes, 20, 1, 28, 28), bright on black. Four classes in a row are the rotations
    of one character.
    """
    if name == "mnist-sample":
        digits = load_digits(name).train.per_class(DRAWINGS, seed=0).pixels.unflatten(0, (10, -1))
        return Splits(_rotated(digits[:5]), _rotated(digits[5:]))
    train, test = map(characters, SPLITS[name])
    if shared := sorted(set(train) & set(test)):
        raise DataError(f"{shared[0]} is listed both for training and for testing")
    return Splits(_rotated(_drawings(train)), _rotated(_drawings(test)))


def characters(split: str) -> list[str]:
    """Names such as Angelic/character01. The file lists each in all four rotations."""
    path = data_folder() / "omniglot-py/splits/vinyals" / f"{split}.txt"
    if not path.exists():
        download(SPLIT_URL + path.name, f"md5:{SPLIT_MD5[split]}", path)
    advice = 'Delete it to download it anew, or use profile="quick".'
    lines = read_lines(path, advice).values()
    if hashlib.md5("".join(f"{line}\n" for line in lines).encode()).hexdigest() != SPLIT_MD5[split]:
        raise DataError(f"{path} is not the published list. {advice}")
    return list(dict.fromkeys(line.rpartition("/")[0] for line in lines))


def _drawings(names: list[str]) -> Tensor:
    folder = data_folder() / "omniglot-py"
    advice = f"Delete the zip files in {folder} to download them anew."
    try:
        with ExitStack() as opened:
            members = defaultdict(list)
            for archive in (opened.enter_context(_archive(folder / name)) for name in MD5):
                for member in map(PurePosixPath, sorted(archive.namelist())):
                    if member.match("[!.]*.png"):
                        members["/".join(member.parts[-3:-1])].append((archive, str(member)))
            if short := [name for name in names if len(members[name]) != DRAWINGS]:
                found = len(members[short[0]])
                raise DataError(f"{short[0]} has {found} drawings, not {DRAWINGS}. {advice}")
            pixels = [[_drawing(*member) for member in members[name]] for name in names]
    except (BadZipFile, OSError, zlib.error) as error:
        raise DataError(f"an Omniglot archive is damaged: {error}. {advice}") from error
    return torch.from_numpy(np.array(pixels))[:, :, None]


def _archive(path: Path) -> ZipFile:
    # A repacked copy is as good as the original, and a zip file carries its own checksums.
    if not is_zipfile(path):
        download(URL + path.name, f"md5:{MD5[path.name]}", path)
    return ZipFile(path)


def _drawing(archive: ZipFile, member: str) -> np.ndarray:
    with archive.open(member) as file, Image.open(file) as drawing:
        return np.array(ImageOps.invert(drawing.convert("L")).resize((SIDE, SIDE)))


def _rotated(drawings: Tensor) -> Tensor:
    return torch.stack([drawings.rot90(turns, (3, 4)) for turns in range(4)], 1).flatten(0, 1)
