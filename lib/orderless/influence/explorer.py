"""The widget's public path. It needs ipywidgets."""

from orderless.views.explorer import Explorer

__all__ = ["Explorer"]
