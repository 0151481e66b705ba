"""Labelled photos on disk, read as squares."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from orderless.lab.download import DataError


class Photos(Dataset):
    """Each item is the central square of a photo, (3, size, size) in [0, 1], and its label."""

    def __init__(
        self, paths: Sequence[Path], labels: Sequence[int], class_names: Sequence[str], size: int
    ) -> None:
        if missing := [path for path in paths if not path.is_file()]:
            raise DataError(
                f"{len(missing)} of {len(paths)} listed images are missing, such as {missing[0]}. "
                "Unpack the data set again, or use a profile that needs fewer classes."
            )
        self.paths, self.labels = list(paths), torch.tensor(labels)
        self.class_names, self.size = list(class_names), size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        try:
            with Image.open(self.paths[index]) as photo:
                square = ImageOps.fit(photo.convert("RGB"), (self.size, self.size))
        except OSError as error:
            raise DataError(f"{self.paths[index]} cannot be read as an image: {error}") from error
        return to_tensor(square), int(self.labels[index])

    def in_square(self, index: int, points: Tensor) -> Tensor:
        """Map points (..., 2), as x and y in the file's pixels, to the item's pixels."""
        with Image.open(self.paths[index]) as photo:
            sides = torch.tensor(photo.size)
        return (points - (sides - sides.min()) / 2) * self.size / sides.min()
