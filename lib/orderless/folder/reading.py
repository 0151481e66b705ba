"""One photo, or a set of small copies, as tensors."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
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
    from orderless.folder.decoding import decoded  # libvips is not needed to load a saved model

    try:
        return decoded(path, size)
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
