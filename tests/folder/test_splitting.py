import pytest
from PIL import Image

from orderless.folder import survey


def add_mirror_images(paths):
    for path in paths:
        mirrored = Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        mirrored.save(path.with_stem(f"{path.stem} mirrored"))


def test_a_photo_and_its_mirror_image_stay_on_one_side(add, tmp_path):
    add_mirror_images(add("gull", 12) + add("tern", 12))
    found = survey(tmp_path / "photos", tmp_path / "out", 48, progress=False)
    train, test = ({name.replace(" mirrored", "") for name in side.names} for side in found[:2])
    assert (len(train), len(test), len(found.test)) == (18, 6, 12)
    assert not train & test


def add_one_picture_thrice(add, name):
    (path,) = add(name, 1)
    for turn in (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180):
        Image.open(path).transpose(turn).save(path.with_stem(turn.name))


def test_a_class_of_one_picture_is_trained_on_but_not_tested(add, tmp_path):
    add("gull", 4)
    add_one_picture_thrice(add, "empty")
    with pytest.warns(UserWarning, match=r"no photo of 'empty' can be held out.*copies"):
        found = survey(tmp_path / "photos", tmp_path / "out", 48, progress=False)
    assert (found.train.labels.bincount().tolist(), found.test.labels.tolist()) == ([3, 3], [1])


def test_nothing_to_test_is_refused(add, tmp_path):
    add_one_picture_thrice(add, "gull")
    add_one_picture_thrice(add, "tern")
    with pytest.raises(ValueError, match="no photo of 'gull', 'tern' can be held out"):
        survey(tmp_path / "photos", tmp_path / "out", 48, progress=False)


def test_copies_count_neither_in_the_score_nor_in_choosing_alpha(run, tmp_path):
    training = sorted((tmp_path / "photos/train").glob("*/*.png"))
    add_mirror_images(training)
    Image.open(training[0]).rotate(180).save(tmp_path / "photos/test/=cat/a copy.png")
    found = run()
    left_out = [row["file"] for row in found.tables["predictions"] if not row["counted"]]
    assert left_out == ["test/=cat/a copy.png"]
    assert (len(found.survey.train), len(found.trial_labels)) == (24, 12)
