"""Influence matching (Simon et al.): which regions of which training images caused a decision."""

from orderless.influence.dual import ConvergenceWarning, DualClassifier, fit_dual
from orderless.influence.explainer import Explainer
from orderless.influence.explanation import Explanation, Match
from orderless.influence.grouping import cell_boxes, strongest_group
from orderless.influence.matching import pair_kernel
from orderless.influence.parts import Parts, part_matrix
from orderless.influence.removal import LeaveOneOut

__all__ = [
    "ConvergenceWarning",
    "DualClassifier",
    "Explainer",
    "Explanation",
    "LeaveOneOut",
    "Match",
    "Parts",
    "cell_boxes",
    "fit_dual",
    "pair_kernel",
    "part_matrix",
    "strongest_group",
]
