"""Influence matching (Simon et al.): which regions of which training images caused a decision."""

import sys

from orderless.influence.audit import held_out_logits, near_duplicates, unfamiliar, wrong_labels
from orderless.influence.cues import Cue, Cues
from orderless.influence.describing import describe_all
from orderless.influence.explainer import Explainer
from orderless.influence.explanation import Explanation, Match
from orderless.influence.geometry import Cells
from orderless.influence.grouping import cell_boxes, strongest_group
from orderless.influence.matching import pair_kernel
from orderless.influence.parts import Parts, part_matrix
from orderless.influence.reasons import Precedent, Reason
from orderless.influence.removal import LeaveOneOut, LeaveOneOutByClass
from orderless.influence.solver import dual
from orderless.influence.solver.dual import ConvergenceWarning, DualClassifier, fit_dual, folds

sys.modules[f"{__name__}.dual"] = dual  # a released path

__all__ = [
    "Cells",
    "ConvergenceWarning",
    "Cue",
    "Cues",
    "DualClassifier",
    "Explainer",
    "Explanation",
    "LeaveOneOut",
    "LeaveOneOutByClass",
    "Match",
    "Parts",
    "Precedent",
    "Reason",
    "cell_boxes",
    "describe_all",
    "fit_dual",
    "folds",
    "held_out_logits",
    "near_duplicates",
    "pair_kernel",
    "part_matrix",
    "strongest_group",
    "unfamiliar",
    "wrong_labels",
]
