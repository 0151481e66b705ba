"""Photo sets whose official split is a pair of lists: actions, aircraft and indoor scenes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from lab.data.download import DataError, download, downloaded_folder
from lab.data.on_disk import Photos
from lab.data.textfile import read_lines
from lab.paths import data_folder

ACTIONS_URL, ACTIONS_PHOTOS = "http://vision.stanford.edu/Datasets/Stanford40.zip", 9532
AIRCRAFT_URL = (
    "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz"
)
AIRCRAFT_CHECKSUM = "md5:d4acdd33327262359767eeaa97a4f732"
BANNER_PIXELS = 20
INDOOR_URL = "http://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar"
INDOOR_CHECKSUM = "sha1:0b252516e746ba428b96af408d2e8162d9b08ac5"
INDOOR_LISTS_URL = "http://web.mit.edu/torralba/www/"
INDOOR_LISTS = {
    "TrainImages.txt": "md5:fd987513d0f623c424252770fac3f354",
    "TestImages.txt": "md5:f00bef137f39d51e4894303a7bf4c2d4",
}
Splits = tuple[Photos, Photos]


class Entry(NamedTuple):
    path: Path
    class_name: str


def stanford40(size: int, classes: Sequence[str] | None = None) -> Splits:
    """Stanford 40 Actions (Yao et al.): whole photos, without their boxes."""
    folder = data_folder() / "Stanford40"
    downloaded_folder(ACTIONS_URL, None, folder, inside=".", photos=ACTIONS_PHOTOS)

    def parse(line: str) -> Entry:
        action, _ = line.rsplit("_", 1)
        return Entry(folder / "JPEGImages" / line, action.replace("_", " "))

    lists = [folder / "ImageSplits" / name for name in ("train.txt", "test.txt")]
    return _splits(Photos, lists, parse, classes, size)


class AircraftPhotos(Photos):
    """Without the copyright banner, and squeezed: a central square would lose nose and tail."""

    def _squared(self, photo: Image.Image) -> Image.Image:
        above_banner = photo.crop((0, 0, photo.width, max(1, photo.height - BANNER_PIXELS)))
        return above_banner.resize((self.size, self.size))


def aircraft(size: int, classes: Sequence[str] | None = None) -> Splits:
    """FGVC-Aircraft (Maji et al.) by variant: its trainval and test lists."""
    folder = data_folder() / "fgvc-aircraft-2013b"
    data = downloaded_folder(AIRCRAFT_URL, AIRCRAFT_CHECKSUM, folder) / "data"

    def parse(line: str) -> Entry:
        number, first_word, *others = line.split()
        return Entry(data / "images" / f"{int(number):07}.jpg", " ".join([first_word, *others]))

    lists = [data / f"images_variant_{split}.txt" for split in ("trainval", "test")]
    return _splits(AircraftPhotos, lists, parse, classes, size)


def indoor67(size: int, classes: Sequence[str] | None = None) -> Splits:
    """MIT Indoor 67 (Quattoni and Torralba)."""
    folder = data_folder() / "MIT67"
    for name, checksum in INDOOR_LISTS.items():
        if not (folder / name).exists():
            download(INDOOR_LISTS_URL + name, checksum, folder / name)
    images = downloaded_folder(INDOOR_URL, INDOOR_CHECKSUM, folder / "Images")

    def parse(line: str) -> Entry:
        scene, _ = line.split("/")
        return Entry(images / line, scene.replace("_", " "))

    return _splits(Photos, [folder / name for name in INDOOR_LISTS], parse, classes, size)


def _splits(
    kind: type[Photos],
    lists: list[Path],
    parse: Callable[[str], Entry],
    classes: Sequence[str] | None,
    size: int,
) -> Splits:
    seen: dict[Path, str] = {}
    splits = [sorted(_entries(path, parse, seen)) for path in lists]
    names = list(classes or sorted({entry.class_name for split in splits for entry in split}))
    photos = []
    for path, entries in zip(lists, splits, strict=True):
        if absent := sorted(set(names) - {entry.class_name for entry in entries}):
            raise DataError(f"{path} lists no image of the class {absent[0]!r}")
        kept = [entry for entry in entries if entry.class_name in names]
        labels = [names.index(entry.class_name) for entry in kept]
        photos.append(kind([entry.path for entry in kept], labels, names, size))
    return photos[0], photos[1]


def _entries(path: Path, parse: Callable[[str], Entry], seen: dict[Path, str]) -> list[Entry]:
    advice, entries = "Restore it from the data set's archive.", []
    for number, line in read_lines(path, advice).items():
        place = f"line {number} of {path}"
        try:
            entries.append(parse(line))
        except ValueError:
            raise DataError(f"{place} is damaged: {line!r}. {advice}") from None
        if (first := seen.setdefault(entries[-1].path, place)) != place:
            raise DataError(f"{place} repeats the image on {first}. {advice}")
    return entries
