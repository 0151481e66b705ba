"""Any photo as the upright sRGB picture that a viewer would show.

libvips streams the usual formats, so a large photo takes little memory. Pillow reads the rest.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pi_heif
import pyvips
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from orderless.folder.reading import FULL_RANGE, SHORTEST_SIDE, Reading, white_for

MOST_MEGAPIXELS = 300
STREAMED = ("jpeg", "png", "tiff", "webp", "gif")
PROFILE = "icc-profile-data"
SUBFILE_TYPE, BITS, PHOTOMETRIC, EXTRA_SAMPLES, DNG_VERSION = 254, 258, 262, 338, 50706  # TIFF tags
COLOUR_BANDS = {0: 1, 1: 1, 5: 4}  # by the PHOTOMETRIC tag: grey, grey and CMYK. Others have three
ALPHA_SAMPLES = (1, 2)  # the EXTRA_SAMPLES that are transparency: premultiplied, and straight
STUCK_SHARE = 0.001  # so few saturated pixels in a dim photo are faults of the sensor
PALE = 0.8  # a drawing that is lighter than this is hard to see on white
DARK_GROUND = 0.25  # not black, so that a pale drawing's black strokes show too

Result = TypeVar("Result")
Opener = Callable[[], pyvips.Image]  # a streamed photo can be read once, so each pass opens it anew

pi_heif.register_heif_opener()
pyvips.cache_set_max(0)  # or it keeps the last hundred files open


def decoded(path: Path, size: int, reading: Reading) -> Image.Image:
    """The photo with about size² pixels. The same pixels give the same result in any format."""
    return _decode(path, reading, partial(_picture, size=size, reading=reading))


def brightest_value(path: Path) -> int | None:
    """The highest colour value of a 16-bit photo. None for another, whose pixels are not read."""
    _check_file(path)
    try:
        return _brightest(_by_vips(path, Reading()))
    except pyvips.Error:
        with Image.open(path) as photo:
            if not photo.mode.startswith("I"):
                return None
        return _brightest(_by_pillow(path))


def fine_digest(path: Path) -> str | None:
    """A digest of the photo's colours at full size and depth. None if 8 bits hold them exactly."""

    def digest(opened: Opener) -> str | None:
        photo = _colours(opened())
        if photo.format == "uchar":
            return None
        levels = photo.copy_memory().autorot().numpy() * np.float32(255 / _top(photo))
        if np.allclose(levels, levels.round(), rtol=1e-6, atol=0):
            return None
        return hashlib.sha256(levels.tobytes()).hexdigest()

    return _decode(path, Reading(), digest)


def _decode(path: Path, reading: Reading, use: Callable[[Opener], Result]) -> Result:
    """What `use` makes of the photo. libvips may give up at any pixel, and then Pillow tries."""
    _check_file(path)
    try:
        return use(partial(_by_vips, path, reading))
    except pyvips.Error:
        return use(cache(partial(_by_pillow, path)))


def _check_file(path: Path) -> None:
    if not path.is_file():
        path.stat()  # raises the true cause, if it is missing
        raise ValueError("it is not a regular file")
    # A raw file is a TIFF whose first picture is only a preview.
    tags = _tiff_tags(path)
    canon = bool(tags) and _start(path)[8:10] == b"CR"
    if canon or DNG_VERSION in tags or tags.get(SUBFILE_TYPE, 0) & 1:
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
    def opened(access: str) -> pyvips.Image:
        source = pyvips.Source.new_from_file(str(path))
        if _start(path).startswith(b"\xff\xd8\xff"):  # or a gain map would choose another loader
            return pyvips.Image.jpegload_source(source, access=access, fail_on="error")
        return pyvips.Image.new_from_source(source, "", access=access, fail_on="error")

    photo = opened("sequential")
    # Without a profile libvips takes CMYK for a printer's, where viewers simply invert it.
    bare_cmyk = photo.interpretation == "cmyk" and not photo.get_typeof(PROFILE)
    if bare_cmyk or not photo.get("vips-loader").startswith(STREAMED):
        raise pyvips.Error("for Pillow")
    if photo.width * photo.height > MOST_MEGAPIXELS * 1e6:
        raise ValueError(f"it has over {MOST_MEGAPIXELS} megapixels; make it smaller")
    if not _is_usual(photo):
        photo = opened("random")  # its range is checked before it is read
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


def _by_pillow(path: Path) -> pyvips.Image:
    with path.open("rb") as file:
        try:
            opened = Image.open(file)
        except UnidentifiedImageError:
            raise ValueError(
                "not a known image format, or a damaged one; save it as JPEG or PNG"
            ) from None
        except Image.DecompressionBombError:
            most = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
            raise ValueError(
                f"this format is read up to {most:.0f} megapixels; save it as JPEG"
            ) from None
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


