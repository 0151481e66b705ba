import pandas as pd

from orderless.lab.show.display import save_text_table


def test_a_name_is_never_a_formula(tmp_path):
    table = pd.DataFrame({"file": ["=1+1", "@é, b", "a=b"], "score": [-1.5, 2, 3]})
    save_text_table(table, tmp_path / "table.csv")
    saved = pd.read_csv(tmp_path / "table.csv")
    assert [*saved.file] == ["'=1+1", "'@é, b", "a=b"] and saved.score.equals(table.score)
