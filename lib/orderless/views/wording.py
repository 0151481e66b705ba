"""A decision in plain words, for the picture, the printed form and the widget alike."""

import re
import textwrap

from orderless.influence.decision import Decision, Question
from orderless.influence.reasons import Account

KEY = "Red lines ring what raises the score, blue dashes what lowers it."


def side(question: Question) -> str:
    return "against" if question.against else "for"


def title(decision: Decision) -> str:
    """Such as "Evidence for gull rather than tern"."""
    question = decision.question
    words = ["Evidence"]
    if question.region is not None:
        words.append("in the region")
    words += [side(question), decision.class_names[decision.target]]
    if question.versus is not None:
        words += ["rather than", decision.class_names[question.versus]]
    return " ".join(words)


def note(decision: Decision) -> str | None:
    """A caution, if this is not the decision that the original net would have made."""
    if decision.original == decision.prediction:
        return None
    original = decision.class_names[decision.original]
    refitted = decision.class_names[decision.prediction]
    return f"The original last layer decides {original}; the refitted one decides {refitted}."


def verdict(account: Account, label: int | None = None) -> str:
    """The prediction, and whether it is the true class `label`."""
    decision = account.decision
    names = decision.class_names
    sentences = [f"Predicted: {names[decision.prediction]} ({decision.probability:.0%})."]
    if account.unfamiliar:
        sentences.append("Caution: it is unlike any training photo.")
    if label == decision.prediction:
        sentences.append("That is right.")
    elif label is not None:
        sentences.append(f"The true class is {names[label]}.")
    return " ".join(sentences)


def effect(amount: float, plural: bool = False) -> str:
    """Such as "adds 5.2". It is no share of the score, since other parts may take away."""
    ending = "" if plural else "s"
    if abs(amount) < 0.005:
        return f"add{ending} nothing"
    verb = f"add{ending}" if amount > 0 else f"take{ending} away"
    return f"{verb} {signed(abs(amount))}"


def sums(account: Account) -> list[str]:
    """Sentences that add up to the score."""
    decision = account.decision
    name = decision.class_names[decision.target]
    score = f"The score for {name}"
    if decision.question.versus is not None:
        score = f"The lead of {name} over {decision.class_names[decision.question.versus]}"

    elsewhere = effect(account.rest - decision.unlocated)
    parts = [f"the photo {elsewhere}"]
    if account.reasons:
        count = len(account.reasons)
        regions = {1: "region 1", 2: "regions 1 and 2"}.get(count, f"regions 1 to {count}")
        together = effect(sum(reason.amount for reason in account.reasons), plural=count > 1)
        parts = [f"{regions} {together}", f"the rest of the photo {elsewhere}"]
    if decision.unlocated:
        parts.append(f"a part in no region {effect(decision.unlocated)}")
    parts.append(f"and the bias {effect(decision.bias)}")

    sentences = [f"{score} is {signed(decision.score)}: {', '.join(parts)}."]
    if decision.untaught is not None:
        sentences.append(no_matches(decision))
    elif decision.leftover:
        sentences.append(_by_training_image(decision))
    if caution := note(decision):
        sentences.append(caution)
    return sentences


def no_reason(decision: Decision) -> str:
    """What to say in place of reasons."""
    direction = side(decision.question)
    name = decision.class_names[decision.target]
    if decision.question.region is None:
        return f"No region stands out {direction} {name}."
    amount = float(decision.inside @ decision.evidence)
    return f"This region {effect(amount)}. No place in it stands out {direction} {name}."


def no_matches(decision: Decision) -> str:
    assert decision.untaught is not None
    name = decision.class_names[decision.untaught]
    return f"There are no matches, since the training set has no photo of {name}."


def printed(account: Account) -> str:
    decision = account.decision
    lines = [f"{title(decision)}. {verdict(account)}"]
    for number, reason in enumerate(account.reasons, 1):
        box = ", ".join(f"{edge:.0f}" for edge in reason.box)
        line = f"  {number}. The region ({box}) {effect(reason.amount)}"
        if reason.matches:
            alike = [f"{m.name} ({decision.class_names[m.label]})" for m in reason.matches]
            line += f", and looks like {', '.join(alike)}"
        lines.append(line)
    if not account.reasons:
        lines.append(no_reason(decision))
    return "\n".join(lines + sums(account))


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


def _by_training_image(decision: Decision) -> str:
    images = effect(float(decision.influence.sum()), plural=True)
    opening = "Bias aside" if decision.question.region is None else "In the chosen region"
    return (
        f"{opening}, the training photos {images}, and a part that none of them accounts for "
        f"{effect(decision.leftover)}."
    )


def signed(value: float) -> str:
    decimals = 2 if abs(value) < 1 else 1
    return f"{value:.{decimals}f}".replace("-", "−")
