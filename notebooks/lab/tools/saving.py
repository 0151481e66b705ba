"""`make lab`'s hook, so that reading a notebook does not change it."""

from typing import Any


def without_traces_of_reading(model: dict[str, Any], **_: Any) -> None:
    """JupyterLab notes Python's version and the cells that were unfolded, and then autosaves."""
    if model["type"] == "notebook":
        metadata = model["content"]["metadata"]
        if "language_info" in metadata:
            metadata["language_info"] = {"name": metadata["language_info"]["name"]}
        if "formats" not in metadata.get("jupytext", {}):  # then it only repeats jupytext.toml
            metadata.pop("jupytext", None)
        for cell in model["content"]["cells"]:
            fold_by_tag(cell["metadata"])


def fold_by_tag(cell_metadata: dict[str, Any]) -> None:
    """Have JupyterLab hide the code of a cell that is tagged "folded", until a click opens it."""
    cell_metadata.pop("jupyter", None)
    if "folded" in cell_metadata.get("tags", []):
        cell_metadata["jupyter"] = {"source_hidden": True}
