"""`make report`: execute notebook 13, and write it as one page in the output folder.

The kernel is reached over an encrypted channel, which papermill's command cannot do.
The parameters come in REPORT_* variables, so that any character in a path stays text.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import papermill
from nbconvert import HTMLExporter
from nbformat import NotebookNode
from traitlets.config import Config

from lab.paths import root
from lab.tools.execute import ENCRYPTED, tidied
from orderless.files import replacing, status_of
from orderless.folder.ownership import REPORT, check_output

TEXTS = ("folder", "output", "labels", "unlabelled", "ignore", "backbone")
CELL_COUNTER = {"bar_format": "Step {n} of {total}", "leave": False}  # short, so a bar covers it
PAGE_SETTINGS = {
    "TagRemovePreprocessor": {"remove_cell_tags": ["not-in-report"]},
    "ClearMetadataPreprocessor": {"enabled": True},
    "TemplateExporter": {
        "exclude_input": True,
        "exclude_input_prompt": True,
        "exclude_output_prompt": True,
    },
    "HTMLExporter": {"mathjax_url": "", "require_js_url": ""},  # the page needs no network
}


def main() -> None:
    report = Path(os.environ["REPORT_OUTPUT"]).expanduser() / REPORT
    notebook = root() / "notebooks/13_your_images.ipynb"
    try:
        check_output(report.parent)
    except (FileExistsError, ValueError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    earlier = status_of(report)  # the notebook deletes an earlier run's report
    with tempfile.TemporaryDirectory() as scratch:
        try:
            executed = papermill.execute_notebook(
                notebook,
                Path(scratch, "report.ipynb"),
                _parameters(),
                config=ENCRYPTED,
                progress_bar=CELL_COUNTER,
                stderr_file=sys.stderr,
            )
        except papermill.PapermillExecutionError as error:
            sys.exit(f"{error.ename}: {error.evalue}")
        check_output(report.parent, [REPORT])  # the run may have taken hours
        with replacing(report, like=earlier) as file:
            file.write(_page(tidied(executed)).encode())
    print("The report is", report)


def _page(notebook: NotebookNode) -> str:
    """The notebook's prose and results as HTML, without its code."""
    exporter = HTMLExporter(config=Config(PAGE_SETTINGS))
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": "report"}})
    return page


def _parameters() -> dict[str, Any]:
    """The notebook's parameters, from the environment."""
    parameters: dict[str, Any] = {name: os.environ[f"REPORT_{name.upper()}"] for name in TEXTS}
    if size := os.environ["REPORT_SIZE"]:
        parameters["size"] = int(size) if size.isdecimal() else size  # the notebook names a bad one
    if (device := os.environ["REPORT_DEVICE"]) != "None":
        parameters["device"] = device
    return parameters


if __name__ == "__main__":
    main()
