"""Stored runs say when today's code or data is not what made them."""

import pickle

import miniature
import pytest

from lab.data import identity, tasks
from lab.data.download import DataError
from orderless.lab.script import run_script

NOTEBOOK = """# %% tags=["parameters"]
profile = "standard"

# %%
import functools
from dataclasses import dataclass
from lab.runs.code import Remembered
from lab.runs.study import Study
from lab.runs.sweep import sweep

RATE = 1

@dataclass(frozen=True)
class Run:
    seed: int = 0
    data: str = "drawn"

class Model:
    def step(self):
        return 2

@Remembered
def helper(seed):
    "Adds."
    return seed + RATE  # one

def fit(run, job):
    return [{"value": helper(run.seed) * Model().step()}]

sweep(Study("toy", profile, "cpu", False), "main", [Run()], lambda _: "net", fit)
"""


@pytest.fixture
def run(checkout, capsys):
    def edited(old="", new="", **parameters):
        identity._digest.cache_clear()
        tasks.Task.load.cache_clear()
        source = checkout / f"toy_{len([*checkout.glob('*.py')])}.py"
        source.write_text(NOTEBOOK.replace(old, new))
        run_script(source, parameters)
        return capsys.readouterr().out

    yield edited
    tasks.Task.load.cache_clear()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("RATE = 1", "RATE = 2", True),
        ("seed + RATE", "seed - RATE", True),
        ("return 2", "return 3", True),
        ("# one", "# two", False),
        ("Adds.", "Sums.", False),
        ("RATE = 1", "UNUSED = 5\n\n\nRATE = 1", False),
    ],
)
def test_an_edit_to_the_recipe_is_named(run, old, new, changed):
    run()
    printed = run(old, new)
    assert "1 runs loaded" in printed
    assert ("other code" in printed) == ('{"seed": 0, "data": "drawn"}' in printed) == changed


def test_other_photos_are_named_and_absent_ones_are_not(run, checkout):
    miniature.scenes(checkout / "data")
    scenes = '"drawn"', '"scenes"'
    run(*scenes)
    assert "other data" not in run(*scenes)
    photo = next((checkout / "data/Scene15").glob("train/*/*"))
    photo.write_bytes(photo.read_bytes()[::-1])
    assert "1 stored runs come from other data" in run(*scenes)
    (checkout / "data/Scene15").rename(checkout / "elsewhere")
    assert "other data" not in run(*scenes)


def test_other_files_never_give_mnists_stored_results(run, checkout):
    run('"drawn"', '"mnist"')
    miniature.digits(checkout / "data")
    with pytest.raises(DataError, match="from another data set"):
        run('"drawn"', '"mnist"')


def test_a_quick_sweep_must_be_able_to_travel(run):
    assert "1 trained" in run(profile="quick")
    with pytest.raises(pickle.PicklingError, match="helper"):
        run("@Remembered", "@functools.cache", profile="quick")
