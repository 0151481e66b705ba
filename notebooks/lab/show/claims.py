"""A paper's claims, and the one rule that judges them. Notebook 15 states the rule in words."""

import math
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from lab.paths import root
from lab.runs.study import Study
from lab.show.display import save_table, say
from lab.show.stats import Estimate

NEAR = 1.5  # the factor within which our baseline's error must lie of the paper's
SUBSTANTIAL = 0.5  # of the claimed effect, or of ours for a control's
AGREES = 1e-3  # the relative gap between an equation's sides
UNTESTED, NO_VERDICT = "not tested", "none: quick is not a result"
STAND_IN = {"reproduced": "agrees", "not reproduced": "disagrees"}
FINDINGS = {
    "reproduced": "it holds",
    "far smaller than claimed": "we find an effect, but one far smaller than claimed",
    "the baseline shows it too": "it holds, but also without the method",
    "not reproduced": "we rule out even half of the claimed effect",
    "inconclusive": "we cannot tell",
}
STAND_IN_NOTE = (
    '"In our set-up" marks other data, another network or too few runs, which say little of the '
    "paper's own result."
)
IDENTITY, EXPERIMENT, NOT_RUN = "identity", "experiment", "not run"
DECIMALS = 4


class Setting(NamedTuple):
    """What was run. `papers_own` means the paper's data set, whole, and its network."""

    scale: str
    papers_own: bool = False
    errors: tuple[float, float] | None = None  # in percent: our baseline's, and the paper's

    @property
    def near(self) -> bool:
        return self.errors is None or 1 / NEAR <= self.errors[0] / self.errors[1] <= NEAR


class Claim(NamedTuple):
    """A row of the scorecard. A number that does not apply is NaN."""

    item: str  # where the paper makes it
    says: str
    kind: str
    setting: str
    verdict: str = UNTESTED
    stand_in: str = ""  # what a run on other terms than the paper's showed
    quantity: str = ""
    mean: float = math.nan
    margin: float = math.nan  # half of the 95% interval
    size: int = 0
    diverged: int = 0
    side: str = ""  # of `bound`, on which the paper puts the quantity
    bound: float = math.nan
    claimed: float = math.nan  # the paper's value
    control: float = math.nan  # the value without the method
    baseline_error: float = math.nan
    papers_baseline_error: float = math.nan
    notebook: str = ""
    figure: str = ""

    @property
    def found(self) -> Estimate:
        return Estimate(self.mean, self.margin, self.size, self.diverged)

    @property
    def in_words(self) -> str:
        """What the measurement showed, whatever the set-up."""
        if self.verdict == NO_VERDICT:
            return "the quick profile gives no verdict"
        if self.kind == NOT_RUN:
            return "we did not test it"
        opposite = {"higher": self.found.high < self.bound, "lower": self.found.low > self.bound}
        if opposite[self.side]:
            return "it does not hold"
        outcome = {short: long for long, short in STAND_IN.items()}.get(self.stand_in)
        return FINDINGS[outcome or self.stand_in or self.verdict]

    @property
    def finding(self) -> str:
        """That as a sentence. It is bold if the run was on the paper's own terms."""
        if self.stand_in:
            return f"In our set-up {self.in_words}."
        sentence = f"{self.in_words.capitalize()}."
        return sentence if self.verdict in (UNTESTED, NO_VERDICT) else f"**{sentence}**"

    @property
    def expected(self) -> str:
        """What the quantity should be, if the claim holds."""
        if self.kind == NOT_RUN:
            return ""
        if not math.isnan(self.claimed):
            return f"about {self.claimed:.3g}"
        return f"{'above' if self.side == 'higher' else 'below'} {self.bound:g}"

    @property
    def measured(self) -> str:
        if self.kind == NOT_RUN:
            return ""
        value = f"{self.found:.2f}" if self.margin else f"{self.mean:g}"
        if math.isnan(self.control):
            return value
        return f"{value}, and {self.control:.2f} without the method"

    @property
    def scale(self) -> str:
        if math.isnan(self.baseline_error):
            return self.setting
        errors = f"{self.baseline_error:.1f}%, the paper's {self.papers_baseline_error:.1f}%"
        return f"{self.setting}; baseline error {errors}"


