import numpy as np
import pytest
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


SAVERS = {
    "upper.JPG": (COLOUR, lambda path: COLOUR.save(path, quality=95)),
    "a.webp": (COLOUR, lambda path: COLOUR.save(path, lossless=True)),
    "cmyk.jpg": (COLOUR, lambda path: COLOUR.convert("CMYK").save(path, quality=95)),
    "opaque.png": (COLOUR, lambda path: COLOUR.convert("RGBA").save(path)),
    "really a png.jpg": (COLOUR, lambda path: COLOUR.save(path, "png")),
    "phone.jpg": (COLOUR, turned),
    "huge.jpg": (COLOUR, lambda path: COLOUR.resize((8490, 5660), Image.NEAREST).save(path)),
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
    causes = {
        "cut.jpg": "truncated",
        "empty.png": "format",
        "hot.tif": "outside",
        "no.jpg": "No such",
    }
    for name, cause in causes.items():
        with pytest.raises(UnreadableError, match=f"{name} cannot be read.*{cause}"):
            read_photo(tmp_path / name, 32)
