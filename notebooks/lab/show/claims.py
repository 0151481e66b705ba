"""A paper's claims, and the one rule that judges them. Notebook 15 states the rule in words."""

from typing import NamedTuple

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
INDEX = ["item", "the paper says"]


class Setting(NamedTuple):
    """What was run. `papers_own` means the paper's data set, whole, and its network."""

    scale: str
    papers_own: bool = False
    errors: tuple[float, float] | None = None  # in percent: our baseline's, and the paper's

    @property
    def near(self) -> bool:
        return self.errors is None or 1 / NEAR <= self.errors[0] / self.errors[1] <= NEAR

    def __str__(self) -> str:
        beside = "; baseline error {:.1f}%, the paper's {:.1f}%"
        return self.scale + (beside.format(*self.errors) if self.errors else "")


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
    """One notebook's claims. `show` saves them for the scorecard, which opens with `key` ones."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.rows: dict[tuple[str, str], dict[str, str | bool]] = {}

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
        key: bool = False,
    ) -> None:
        """`what` names the quantity that was `found`. See `verdict` for the rest."""
        notes = [f"claim: {'above' if side == 'higher' else 'below'} {bound:g}"]
        notes += [f"as we read the paper: {claimed:.3g}"] if claimed is not None else []
        notes += [f"the baseline has {control:.2f}"] if control is not None else []
        outcome = verdict(found, side, setting, bound, claimed, control)
        measured = f"{what}: {found:.2f} ({'; '.join(notes)})"
        self._record(item, says, measured, str(setting), outcome, figure, key)

    def equation(
        self, item: str, says: str, left: Tensor, right: Tensor, key: bool = False
    ) -> None:
        """Its two sides. A gap also stops the notebook, since the library computes one of them."""
        gap = float((left - right).detach().norm() / right.detach().norm())
        exact = Setting("small made-up inputs", papers_own=True)
        outcome = verdict(Estimate(gap, 0, 1, 0), "lower", exact, AGREES)
        if outcome[0] != "reproduced":
            raise AssertionError(f"the sides of {item} differ by {gap:.2g} of their size")
        self._record(item, says, f"relative gap: {gap:.0e}", exact.scale, outcome, "", key)

    def untested(self, item: str, says: str, why: str) -> None:
        self._record(item, says, "nothing", why, (UNTESTED, ""), "", False)

    def show(self) -> None:
        table = pd.DataFrame.from_dict(self.rows, orient="index").rename_axis(INDEX)
        save_table(self.study, table, f"claims_{self.study.name[:2]}")
        rule = "[The scorecard](15_scorecard.ipynb) states the rule."
        say(f"{as_markdown(table, links=False)}\n\n{rule} Run with {self.study.describe()}.")

    def _record(
        self,
        item: str,
        says: str,
        measured: str,
        scale: str,
        outcome: tuple[str, str],
        figure: str,
        key: bool,
    ) -> None:
        judged, stand_in = (NO_VERDICT, "") if self.study.profile == "quick" else outcome
        self.rows[item, says] = {
            "we measured": measured,
            "scale": scale,
            "verdict": judged,
            "our stand-in": stand_in,
            "notebook": self.study.name,
            "figure": figure,
            "key": key,
        }


def committed_claims() -> pd.DataFrame:
    """All notebooks' claims, as the `standard` profile judged them."""
    files = sorted(root().glob("figures/claims_*.csv"))
    return pd.concat(pd.read_csv(each, index_col=INDEX, keep_default_na=False) for each in files)


def outcomes(claims: pd.DataFrame) -> pd.Series:
    return claims["verdict"] + claims["our stand-in"].map(lambda s: s and f"; stand-in: {s}")


def as_markdown(claims: pd.DataFrame, links: bool = True) -> str:
    head = ["Item", "The paper says", "We measured", "Scale", "Verdict", *["See"] * links]
    lines = [head, ["---"] * len(head)]
    for (_, row), outcome in zip(claims.reset_index().iterrows(), outcomes(claims), strict=True):
        see = f"[{row['notebook'][:2]}]({row['notebook']}.ipynb)"
        see += f", [figure](../figures/{row['figure']})" if row["figure"] else ""
        shown = outcome if row["verdict"] in (UNTESTED, NO_VERDICT) else f"**{outcome}**"
        lines.append([*row[[*INDEX, "we measured", "scale"]], shown, *[see] * links])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
