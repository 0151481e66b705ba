"""What `examine` found, as tables and as an output folder."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orderless.folder.bundle import check_room, write_folder
from orderless.folder.ownership import FIGURES, RESULTS, SUMMARY
from orderless.folder.reading import PhotoSet
from orderless.folder.survey import Survey
from orderless.influence import Cues, Explainer
from orderless.influence.audit import Duplicate, Item, Suspect, unfamiliar
from orderless.influence.describing import Described

COLUMNS = {
    "predictions": ("file", "label", "taken for", "probability", "unfamiliar", "counted"),
    "suspects": ("file", "label", "taken for", "β over the mean", "split", "margin"),
    "duplicates": (
        "file",
        "label",
        "split",
        "other file",
        "other label",
        "other split",
        "likeness",
    ),
    "cues": ("cue", "class", "share", "coverage", "first seen in", "ignored"),
    "left_out": ("file", "why it is left out"),
    "labelled": ("file", "taken for", "probability", "unfamiliar"),
}
SUSPECT = 0.5  # the margin from which a label is suspect
# What a spreadsheet would run. Apostrophes before it count, so that adding one can be undone.
FORMULA = r"'*[=+\-@\t\r]"


@dataclass(frozen=True, eq=False)
class Findings:
    output: Path
    survey: Survey
    backbone: str
    options: dict[str, Any]
    alpha: float
    trials: dict[float, Tensor]  # cross-validated logits at each α
    trial_labels: Tensor
    explainer: Explainer
    own_beta: Tensor  # each training photo's, for its label
    test: Described
    cues: Cues  # of the model before any is ignored, so that their numbers stay
    ignored: list[int]
    duplicates: list[Duplicate]
    counted: Tensor  # the test photos in the score: those that copy no training or earlier photo
    doubted: list[Suspect]  # every photo whose label is not the likeliest
    unlabelled: PhotoSet | None
    labels: Path | None = None  # the table that gave the classes

    @cached_property
    def probabilities(self) -> Tensor:
        """(test photos, classes)."""
        return self._probabilities(self.test)

    @property
    def suspects(self) -> list[Suspect]:
        return [each for each in self.doubted if each.margin >= SUSPECT]

    @cached_property
    def summary(self) -> dict[str, float]:
        labels = self.test.labels[self.counted]
        right = (self.probabilities[self.counted].argmax(1) == labels).double()
        balanced = torch.stack([right[labels == label].mean() for label in labels.unique()]).mean()
        return {"accuracy": float(right.mean()), "balanced": float(balanced), "alpha": self.alpha}

    def photo(self, item: Item) -> tuple[Tensor, str, str]:
        """Its pixels, file name and class."""
        return getattr(self.survey, item.split)[item.number][0], *self._named(item)

    @cached_property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Rows by the names of the CSV files."""
        classes = self.explainer.class_names
        decided = zip(self._decisions(self.test), self.counted.tolist(), strict=True)
        rows: dict[str, Any] = {
            "predictions": [
                (*self._named(Item("test", k)), *row, c) for k, (row, c) in enumerate(decided)
            ],
            "suspects": self._suspect_rows(),
            "duplicates": [
                (*self._named(a), a.split, *self._named(b), b.split, round(likeness, 3))
                for a, b, likeness in self.duplicates
            ],
            "cues": [
                (
                    n,
                    classes[c.label],
                    round(c.share, 3),
                    round(c.coverage, 3),
                    c.examples[0].name,
                    n in self.ignored,
                )
                for n, c in enumerate(self.cues)
            ],
            "left_out": self.survey.left_out.items(),
        }
        if self.unlabelled is not None:
            labelled = self._decisions(self.explainer.describe(self.unlabelled))
            rows["labelled"] = [
                (name, *row) for name, row in zip(self.unlabelled.names, labelled, strict=True)
            ]
        return {
            name: [dict(zip(COLUMNS[name], row, strict=True)) for row in own]
            for name, own in rows.items()
        }

    def save(self, figures: str | os.PathLike | None = None) -> None:
        """Write the model and the tables. Whenever this is stopped, the folder holds one run's.

        Args:
            figures: a folder with the notebook's figures, to be saved with them.
        """
        check_results(self.output, self.backbone, self.labels, self.unlabelled is not None)
        results = {SUMMARY: json.dumps({"version": 1, **self.summary}).encode()}
        for table, rows in self.tables.items():
            results[f"{table}.csv"] = _table_bytes(COLUMNS[table], rows)
        for name in FIGURES:
            if figures is not None and Path(figures, name).exists():
                results[name] = Path(figures, name).read_bytes()
        outdated = [name for name in RESULTS if not _same_file(self.output / name, self.labels)]
        write_folder(self.explainer, self.output, self.backbone, self.options, results, outdated)
        if self.unlabelled is None:
            self.survey.prune()
        else:
            self.survey.prune(self.unlabelled)

    def _named(self, item: Item) -> tuple[str, str]:
        photos = getattr(self.survey, item.split)
        return photos.names[item.number], photos.class_names[photos.labels[item.number]]

    def _probabilities(self, photos: Described) -> Tensor:
        return self.explainer.net.classifier(photos.descriptors).detach().cpu().double().softmax(1)

    def _decisions(self, photos: Described) -> list[tuple[str, float, bool]]:
        confidence, decided = (each.tolist() for each in self._probabilities(photos).max(1))
        strange = unfamiliar(self.explainer, photos).unfamiliar.tolist()
        rows = zip(decided, confidence, strange, strict=True)
        return [(self.explainer.class_names[label], round(p, 3), odd) for label, p, odd in rows]

    def _suspect_rows(self) -> list[tuple[Any, ...]]:
        """The doubted photos, then the other training photos by how hard they were to fit."""
        relative, doubted = (
            (self.own_beta / self.own_beta.mean()).tolist(),
            {s.item: s for s in self.doubted},
        )
        rest = [
            Item("train", k) for k in self.own_beta.argsort(descending=True, stable=True).tolist()
        ]
        rows = []
        for item in dict.fromkeys([*doubted, *rest]):
            (name, label), suspect = self._named(item), doubted.get(item)
            likelier = self.explainer.class_names[suspect.likelier] if suspect else label
            beta = round(relative[item.number], 2) if item.split == "train" else None
            rows.append(
                (name, label, likelier, beta, item.split, suspect and round(suspect.margin, 3))
            )
        return rows


