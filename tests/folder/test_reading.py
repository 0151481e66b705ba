import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pyvips
from PIL import Image
from torch.testing import assert_close

from orderless.folder import UnreadableError, read_photo

COLOUR = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2, 3, 3), "uint8")).resize(
    (300, 200)
)
GREY = COLOUR.convert("L")


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    COLOUR.rotate(90, expand=True).save(path, exif=exif, quality=95)


def with_a_mistyped_tag(path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHII", 283, 10, 1, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + struct.pack("<Iii", 0, -72, 0)
    COLOUR.rotate(90, expand=True).save(path, exif=exif, quality=95)


def vips_colour():
    return pyvips.Image.new_from_array(np.array(COLOUR), interpretation="srgb")


SAVERS = {
    "upper.JPG": (COLOUR, lambda path: COLOUR.save(path, quality=95)),
    "a.webp": (COLOUR, lambda path: COLOUR.save(path, lossless=True)),
    "cmyk.jpg": (COLOUR, lambda path: COLOUR.convert("CMYK").save(path, quality=95)),
    "opaque.png": (COLOUR, lambda path: COLOUR.convert("RGBA").save(path)),
    "really a png.jpg": (COLOUR, lambda path: COLOUR.save(path, "png")),
    "phone.jpg": (COLOUR, turned),
    "huge.jpg": (COLOUR, lambda path: COLOUR.resize((8490, 5660), Image.NEAREST).save(path)),
    "a.bmp": (COLOUR, COLOUR.save),
    "a.avif": (COLOUR, lambda path: COLOUR.save(path, quality=95)),
    # COLOUR as pillow-heif saved it, on its side with a rotation.
    "IMG.HEIC": (COLOUR, lambda path: shutil.copy(Path(__file__).with_name("turned.heic"), path)),
    "a[1].png": (COLOUR, COLOUR.save),
    "turned.tif": (GREY, lambda path: GREY.rotate(90, expand=True).save(path, tiffinfo={274: 6})),
    "turned cmyk.tif": (
        COLOUR,
        lambda path: COLOUR.rotate(90, expand=True).convert("CMYK").save(path, tiffinfo={274: 6}),
    ),
    "odd tag.jpg": (COLOUR, with_a_mistyped_tag),
    "float rgb.tif": (
        COLOUR,
        lambda path: pyvips.Image.new_from_array(
            np.array(COLOUR, "f4") / 255, interpretation="srgb"
        ).write_to_file(path),
    ),
    "16 rgb.tif": (COLOUR, lambda path: vips_colour().colourspace("rgb16").write_to_file(path)),
    "p3.png": (COLOUR, lambda path: vips_colour().icc_transform("p3").write_to_file(path)),
    "grey.png": (GREY, GREY.save),
    "16.png": (GREY, lambda path: Image.fromarray(np.array(GREY, "<u2") * 257).save(path)),
    "16.tif": (
        GREY,
        lambda path: Image.fromarray((np.array(GREY, "u2") * 257).astype(">u2")).save(path),
    ),
    "float.tif": (GREY, lambda path: Image.fromarray(np.array(GREY, "f4") / 255).save(path)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_picture(name, tmp_path):
    original, save = SAVERS[name]
    original.convert("RGB").save(tmp_path / "clean.png")
    save(tmp_path / name)
    clean = read_photo(tmp_path / "clean.png", 64)
    assert clean.shape == (3, 52, 78)
    assert_close(read_photo(tmp_path / name, 64), clean, rtol=0, atol=0.04)


@pytest.mark.parametrize(
    ("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})]
)
def test_transparency_is_white(mode, options, tmp_path):
    Image.new(mode, (40, 40)).save(tmp_path / "clear.png", **options)
    assert read_photo(tmp_path / "clear.png", 32).eq(1).all()


def test_a_strip_keeps_a_cell_of_height(tmp_path):
    COLOUR.resize((2000, 5)).save(tmp_path / "strip.png")
    assert read_photo(tmp_path / "strip.png", 64).shape[1] == 32


def test_a_bad_file_is_named(tmp_path):
    COLOUR.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:1500])
    (tmp_path / "empty.png").touch()
    Image.fromarray(np.full((9, 9), 300, "f4")).save(tmp_path / "hot.tif")
    os.mkfifo(tmp_path / "pipe.jpg")
    COLOUR.save(tmp_path / "raw.nef", "tiff", tiffinfo={254: 1})
    COLOUR.save(tmp_path / "cut.avif")
    (tmp_path / "cut.avif").write_bytes((tmp_path / "cut.avif").read_bytes()[:-200])
    pyvips.Image.black(20_000, 16_000).write_to_file(tmp_path / "vast.png", bitdepth=1)
    causes = {
        "pipe.jpg": "regular file",
        "raw.nef": "camera raw",
        "cut.avif": "",
        "vast.png": "300 megapixels",
        "cut.jpg": "truncated",
        "empty.png": "format",
        "hot.tif": "outside",
        "no.jpg": "No such",
    }
    for name, cause in causes.items():
        with pytest.raises(UnreadableError, match=f"{name} cannot be read.*{cause}"):
            read_photo(tmp_path / name, 32)


def test_a_lossless_copy_of_a_large_jpeg_reads_the_same(tmp_path):
    Image.effect_noise((90, 60), 60).resize((1800, 1200)).convert("RGB").save(tmp_path / "a.jpg")
    Image.open(tmp_path / "a.jpg").save(tmp_path / "a.png")
    assert read_photo(tmp_path / "a.jpg", 64).equal(read_photo(tmp_path / "a.png", 64))


@pytest.mark.slow
def test_without_its_extra_a_heic_is_listed_with_the_command(add, tmp_path):
    add("a", 3), add("b", 2), add("b", 1, ".avif")
    shutil.copy(Path(__file__).with_name("turned.heic"), tmp_path / "photos/a/phone.jpg")
    program = """
import sys
sys.modules["pillow_heif"] = None
import orderless.folder
orderless.folder.load(sys.argv[1])
assert "pyvips" not in sys.modules
print(orderless.folder.survey("photos", "out", 32, progress=False).left_out)
"""
    command = [sys.executable, "-c", program, Path(__file__).with_name("saved_v1")]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert said.count("unreadable") == 1
    assert "a/phone.jpg" in said and "pip install pillow-heif" in said
