"""The notebooks' private support: data sets, stored results, the training loop and figure style.

It needs the `notebooks` extra, and is not part of the public API.
"""

from lab.runs import study, sweep, training

__all__ = ["study", "sweep", "training"]
