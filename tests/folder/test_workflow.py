import csv
import json
import os
import shutil

import pytest
from PIL import Image

from orderless.folder import load
from orderless.folder.findings import earlier_cues
from orderless.folder.ownership import REPORT_MARK


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_a_copy_is_listed_and_not_counted_and_new_photos_are_labelled(run, tmp_path):
    Image.open(tmp_path / "photos/train/=cat/photo 0.png").save(
        tmp_path / "photos/test/=cat/copy.jpg"
    )
    shutil.copytree(tmp_path / "photos/train/犬", tmp_path / "new")
    (tmp_path / "new/notes.txt").touch()
    found = run(unlabelled=tmp_path / "new")
    found.save()
    (pair,), out = table(tmp_path / "out/duplicates.csv"), tmp_path / "out"
    assert (pair["file"], pair["other file"]) == ("train/=cat/photo 0.png", "test/=cat/copy.jpg")
    assert pair["label"] == "'=cat"
    counted = [row for row in table(out / "predictions.csv") if row["counted"] == "True"]
    accuracy = sum(row["label"] == row["taken for"] for row in counted) / 4
    assert (
        len(counted) == 4 and json.loads((out / "summary.json").read_text())["accuracy"] == accuracy
    )
    decided = load(out).predict(found.unlabelled)
    assert [row["taken for"] for row in table(out / "labelled.csv")] == [
        ["'=cat", "犬"][k] for k in decided
    ]
    assert [row["file"] for row in table(out / "left_out.csv")] == ["new/notes.txt"]


def test_ignoring_a_cue_saves_the_mended_model(run, tmp_path):
    run().save()
    (found := run(ignore=0)).save()
    assert [row["ignored"] for row in table(tmp_path / "out/cues.csv")][:2] == ["True", "False"]
    assert load(tmp_path / "out").net.directions.equal(found.explainer.net.directions)
    first_seen = tmp_path / "photos" / earlier_cues(tmp_path / "out")[0]
    first_seen.rename(first_seen.with_stem(f"{first_seen.stem} renamed"))
    for ignore, message in [
        ("0", "have changed"),
        ("99", "names cue 99"),
        ("first", "cue numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(ignore=ignore)


def test_the_output_is_never_a_mix_of_two_runs(run, tmp_path, monkeypatch):
    run().save()
    out = tmp_path / "out"
    (out / "report.html").write_bytes(REPORT_MARK)
    for split in ("train", "test"):
        (tmp_path / "photos" / split / "犬").rename(tmp_path / "photos" / split / "oak")
    second = run()
    rename = os.rename
    states = []

    def watched(source, target):
        rename(source, target)
        runs = set()
        for name in ("model.json", "predictions.csv", "report.html"):
            if (out / name).exists():
                runs.add("second" if b"oak" in (out / name).read_bytes() else "first")
        states.append(runs)

    monkeypatch.setattr(os, "rename", watched)
    second.save()
    assert states[0] == {"first"} and states[-1] == {"second"}
    assert all(len(runs) == 1 for runs in states)


@pytest.mark.parametrize("start", ["", "=", "'=", "'", "\r"])
def test_any_name_is_one_cell_and_reads_back(run, tmp_path, start):
    photos = tmp_path / "photos"
    shutil.rmtree(photos / "test")
    for number, folder in enumerate(sorted(photos.glob("train/*"))):
        folder.rename(photos / f"{start}a\r=b\x0c{number}")
    for name in ["c\r", 'd"\n,e']:
        (photos / name).touch()
    found = run()
    found.save()
    with (tmp_path / "out/left_out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["file", "c\r", 'd"\n,e']
    names = [cue.examples[0].name for cue in found.cues]
    assert names and earlier_cues(tmp_path / "out") == dict(enumerate(names))
