"""Any photo as the upright sRGB picture that a viewer would show.

libvips streams the usual formats, so a large photo takes little memory. Pillow reads the rest.
libvips is imported where it is used, since a saved model loads without it.
"""

from __future__ import annotations

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from orderless.folder.copies import UnreadableError, naming_faults, open_copy
from orderless.folder.index import VERSION

if TYPE_CHECKING:
    import pyvips

SHORTEST_SIDE = 32  # one cell of most backbones
FULL_RANGE = 65535
MOST_MEGAPIXELS = 300
STREAMED = ("jpeg", "png", "tiff", "webp", "gif")
HEIC_MARKS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")  # from a file's fifth byte
PROFILE = "icc-profile-data"
SUBFILE_TYPE, BITS, PHOTOMETRIC, EXTRA_SAMPLES, DNG_VERSION = 254, 258, 262, 338, 50706  # TIFF tags
COLOUR_BANDS = {0: 1, 1: 1, 5: 4}  # by the PHOTOMETRIC tag: grey, grey and CMYK. Others have three
ALPHA_SAMPLES = (1, 2)  # the EXTRA_SAMPLES that are transparency: premultiplied, and straight
STUCK_SHARE = 0.001  # so few saturated pixels in a dim photo are faults of the sensor
PALE = 0.8  # a drawing that is lighter than this is hard to see on white
DARK_GROUND = 0.25  # not black, so that a pale drawing's black strokes show too

Result = TypeVar("Result")


class Reading(NamedTuple):
    """How a set's photos were read, which is how its model needs later ones to be."""

    white: int | None = None  # the value of white in 16-bit files; None: judge each file alone
    version: int = VERSION  # of the saved folder. In 1, any extra band is alpha, and over white


EACH_ALONE = Reading()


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


def read_photo(path: str | os.PathLike, size: int) -> Tensor:
    """(3, H, W) in [0, 1]: the whole photo in its own proportions, with about size² pixels."""
    return to_tensor(small_copy(Path(path).expanduser(), size, EACH_ALONE))


def small_copy(path: Path, size: int, reading: Reading) -> Image.Image:
    """The photo in RGB, with about size² pixels. The same pixels give the same in any format."""

    def shrunk(photo: pyvips.Image) -> Image.Image:
        levelled = _levelled(photo, reading.white)
        return _shrunk(_flattened(levelled, reading), size)

    return _decode(path, reading, shrunk)


def fine_digest(path: Path) -> str | None:
    """A digest of the photo's colours at full size and depth. None if 8 bits hold them exactly."""

    def digest(photo: pyvips.Image) -> str | None:
        if photo.format == "uchar":
            return None
        levels = _colours(photo).autorot().numpy() * np.float32(255 / _top(photo))
        if np.allclose(levels, levels.round(), rtol=1e-6, atol=0):
            return None
        return hashlib.sha256(levels.tobytes()).hexdigest()

    return _decode(path, EACH_ALONE, digest)


def brightest(path: Path) -> int | None:
    """The highest value in a 16-bit photo. None for any other file, whose pixels are not read."""
    with suppress(UnreadableError):  # the fault is named when the photo itself is read
        return _decode(path, EACH_ALONE, _brightest, only_deep=True)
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


def _decode(
    path: Path, reading: Reading, use: Callable[[pyvips.Image], Result], only_deep: bool = False
) -> Result:
    """What `use` makes of the photo. libvips may give up at any pixel, and then Pillow tries."""
    import pyvips

    with naming_faults(path):
        _check_file(path)
        try:
            return use(_by_vips(path, reading))
        except pyvips.Error:
            return use(_by_pillow(path, only_deep))


def _check_file(path: Path) -> None:
    if not path.is_file():
        path.stat()  # raises the true cause, if it is missing
        raise ValueError("it is not a regular file")
    # A raw file is a TIFF whose first picture is only a preview.
    tags = _tiff_tags(path)
    is_canon = bool(tags) and _start(path)[8:10] == b"CR"
    if is_canon or DNG_VERSION in tags or tags.get(SUBFILE_TYPE, 0) & 1:
        raise ValueError("it is a camera raw file, or starts with a preview; export it as JPEG")


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _tiff_tags(path: Path) -> Mapping[int, Any]:
    """The tags of a TIFF's first picture. Other formats have none."""
    start = _start(path)
    if start[:4] in (b"II*\0", b"MM\0*"):
        header = start[:8]
    elif start[:4] in (b"II+\0", b"MM\0+"):
        header = b"II+\0" + start[4:]  # Pillow knows a BigTIFF by this spelling alone
    else:
        return {}
    tags = TiffImagePlugin.ImageFileDirectory_v2(header, prefix=start[:2])
    with path.open("rb") as file:
        file.seek(tags.next)
        tags.load(file)
    return tags


