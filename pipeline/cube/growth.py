"""Make room in the cube for the job's region, months and sensors. Nothing that it holds is lost."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Zone
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.runtime.upkeep import delete_discarded
from prestomap.pipeline.storage.arrays import WEATHER_GROUP, ZoneArrays
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.layout import ArrayLayout
from prestomap.pipeline.storage.manifest import Manifest
from prestomap.pipeline.storage.records import File, Record
from prestomap.pipeline.storage.store import Store
from prestomap.pipeline.storage.versions import Versions
from prestomap.stac.scene import Axes


def with_room_for(run: Run, products: Sequence[Product], weather: Product | None, cells: Mapping[Zone, Axes]) -> Store:
    """Growing east, south or into the future changes only metadata.

    In an object store so does any growth, as the arrays start far enough back. On a disk they fit the region, and
    growth in another direction gives the shards new names in a new version.
    """
    versions = Versions(run.output, "cube")
    versions.settle()
    delete_discarded(run, versions)
    store = versions.published()
    stored = store.manifest if store else Manifest(kind="cube", layouts=(), products=())
    layouts = {layout.zone: layout for layout in stored.layouts}
    months = run.job.period.each_month
    for zone, extent in run.grid.extents.items():
        earlier = layouts.get(zone)
        if earlier is None:
            layout = ArrayLayout.of_cube(extent, months, with_room=not run.output.is_local)
        else:
            layout = earlier.covering(extent, months)
            if not run.output.is_local and not layout.starts_as(earlier):
                layout = layout.with_room()
        layouts[zone] = replace(layout, weather=cells.get(zone, layout.weather))
    wanted = stored.changed(
        layouts=tuple(layouts.values()), products=_merged(stored.products, products), weather=weather or stored.weather
    )

    if store is None:  # Should there be a cube whose manifest is lost, its shards are not thrown away.
        return versions.publish(versions.draft(wanted), earlier="retired")
    if all(layouts[zone].starts_as(arrays.layout) for zone, arrays in store.zones.items()):
        _drop_regridded_weather(store, layouts)
        store.change(layouts=wanted.layouts, products=wanted.products, weather=wanted.weather)
        store.save()
        return store
    draft = versions.draft(wanted.changed(complete=False))
    tasks = list(_renumber_tasks(store, draft))
    run_tasks(run, Step("grow", len(tasks), "months", quiet=True, work=Work.FILES), tasks)
    published = versions.publish(draft, earlier="discarded")
    delete_discarded(run, versions)
    return published


def _merged(stored: Sequence[Product], wanted: Sequence[Product]) -> tuple[Product, ...]:
    products = {product.name: product for product in stored}
    for product in wanted:
        earlier = products.setdefault(product.name, product)
        if list(map(_packing, earlier.layers)) != list(map(_packing, product.layers)):
            raise JobError(
                f"The cube holds other variables for `{product.name}`. Rename it, or choose another `output`."
            )
    layers = [layer.name for product in products.values() for layer in product.layers]
    repeated = [name for name in layers if layers.count(name) > 1]
    if repeated:
        raise JobError(f"Two sources give `{repeated[0]}`. Leave one out, and choose another `output`.")
    return tuple(products.values())


def _packing(layer: Layer) -> tuple[object, ...]:
    return layer.name, layer.dtype, layer.scale, layer.extra_dim


def _drop_regridded_weather(store: Store, layouts: Mapping[Zone, ArrayLayout]) -> None:
    """Its records stay, empty, so that each month is copied into the cube again."""
    product = store.manifest.weather
    for zone, arrays in store.zones.items():
        if product and arrays.layout.weather not in (None, layouts[zone].weather):
            for key in store.records.keys(f"{zone.name}/{product.name}"):
                store.records.write(key, Record())
            for layer in product.layers:
                store.output.remove_folder(f"{store.folder.name}/{zone.name}/{WEATHER_GROUP}/{layer.name}/c")


@dataclass(frozen=True)
class _RenumberTask(Task[None, None]):
    """Give the shards of one sensor and month their names in the new version. Without `layers`, it is the weather."""

    folder: str
    layers: Mapping[str, Layer]
    old: ZoneArrays
    new: ZoneArrays

    def describe(self, result: str) -> str:
        return f"Making room for {self.folder}"

    def run(self, shared: None) -> None:
        for key in self.old.records.keys(self.folder):
            self.new.records.write(key, self._renumbered(self.old.records.read(key)) if self.layers else Record())

    def _renumbered(self, record: Record) -> Record:
        output = self.old.records.output
        files: dict[str, File] = {}
        for file, written in record.files.items():
            files[self._new_name(file)] = written
            # A shard that is lost stays listed, and so is noticed in the new version as it would be in the old.
            with suppress(FileNotFoundError):
                output.duplicate(self.old.records.data_name(file), self.new.records.data_name(self._new_name(file)))
        for entry in record.entries.values():
            entry.files = list(map(self._new_name, entry.files))
        return record.model_copy(update={"files": files})

    def _new_name(self, file: str) -> str:
        return self.new.file(self.layers[file.split("/")[2]], self.old.shard_of(file))


def _renumber_tasks(old: Store, new: Store) -> Iterator[_RenumberTask]:
    products = [(product, product.layers) for product in old.manifest.products]
    if old.manifest.weather:
        products.append((old.manifest.weather, ()))
    for zone, arrays in old.zones.items():
        for product, layers in products:
            folder = f"{zone.name}/{product.name}"
            for month in old.output.children(f"{old.records.folder}/{folder}"):
                by_name = {layer.name: layer for layer in layers}
                yield _RenumberTask(f"{folder}/{month}", by_name, arrays, new.zones[zone])
