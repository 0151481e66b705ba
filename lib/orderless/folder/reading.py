"""Any photo as the upright RGB picture that a viewer would show."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

SHORTEST_SIDE = 32  # one cell of most backbones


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


def small_copy(path: Path, size: int) -> Image.Image:
    try:
        with Image.open(path) as photo:
            photo.draft(None, _sides(photo, 2 * size))  # a large JPEG decodes at a fraction
            upright = _as_rgb(ImageOps.exif_transpose(photo))
    except UnidentifiedImageError:
        raise UnreadableError(path, "not a known image format; convert it to JPEG or PNG") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableError(path, getattr(error, "strerror", None) or str(error)) from None
    small = upright.resize(_sides(upright, size), Image.Resampling.BICUBIC)
    small.info = {}
    return small


def _sides(photo: Image.Image, size: int) -> tuple[int, int]:
    factor = size / math.sqrt(photo.width * photo.height)
    width, height = (max(SHORTEST_SIDE, round(side * factor)) for side in photo.size)
    return width, height


def _as_rgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith(("I", "F")):  # which Pillow's own conversion would clip at 255
        values, white = np.asarray(photo), 1 if photo.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values lie outside 0 to {white}; save it with 8 or 16 bits")
        photo = Image.fromarray((values * (255 / white)).round().astype("uint8"))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


class PhotoSet(Dataset):
    """(image, label) from small copies on disk. `names` are the originals', within their folder."""

    def __init__(
        self,
        copies: Sequence[Path],
        names: Sequence[str],
        labels: Sequence[int],
        class_names: Sequence[str],
        size: int,
    ) -> None:
        self.copies, self.names, self.labels = list(copies), list(names), torch.tensor(labels)
        self.class_names, self.size = list(class_names), size

    def __len__(self) -> int:
        return len(self.copies)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.copies[index]) as photo:
            return to_tensor(photo), int(self.labels[index])

    def read(self, path: str | os.PathLike) -> Tensor:
        """Another photo, read as these were."""
        return read_photo(path, self.size)
