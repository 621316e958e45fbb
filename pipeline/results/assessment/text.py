"""What `assess` found, for people."""

from collections.abc import Mapping
from typing import Any


def with_margin(figure: Mapping[str, float] | None, style: str = ".3f", sign: str = "+-") -> str:
    if not figure:
        return "-"
    return f"{figure['estimate']:{style}} {sign} {figure['ci95']:{style}}"


def with_range(share: Mapping[str, float] | None) -> str:
    if not share:
        return "-"
    low = max(0, share["estimate"] - share["ci95"])
    high = min(1, share["estimate"] + share["ci95"])
    return f"{share['estimate']:.1%} ({low:.1%} to {high:.1%})"


def hectares_style(total: float) -> str:
    return ",.0f" if total >= 10_000 else ",.1f"


def describe(result: Mapping[str, Any]) -> str:
    if "sample" in result:
        classes = f" with the map's classes ({', '.join(result['classes'])})" if result["classes"] else ""
        return (
            f"Wrote {result['points']} points to {' and '.join(result['files'])}. In one of them, fill in "
            f"`{result['column']}` for all points{classes}, and give that file as --reference."
        )
    if "suggestions" in result:
        return (
            f"Wrote {result['points']} points to {' and '.join(result['files'])}. "
            "Label them in one of the two, and add that file to the map's `labels`."
        )
    if "zones" in result:
        return f"Wrote the sums of {len(result['zones'])} zones to {result['table']}."
    return _describe_scores(result)


def _describe_scores(result: Mapping[str, Any]) -> str:
    if result["kind"] == "test":
        title = f"{result['map']} against {result['fields']} held-out fields or points"
        figures = _test_lines(result)
    else:
        title = f"{result['map']} against {result['points']} random points, with 95% intervals"
        figures = _class_lines(result) if "area_ha" in result else _value_lines(result)
    left_out = [f"  left out, {reason}: {count}" for reason, count in result["left_out"].items() if count]
    return "\n".join([title, *left_out, *figures])


def _test_lines(result: Mapping[str, Any]) -> list[str]:
    keys = [key for key in ("accuracy", "macro_f1", "rmse", "mae", "bias") if key in result["by_pixel"]]
    lines = [f"{'':10}{'by pixel':>10}{'by field':>10}"]
    lines += [f"{key:10}{result['by_pixel'][key]:10.3f}{result['by_field'][key]:10.3f}" for key in keys]
    if not result["training_known"]:
        lines.append("Another job fitted this head, so labels that taught it could not be left out.")
    lines.append(
        "This describes those labels, not the map. For areas and intervals, draw a sample with `prestomap assess`; "
        "or if these are a random sample, give --design simple or stratified."
    )
    return lines


def _value_lines(result: Mapping[str, Any]) -> list[str]:
    keys = [key for key in ("rmse", "mae", "bias", "mean") if key in result]
    return [f"{key:6}{with_margin(result[key], '.4g')}" for key in keys]


def _class_lines(result: Mapping[str, Any]) -> list[str]:
    name_width = max(len(name) for name in ["class", *result["area_ha"]])
    style = hectares_style(sum(result["mapped_ha"].values()))

    def row(name: str, mapped: str, estimated: str, precision: str, recall: str) -> str:
        return f"{name:{name_width}}{mapped:>14}{estimated:>22}{precision:>27}{recall:>27}"

    lines = [
        f"overall accuracy {with_range(result.get('overall_accuracy'))}",
        row("class", "mapped ha", "estimated ha", "precision", "recall"),
    ]
    for name, area in result["area_ha"].items():
        mapped = format(result["mapped_ha"][name], style)
        precision = with_range(result.get("users_accuracy", {}).get(name))
        recall = with_range(result.get("producers_accuracy", {}).get(name))
        lines.append(row(name, mapped, with_margin(area, style), precision, recall))
    return lines