def _by_vips(path: Path, reading: Reading) -> pyvips.Image:
    """The photo, whose pixels are decoded as they are needed."""
    import pyvips

    def opened(access: str) -> pyvips.Image:
        source = pyvips.Source.new_from_file(str(path))
        if _start(path).startswith(b"\xff\xd8\xff"):  # or a gain map would choose another loader
            return pyvips.Image.jpegload_source(source, access=access, fail_on="error")
        return pyvips.Image.new_from_source(source, "", access=access, fail_on="error")

    pyvips.cache_set_max(0)  # or it keeps the last hundred files open
    photo = opened("sequential")
    # Without a profile libvips takes CMYK for a printer's, where viewers simply invert it.
    is_bare_cmyk = photo.interpretation == "cmyk" and not photo.get_typeof(PROFILE)
    if is_bare_cmyk or not photo.get("vips-loader").startswith(STREAMED):
        raise pyvips.Error("for Pillow")
    if photo.width * photo.height > MOST_MEGAPIXELS * 1e6:
        raise ValueError(f"it has over {MOST_MEGAPIXELS} megapixels; make it smaller")
    if photo.format != "uchar" or photo.hasalpha():
        photo = opened("random")  # it is measured before it is read, and a stream passes once
    tags = _tiff_tags(path)
    if tags and reading.version > 1:
        return _without_extra_bands(photo, tags)
    return photo


def _without_extra_bands(photo: pyvips.Image, tags: Mapping[int, Any]) -> pyvips.Image:
    """A TIFF's colours, and its alpha if one is marked. libvips takes any last band for alpha."""
    colour_count = COLOUR_BANDS.get(tags.get(PHOTOMETRIC, 2), 3)
    if photo.bands <= colour_count:
        return photo
    kept = photo[:colour_count]
    for band, meaning in enumerate(tags.get(EXTRA_SAMPLES, ()), colour_count):
        if meaning in ALPHA_SAMPLES:
            kept = kept.bandjoin(photo[band])
            break
    if colour_count == 1:
        return kept.copy(interpretation="grey16" if photo.format == "ushort" else "b-w")
    return kept


def _by_pillow(path: Path, only_deep: bool) -> pyvips.Image:
    """The photo, decoded whole. With `only_deep`, one of 8 bits is refused before that work."""
    import pyvips

    with path.open("rb") as file:
        opened = _opened_by_pillow(file, path)
        if only_deep and not opened.mode.startswith("I"):
            raise ValueError("it has no 16-bit values")
        upright = ImageOps.exif_transpose(opened)
    if upright.mode.startswith(("I", "F")):  # which Pillow's own conversion would clip at 255
        values = np.asarray(upright, "f4" if upright.mode == "F" else "i4")
        if getattr(opened, "tag_v2", {}).get(BITS) == (12,):
            values = values * 16
        return pyvips.Image.new_from_array(values)
    pixels = np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))
    photo = pyvips.Image.new_from_array(pixels, interpretation="srgb").copy()
    if upright.mode in ("RGB", "RGBA", "P") and (profile := opened.info.get("icc_profile")):
        photo.set_type(pyvips.GValue.blob_type, PROFILE, profile)
    return photo


def _opened_by_pillow(file: BinaryIO, path: Path) -> Image.Image:
    """The photo's header, or an error that says what to do."""
    advice = "not a known image format, or a damaged one; save it as JPEG or PNG"
    if _start(path)[4:].startswith(HEIC_MARKS):
        try:
            from pillow_heif import register_heif_opener

            register_heif_opener()
        except ImportError:
            advice = "HEIC needs the heic extra; run: pip install pillow-heif"
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        raise ValueError(advice) from None
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
        raise ValueError(f"this format is read to {most:.0f} megapixels; save it as JPEG") from None


