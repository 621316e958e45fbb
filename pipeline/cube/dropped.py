"""The scenes that composites were made without. Whichever worker meets one leaves a note, and every run names it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import block_name
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.stac.errors import ReadError
from prestomap.stac.months import Month
from prestomap.stac.scene import Frozen


class DroppedScene(Frozen):
    """With the `stamp` that its files had then, and a `block` whose search lists it."""

    sensor: str
    id: str
    month: str
    reason: str
    stamp: str
    block: str

    @property
    def file(self) -> str:
        return f"{names.DROPPED}/{fingerprint(self.sensor, self.id)}.json"


@dataclass(frozen=True)
class DroppedScenes:
    output: Output

    def note(self, composite: Composite, errors: Mapping[str, ReadError]) -> None:
        for scene in composite.scenes:
            if scene.id in errors:
                dropped = DroppedScene(
                    sensor=composite.sensor.name,
                    id=scene.id,
                    month=str(scene.month),
                    reason=str(errors[scene.id]).removeprefix(f"item {scene.id}: "),
                    stamp=scene.stamp,
                    block=block_name(composite.tile),
                )
                self.output.write(dropped.file, dropped.model_dump_json(indent=1).encode())

    def of_months(self, months: Collection[Month]) -> list[DroppedScene]:
        def load(file: str) -> DroppedScene | None:
            return self.output.load(f"{names.DROPPED}/{file}", DroppedScene.model_validate_json)

        notes = self.output.each(load, self.output.files(names.DROPPED))
        of_months = [note for note in notes if note and Month.parse(note.month) in months]
        return sorted(of_months, key=lambda note: (note.sensor, note.month, note.id))

    def forget(self, notes: Collection[DroppedScene]) -> None:
        self.output.each(self.output.remove_file, [note.file for note in notes])
