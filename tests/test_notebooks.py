"""The committed notebooks, and the program that executes them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import papermill
import pytest
from huggingface_hub.constants import HF_HOME
from PIL import Image

from lab.tools.saving import fold_by_tag

ROOT = Path(__file__).parents[1]
NAMES = sorted({path.stem for path in (ROOT / "notebooks").glob("[0-9]*")})
HEADER = "".join((ROOT / "notebooks/02_mnist.py").read_text("utf-8").splitlines(True)[:8])


def cells(path):
    """`jupytext --diff` exits 0 on a drifted pair, so compare what it reads."""
    notebook = jupytext.read(path)
    if path.suffix == ".py":  # that side has the tag alone
        for cell in notebook.cells:
            fold_by_tag(cell.metadata)
    return [(c.cell_type, c.source, c.metadata) for c in notebook.cells]


@pytest.mark.parametrize("name", NAMES)
def test_the_pair_agrees(name):
    source = ROOT / "notebooks" / f"{name}.py"
    advice = f"run: make run PROFILE=standard NB={name}"
    assert cells(source) == cells(source.with_suffix(".ipynb")), advice


@pytest.mark.parametrize("name", NAMES)
def test_committed_outputs_are_standard_and_clean(name):
    notebook = jupytext.read(ROOT / "notebooks" / f"{name}.ipynb")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in code)
    outputs = [output for cell in code for output in cell.outputs]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    texts = [o.get("text") or o.data["text/plain"] for o in outputs]
    assert any("profile standard" in text for text in texts)
    noise = re.search(
        r"\\r|it/s|profile quick|/(home|Users|tmp|root|work)/|\.venv", json.dumps(texts)
    )
    assert not noise


@pytest.mark.parametrize("served", ["", "notebooks"])
def test_jupyter_opens_a_notebook_and_saves_its_pair(served, tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    source = tmp_path / "notebooks/02_mnist.py"
    before = source.read_text("utf-8")
    os.utime(source, (0, 0))  # older than the notebook, as after `make run`
    server = jupytext.TextFileContentsManager(root_dir=str(tmp_path / served))
    path = source.with_suffix(".ipynb").relative_to(tmp_path / served).as_posix()
    model = server.get(path)
    model["content"].cells[-1].source += " Edited."
    server.save(model, path)
    assert source.read_text("utf-8") == f"{before.rstrip()} Edited.\n"


def execute(checkout, code, *arguments):
    parameters = '# %% tags=["parameters"]\nprofile = "standard"\n\n'
    (checkout / "notebooks/01_toy.py").write_text(f"{HEADER}{parameters}# %%\n{code}\n")
    command = [sys.executable, "-m", "lab.tools.execute", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_a_failed_assertion_fails_the_run(checkout):
    done = execute(checkout, 'assert profile != "quick", "the claim is false"', "--jobs", "2")
    assert done.returncode == 1
    assert "the claim is false" in done.stderr
    assert not (checkout / "notebooks/01_toy.ipynb").exists()


@pytest.mark.slow
def test_progress_is_shown_but_not_saved(checkout):
    code = (
        "from lab.show.progress import progress\n"
        "from tqdm import tqdm\n"
        'numbers = list(tqdm(range(5), "on stderr", leave=False))\n'
        'print(sum(progress(numbers, description="adding")))'
    )
    done = execute(checkout, code, "--profile", "standard", "01")
    assert "adding:" in done.stdout and "encryption" not in done.stderr
    saved = checkout / "notebooks/01_toy.ipynb"
    assert [output.text for output in jupytext.read(saved).cells[-1].outputs] == ["10\n"]
    assert cells(saved) == cells(saved.with_suffix(".py"))


@pytest.mark.slow
def test_a_misspelt_papermill_parameter_is_an_error(checkout):
    nbformat.write(jupytext.read(ROOT / "notebooks/02_mnist.py"), checkout / "in.ipynb")
    with pytest.raises(papermill.PapermillExecutionError, match="no parameter seed, only profile"):
        papermill.execute_notebook("in.ipynb", "out.ipynb", {"profile": "quick", "seed": 1})


@pytest.mark.slow
def test_make_report_passes_any_text_on(tmp_path):
    photos, names = tmp_path / "it's $(my) photos", ["<b>$a$", "犬 & co"]
    for number in range(12):
        (photos / names[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 40), 10 + 80 * (number % 2)).save(
            photos / names[number % 2] / f"{number}.png"
        )
    settings = [
        "VENV=",
        f"PYTHON={sys.executable}",
        "SIZE=32",
        "BACKBONE=resnet18.a1_in1k",
        "EPOCHS=1",
    ]
    command = ["make", "report", *settings, f"FOLDER={photos}", "OUTPUT=~/results $x"]
    variables = os.environ | {"HOME": str(tmp_path), "HF_HOME": HF_HOME}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "results $x/report.html").read_text("utf-8")
    assert "&lt;b&gt;$a$" in page and "犬 &amp; co" in page and names[0] not in page
    assert "--epochs=1" in page and "Reading photos" in done.stderr


@pytest.mark.slow
def test_papermill_runs_a_copy_of_the_photos_notebook_and_it_writes_the_report(checkout):
    for number in range(12):
        (folder := checkout / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 40), 10 + 80 * (number % 2)).save(folder / f"{number}.png")
    nbformat.write(jupytext.read(ROOT / "notebooks/13_your_images.py"), "in.ipynb")
    given = {"folder": "photos", "output": "out", "size": 32, "profile": "quick"}
    papermill.execute_notebook("in.ipynb", "done.ipynb", given)
    assert "in these photos" in (checkout / "out/report.html").read_text("utf-8")
    with pytest.raises(papermill.PapermillExecutionError, match="no parameter fodler"):
        papermill.execute_notebook("in.ipynb", "done.ipynb", {"fodler": "photos"})
