"""Huskies and wolves, from a public repository, after Ribeiro, Singh and Guestrin."""

from pathlib import Path
from typing import NamedTuple

from lab.data.download import downloaded_folder
from lab.data.tasks import example_folder
from lab.paths import data_folder

REPOSITORY, COMMIT = "covid_illegitimate_features", "d76e391d1ecf2f571d15005779a441f27a214a5f"
URL = f"https://github.com/shaivimalik/{REPOSITORY}/archive/{COMMIT}.zip"
CREDIT = f"Huskies and wolves (shaivimalik/{REPOSITORY}, after Ribeiro, Singh, Guestrin)"


class Folders(NamedTuple):
    """Each has a folder of photos for each class."""

    train: Path  # wolves on snow, and huskies on grass
    test: Path  # the same
    swapped: Path  # huskies on snow, and wolves without it
    credit: str


def huskies_and_wolves(profile: str) -> Folders:
    """The `quick` profile has drawn birds in their place."""
    if profile == "quick":
        birds, credit = example_folder(profile)
        return Folders(birds, birds, birds, credit)
    usual = _folder("different_backgrounds", photos=100)
    return Folders(usual / "train", usual / "test", _folder("background_swap", photos=40), CREDIT)


def _folder(name: str, photos: int) -> Path:
    folder, inside = data_folder() / "Huskies" / name, f"{REPOSITORY}-{COMMIT}/{name}"
    return downloaded_folder(URL, None, folder, inside=inside, photos=photos)
