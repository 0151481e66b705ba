"""`model.json`, which names every other part of a saved folder. See docs/formats.md."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

FORMAT = "orderless.folder"
VERSION = 2
INDEX = "model.json"
FIELDS = {
    "explainer": str,
    "backbone": str,
    "options": dict,
    "size": int,
    "class_names": list,
    "photos": list,
}


def read_index(folder: Path) -> dict[str, Any]:
    """The fields of the folder's index, checked. Any fault is an error that names the file."""
    path = folder / INDEX
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} has no {INDEX}; name the folder that a model was saved to"
        )
    try:
        index = json.loads(path.read_bytes())
        kind = index["format"]
        version = float(index["version"])
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged on line {error.lineno}: {error.msg}") from None
    except (ValueError, KeyError, TypeError):
        kind = None
    if kind != FORMAT:
        raise ValueError(f"{path} is damaged, or was not written by orderless; use another folder")
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {version:g}, but this orderless reads up to version "
            f"{VERSION}. Upgrade orderless to open newer files."
        )
    if field := _bad_field(index):
        raise ValueError(f"{path} is damaged: {field!r} is missing, or has an impossible value")
    index["version"] = int(version)
    return index


def _bad_field(index: dict[str, Any]) -> str | None:
    """The name of the first field that `save` cannot have written."""
    for field, kind in FIELDS.items():
        if not isinstance(index.get(field), kind):
            return field
    if not _is_file_name(index["explainer"]):
        return "explainer"
    if index["size"] < 1:
        return "size"
    if not isinstance(index.get("files", {}), dict):
        return "files"
    white = index.get("white")
    if white is not None and white not in range(1, 2**16):
        return "white"
    labels = range(len(index["class_names"]))
    for photo in index["photos"]:
        match photo:
            case {"copy": copy, "name": str(), "label": label}:
                if _is_file_name(copy) and label in labels:
                    continue
        return "photos"
    return None


def _is_file_name(name: Any) -> bool:
    """Whether it stays inside its folder. Windows' rules catch both slashes, and drives."""
    if not isinstance(name, str) or name in ("", ".."):
        return False
    return PureWindowsPath(name).name == name
