"""What `compare` finds, and how it is told."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from prestomap.pipeline.results.comparing.verdicts import Contrast, Score, Verdict


@dataclass(frozen=True)
class Trial:
    """A fit's `score` on those of the latest fit's labels that are fair to it, and the `latest` fit's on the same."""

    pixels: int
    fields: int
    score: Score
    latest: Score
    contrast: Contrast | None


@dataclass(frozen=True)
class ComparedFit:
    """Fits are numbered by when the job last came to them. The `verdict` is on the latest fit against this one.

    `file` is its head's, within the output.
    """

    number: int
    file: str
    time: str
    period: str
    settings: dict[str, Any]
    why_not_scored: str | None = None
    head: str | None = None
    features: str | None = None
    labelled_pixels: int | None = None
    candidates: list[dict[str, Any]] = field(default_factory=list)
    folds: Trial | None = None
    test: Trial | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Comparison:
    """`fits` has the latest first, and `verdict` is on that against the one before it, if there is one."""

    map: str
    verdict: Verdict | None
    kept: int
    fits: list[ComparedFit]

    def __str__(self) -> str:
        latest, *earlier = self.fits
        table = pd.DataFrame([_row(fit) for fit in self.fits if fit.folds]).fillna("")
        lines = [f"{self.map}: the last {len(self.fits)} of {self.kept} fits, on the same folds", ""]
        lines += [table.to_string(index=False), ""]
        for fit in earlier:
            lines += _against(latest, fit)
        if not earlier:
            lines.append("There is no earlier fit. Change the map's settings or labels, and fit it again.")
        if latest.candidates:
            table = pd.DataFrame(latest.candidates).dropna(axis="columns").round(3)
            table["is_chosen"] = table["is_chosen"].map({True: "chosen", False: ""})
            table = table.rename(columns={"architecture": "head", "is_chosen": ""})
            lines += ["", f"The candidates of fit {latest.number}, in its own folds:", table.to_string(index=False)]
        return "\n".join(lines)


def _row(fit: ComparedFit) -> dict[str, object]:
    row: dict[str, object] = {
        "fit": fit.number,
        "made (UTC)": fit.time[:16].replace("T", " "),
        "head": fit.head,
        "features": fit.features,
        "pixels": fit.labelled_pixels,
    }
    if fit.folds:
        row["scored on"] = fit.folds.pixels
    for prefix, trial in (("", fit.folds), ("test ", fit.test)):
        if trial and trial.score.rmse is not None:
            row[f"{prefix}RMSE"] = f"{trial.score.rmse:.4g}"
        elif trial:
            row[f"{prefix}accuracy"] = f"{trial.score.accuracy:.1%}"
            row[f"{prefix}macro F1"] = f"{trial.score.macro_f1:.3f}"
    return row


def _against(latest: ComparedFit, fit: ComparedFit) -> list[str]:
    if fit.folds is None:
        return [f"Fit {fit.number} is not scored: {fit.why_not_scored}."]
    keys = dict.fromkeys([*latest.settings, *fit.settings])
    changed = [key for key in keys if latest.settings.get(key) != fit.settings.get(key)]
    changed += ["period"] * (latest.period != fit.period)
    lines = [
        f"Fit {latest.number} against fit {fit.number}: {fit.verdict}.",
        f"  changed: {', '.join(changed) or 'the labels, or the scenes under them'}",
    ]
    for where, trial in (("in the folds", fit.folds), ("in the test", fit.test)):
        if trial and trial.contrast:
            lines.append(f"  on {trial.fields:,} fields or points {where}: {_difference(trial.contrast)}")
    return [*lines, f"  fit {fit.number} is {fit.file}"]


def _difference(contrast: Contrast) -> str:
    ends = (contrast.difference, contrast.low, contrast.high)
    if contrast.metric == "accuracy":
        return "accuracy {:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(*(100 * end for end in ends))
    name = "RMSE" if contrast.metric == "rmse" else "accuracy is about the same; error of the probabilities (Brier)"
    return "{} {:+.3g} (95% interval {:+.3g} to {:+.3g})".format(name, *ends)
