"""One photo, or a set of small copies, as tensors."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from orderless.folder.index import VERSION

SHORTEST_SIDE = 32  # one cell of most backbones
FULL_RANGE = 65535


class Reading(NamedTuple):
    """How a set's photos were read, which is how its model needs later ones to be."""

    white: int | None = None  # the value of white in 16-bit files; None: judge each file alone
    version: int = VERSION  # of the saved folder. In 1, any extra band is alpha, and over white


EACH_ALONE = Reading()


class UnreadableError(ValueError):
    """A file is not a photo that can be decoded. `reason` says why, without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} cannot be read: {self.reason}"


def read_photo(path: str | os.PathLike, size: int) -> Tensor:
    """(3, H, W) in [0, 1]: the whole photo in its own proportions, with about size² pixels."""
    return to_tensor(small_copy(Path(path).expanduser(), size))


def small_copy(path: Path, size: int, reading: Reading = EACH_ALONE) -> Image.Image:
    """The photo in RGB, with about size² pixels."""
    from orderless.folder.decoding import decoded  # libvips is not needed to load a saved model

    with _naming(path):
        return decoded(path, size, reading)


def brightest(path: Path) -> int | None:
    """The highest value in a 16-bit photo. None for any other file."""
    from orderless.folder.decoding import brightest_value

    try:
        return brightest_value(path)
    except Exception:  # the fault is named when the photo itself is read
        return None


def white_for(value: int) -> int:
    """White in 16-bit data that reaches this value: the most that its number of bits can hold."""
    bits = value.bit_length()
    if bits in (0, 15):  # no sensor has 15 bits, so that is an ordinary photo without highlights
        return FULL_RANGE
    return 2**bits - 1


def warn_if_clipped(path: Path, reading: Reading) -> None:
    """Warn if the photo is too bright for a scale that was set without it."""
    if reading.white is None or reading.white == FULL_RANGE:
        return
    value = brightest(path)
    if value is not None and value > reading.white:
        warnings.warn(
            f"{path} has values up to {value}, but white is {reading.white} in the model's "
            "photos, so everything brighter reads as white",
            stacklevel=3,
        )


def open_copy(path: Path) -> Image.Image:
    """A small copy, decoded. Only as PNG, since Pillow hands some formats to other programs."""
    with _naming(path), Image.open(path, formats=["PNG"]) as photo:
        return photo.convert("RGB")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file can raise anything in a decoder
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableError(path, " ".join(reason.split())) from None


class PhotoSet(Dataset):
    """(image, label) from small copies on disk. `names` are the originals', within their folder."""

    def __init__(
        self,
        copies: Sequence[Path],
        names: Sequence[str],
        labels: Sequence[int],
        class_names: Sequence[str],
        size: int,
        reading: Reading = EACH_ALONE,
    ) -> None:
        self.copies = list(copies)
        self.names = list(names)
        self.labels = torch.tensor(labels)
        self.class_names = list(class_names)
        self.size = size
        self.reading = reading

    def __len__(self) -> int:
        return len(self.copies)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return to_tensor(open_copy(self.copies[index])), int(self.labels[index])

    def read(self, path: str | os.PathLike) -> Tensor:
        """Another photo (3, H, W), read as these were."""
        path = Path(path).expanduser()
        warn_if_clipped(path, self.reading)
        return to_tensor(small_copy(path, self.size, self.reading))
