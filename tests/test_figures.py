"""Every figure and table of the two papers has a committed counterpart."""

from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

FIGURES = Path(__file__).parents[1] / "figures"
PICTURES = [
    *("sorted_fig1", "sorted_fig2", "sorted_fig3", "sorted_fig4", "sorted_fig5"),
    *("alpha_fig1", "alpha_fig2", "alpha_fig3", "alpha_fig4", "alpha_fig5"),
    *("alpha_fig6", "alpha_fig7", "alpha_fig8", "alpha_fig9", "alpha_fig10"),
    *("alpha_fig2_other_sets", "alpha_fig7_other_sets"),
]
TABLES = ["sorted_table1", "sorted_table2_mnist", "sorted_table2_cifar", "alpha_table1"]


@pytest.mark.parametrize("name", PICTURES)
def test_the_figure_exists_and_is_not_blank(name):
    with Image.open(FIGURES / f"{name}.png") as picture:
        assert picture.convert("L").entropy() > 0.5


@pytest.mark.parametrize("name", TABLES)
def test_the_table_has_measurements(name):
    assert pd.read_csv(FIGURES / f"{name}.csv").map(lambda cell: "±" in str(cell)).any(axis=None)
