"""Find the earlier maps from what was typed after `--since`."""

import re
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.load import load_job
from prestomap.pipeline.job.period import MonthField
from prestomap.pipeline.job.schema import check_output_url
from prestomap.pipeline.results.published import PublishedMaps, published_store
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions, open_published, whole
from prestomap.stac.months import Month


def earlier_store(maps: PublishedMaps, since: str) -> Store:
    """As it is stored. A period of the job's own output goes before a file or folder of the same name."""
    since = since.strip()
    stores = _other_periods(maps.output, maps)
    meant = [period for period in stores if _may_mean(since, period)]
    if len(meant) == 1:
        return whole(stores[meant[0]])
    if meant:
        raise JobError(f"--since {since} can mean {' or '.join(meant)}. Give one of these.")
    is_location = "://" in since or (since and Path(since).expanduser().exists())
    if is_location:
        return whole(_store_at(location_of("--since", since), maps))

    if _may_mean(since, maps.period):
        problem = f"--since {since} is the job's own period, {maps.period}."
    else:
        problem = f"--since {since} is no period with finished maps in {maps.output.root}, and no file or folder."
    if stores:
        raise JobError(f"{problem} The other periods are: {', '.join(stores)}.")
    raise JobError(
        f"{problem} The output has only {maps.period}. Run the job with an earlier `period` too, "
        "or give another job's file or output."
    )


def location_of(option: str, typed: str) -> str:
    """An absolute path, or a URL that holds no credential."""
    try:
        check_output_url(typed)
    except ValueError as error:
        raise JobError(f"{option}: {error}.") from None
    typed = typed.removeprefix("file://")
    return typed.rstrip("/") if "://" in typed else str(Path(typed).expanduser().resolve())


def ends_of(period: str) -> tuple[Month, Month]:
    """Its first and last months."""
    first, last = period.split("_")
    return Month.parse(first), Month.parse(last)


def _other_periods(output: Output, maps: PublishedMaps) -> dict[str, Store]:
    """An output's published maps by period, without the present ones."""
    stores = Versions(Output(output.root, read_only=True), "maps").stores(states=["published"])
    stores.sort(key=lambda store: store.manifest.period)
    return {store.manifest.period: store for store in stores if store.version != maps.store.version}


def _may_mean(since: str, period: str) -> bool:
    first, last = ends_of(period)
    if re.fullmatch(r"[0-9]{4}", since):
        return first.year <= int(since) <= last.year
    try:
        months = TypeAdapter(list[MonthField]).validate_python(since.split("_"))
    except ValidationError:
        return False
    return months in ([first], [first, last])


def _store_at(location: str, maps: PublishedMaps) -> Store:
    """From a job file, an output or one of its stores."""
    if "://" not in location and Path(location).is_file():
        job = load_job(location)
        return published_store(job, Output(job.locate(job.output), read_only=True))
    if location.endswith(".zarr"):
        return open_published(location)
    stores = _other_periods(Output(location), maps)
    if not stores:
        raise JobError(f"--since: {location} holds no other finished maps. Give a job's file or its output.")
    if len(stores) > 1:
        example = f"{location}/{names.period_store(next(iter(stores)))}"
        raise JobError(f"--since: {location} has the periods {', '.join(stores)}. Name one in this way: {example}.")
    [store] = stores.values()
    return store