def check_results(output: Path, backbone: str, labels: Path | None, labelling: bool) -> None:
    """Raise an error if `Findings.save` would replace the `labels`, or a file that is not ours."""
    names = [SUMMARY, *(f"{table}.csv" for table in COLUMNS)]
    if not labelling:
        names.remove("labelled.csv")
    for name in names:
        if _same_file(output / name, labels):
            raise FileExistsError(
                f"this run would replace its own table of labels, {output / name}. Rename the "
                "table, or choose another output folder."
            )
    check_room(output, backbone, names)


def _same_file(path: Path, other: Path | None) -> bool:
    return other is not None and other.exists() and path.exists() and path.samefile(other)


def _table_bytes(columns: tuple[str, ...], rows: list[dict[str, Any]]) -> bytes:
    """A CSV file, with the mark by which spreadsheets know UTF-8."""
    lines = [_line(columns)]
    for row in rows:
        lines.append(_line(row.values()))
    return "".join(lines).encode("utf-8-sig")


def _line(values: Iterable[Any]) -> str:
    """One row of a CSV file, in which a spreadsheet takes no name for a formula."""
    cells = []
    for value in values:
        if isinstance(value, str) and re.match(FORMULA, value):
            value = f"'{value}"
        cells.append(value)
    text = io.StringIO()
    csv.writer(text).writerow(cells)  # it quotes a carriage return only if its lines end with one
    return text.getvalue().removesuffix("\r\n") + "\n"


def earlier_cues(output: Path) -> dict[int, str]:
    """The file in which an earlier run here first saw each cue."""
    path = output / "cues.csv"
    if not path.exists():
        return {}
    files = {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                files[int(row["cue"])] = re.sub(f"^'(?={FORMULA})", "", row["first seen in"])
    except (KeyError, TypeError, ValueError, csv.Error):
        raise ValueError(f"{path} is not as a report wrote it; delete it to go on") from None
    return files