def _picture(opened: Opener, size: int, reading: Reading) -> Image.Image:
    photo = opened()
    white = FULL_RANGE
    if _is_deep(photo):
        white = reading.white or white_for(_brightest(opened()) or 0)
    gains = _gains(opened(), white) if white < FULL_RANGE else None
    photo = _levelled(photo, gains)
    if photo.hasalpha():
        opaque = FULL_RANGE if photo.format == "ushort" else 255
        if photo.interpretation == "cmyk":
            ground = 0.0  # no ink
        elif reading.version > 1 and _is_pale(_levelled(opened(), gains), opaque):
            ground = DARK_GROUND * opaque
        else:
            ground = opaque
        photo = photo.flatten(background=ground)
    return _shrunk(photo, size)


def _is_usual(photo: pyvips.Image) -> bool:
    """Whether libvips knows which of its values is white."""
    return photo.format in ("uchar", "ushort") or photo.interpretation in ("lab", "labs")


def _is_deep(photo: pyvips.Image) -> bool:
    """Whether it holds whole numbers of over 8 bits, which a sensor may fill only in part."""
    whole = photo.format in ("ushort", "short", "uint", "int")
    return whole and photo.interpretation not in ("lab", "labs", "cmyk")


def _colours(photo: pyvips.Image) -> pyvips.Image:
    """Its bands without the alpha."""
    if photo.hasalpha():
        return photo[:-1]
    return photo


def _brightest(photo: pyvips.Image) -> int | None:
    if not _is_deep(photo):
        return None
    _check_range(photo)
    histogram = _colours(photo).cast("ushort").bandunfold().hist_find()
    counts = histogram.numpy().reshape(-1)
    values = np.flatnonzero(counts)
    if values[-1] == FULL_RANGE and counts[-1] <= STUCK_SHARE * counts.sum():
        return int(values[-2]) or FULL_RANGE  # on pure black, those few are the picture
    return int(values[-1])


def _gains(photo: pyvips.Image, white: int) -> list[float]:
    """For each band, the factor that takes `white` to the top of the 16-bit range."""
    gains = [FULL_RANGE / white] * photo.bands
    if photo.hasalpha() and photo[-1].max() > white:  # an alpha may fill its bits all the same
        gains[-1] = 1
    return gains


def _levelled(photo: pyvips.Image, gains: list[float] | None) -> pyvips.Image:
    """The photo in 8 or 16 bits, with white at the top of that range."""
    usual = _is_usual(photo)
    top = _top(photo)
    _check_range(photo)
    if gains:
        photo = (photo * gains + 0.5).cast("ushort")  # the cast clips
    if usual:
        return photo
    scaled = (photo * (255 / top) + 0.5).cast("uchar")
    return scaled.copy(interpretation="b-w" if photo.bands < 3 else "srgb")


def _top(photo: pyvips.Image) -> int:
    """The most that a value may be, in a photo of over 8 bits."""
    return 1 if photo.format in ("float", "double") else FULL_RANGE


def _check_range(photo: pyvips.Image) -> None:
    top = _top(photo)
    if not _is_usual(photo) and not 0 <= photo.min() <= photo.max() <= top:
        raise ValueError(f"its values lie outside 0 to {top}; save it with 8 or 16 bits")


def _is_pale(photo: pyvips.Image, opaque: int) -> bool:
    """Whether what is not transparent is, on average, close to white in every colour."""
    alpha = photo[-1]
    weighted = (_colours(photo).cast("float") * alpha).bandjoin(alpha)
    # Row 0 of the statistics is of all bands together, and column 2 holds the sums.
    *colour_sums, alpha_sum = weighted.stats().numpy()[1:, 2]
    return bool(min(colour_sums) > PALE * opaque * alpha_sum)


def _shrunk(photo: pyvips.Image, size: int) -> Image.Image:
    width, height = photo.width, photo.height
    if photo.get_typeof("orientation") and photo.get("orientation") > 4:  # it lies on its side
        width, height = height, width
    mean_side = math.sqrt(width * height)
    width = max(SHORTEST_SIDE, round(width * size / mean_side))
    height = max(SHORTEST_SIDE, round(height * size / mean_side))
    profile = {"output_profile": "srgb"} if photo.get_typeof(PROFILE) else {}
    small = photo.thumbnail_image(width, height=height, size="force", **profile)
    return Image.fromarray(small.colourspace("srgb")[:3].cast("uchar").numpy())
