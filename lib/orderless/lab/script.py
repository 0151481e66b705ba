"""Run a notebook's .py side with parameters, and without Jupyter.

python -m orderless.lab.script notebooks/11_from_scratch.py profile=paper seeds=2
"""

import argparse
import ast
import re
import sys
from pathlib import Path
from typing import Any

PARAMETERS_CELL = re.compile(r'^# %% tags=\["parameters"\]\n.*?(?=^# %%)', re.DOTALL | re.MULTILINE)


def run_script(source: Path, parameters: dict[str, Any]) -> None:
    """Run a notebook's cells in this process, with `parameters` in place of their defaults."""
    text = source.read_text("utf-8-sig")
    cell = PARAMETERS_CELL.search(text)
    if not cell:
        raise ValueError(f"{source} has no cell that is tagged as its parameters")
    defaults: dict[str, Any] = {}
    exec(cell[0], {}, defaults)
    if unknown := sorted(parameters.keys() - defaults.keys()):
        raise ValueError(f"{source.name} has no parameter {unknown[0]}, only {', '.join(defaults)}")
    folder = str(source.resolve().parent)
    if folder not in sys.path:  # as `python script.py` does, so that `lab` is found beside it
        sys.path.insert(0, folder)
    # Blank lines in the cell's place keep the line numbers of a traceback true.
    rest = text.replace(cell[0], "\n" * cell[0].count("\n"))
    exec(compile(rest, source, "exec"), {"__name__": "__main__", **defaults, **parameters})


def _parameter(argument: str) -> tuple[str, Any]:
    name, value = argument.split("=", 1)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a notebook's .py side with parameters.")
    parser.add_argument("source", type=Path)
    parser.add_argument("parameters", nargs="*", type=_parameter, metavar="NAME=VALUE")
    arguments = parser.parse_args()
    run_script(arguments.source, dict(arguments.parameters))


if __name__ == "__main__":
    main()
