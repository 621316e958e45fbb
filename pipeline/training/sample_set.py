"""A finished set of samples, and the manifest that lists its sites."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import FORMAT_VERSION, Output, check_format
from prestomap.pipeline.storage.records import SOLE, Records
from prestomap.pipeline.training.pools import Pools
from prestomap.pipeline.training.sites import Site

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class SampleSet:
    folder: Output
    manifest: dict[str, Any]

    @property
    def records(self) -> Records:
        return Records(self.folder, names.SITE_RECORDS)

    def pools(self, split: str, seed: int = 0) -> Pools:
        files = [(site["file"], site["rows"]) for site in self.manifest["sites"] if site["split"] == split]
        return Pools(self.folder, self.manifest["months"], files, seed)

    def summary(self) -> dict[str, Any]:
        return self.manifest | {"sites": len(self.manifest["sites"])}


def sample_set_of(run: Run, period: Period, records: Records, fingerprints: Mapping[Site, str]) -> SampleSet:
    """Of sites that are all written. The manifest is written last, and only if it is not current."""
    folder = records.output
    settings = run.job.samples
    sites = sorted(fingerprints, key=lambda site: site.tile)
    made_from = fingerprint([(site, fingerprints[site]) for site in sites], settings.validation, settings.seed)
    manifest = folder.read_json(MANIFEST)
    if manifest:
        check_format(manifest.get("format_version"), folder.url(MANIFEST))
    if manifest is None or manifest["fingerprint"] != made_from:
        run.must_make("samples", "The samples: their sites, `samples.validation` or `samples.seed` changed")
        from prestomap.pipeline.training.pictures import draw_sites

        details = folder.each(lambda site: records.read(site.name).entries[SOLE].details, sites)
        manifest = _manifest(run.job, period, dict(zip(sites, details, strict=True))) | {"fingerprint": made_from}
        folder.write("summary.png", draw_sites(manifest, run.grid.region))
        folder.write_json(MANIFEST, manifest)
    return SampleSet(folder, manifest)


def _manifest(job: Job, period: Period, details: Mapping[Site, Mapping[str, Any]]) -> dict[str, Any]:
    observed = {site: written for site, written in details.items() if written["rows"]}
    if len(observed) < 2:
        raise JobError(
            f"Only {len(observed)} sites have observed pixels, and validation needs two. Lower `samples.site_size`."
        )
    splits = _splits(list(observed), job)
    sites = [
        {key: written[key] for key in ("file", "rows", "latlon")}
        | {"zone": site.zone, "cover": site.cover, "split": splits[site]}
        for site, written in observed.items()
    ]
    rows = Counter[str]()
    for site, written in observed.items():
        rows[splits[site]] += written["rows"]
    strata = Counter((site.zone, site.cover) for site in observed)
    gaps = {}
    for source in job.sources.active():
        counts = [written["gaps"][source] for written in observed.values() if source in written["gaps"]]
        if counts:
            gaps[source] = (np.sum(counts, axis=0) / rows.total()).round(4).tolist()
    return {
        "format_version": FORMAT_VERSION,
        "start": str(period.start),
        "months": period.months,
        "samples": {split: rows[split] for split in ("training", "validation")},
        "strata": [{"zone": zone, "cover": cover, "sites": count} for (zone, cover), count in sorted(strata.items())],
        "gaps": gaps,
        "sites": sites,
    }


def _splits(sites: list[Site], job: Job) -> dict[Site, str]:
    """A site's split is its own draw, so that it stays when the set is extended. Neither split may be empty."""
    draws = {site: int(fingerprint(str(site.tile), job.samples.seed)[:8], 16) / 16**8 for site in sites}
    ascending = sorted(draws.values())
    limit = float(np.clip(job.samples.validation, ascending[0], ascending[-2]))
    return {site: "validation" if draw <= limit else "training" for site, draw in draws.items()}
