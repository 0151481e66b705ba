"""Execute notebook 13 for `make report`, over an encrypted channel, as papermill's command cannot.

The parameters come in REPORT_* variables, so that any character in a path stays text.
"""

import os
import sys
from typing import Any

import papermill

from orderless.lab.paths import root
from orderless.lab.tools.execute import ENCRYPTED

TEXTS = ("folder", "output", "labels", "unlabelled", "ignore", "backbone")


def main() -> None:
    parameters: dict[str, Any] = {name: os.environ[f"REPORT_{name.upper()}"] for name in TEXTS}
    if size := os.environ["REPORT_SIZE"]:
        parameters["size"] = int(size) if size.isdecimal() else size  # the notebook names a bad one
    if (device := os.environ["REPORT_DEVICE"]) != "None":
        parameters["device"] = device
    notebook = root() / "notebooks/13_your_images.ipynb"
    try:
        papermill.execute_notebook(notebook, sys.argv[1], parameters, config=ENCRYPTED)
    except papermill.PapermillExecutionError as error:
        sys.exit(f"{error.ename}: {error.evalue}")


if __name__ == "__main__":
    main()
