import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.functional import rgb_to_grayscale

from lab.data.copies import CHANGES, altered
from orderless.influence.duplicates.search import find_copies, groups_of


def scenes(count, size=(96, 120)):
    coarse, fine = (
        F.interpolate(torch.rand(count, 3, cells, cells), size, mode="bicubic") for cells in (6, 16)
    )
    return list((0.7 * coarse + 0.3 * fine).clamp(0, 1))


def groups(pictures):
    return find_copies(pictures.__getitem__, len(pictures)).groups.tolist()


def noisy(picture):
    return picture + 0.005 * torch.randn_like(picture)


@pytest.mark.parametrize("change", CHANGES)
def test_each_copy_joins_its_original(change):
    originals = scenes(12)
    copies = [altered(picture, change, seed) for seed, picture in enumerate(originals)]
    assert groups(originals + copies) == 2 * list(range(12))


def test_changes_combine():
    first, second, third = scenes(3)
    turned_crop = first[:, 14:-14, 18:-18].flip(2).rot90(1, (1, 2))
    dim_grey = 0.5 * rgb_to_grayscale(second, 3)
    captioned = third.clone()
    captioned[:, -12:, 10:70] = torch.rand(12, 60).round()
    assert groups([first, second, third, turned_crop, dim_grey, captioned]) == [0, 1, 2, 0, 1, 2]


def test_two_long_bursts_of_one_scene_are_one_group_with_a_pair_for_every_frame():
    scene, other = scenes(2)
    frames = [noisy(view) for view in (scene, scene[:, 6:, 8:]) for _ in range(40)]
    copies = find_copies([*frames, other].__getitem__, 81)
    assert copies.groups.tolist() == [0] * 80 + [80]
    assert set(copies.pairs[copies.pairs[:, 0] < 40, 1].tolist()) >= set(range(40, 80))


def test_a_fixed_cameras_photos_differ_but_a_copy_of_one_is_found():
    (scene,) = scenes(1)
    photos = []
    for number, animal in enumerate(scenes(20, (14, 14))):
        top, left = 4 + 23 * (number // 5), 6 + 22 * (number % 5)
        photos.append(noisy(scene))
        photos[-1][:, top : top + 14, left : left + 14] = animal.round()
    assert groups([*photos, photos[7].flip(2)]) == [*range(20), 7]


@pytest.mark.parametrize("surround", ["margin", "frame"])
def test_a_shared_surround_makes_no_copies(surround):
    ground = torch.ones(3, 96, 120) if surround == "margin" else scenes(1)[0].round()
    photos = [ground.clone() for _ in range(20)]
    for photo, subject in zip(photos, scenes(20, (36, 40)), strict=True):
        photo[:, 30:66, 40:80] = 0.6 * subject
    assert groups(photos) == list(range(20))


def test_one_shape_in_two_colours_is_two_pictures():
    red, green = torch.ones(2, 3, 64, 64)
    red[1:, 20:40, 16:48] = 0
    green[::2, 20:40, 16:48] = 0
    assert groups([red, green, red.flip(1)]) == [0, 1, 0]


def test_blank_pictures_and_a_single_one_are_no_copies():
    assert groups([torch.zeros(3, 8, 8), torch.ones(3, 40, 40)]) == [0, 1]
    assert groups(scenes(1)) == [0]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
def test_groups_are_connected_components(pairs):
    expected = list(range(12))
    for first, second in pairs:
        low, high = sorted((expected[first], expected[second]))
        expected = [low if group == high else group for group in expected]
    assert groups_of(torch.tensor(pairs).long().view(-1, 2), 12).tolist() == expected


def test_subjects_at_a_fixed_cameras_rim_are_not_taken_for_captions():
    (scene,) = scenes(1)
    photos = [noisy(scene) for _ in range(8)]
    for number, animal in enumerate(scenes(8, (10, 12))):
        photos[number][:, 3:13, 8 + 13 * number : 20 + 13 * number] = animal.round()
    assert groups(photos) == list(range(8))
