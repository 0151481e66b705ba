"""Every figure and table of the two papers has a committed counterpart."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import pandas as pd
import pytest
from PIL import Image

from lab.tools.manual import with_tables

FIGURES = Path(__file__).parents[1] / "figures"
PICTURES = [
    *("sorted_fig1", "sorted_fig2", "sorted_fig3", "sorted_fig4", "sorted_fig5"),
    *("alpha_fig1", "alpha_fig2", "alpha_fig3", "alpha_fig4", "alpha_fig5"),
    *("alpha_fig6", "alpha_fig7", "alpha_fig8", "alpha_fig9", "alpha_fig10"),
    *("alpha_fig2_other_sets", "alpha_fig7_other_sets"),
]
TABLES = ["sorted_table1", "sorted_table2_mnist", "sorted_table2_cifar", "alpha_table1"]
PHOTOS = {
    *("alpha_fig1", "alpha_fig2", "alpha_fig4", "alpha_fig7", "alpha_fig10", "alpha_contrast"),
    *("alpha_fig2_other_sets", "alpha_fig7_other_sets", "alpha_part_masks", "alpha_tour"),
    *("faithfulness_mark", "explorer", "reasons", "reasons_birds", "reasons_other_sets"),
    *("your_model_reasons", "which_pooling_reasons", "alpha_weights", "tour_own_model"),
    *(f"shortcuts_{each}" for each in ("planted", "edges", "edits", "alarms", "unlisted")),
    *("shortcuts_huskies", "shortcuts_bar", "report"),
}


@pytest.mark.parametrize("name", PICTURES)
def test_the_figure_exists_and_is_not_blank(name):
    with Image.open(FIGURES / f"{name}.{'jpg' if name in PHOTOS else 'png'}") as picture:
        assert picture.convert("L").entropy() > 0.5


@pytest.mark.parametrize("name", TABLES)
def test_the_table_has_measurements(name):
    assert pd.read_csv(FIGURES / f"{name}.csv").map(lambda cell: "±" in str(cell)).any(axis=None)


@pytest.mark.slow
def test_all_but_the_photos_redraw_without_data(checkout):
    for folder in ("notebooks", "data/results", "figures"):
        shutil.copytree(FIGURES.parent / folder, checkout / folder, dirs_exist_ok=True)
    command = [sys.executable, "-m", "lab.tools.redraw"]
    named = subprocess.check_output(command, text=True).partition("draws them:")[2].split()
    assert {Path(name).stem for name in named} == PHOTOS
    assert [path.name for path in (checkout / "data").iterdir()] == ["results"]
    for table in FIGURES.glob("*.csv"):  # so the committed ones are up to date
        assert rounding_aside(checkout / "figures" / table.name) == rounding_aside(table)


def rounding_aside(table):
    """An equation's gap of 1e-16 or so differs between processors."""
    return re.sub(r"relative gap,[^,]*", "relative gap,", table.read_text("utf-8"))


def test_the_manuals_tables_are_those_that_the_results_gave():
    pages = [path.read_text("utf-8") for path in FIGURES.parent.glob("docs/*.md")]
    assert sum(page.count(".csv -->\n| ") for page in pages) > 10
    assert [with_tables(page) for page in pages] == pages, "run: make figures"


def test_every_link_leads_to_a_file_and_a_heading():
    root = FIGURES.parent
    pages = [*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("notebooks/*.ipynb")]
    broken = []
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if "yours/" in path:  # make lab creates it
                continue
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def prose(page):
    if page.suffix == ".md":
        return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    return "\n".join(c.source for c in jupytext.read(page).cells if c.cell_type == "markdown")


def anchors(page):
    """As JupyterLab names a notebook's headings, and GitHub a page's."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    if page.suffix == ".md":
        headings = [re.sub(r"[^\w\- ]", "", heading.lower()) for heading in headings]
    return {heading.replace(" ", "-") for heading in headings}
