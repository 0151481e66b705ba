"""From a folder of photos to a training set, and from an explainer to a folder that reloads."""

from orderless.folder.bundle import load, save
from orderless.folder.reading import PhotoSet, UnreadableError, read_photo
from orderless.folder.survey import Survey, survey

__all__ = ["PhotoSet", "Survey", "UnreadableError", "load", "read_photo", "save", "survey"]
