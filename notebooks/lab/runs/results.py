"""Finished runs, as JSON lines. The format is described in docs/formats.md."""

import hashlib
import json
import platform
import shutil
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from lab.paths import root
from orderless.files import replacing

FORMAT = 1
Record = dict[str, Any]


def run_key(config: dict[str, Any], structure: str) -> str:
    """A run's identity: its whole configuration and its network's printed structure."""
    # Torch versions differ in whether they print this default.
    identity = json.dumps([config, structure.replace(", bias=True", "")], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def read_folder(folder: Path) -> dict[str, Record]:
    """Every run stored in a notebook's folder, by key; the newest, if there are several."""
    records = [record for path in folder.glob("*.jsonl") for record in read_file(path)]
    return {record["key"]: record for record in sorted(records, key=lambda r: r["finished"])}


def read_file(path: Path) -> list[Record]:
    lines = enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1)
    return [_parse(line, f"line {number} of {path}") for number, line in lines if line.strip()]


def _parse(line: str, place: str) -> Record:
    try:
        record = json.loads(line)
        version = record["format"]
    except (ValueError, KeyError, TypeError):
        record, version = {}, FORMAT
    if version != FORMAT:
        raise ValueError(f"{place} has format {version!r}, not {FORMAT}; upgrade orderless")
    if not record.keys() >= {"key", "config", "rows", "diverged", "seconds", "device", "finished"}:
        raise ValueError(
            f"{place} is not a stored run; restore the file from git, "
            "or delete the line to train that run again"
        )
    return record


def store(path: Path, record: Record) -> None:
    """Add a run, or replace the one with its key. Safe among several writers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"format": FORMAT, **record, "finished": datetime.now(UTC).isoformat()}
    with FileLock(path.with_suffix(".lock")), replacing(path) as file:
        earlier = read_file(path) if path.exists() else []
        records = [*(other for other in earlier if other["key"] != record["key"]), record]
        lines = (json.dumps(each, separators=(",", ":"), allow_nan=False) for each in records)
        file.write("".join(f"{line}\n" for line in lines).encode())


def provenance(device: torch.device, threads: int) -> dict[str, Any]:
    return {
        "device": device_name(device),
        "threads": threads,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "commit": _commit(),
    }


@cache  # a process goes on running the code that it started with
def _commit() -> str | None:
    commit = _git("rev-parse", "--short=10", "HEAD")
    edited = _git("status", "--porcelain", "-uno", "--", "lib", "notebooks/lab", "notebooks/*.py")
    return commit + ("-dirty" if edited else "") if commit else None


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities()["cpu_name"]) if device.type == "cpu" else device.type


def _git(*arguments: str) -> str:
    if not (root() / ".git").exists() or not shutil.which("git"):
        return ""
    command = ["git", "--no-optional-locks", "-C", str(root()), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
