"""Any photo as the upright sRGB picture that a viewer would show.

libvips streams the usual formats, so a large photo takes little memory. Pillow reads the rest.
"""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pi_heif
import pyvips
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from orderless.folder.reading import SHORTEST_SIDE

MOST_MEGAPIXELS = 300
STREAMED = ("jpeg", "png", "tiff", "webp", "gif")
PROFILE = "icc-profile-data"
SUBFILE_TYPE, BITS, DNG_VERSION = 254, 258, 50706  # TIFF tags

pi_heif.register_heif_opener()
pyvips.cache_set_max(0)  # or it keeps the last hundred files open


def decoded(path: Path, size: int) -> Image.Image:
    """With about size² pixels. Files with the same pixels give the same result, in any format."""
    if not path.is_file():
        path.stat()  # raises the true cause, if it is missing
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        _refuse_raw(file)
        file.seek(0)
        try:
            return _small(_by_vips(path), size)
        except pyvips.Error:
            return _small(_by_pillow(file), size)


def _refuse_raw(file: BinaryIO) -> None:
    """A raw file is a TIFF whose first picture is only a preview."""
    start = file.read(10)
    if start[:4] in (b"II*\0", b"MM\0*"):
        tags = TiffImagePlugin.ImageFileDirectory_v2(start[:8])
        file.seek(tags.next)
        tags.load(file)
        if start[8:] == b"CR" or DNG_VERSION in tags or tags.get(SUBFILE_TYPE, 0) & 1:
            raise ValueError("it is a camera raw file, or starts with a preview; export it as JPEG")


def _by_vips(path: Path) -> pyvips.Image:
    def opened(access: str) -> pyvips.Image:
        source = pyvips.Source.new_from_file(str(path))
        return pyvips.Image.new_from_source(source, "", access=access, fail_on="error")

    photo = opened("sequential")
    # Without a profile libvips takes CMYK for a printer's, where viewers simply invert it.
    bare_cmyk = photo.interpretation == "cmyk" and not photo.get_typeof(PROFILE)
    if bare_cmyk or not photo.get("vips-loader").startswith(STREAMED):
        raise pyvips.Error("for Pillow")
    if photo.width * photo.height > MOST_MEGAPIXELS * 1e6:
        raise ValueError(f"it has over {MOST_MEGAPIXELS} megapixels; make it smaller")
    return (
        photo
        if photo.format in ("uchar", "ushort") or photo.interpretation in ("lab", "labs")
        else _bytes(opened("random"))
    )


def _by_pillow(file: BinaryIO) -> pyvips.Image:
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
        twelve = getattr(opened, "tag_v2", {}).get(BITS) == (12,)
        values = np.asarray(upright, "f4" if upright.mode == "F" else "i4")
        return _bytes(pyvips.Image.new_from_array(values * 16 if twelve else values))
    pixels = np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))
    photo = pyvips.Image.new_from_array(pixels, interpretation="srgb").copy()
    if upright.mode in ("RGB", "RGBA", "P") and (profile := opened.info.get("icc_profile")):
        photo.set_type(pyvips.GValue.blob_type, PROFILE, profile)
    return photo


def _bytes(photo: pyvips.Image) -> pyvips.Image:
    white = 1 if photo.format in ("float", "double") else 65535
    if not 0 <= photo.min() <= photo.max() <= white:
        raise ValueError(f"its values lie outside 0 to {white}; save it with 8 or 16 bits")
    scaled = (photo * (255 / white) + 0.5).cast("uchar")
    return scaled.copy(interpretation="b-w" if photo.bands < 3 else "srgb")


def _small(photo: pyvips.Image, size: int) -> Image.Image:
    turned = photo.get_typeof("orientation") and photo.get("orientation") > 4
    sides = (photo.height, photo.width) if turned else (photo.width, photo.height)
    width, height = (
        max(SHORTEST_SIDE, round(side * size / math.sqrt(math.prod(sides)))) for side in sides
    )
    if photo.hasalpha():
        white = 65535 if photo.format == "ushort" else 255
        photo = photo.flatten(background=0 if photo.interpretation == "cmyk" else white)
    profile = {"output_profile": "srgb"} if photo.get_typeof(PROFILE) else {}
    small = photo.thumbnail_image(width, height=height, size="force", **profile)
    return Image.fromarray(small.colourspace("srgb")[:3].cast("uchar").numpy())
