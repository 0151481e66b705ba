import shutil
from pathlib import Path

import numpy as np
import pytest
import pyvips
from PIL import Image

from orderless.folder import load, read_photo, survey

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def write(path, values):
    """Save 16-bit values (H, W) or (H, W, bands)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = "grey16" if values.ndim == 2 or values.shape[2] < 3 else "rgb16"
    pyvips.Image.new_from_array(values.astype("u2"), interpretation=kind).write_to_file(path)
    return path


def noise(seed, top, shape=(64, 64)):
    return np.random.default_rng(seed).integers(0, top + 1, shape)


def by_name(found):
    images = {}
    for photos in (found.train, found.test):
        for index, name in enumerate(photos.names):
            images[name] = photos[index][0]
    return images


@pytest.mark.parametrize("white", [63, 1023, 4095, 16383, 65535])
@pytest.mark.parametrize(
    ("suffix", "shape"), [("tif", (64, 64)), ("png", (64, 64, 3)), ("tif", (64, 64, 3))]
)
def test_a_folder_has_one_scale(add, tmp_path, white, suffix, shape):
    ordinary = add("a", 3)[0]
    for seed, top in enumerate([white, white, white // 4]):
        write(tmp_path / f"photos/b/{seed}.{suffix}", noise(seed, top, shape))
    images = by_name(survey(tmp_path / "photos", tmp_path / "out", 64, progress=False))
    assert images[f"b/0.{suffix}"].mean() == pytest.approx(0.5, abs=0.015)
    assert images[f"b/2.{suffix}"].mean() == pytest.approx(0.125, abs=0.015)
    assert images[f"a/{ordinary.name}"].equal(read_photo(ordinary, 64))


def test_later_photos_are_read_on_the_saved_scale(run, tmp_path):
    write(tmp_path / "photos/train/犬/deep.tif", RAMP * 4095)
    dark = write(tmp_path / "new/dark.png", RAMP * 1023)
    found = run(unlabelled=dark.parent)
    found.save()
    photos = load(tmp_path / "out").train_set
    assert photos.read(dark).equal(found.unlabelled[0][0])
    assert photos.read(dark).max() == pytest.approx(0.25, abs=0.01)
    with pytest.warns(UserWarning, match="up to 8190, but white is 4095"):
        bright = photos.read(write(tmp_path / "bright.png", RAMP * 8190))
    assert bright[:, 33:].eq(1).all()


@pytest.mark.parametrize("kind", ["plain", "stuck pixel", "alpha 4095", "alpha 65535", "32 bits"])
def test_a_lone_photo_keeps_its_contrast(tmp_path, kind):
    values = RAMP * 4095
    if kind == "stuck pixel":
        values[5, 5] = 65535
    if kind.startswith("alpha"):
        values = np.dstack([values, np.full_like(values, int(kind.split()[1]))])
    path = write(tmp_path / "a.tif", values)
    if kind == "32 bits":
        Image.fromarray(values.astype("i4")).save(path)
    assert read_photo(path, 64).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("floats", [False, True])
def test_files_too_dim_for_the_folders_scale_are_not_called_one_picture(add, tmp_path, floats):
    add("a", 3), add("b", 3)
    folder = tmp_path / "photos/a"
    write(folder / "bright.tif", RAMP * 60000)
    for seed in range(2):
        path = write(folder / f"dim {seed}.tif", noise(seed, 50))
        if floats:
            Image.fromarray((noise(seed, 50) / 65535).astype("f4")).save(path)
    shutil.copy(folder / "dim 0.tif", folder / "twin.tif")
    left_out = survey(folder.parent, tmp_path / "out", 64, progress=False).left_out
    assert left_out["a/twin.tif"].startswith("repeated")
    assert left_out["a/dim 1.tif"].startswith("too faint")
    assert left_out["a/dim 1.tif"].endswith("a/bright.tif reaches 60000")


@pytest.mark.parametrize("big_tiff", [False, True])
def test_a_tiffs_band_is_transparency_only_if_it_is_marked(tmp_path, big_tiff):
    for mode, expected in [("RGBX", [200, 100, 10]), ("RGBA", [255, 255, 255])]:
        Image.new(mode, (40, 40), (200, 100, 10, 0)).save(tmp_path / "a.tif", big_tiff=big_tiff)
        assert (read_photo(tmp_path / "a.tif", 32)[:, 9, 9] * 255).round().tolist() == expected


def drawing(colour):
    sheet = Image.new("RGBA", (64, 64), (*colour, 0))
    sheet.paste((*colour, 255), (8, 8, 24, 56))
    return sheet


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("colour", [(255, 255, 255), (250, 240, 220), (128, 128, 128), (0, 0, 0)])
def test_a_drawing_of_any_colour_shows_on_its_ground(tmp_path, mode, colour):
    drawing(colour).convert(mode).save(tmp_path / "a.png")
    image = read_photo(tmp_path / "a.png", 64)
    assert (image[:, 32, 16] - image[:, 32, 48]).abs().min() > 0.45


def test_a_version_1_model_reads_later_photos_as_it_was_trained_to(tmp_path):
    photos = load(Path(__file__).with_name("saved_v1")).train_set
    deep = write(tmp_path / "deep.tif", RAMP * 4095)
    assert photos.read(deep).max() == pytest.approx(1 / 16, abs=0.01)
    drawing((255, 255, 255)).save(tmp_path / "white.png")
    Image.new("RGBX", (40, 40), (9, 9, 9, 0)).save(tmp_path / "band.tif")
    for name in ("white.png", "band.tif"):
        assert photos.read(tmp_path / name).eq(1).all()


@pytest.mark.parametrize("kind", ["Ultra HDR", "MPO"])
def test_a_jpeg_with_a_second_picture_is_an_ordinary_one(tmp_path, monkeypatch, kind):
    path = tmp_path / "phone.jpg"
    photo = Image.new("RGB", (80, 60), (120, 120, 120))  # grey is the same in any profile
    if kind == "MPO":
        photo.save(path, "mpo", save_all=True, append_images=[Image.new("RGB", (80, 60))])
    else:
        linear = pyvips.Image.new_from_array(np.array(photo), interpretation="srgb")
        linear.colourspace("scrgb").uhdrsave(path)
    with Image.open(path) as first:
        expected = np.array(first).mean((0, 1)) / 255
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # beyond Pillow, as 200 megapixels are
    assert read_photo(path, 32).mean((1, 2)).tolist() == pytest.approx(expected, abs=0.06)
