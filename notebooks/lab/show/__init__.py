"""Statistics, tables and figures."""

from orderless.views import cards

__all__ = ["cards"]
