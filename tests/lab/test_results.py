import json
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from lab.runs import results

COMMITTED = Path(__file__).parents[2] / "data/results"


def record(key):
    facts = {"diverged": False, "seconds": 1.0, "device": "cpu"}
    return {"key": key, "config": {}, "rows": [{"error": 1.5}], **facts}


@pytest.mark.slow
def test_two_writers_lose_nothing(tmp_path):
    path, keys = tmp_path / "sweep.jsonl", [str(n) for n in range(40)]
    with ProcessPoolExecutor(2, get_context("spawn")) as writers:
        list(writers.map(results.store, [path] * len(keys), map(record, keys)))
    assert results.read_folder(tmp_path).keys() == set(keys)


def test_a_file_saved_by_a_windows_editor(tmp_path):
    path = tmp_path / "sweep.jsonl"
    results.store(path, record("a"))
    clean = results.read_file(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert results.read_file(path) == clean


@pytest.mark.parametrize(
    ("line", "message"),
    [("<<<<<<< HEAD", "line 2 of .* not a stored run"), (json.dumps({"format": 2}), "format 2")],
)
def test_a_bad_line_is_named_and_never_overwritten(tmp_path, line, message):
    path = tmp_path / "sweep.jsonl"
    results.store(path, record("a"))
    path.write_text(text := path.read_text() + line)
    with pytest.raises(ValueError, match=message):
        results.store(path, record("b"))
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("edited", "dirty"),
    [
        ("lib/orderless/a.py", True),
        ("notebooks/01.py", True),
        ("notebooks/lab/runs/a.py", True),
        ("notebooks/01.ipynb", False),
    ],
)
def test_a_run_from_edited_code_says_so(checkout, edited, dirty):
    path = checkout / edited
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("before")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["add", edited], ["commit", "--no-gpg-sign", "-m", "Add"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    path.write_text("after")
    assert results._commit.__wrapped__().endswith("-dirty") == dirty


def test_committed_results_open_and_come_from_real_data():
    quick_data = {"mnist-sample", "drawn", "drawn-belly"}
    synthetic = set()
    for path in COMMITTED.rglob("*.jsonl"):
        configs = [each["config"] for each in results.read_file(path)]
        assert configs, path
        if path.parent.name != "14_speed" and path.stem != "scale":  # they time random tensors
            setups = [each.get("setup", each.get("task", each)) for each in configs]
            if {setup["data"] for setup in setups} & quick_data:
                synthetic.add(path.relative_to(COMMITTED).as_posix())
    assert synthetic == {"08_parts/drawn.jsonl"}  # the control whose cue we planted
