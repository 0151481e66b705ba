"""From a folder of photos to a training set, and from an explainer to a folder that reloads."""

from orderless.folder.bundle import load, save
from orderless.folder.copies import UnreadableError
from orderless.folder.findings import Findings
from orderless.folder.ownership import check_output
from orderless.folder.reading import PhotoSet, read_photo
from orderless.folder.survey import Survey, survey
from orderless.folder.workflow import examine

__all__ = [
    "Findings",
    "PhotoSet",
    "Survey",
    "UnreadableError",
    "check_output",
    "examine",
    "load",
    "read_photo",
    "save",
    "survey",
]
