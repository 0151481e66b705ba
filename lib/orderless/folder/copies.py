"""The small copies of photos: PNG files that are named by their pixels, so none can be stale."""

import hashlib
import io
import threading
from collections.abc import Collection
from pathlib import Path

from PIL import Image

from orderless.files import replacing
from orderless.folder.reading import UnreadableError, open_copy

COPIES = "small_copies"
COPY_NAME = "[0-9a-f]" * 32 + ".png"  # a glob
WRITING = threading.Lock()  # two threads may have read the same picture


def write_copy(photo: Image.Image, folder: Path) -> Path:
    """The path of the copy, once it is written."""
    path = folder / _name(photo)
    photo.save(encoded := io.BytesIO(), "png", compress_level=1)
    with WRITING, replacing(path) as file:
        file.write(encoded.getvalue())
    return path


def check_copy(path: Path) -> None:
    """Raise an `UnreadableError` unless it is a whole PNG, with the pixels that its name says."""
    photo = open_copy(path)
    if path.match(COPY_NAME) and _name(photo) != path.name:
        raise UnreadableError(path, "its pixels are not those that were saved under this name")


def prune_copies(folder: Path, used: Collection[Path]) -> None:
    """Delete our copies that are not `used`. Other programs name files by digests too."""
    for path in folder.glob(COPY_NAME):
        if path in used or not path.is_file():
            continue
        try:
            check_copy(path)
        except UnreadableError:
            continue
        path.unlink()


def _name(photo: Image.Image) -> str:
    digest = hashlib.sha256(f"{photo.size}".encode() + photo.tobytes()).hexdigest()
    return f"{digest[:32]}.png"
