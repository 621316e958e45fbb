"""Search the job's sources block by block, and keep the results in `plan/`."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from prestomap.pipeline.cube.block_search import LabelMonths, LookTask, SearchContext, SearchTask
from prestomap.pipeline.cube.findings import BlockFindings, Findings, findings_of
from prestomap.pipeline.cube.listing import Listings
from prestomap.pipeline.cube.saved_scenes import SceneFiles
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block
from prestomap.pipeline.job.origins import same_origin
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, Work
from prestomap.pipeline.runtime.summarising import planning, summarise
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import FORMAT_VERSION
from prestomap.pipeline.storage.provenance import Provenance, why_stale
from prestomap.pipeline.storage.summaries import Summaries
from prestomap.stac import inventory
from prestomap.stac.errors import ReadError, SourceError

log = logging.getLogger(__name__)

# When to search although the saved search answers the same question.
Refresh = Literal["always", "once the cube was built", "never"]

_FRESH = timedelta(days=1)
_VERSION = 3
_PERIOD = "`period`"
_LABEL_MONTHS = "the labels' period"


class SearchState(BaseModel):
    """
    Attributes:
        question: What the last search was asked.
        answers: Its findings, and those of other periods' searches of the same sources and region, by question.
        is_built: Whether a cube has been built from it.
        is_reusable: False after a failure, and where its hrefs hold secrets and so were not saved whole.
    """

    format_version: int = FORMAT_VERSION
    question: Provenance
    origins: dict[str, tuple[str, ...]]
    time: datetime
    answers: dict[str, dict[str, Findings]]
    is_built: bool = False
    is_reusable: bool = True

    def serves(self, refresh: Refresh) -> bool:
        """A plan is carried out on the scenes that it listed, if that is within a day."""
        if refresh == "always" or not self.is_reusable:
            return False
        if self.is_built:
            return refresh == "never"
        return datetime.now(UTC) - self.time < _FRESH


class _UnderWay(BaseModel):
    """A search that has not ended. The blocks that it has finished bear its `id`."""

    id: str
    question: str
    began: datetime


@dataclass
class Searches:
    """The saved searches of a job's sources, by sensor. `private_hrefs` has what could not be saved."""

    run: Run
    label_months: LabelMonths
    may_be_empty: bool = False
    findings: dict[str, Findings] = field(default_factory=dict)
    private_hrefs: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        job = self.run.job
        self.files = {
            name: SceneFiles(self.run.output, source, job.located(source))
            for name, source in job.sources.active().items()
        }

    @classmethod
    def of(cls, run: Run, refresh: Refresh, label_months: LabelMonths, may_be_empty: bool = False) -> "Searches":
        searches = cls(run, label_months, may_be_empty)
        question = searches._question()
        state = searches._state()
        change = searches._change_since(state, question) if state else None
        saved = state.answers.get(question.fingerprint) if state and not change else None
        is_latest = state is not None and state.question == question and state.serves(refresh)
        if saved and (is_latest or run.only_checks):
            searches.findings = saved
            return searches
        reason = change or why_stale(state.question if state else None, question)
        run.must_make("search", f"The search: {reason or 'it was cut short'}")
        try:
            searches._search_all(question, state)
        except ReadError as error:
            if not (saved and error.is_gone):
                raise
            log.warning("%s The scenes of the last search stand in.", error)
            run.output.remove_file(names.SEARCH_UNDER_WAY)
            searches.findings = saved
        except SourceError:  # Its user is to mend something, and what has been found may be part of that.
            run.output.remove_file(names.SEARCH_UNDER_WAY)
            raise
        return searches

    def fingerprints(self, listings: Listings) -> dict[str, dict[str, str]]:
        """Of the scenes as they are now, by sensor and block. A saved search that is lost is made again."""
        run = self.run
        searches = self._tasks("")
        summaries = [None] * len(searches) if run.is_small else run.output.each(SearchTask.saved, searches)
        sizes = {} if run.is_small else self._sizes()
        fingerprints = {}
        looks = []
        for search, summary in zip(searches, summaries, strict=True):
            if (
                summary
                and not summary.has_local_files
                and summary.size == sizes.get(search.files.name(search.block_name))
            ):
                fingerprints[search.name] = summary.saved
            else:
                looks.append(LookTask(name=search.name, search=search))
        seen = summarise(run, planning("scenes"), looks, (self._context, listings))
        fingerprints |= {task.name: look.scenes for task, look in zip(looks, seen, strict=True)}

        by_sensor: dict[str, dict[str, str]] = {name: {} for name in self.files}
        for search in searches:
            by_sensor[search.files.source.kind][search.block_name or ""] = fingerprints[search.name]
        return by_sensor

    def _sizes(self) -> dict[str, int | None]:
        """Of the saved searches, by their names."""
        sizes = {}
        for name, files in self.files.items():
            folder = f"{names.PLANS}/{name}"
            if files.source.sensor.has_own_grid:
                sizes[files.name(None)] = files.size(None)
            else:
                sizes |= {f"{folder}/{file}": size for file, size in self.run.output.sizes(folder).items()}
        return sizes

    def mark_built(self) -> None:
        """The next run is to look for new scenes."""
        state = self._state()
        if state and not state.is_built:
            self._save(state.model_copy(update={"is_built": True}))

    def mark_failed(self) -> None:
        """Whatever command comes next is to search again, as the failure may lie in what was listed."""
        state = self._state()
        if state and (state.is_reusable or not state.is_built):
            self._save(state.model_copy(update={"is_built": True, "is_reusable": False}))

    def _question(self) -> Provenance:
        grid = self.run.grid
        located = {"catalog", "zarr", "pattern"}
        settings = {name: files.source.model_dump(exclude=located) for name, files in self.files.items()}
        inputs: dict[str, object] = {f"`sources.{name}`": source for name, source in settings.items()}
        inputs |= {"`region`": grid.region.wkb_hex, "`grid`": [grid.size, grid.epsg, grid.metres]}
        further = {name: sorted(months) for name, months in self.label_months.items()}
        return Provenance.of(inputs | {_PERIOD: str(self.run.job.period), _LABEL_MONTHS: further}, _VERSION)

    def _change_since(self, state: SearchState, question: Provenance) -> str | None:
        """What keeps every earlier search from serving: anything but other months."""
        changed = [name for name in question.changed_since(state.question) if name not in (_PERIOD, _LABEL_MONTHS)]
        for name, files in self.files.items():
            if not same_origin(state.origins.get(name, ()), files.origins):
                changed.append(f"`sources.{name}`")
        return f"{changed[0]} changed" if changed else None

    def _state(self) -> SearchState | None:
        return self.run.output.load(names.SEARCH, SearchState.model_validate_json)

    def _save(self, state: SearchState) -> None:
        self.run.output.write(names.SEARCH, state.model_dump_json(indent=1).encode())

    def _search_all(self, question: Provenance, state: SearchState | None) -> None:
        run = self.run
        answers = state.answers if state and not self._change_since(state, question) else {}
        if state:  # Should this search be cut short, what it has overwritten must not pass for the last one's.
            self._save(state.model_copy(update={"answers": answers, "is_reusable": False}))
        tasks = self._tasks(self._begin_or_resume(question))
        at_once = min(inventory.searches_at_once(files.source) for files in self.files.values())
        step = Step("search", 0, "searches", cpus=0.5, work=Work.PLANS, is_thread_safe=True, at_once=at_once)
        by_sensor: dict[str, list[BlockFindings]] = {name: [] for name in self.files}
        for task, search in zip(tasks, summarise(run, step, tasks, self._context), strict=True):
            by_sensor[task.files.source.kind].append(search.findings)
            if search.private_hrefs:
                self.private_hrefs[task.files.name(task.block_name)] = search.private_hrefs
        period = run.job.period.each_month
        label_months = {month for months in self.label_months.values() for month in months}
        for name, blocks in by_sensor.items():
            source = self.files[name].source
            self.findings[name] = findings_of(source, blocks, run.grid, period, label_months, self.may_be_empty)
        self._save(
            SearchState(
                question=question,
                origins={name: files.origins for name, files in self.files.items()},
                time=datetime.now(UTC),
                answers=answers | {question.fingerprint: self.findings},
                is_reusable=not self.private_hrefs,
            )
        )
        run.output.remove_file(names.SEARCH_UNDER_WAY)

    def _begin_or_resume(self, question: Provenance) -> str:
        """The id of the search. One that was cut short within the day goes on."""
        asked = fingerprint(question.fingerprint, {name: files.origins for name, files in self.files.items()})
        under_way = self.run.output.load(names.SEARCH_UNDER_WAY, _UnderWay.model_validate_json)
        if under_way is None or under_way.question != asked or datetime.now(UTC) - under_way.began > _FRESH:
            under_way = _UnderWay(id=secrets.token_hex(6), question=asked, began=datetime.now(UTC))
            self.run.output.write(names.SEARCH_UNDER_WAY, under_way.model_dump_json(indent=1).encode())
        return under_way.id

    def _tasks(self, search_id: str) -> list[SearchTask]:
        summaries = Summaries(self.run.output, names.PLANS)
        tasks = []
        for sensor, files in self.files.items():
            blocks: Sequence[Block | None] = [None] if files.source.sensor.has_own_grid else self.run.grid.blocks
            for block in blocks:
                name = f"search/{sensor}/{block.name}" if block else f"search/{sensor}"
                tasks.append(SearchTask(summaries=summaries, name=name, inputs=search_id, files=files, block=block))
        return tasks

    @property
    def _context(self) -> SearchContext:
        run = self.run
        return SearchContext(
            run.grid.region, run.grid.parts, run.job.period.each_month, self.label_months, run.job.network
        )
