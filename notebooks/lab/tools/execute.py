"""Execute notebooks with papermill: `make run`.

The .py side is the source. The executed copy goes to build/<profile>/, and a `standard` run also
replaces the committed .ipynb with a tidied copy.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import jupytext
import nbformat
import papermill
from nbformat import NotebookNode
from traitlets.config import Config

from lab.paths import root
from lab.runs.study import PROFILES
from lab.show.progress import PROGRESS_LINE
from lab.tools.saving import fold_by_tag
from orderless.files import replacing

WIDGET = "application/vnd.jupyter.widget-view+json"
# Without the blank lines, jupytext sees a conflict and refuses a notebook newer than its script.
KEPT = ("tags", "lines_to_next_cell")
ENCRYPTED = Config(KernelManager={"transport_encryption": "auto"})


def execute(source: Path, profile: str) -> None:
    executed = root() / "build" / profile / f"{source.stem}.ipynb"
    executed.parent.mkdir(parents=True, exist_ok=True)
    print(f"== {source.stem}, profile {profile}", flush=True)
    nbformat.write(jupytext.read(source), executed)
    notebook = papermill.execute_notebook(
        executed,
        executed,
        {"profile": profile},
        cwd=source.parent,
        progress_bar=False,
        config=ENCRYPTED,
        stdout_file=sys.stdout,
        stderr_file=sys.stderr,
    )
    if profile == "standard":
        with replacing(source.with_suffix(".ipynb")) as file:
            file.write(f"{nbformat.writes(tidied(notebook))}\n".encode())
    print(f"== {source.stem} took {notebook.metadata.papermill.duration:.0f} s", flush=True)


def tidied(notebook: NotebookNode) -> NotebookNode:
    """Drop progress bars and papermill's traces. Warnings stay, so that someone mends them."""
    cells = [c for c in notebook.cells if "injected-parameters" not in c.metadata.get("tags", [])]
    count = 0
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"
        cell.metadata = {key: cell.metadata[key] for key in KEPT if key in cell.metadata}
        if not cell.metadata.get("tags"):  # papermill gives every cell a list
            cell.metadata.pop("tags", None)
        fold_by_tag(cell.metadata)
        if cell.cell_type == "code":
            count += 1
            cell.execution_count, cell.outputs = count, _tidied_outputs(cell.outputs, count)
    metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    return nbformat.v4.new_notebook(cells=cells, metadata=metadata)


def _tidied_outputs(outputs: list[NotebookNode], count: int) -> list[NotebookNode]:
    kept: list[NotebookNode] = []
    for stream, group in groupby(outputs, lambda output: output.get("name")):
        if stream is None:
            kept += group
        elif (text := PROGRESS_LINE.sub("", "".join(output.text for output in group))).strip():
            kept.append(nbformat.v4.new_output("stream", name=stream, text=text))
    for output in kept:
        output.get("data", {}).pop(WIDGET, None)  # without its kernel it would show as an error
        if "execution_count" in output:
            output.execution_count = count
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description="Execute notebooks with papermill.")
    parser.add_argument("names", nargs="*", help="such as 02 or 02_mnist; default: all")
    parser.add_argument("--profile", choices=PROFILES, default="quick")
    parser.add_argument("--jobs", type=int, default=1, help="notebooks to run at once")
    arguments = parser.parse_args()
    every = sorted((root() / "notebooks").glob("[0-9]*.py"))
    chosen = []
    for name in arguments.names or [""]:
        matches = [source for source in every if source.stem.startswith(Path(name).stem)]
        if not matches:
            parser.error(f"no notebook {name!r} among {', '.join(path.stem for path in every)}")
        chosen += matches
    run = partial(execute, profile=arguments.profile)
    try:
        if arguments.jobs == 1:
            list(map(run, chosen))
        else:
            with ProcessPoolExecutor(arguments.jobs) as workers:
                list(workers.map(run, chosen))
    except papermill.PapermillExecutionError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
