"""Search the job's sources block by block, and keep the results in `plan/`."""

import logging
import secrets
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal

import shapely
from pydantic import BaseModel

from prestomap.pipeline.cube.directions import area_of_squares
from prestomap.pipeline.cube.findings import Findings, FindingsCounter
from prestomap.pipeline.cube.saved_scenes import SavedScenes, SceneFiles
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, Grid
from prestomap.pipeline.job.origins import same_origin
from prestomap.pipeline.runtime.progress import tally
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import FORMAT_VERSION
from prestomap.pipeline.storage.provenance import Provenance, why_stale
from prestomap.stac import inventory
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.sensor import Sensor

log = logging.getLogger(__name__)

# When to search although the saved search answers the same question.
Refresh = Literal["always", "once the cube was built", "never"]
# By the name of a block, the months outside the period that its labels need.
LabelMonths = Mapping[str, Collection[Month]]

_FRESH = timedelta(days=1)
_AT_ONCE = 4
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
    """The saved searches of a job's sources, by sensor. Only those that cannot be saved whole stay in memory."""

    run: Run
    label_months: LabelMonths
    may_be_empty: bool = False
    findings: dict[str, Findings] = field(default_factory=dict)
    _unsaved: dict[str, SavedScenes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        job = self.run.job
        self.files = {name: SceneFiles(self.run.output, job, source) for name, source in job.sources.active().items()}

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

    def load(self, sensor: str, block: Block | None) -> SavedScenes:
        files = self.files[sensor]
        scenes = self._unsaved.get(files.name(block)) or files.load(block)
        if scenes is None:
            self.run.must_make("search", f"{self.run.output.url(files.name(block))} is lost")
            scenes = self._search(files, block)
        return scenes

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
        blocks: dict[str, list[Block | None]] = {
            name: [None] if files.source.sensor.has_own_grid else list(run.grid.blocks)
            for name, files in self.files.items()
        }
        label_months = {month for months in self.label_months.values() for month in months}
        total = sum(map(len, blocks.values()))
        search_id = self._begin_or_resume(question)
        with tally("search", total, "searches") as progress, ThreadPoolExecutor(_AT_ONCE) as pool:
            for name, files in self.files.items():
                counter = FindingsCounter(files.source, run.job.period.each_month, label_months)
                for start in range(0, len(blocks[name]), _AT_ONCE):
                    batch = blocks[name][start : start + _AT_ONCE]
                    searched = pool.map(partial(self._search_once, search_id, files), batch)
                    for block, (scenes, is_new) in zip(batch, searched, strict=True):
                        counter.add(scenes, block)
                        progress.add(made=int(is_new), kept=int(not is_new))
                self.findings[name] = counter.findings(run.grid, self.may_be_empty)
        self._save(
            SearchState(
                question=question,
                origins={name: files.origins for name, files in self.files.items()},
                time=datetime.now(UTC),
                answers=answers | {question.fingerprint: self.findings},
                is_reusable=not self._unsaved,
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

    def _search_once(self, search_id: str, files: SceneFiles, block: Block | None) -> tuple[SavedScenes, bool]:
        """And whether the catalogue had to be asked."""
        saved = files.load(block)
        if saved and saved.search == search_id:
            return saved, False
        return self._search(files, block, search_id), True

    def _search(self, files: SceneFiles, block: Block | None, search_id: str = "") -> SavedScenes:
        """What is saved, with what the source has now in it."""
        blocks = [block.name] if block else list(self.label_months)
        further = {month for name in blocks for month in self.label_months.get(name, ())}
        months = sorted({*self.run.job.period.each_month, *further})
        area = _area(files.source.sensor, block, self.run.grid)
        listed = inventory.search(files.source, area, months, self.run.job.network)
        scenes = files.updated(block, listed, area.buffer(files.source.sensor.halo_degrees), months)
        if any(asset.private_href for scene in listed.scenes for asset in scene.assets.values()):
            self._unsaved[files.name(block)] = scenes
        else:
            scenes = scenes.model_copy(update={"search": search_id})
        files.save(scenes, block)
        return scenes


def _area(sensor: Sensor, block: Block | None, grid: Grid) -> shapely.Geometry:
    if block is None:
        return grid.region
    # A square's pass direction is chosen from all of its scenes, whichever block asks.
    return area_of_squares(block, grid) if sensor.has_directions else block.region
