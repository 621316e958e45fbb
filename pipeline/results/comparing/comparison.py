"""What `compare` finds, and how it is told."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from prestomap.pipeline.results.comparing.verdicts import Contrast, Score, Verdict


@dataclass(frozen=True)
class ScoredOn:
    """`left_out` counts the latest fit's pixels that another fit labels differently, has learnt, or cannot be given."""

    pixels: int
    fields: int
    blocks: int
    left_out: int


@dataclass(frozen=True)
class ComparedFit:
    """Fits are numbered from the oldest. The contrasts and the `verdict` are of the latest fit against this one."""

    number: int
    fingerprint: str
    time: str
    period: str
    settings: dict[str, Any]
    why_not_scored: str | None = None
    head: str | None = None
    features: str | None = None
    labelled_pixels: int | None = None
    candidates: list[dict[str, Any]] = field(default_factory=list)
    score: Score | None = None
    test_score: Score | None = None
    contrast: Contrast | None = None
    test_contrast: Contrast | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Comparison:
    """`fits` has the latest first, and `verdict` is on that against the one before it, if there is one."""

    map: str
    verdict: Verdict | None
    kept: int
    scored_on: ScoredOn
    tested_on: ScoredOn | None
    fits: list[ComparedFit]

    def __str__(self) -> str:
        latest, *earlier = self.fits
        lines = [
            f"{self.map}: the last {len(self.fits)} of {self.kept} fits, on the same folds of {_told(self.scored_on)}"
        ]
        if self.tested_on:
            lines.append(f"The test has {_told(self.tested_on)}")
        lines += ["", pd.DataFrame([_row(fit) for fit in self.fits if fit.score]).to_string(index=False), ""]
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


def _told(scored: ScoredOn) -> str:
    left_out = f" {scored.left_out:,} more are not the same for every fit." if scored.left_out else ""
    return f"{scored.pixels:,} pixels in {scored.fields:,} fields or points.{left_out}"


def _row(fit: ComparedFit) -> dict[str, object]:
    row: dict[str, object] = {
        "fit": fit.number,
        "made (UTC)": fit.time[:16].replace("T", " "),
        "head": fit.head,
        "features": fit.features,
        "labelled pixels": fit.labelled_pixels,
    }
    for prefix, score in (("", fit.score), ("test ", fit.test_score)):
        if score and score.rmse is not None:
            row[f"{prefix}RMSE"] = f"{score.rmse:.4g}"
        elif score:
            row |= {f"{prefix}accuracy": f"{score.accuracy:.1%}", f"{prefix}macro F1": f"{score.macro_f1:.3f}"}
    return row


def _against(latest: ComparedFit, fit: ComparedFit) -> list[str]:
    if fit.contrast is None:
        return [f"Fit {fit.number} is not scored: {fit.why_not_scored}."]
    keys = dict.fromkeys([*latest.settings, *fit.settings])
    changed = [key for key in keys if latest.settings.get(key) != fit.settings.get(key)]
    changed += ["period"] * (latest.period != fit.period)
    lines = [
        f"Fit {latest.number} against fit {fit.number}: {fit.verdict}.",
        f"  changed: {', '.join(changed) or 'the labels, or the scenes under them'}",
        f"  in the folds: {_difference(fit.contrast)}",
    ]
    return [*lines, f"  on the test: {_difference(fit.test_contrast)}"] if fit.test_contrast else lines


def _difference(contrast: Contrast) -> str:
    ends = (contrast.difference, contrast.low, contrast.high)
    if contrast.metric == "accuracy":
        return "accuracy {:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(*(100 * end for end in ends))
    name = "RMSE" if contrast.metric == "rmse" else "accuracy is about the same; error of the probabilities (Brier)"
    return "{} {:+.3g} (95% interval {:+.3g} to {:+.3g})".format(name, *ends)
