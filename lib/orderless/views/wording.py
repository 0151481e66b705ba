"""An explanation in plain words, for the picture, the printed form and the widget alike."""

import re
import textwrap

from orderless.influence.explanation import Explanation


def decision(e: Explanation, label: int | None = None) -> str:
    predicted = f"Predicted: {e.class_names[e.prediction]} ({e.probability:.0%})."
    predicted += " Caution: it is unlike any training photo." * e.unfamiliar
    if label is None:
        return predicted
    right = label == e.prediction
    return (
        f"{predicted} {'That is right' if right else f'The true class is {e.class_names[label]}'}."
    )


def effect(amount: float) -> str:
    if abs(amount) < 0.005:
        return "adds nothing"
    return f"{'adds' if amount > 0 else 'takes away'} {_number(abs(amount))}"


def share(e: Explanation, amount: float) -> str:
    """Such as "adds 5.2 of 8.1", where the amount is a part of the score."""
    return effect(amount) + (f" of {_number(e.score)}" if 0 < amount <= e.score else "")


def account(e: Explanation) -> list[str]:
    """Sentences that add up to the score."""
    name = e.class_names[e.target]
    whose = f"The score for {name}"
    if e.versus is not None:
        whose = f"The lead of {name} over {e.class_names[e.versus]}"
    together = effect(sum(each.amount for each in e.reasons))
    numbered = ["region 1", "regions 1 and 2", "regions 1 to 3"][len(e.reasons) - 1]
    verb = together if len(e.reasons) == 1 else together.replace("s ", " ", 1)
    parts = [f"{numbered} {verb}"] if e.reasons else []
    photo = "the rest of the photo" if parts else "the photo"
    parts.append(f"{photo} {effect(e.rest - e.unlocated)}")
    if e.unlocated:
        parts.append(f"what has no location {effect(e.unlocated)}")
    total = f"{whose} is {_number(e.score)}: {', '.join(parts)}, and the bias {effect(e.bias)}."
    left = f"The training images account for all but {_number(abs(e.leftover))} of it."
    return [total, *([left] if e.leftover else []), *([e.note] if e.note else [])]


def no_reason(e: Explanation) -> str:
    side = "against" if e.against else "for"
    if e.region is not None and e.cells is not None:
        amount = float(e.cells.inside(e.region).to(e.evidence) @ e.evidence)
        if abs(amount) < 0.02 * float(e.evidence.abs().sum()):
            return f"This region adds nothing that counts {side} {e.class_names[e.target]}."
        return f"This region {effect(amount)}, but no place in it stands out {side} the class."
    return f"No region stands out {side} {e.class_names[e.target]}."


def printed(e: Explanation) -> str:
    lines = [f"{e.title}. {decision(e)}"]
    for number, reason in enumerate(e.reasons, 1):
        box = ", ".join(f"{edge:.0f}" for edge in reason.box)
        alike = ", ".join(f"{each.name} ({e.class_names[each.label]})" for each in reason.matches)
        like = f", and looks like {alike}" if alike else ""
        lines.append(f"  {number}. The region ({box}) {share(e, reason.amount)}{like}")
    return "\n".join([*lines, *([] if e.reasons else [no_reason(e)]), *account(e)])


def wrapped(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def words_of(name: str) -> list[str]:
    """The pieces of a name, between which a line may break."""
    return re.split(r"(?<=[\s_/\\-])", name)


def broken(name: str, width: int) -> list[str]:
    """A name in lines of about `width`, whole, and broken only between its words."""
    lines = [""]
    for word in words_of(name):
        if lines[-1] and len(lines[-1] + word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [line.rstrip() for line in lines]


def _number(value: float) -> str:
    return f"{value:.{2 if abs(value) < 1 else 1}f}".replace("-", "−")
