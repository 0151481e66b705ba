"""Cues, and what removing them did, in plain words."""

import math
from collections.abc import Sequence

from orderless.influence.shortcuts.comparing import Change, Outcome
from orderless.influence.shortcuts.cue import Cue
from orderless.views.wording import effect, signed

KINDS = {"mark": "a mark", "surroundings": "surroundings", "other": "perhaps the subject"}


def headline(cues: Sequence[Cue]) -> str:
    if not cues:
        return "No cue recurs in enough photos of a class."
    suspect = [str(number) for number, cue in enumerate(cues) if cue.is_suspect]
    if not suspect:
        return "Nothing looks like a shortcut. This is what each class relies on."
    if len(suspect) == 1:
        return f"Cue {suspect[0]} looks like a shortcut."
    some = ", ".join(suspect[:6])
    return f"{len(suspect)} cues look like shortcuts: {some}{', …' if len(suspect) > 6 else '.'}"


def facts(cue: Cue) -> list[str]:
    """A mark's effect is measured for this, which runs the model on a few photos."""
    lines = [
        KINDS[cue.kind],
        f"in {len(cue.patches)} photos of this class ({cue.coverage:.0%})",
        f"in {cue.elsewhere:.0%} of other classes' photos",
        f"{cue.share:.0%} of the class's evidence",
    ]
    if cue.kind == "mark":
        if cue.is_barely_used:
            lines[0] += " that the model barely uses"
        else:
            lines[0] += f" that {effect(cue.effect)} to the score"
    return lines


def printed(cues: Sequence[Cue], class_names: Sequence[str]) -> str:
    lines = [headline(cues)]
    for number, cue in enumerate(cues):
        what = ", ".join(facts(cue))
        lines.append(f"{number}. {class_names[cue.label]}: {what}. See {cue.examples[0].name}")
    return "\n".join(lines)


def verdict(outcome: Outcome) -> list[str]:
    sentences = [] if outcome.hosts else ["There are too few photos to tell whether it works."]
    if outcome.still_works:
        sentences.append("The cue still works.")
    if outcome.accuracy_falls:
        sentences.append("Accuracy falls.")
        if outcome.cue.kind != "other":
            sentences.append(
                "Photos that have the cue were easy because of it, so some fall is fair."
            )
    if outcome.cue.kind == "other":
        sentences.append(
            "This cue is no mark, and does not lie around the subject, so it may be the subject "
            "itself. A model should rely on that."
        )
    return sentences or ["The cue no longer works, and accuracy holds."]


def printed_outcomes(outcomes: Sequence[Outcome], class_names: Sequence[str]) -> str:
    lines = []
    for outcome in outcomes:
        name = class_names[outcome.cue.label]
        where = "held-out training" if outcome.is_cross_validated else "test"
        kind, (before, after) = KINDS[outcome.cue.kind], outcome.effect
        lines += [
            f"Without a cue of {name} ({kind}), on {outcome.photos} {where} photos:",
            f"  what pasting it adds to the score: {signed(before)} → {signed(after)}",
            f"  of {outcome.hosts} pastes on other classes, those that turn to {name}: "
            f"{outcome.flips.before} → {outcome.flips.after}",
            f"  accuracy: {_percents(outcome.accuracy)}",
        ]
        if not math.isnan(outcome.class_accuracy.before):
            lines.append(f"  accuracy on {name}: {_percents(outcome.class_accuracy)}")
        lines.append(" ".join(verdict(outcome)))
    return "\n".join(lines)


def _percents(change: Change[float]) -> str:
    return f"{change.before:.1%} → {change.after:.1%}"
