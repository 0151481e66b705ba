"""The explainer's file: safetensors with a version and a checksum. See docs/formats.md."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orderless.files import replacing

FORMAT, VERSION = "orderless.explainer", 2


def write(path: Path, tensors: dict[str, Tensor], settings: dict[str, Any], version: int) -> None:
    from safetensors.torch import save

    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(settings)
    metadata = {"format": FORMAT, "version": str(version), "settings": text}
    with replacing(path) as file:
        file.write(save(plain, metadata | {"crc32": _checksum(plain, text)}))


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"there is no saved explainer at {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            # Copied, because the file's own pages would change if someone overwrote it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a saved explainer: {error}") from None
    if metadata.get("crc32") != _checksum(tensors, metadata.get("settings", "")):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return tensors, json.loads(metadata["settings"])


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a saved explainer")
    if metadata.get("version") not in [*map(str, range(1, VERSION + 1))]:
        raise ValueError(
            f"{path} has format version {metadata.get('version')}, but this orderless reads "
            f"up to version {VERSION}. Upgrade orderless to open newer files."
        )


def _checksum(tensors: dict[str, Tensor], settings: str) -> str:
    crc = zlib.crc32(settings.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