def verdict(
    found: Estimate,
    side: str,
    setting: Setting,
    bound: float = 0,
    claimed: float | None = None,
    control: float | None = None,
) -> tuple[str, str]:
    """Is `found` "higher" or "lower" than `bound`? The verdict, and what a stand-in showed.

    `claimed` is the paper's value of the same quantity, and `control` its value without the method.
    """
    sign = {"higher": 1, "lower": -1}[side]
    effect = found._replace(mean=sign * (found.mean - bound))
    needed = 0 if claimed is None else SUBSTANTIAL * sign * (claimed - bound)
    if not effect.low > 0:
        outcome = "not reproduced" if effect.high < needed else "inconclusive"
    elif effect.high < needed:
        outcome = "far smaller than claimed"
    elif control is not None and sign * (control - bound) >= SUBSTANTIAL * effect.mean:
        outcome = "the baseline shows it too"
    else:
        outcome = "reproduced"
    if setting.papers_own and setting.near:
        return outcome, ""
    return UNTESTED, STAND_IN.get(outcome, outcome)


class Claims:
    """One notebook's claims. `show` saves their numbers for the scorecard."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.rows: list[Claim] = []

    def add(
        self,
        item: str,
        says: str,
        what: str,
        found: Estimate,
        side: str,
        setting: Setting,
        figure: str = "",
        *,
        bound: float = 0,
        claimed: float | None = None,
        control: float | None = None,
    ) -> None:
        """`what` names the quantity that was `found`. See `verdict` for the rest."""
        judged, stand_in = verdict(found, side, setting, bound, claimed, control)
        our_error, their_error = setting.errors or (None, None)
        self._record(
            Claim(
                item=item,
                says=says,
                kind=EXPERIMENT,
                setting=setting.scale,
                verdict=judged,
                stand_in=stand_in,
                quantity=what,
                mean=_rounded(found.mean),
                margin=_rounded(found.margin),
                size=found.size,
                diverged=found.missing,
                side=side,
                bound=bound,
                claimed=_rounded(claimed),
                control=_rounded(control),
                baseline_error=_rounded(our_error),
                papers_baseline_error=_rounded(their_error),
                figure=figure,
            )
        )

    def equation(self, item: str, says: str, left: Tensor, right: Tensor) -> None:
        """Its two sides. A gap also stops the notebook, since the library computes one of them."""
        gap = float((left - right).detach().norm() / right.detach().norm())
        if not gap < AGREES:
            raise AssertionError(f"the sides of {item} differ by {gap:.2g} of their size")
        identity = Claim(item, says, IDENTITY, "small made-up inputs", "reproduced")
        self._record(identity._replace(quantity="relative gap", mean=float(f"{gap:.0e}")))

    def untested(self, item: str, says: str, why: str) -> None:
        self._record(Claim(item, says, NOT_RUN, why))

    def show(self) -> None:
        save_table(self.study, as_table(self.rows), f"claims_{self.study.name[:2]}")
        if equations := [claim for claim in self.rows if claim.kind == IDENTITY]:
            gap = max(claim.mean for claim in equations)
            listed = "".join(f"\n- {_place(claim)}: {claim.says}." for claim in equations)
            say(f"The equations behind these hold, to a relative error of {gap:.0e}:\n{listed}")
        headings = ["Claim", "Quantity", "If it holds", "We measured", "Our set-up", "Finding"]
        lines = [headings, ["---"] * len(headings)]
        for claim in self.rows:
            if claim.kind != IDENTITY:
                title = f"{_place(claim)}: {claim.says}"
                numbers = [claim.quantity, claim.expected, claim.measured]
                lines.append([title, *numbers, claim.scale, claim.finding])
        notes = ["[The scorecard](15_scorecard.ipynb) says how a measurement becomes a finding."]
        if any(claim.stand_in for claim in self.rows):
            notes.append(STAND_IN_NOTE)
        say(f"{markdown_table(lines)}\n\n{' '.join(notes)} Run with {self.study.describe()}.")

    def _record(self, claim: Claim) -> None:
        if self.study.profile == "quick":
            claim = claim._replace(verdict=NO_VERDICT, stand_in="")
        self.rows.append(claim._replace(notebook=self.study.name))


def committed_claims() -> list[Claim]:
    """All notebooks' claims, as the `standard` profile judged them."""
    no_text = {name: "" for name, kind in Claim.__annotations__.items() if kind is str}
    files = sorted(root().glob("figures/claims_*.csv"))
    table = pd.concat(pd.read_csv(file) for file in files).astype(dict.fromkeys(no_text, object))
    return [Claim(*row) for row in table.fillna(no_text).itertuples(index=False)]


def as_table(claims: list[Claim]) -> pd.DataFrame:
    return pd.DataFrame(claims).set_index(["item", "says"])


def markdown_table(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _place(claim: Claim) -> str:
    """Where in its paper, without the word that names the paper."""
    _, _, place = claim.item.partition(" ")
    return place[:1].upper() + place[1:]


def _rounded(value: Any) -> float:
    return math.nan if value is None else round(float(value), DECIMALS)
