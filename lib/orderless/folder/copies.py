"""The small copies of photos: PNG files that are named by their pixels, so none can be stale."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

from orderless.files import replacing

COPIES = "small_copies"
COPY_NAME = "[0-9a-f]" * 32 + ".png"  # a glob


class UnreadableError(ValueError):
    """A file is not a photo that can be decoded. `reason` says why, without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} cannot be read: {self.reason}"


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Turn any error into an `UnreadableError`, since a damaged file can raise anything."""
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableError(path, " ".join(reason.split())) from None


def open_copy(path: Path) -> Image.Image:
    """A small copy, decoded. Only as PNG, since Pillow hands some formats to other programs."""
    with naming_faults(path), Image.open(path, formats=["PNG"]) as photo:
        return photo.convert("RGB")


def write_copy(photo: Image.Image, folder: Path) -> Path:
    """The path of the copy, once it is written."""
    path = folder / _name(photo)
    with replacing(path, tidy=False) as file:  # the folder may be huge; `prune_copies` tidies it
        photo.save(file, "png", compress_level=1)
    return path


def check_copy(path: Path) -> None:
    """Raise an `UnreadableError` unless it is a whole PNG, with the pixels that its name says."""
    photo = open_copy(path)
    if path.match(COPY_NAME) and _name(photo) != path.name:
        raise UnreadableError(path, "its pixels are not those that were saved under this name")


def prune_copies(folder: Path, used: Collection[Path]) -> None:
    """Delete our copies that are not `used`, and what killed writes have left."""
    for path in folder.glob(f".{COPY_NAME}.*.partial"):
        path.unlink()
    for path in folder.glob(COPY_NAME):
        if path.is_file() and path not in used:
            with suppress(UnreadableError):  # other programs name files by digests too
                check_copy(path)
                path.unlink()


def _name(photo: Image.Image) -> str:
    digest = hashlib.sha256(f"{photo.size}".encode() + photo.tobytes()).hexdigest()
    return f"{digest[:32]}.png"