def _levelled(photo: pyvips.Image, white: int | None) -> pyvips.Image:
    """The photo in 8 or 16 bits, with white at the top of that range."""
    _check_range(photo)
    levelled = photo
    if _is_deep(photo):
        white = white or white_for(_brightest(photo) or 0)
        gains = [FULL_RANGE / white] * photo.bands
        if photo.hasalpha() and photo[-1].max() > white:  # an alpha may fill its bits all the same
            gains[-1] = 1
        levelled = (photo * gains + 0.5).cast("ushort")  # the cast clips
    if _is_usual(photo):
        return levelled
    scaled = (levelled * (255 / _top(photo)) + 0.5).cast("uchar")
    return scaled.copy(interpretation="b-w" if photo.bands < 3 else "srgb")


def _is_usual(photo: pyvips.Image) -> bool:
    """Whether libvips knows which of its values is white."""
    return photo.format in ("uchar", "ushort") or photo.interpretation in ("lab", "labs")


def _is_deep(photo: pyvips.Image) -> bool:
    """Whether it holds whole numbers of over 8 bits, which a sensor may fill only in part."""
    is_whole = photo.format in ("ushort", "short", "uint", "int")
    return is_whole and photo.interpretation not in ("lab", "labs", "cmyk")


def _top(photo: pyvips.Image) -> int:
    """The most that a value may be, in a photo of over 8 bits."""
    return 1 if photo.format in ("float", "double") else FULL_RANGE


def _check_range(photo: pyvips.Image) -> None:
    top = _top(photo)
    if not _is_usual(photo) and not 0 <= photo.min() <= photo.max() <= top:
        raise ValueError(f"its values lie outside 0 to {top}; save it with 8 or 16 bits")


def _colours(photo: pyvips.Image) -> pyvips.Image:
    """Its bands without the alpha."""
    return photo[:-1] if photo.hasalpha() else photo


def _brightest(photo: pyvips.Image) -> int | None:
    """The highest colour value of a 16-bit photo, apart from stuck pixels. None for another."""
    if not _is_deep(photo):
        return None
    _check_range(photo)
    histogram = _colours(photo).cast("ushort").bandunfold().hist_find()
    counts = histogram.numpy().reshape(-1)
    values = np.flatnonzero(counts)
    if values[-1] == FULL_RANGE and counts[-1] <= STUCK_SHARE * counts.sum():
        return int(values[-2]) or FULL_RANGE  # on pure black, those few are the picture
    return int(values[-1])


def _flattened(photo: pyvips.Image, reading: Reading) -> pyvips.Image:
    """The photo without transparency, on a ground against which it shows."""
    if not photo.hasalpha():
        return photo
    if photo.interpretation == "cmyk":
        return photo.flatten(background=0)  # no ink
    white = FULL_RANGE if photo.format == "ushort" else 255
    if reading.version > 1 and _is_pale(photo, white):
        return photo.flatten(background=DARK_GROUND * white)
    return photo.flatten(background=white)


def _is_pale(photo: pyvips.Image, white: int) -> bool:
    """Whether what is not transparent is, on average, close to white in every colour."""
    alpha = photo[-1]
    weighted = (_colours(photo).cast("float") * alpha).bandjoin(alpha)
    # Row 0 of the statistics is of all bands together, and column 2 holds the sums.
    *colour_sums, alpha_sum = weighted.stats().numpy()[1:, 2]
    return bool(min(colour_sums) > PALE * white * alpha_sum)


def _shrunk(photo: pyvips.Image, size: int) -> Image.Image:
    """The photo upright and in sRGB, with about size² pixels."""
    width, height = photo.width, photo.height
    if photo.get_typeof("orientation") and photo.get("orientation") > 4:  # it lies on its side
        width, height = height, width
    mean_side = math.sqrt(width * height)
    width = max(SHORTEST_SIDE, round(width * size / mean_side))
    height = max(SHORTEST_SIDE, round(height * size / mean_side))
    profile = {"output_profile": "srgb"} if photo.get_typeof(PROFILE) else {}
    small = photo.thumbnail_image(width, height=height, size="force", **profile)
    return Image.fromarray(small.colourspace("srgb")[:3].cast("uchar").numpy())
