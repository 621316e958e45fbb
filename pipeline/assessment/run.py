"""`assess`: draw a sample, estimate from its labels, sum by polygons, or suggest points."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.pipeline.assessment import census, estimators, points
from prestomap.pipeline.cluster.session import Cluster
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.finished import Finished
from prestomap.pipeline.job.fields import VectorFile
from prestomap.pipeline.job.load import JobLike, as_job
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.job.region import polygons_of
from prestomap.pipeline.job.tables import csv_text
from prestomap.pipeline.job.vectors import read_features
from prestomap.pipeline.labels.pixels import PIXEL, scatter
from prestomap.pipeline.labels.rasters import RASTER_SUFFIXES
from prestomap.pipeline.labels.read import read_labels
from prestomap.pipeline.labels.values import find_column, same_class
from prestomap.pipeline.stores.layers import Layer
from prestomap.pipeline.stores.reading import class_names, values_at

log = logging.getLogger(__name__)

_FEWEST_POINTS = 10
_DOUBT = "suggested_for_doubt"


def assessment_file(period: str, name: str) -> str:
    return f"assessments/{period}/{name}.json"


def assess(
    job: JobLike,
    name: str | None = None,
    *,
    reference: str | Path | None = None,
    zones: str | Path | None = None,
    zone_column: str | None = None,
    suggest: int | None = None,
    size: int = 500,
    seed: int = 0,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """With none of `reference`, `zones` and `suggest`, draw a sample of `size` points to be labelled."""
    if sum(each is not None for each in (reference, zones, suggest)) > 1 or (zone_column and not zones):
        raise JobError("Give at most one of --reference, --zones and --suggest. --zone-column goes with --zones.")
    if out and (reference or Path(out).suffix.lower() != ".csv"):
        raise JobError(f"--out is {out}. It names a .csv file of points or sums; for estimates, use --json.")
    maps = Finished.of(as_job(job))
    name = maps.choose(name)
    with closing(Cluster(maps.job.compute, Path(os.devnull))) as cluster:
        this = _Assessment(maps, maps.store.layer(name), maps.model(name)[1]["extras.pixels"], cluster, out)
        if reference:
            result = this.against(Path(reference))
        elif zones:
            result = this.by_zone(Path(zones), zone_column)
        else:
            result = this.suggested(suggest) if suggest else this.sample(size, seed)
    return {"map": name, "period": maps.period} | result


@dataclass(frozen=True)
class _Assessment:
    maps: Finished
    layer: Layer
    taught: NDArray[Any]
    cluster: Cluster
    out: str | Path | None

    @property
    def spec(self) -> Map | None:
        return self.maps.job.maps.get(self.layer.name)

    @property
    def column(self) -> str:
        return (self.spec and self.spec.column) or self.layer.name

    def _summary(self) -> dict[str, Any]:
        if self.layer.leading:
            raise JobError(f"{self.layer.name} has several classes a pixel, so no strata. --zones and --suggest work.")
        if not (summary := census.census(self.maps, self.cluster)[self.layer.name])["pixels"]:
            raise JobError(f"The map {self.layer.name} has no pixel with a value, so there is nothing to assess.")
        return summary

    def _write(self, table: pd.DataFrame, kind: str) -> str:
        """A file of points that is there already may hold someone's labels, and is never replaced."""
        path, content = (
            Path(self.out or self.maps.job.locate(f"{self.layer.name}-{kind}.csv")),
            csv_text(table).encode("utf-8-sig"),
        )
        if path.exists() and path.read_bytes() != content and (kind != "zones" or self.out):
            raise JobError(f"{path} exists already. Move it, or name another file with --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return str(path)

    def _to_label(self, table: pd.DataFrame) -> pd.DataFrame:
        """Without the map's own answer, which would sway whoever labels it."""
        return pd.DataFrame(
            {"point": np.arange(len(table)) + 1, "lon": table["lon"], "lat": table["lat"], self.column: ""}
        )

    def sample(self, size: int, seed: int) -> dict[str, Any]:
        summary, names = self._summary(), class_names(self.layer) or {0: "all"}
        pixels = np.array([each["pixels"] for each in summary.get("classes", {"all": summary}).values()])
        wanted: dict[float, int] = dict(zip(names, estimators.allocate(size, pixels).tolist(), strict=True))
        table = points.stratified_sample(self.maps, self.layer, self.taught, wanted, seed, self.cluster)
        strata = {name: int((table["stratum"] == code).sum()) for code, name in names.items()}
        return {
            "sample": self._write(self._to_label(table), "sample"),
            "column": self.column,
            "points": len(table),
            "strata": strata,
        }

    def suggested(self, count: int) -> dict[str, Any]:
        table = points.suggestions(self.maps, self.layer.name, self.taught, count, self.cluster)
        written = self._to_label(table).assign(**{_DOUBT: table["doubt"].astype(float).round(3)})
        return {"suggestions": self._write(written, "suggestions"), "column": self.column, "points": len(table)}

    def by_zone(self, path: Path, column: str | None) -> dict[str, Any]:
        features = read_features(path, VectorFile())
        column = column and find_column(features, column, path)
        keys = features[column].astype(object).fillna("").map(str) if column else features.index.map(str)
        polygons = {str(key): polygons_of(own) for key, own in features.geometry.groupby(keys, sort=False)}
        sums = census.by_polygon(self.maps, self.layer, polygons, self.cluster)
        if not any(each["pixels"] for each in sums.values()):
            raise JobError(
                f"No polygon of {path} holds a mapped pixel. Name a file of polygons that overlap the region."
            )
        rows = [
            {column or "feature": key, "mapped (ha)": round(each["hectares"], 4)}
            | {f"{name} (ha)": round(own["hectares"], 4) for name, own in each.get("classes", {}).items()}
            | {figure: each[figure] for figure in ("mean", "deviation") if figure in each}
            for key, each in sums.items()
        ]
        return {"table": self._write(pd.DataFrame(rows), "zones"), "zones": sums}

    def against(self, path: Path) -> dict[str, Any]:
        summary, names = self._summary(), class_names(self.layer)
        table, notes = self._reference(path)
        if names:
            truth = table["value"].map(lambda value: same_class(value, names.values()))
            classes = [*names.values(), *sorted(set(truth) - set(names.values()))]
            if unknown := classes[len(names) :]:
                if not set(truth) & set(names.values()):
                    raise JobError(
                        f"{path} has classes such as {unknown[0]}, and none of the map's: {', '.join(names.values())}. "
                        "Use the map's names, or rename these with its `classes`."
                    )
                log.warning(
                    "%s has classes that the map lacks, which count as errors: %s.", path.name, ", ".join(unknown)
                )
            counts = np.zeros((len(classes), len(classes)), int)
            np.add.at(counts, (table["mapped"].map(names).map(classes.index), truth.map(classes.index)), 1)
            hectares = np.array([summary["classes"].get(name, {}).get("hectares", 0) for name in classes], float)
            if thin := [
                name
                for name, row, area in zip(classes, counts, hectares, strict=True)
                if area and row.sum() < _FEWEST_POINTS
            ]:
                notes["thinly sampled"] = thin
                log.warning(
                    "Fewer than %d points are mapped as %s, so the intervals are rough.",
                    _FEWEST_POINTS,
                    ", ".join(thin),
                )
            result = estimators.class_estimates(counts, hectares, classes)
        else:
            result = estimators.value_estimates(
                table["mapped"].to_numpy(), table["value"].to_numpy(), summary["mean"], summary["hectares"]
            )
        result = {"reference": path.name, "points": len(table), "left_out": notes} | result
        saved = result | {"content": self.maps.store.attributes["content"]}
        for name in (self.layer.name, f"{self.layer.name}/{fingerprint(saved)}"):  # The latest, and every one.
            self.maps.output.write_json(assessment_file(self.maps.period, name), saved)
        return result

    def _reference(self, path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
        """A pixel for each point, and one for each polygon, since its others say nothing new."""
        task = "classification" if class_names(self.layer) else "regression"
        renames = self.spec.classes if self.spec else {}
        spec = Map.model_validate({"task": task, "labels": str(path), "column": self.column, "classes": renames})
        if path.suffix.lower() not in RASTER_SUFFIXES and _DOUBT in read_features(path, spec):
            raise JobError(
                f"{path} has a column `{_DOUBT}`, so its points were suggested for being hard, and are no random "
                f"sample. "
                "Add them to the map's labels, and draw a sample with `prestomap assess`."
            )
        labels = read_labels(path, spec, self.maps.grid, learnable=False)
        table = labels.pixels
        seen = pd.MultiIndex.from_frame(table[PIXEL]).isin(list(map(tuple, self.taught.tolist())))
        draw = scatter(table["north"].to_numpy(), table["east"].to_numpy())
        units = table["group"].where(table["polygon"], draw)
        table = table.assign(taught=pd.Series(seen).groupby(units).transform("any"), draw=draw)
        table = points.with_lonlat(table.sort_values("draw").groupby(units).head(1), self.maps)
        table["mapped"] = values_at(self.maps.store, self.layer, table["lon"].to_numpy(), table["lat"].to_numpy())
        notes = {
            "used in training": int(table["taught"].sum()),
            "not mapped": int((table["mapped"].isna() & ~table["taught"]).sum()),
        }
        notes |= {key: labels.notes[key] for key in ("without a value", "outside the region", "ignored by `classes`")}
        if len(table := table[~table["taught"] & table["mapped"].notna()]) < 2:
            raise JobError(
                f"{path} has {len(table)} usable points: {notes['used in training']} were used in training, and "
                f"{notes['not mapped']} are not mapped. Draw a sample with `prestomap assess`, and label that."
            )
        return table, notes
