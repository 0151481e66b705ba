"""Photo sets with a folder for each class: 15 Scenes and ImageNet."""

import hashlib
from pathlib import Path

from lab.data.download import DataError, downloaded_folder
from lab.data.on_disk import Photos
from lab.paths import data_folder

SCENES_REPOSITORY = "Scene-Recognition-with-Bag-of-Words"
SCENES_COMMIT, SCENES_PHOTOS = "1bbc11cd060f792b54b86baa8a5f7483133b9f2c", 4485
SCENES_URL = f"https://github.com/lionelmessi6410/{SCENES_REPOSITORY}/archive/{SCENES_COMMIT}.zip"
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}


def class_folders(train: Path, test: Path, size: int) -> tuple[Photos, Photos]:
    """Two folders with the same subfolders, one for each class. Hidden files are passed over."""
    known, unseen = _by_class(train), _by_class(test)
    if odd := sorted(known.keys() ^ unseen.keys()):
        raise DataError(f"the class {odd[0]!r} has images in only one of {train} and {test}")

    def photos(files: dict[str, list[Path]]) -> Photos:
        labels = [label for label, own in enumerate(files.values()) for _ in own]
        return Photos([path for own in files.values() for path in own], labels, list(files), size)

    return photos(known), photos(unseen)


def _by_class(folder: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("[!.]*/[!.]*")):
        if path.suffix.lower() in SUFFIXES:
            files.setdefault(path.parent.name, []).append(path)
    if not files:
        raise DataError(f"{folder} must hold a folder of images for each class, but has none")
    return files


def scenes15_folder() -> Path:
    folder, inside = data_folder() / "Scene15", f"{SCENES_REPOSITORY}-{SCENES_COMMIT}/data"
    downloaded_folder(SCENES_URL, None, folder, inside=inside, photos=SCENES_PHOTOS)
    return folder


def scenes15(size: int) -> tuple[Photos, Photos]:
    """15 Scenes (Lazebnik, Schmid and Ponce), without the files that repeat an earlier one."""
    folder = scenes15_folder()
    first: dict[bytes, Path] = {}

    def distinct(photos: Photos) -> Photos:
        digests = [hashlib.sha256(path.read_bytes()).digest() for path in photos.paths]
        pairs = enumerate(zip(digests, photos.paths, strict=True))
        return photos.select([k for k, (key, path) in pairs if first.setdefault(key, path) == path])

    train, test = class_folders(folder / "train", folder / "test", size)
    return distinct(train), distinct(test)


def imagenet(size: int) -> tuple[Photos, Photos]:
    folder = data_folder() / "ImageNet"
    if not folder.is_dir():
        raise DataError(
            f"ImageNet has no public download. Put or link your copy at {folder}, as "
            'train/<class> and val/<class>, or use profile="standard".'
        )
    return class_folders(folder / "train", folder / "val", size)
