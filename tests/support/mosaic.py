"""A large synthetic region that takes little disk: copies of one landscape, side by side, served on loopback.

Each copy has items of its own. Its files are the landscape's, with the corner in their header changed as they are sent.
"""

import copy
import json
import struct
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import shapely
from rasterio.transform import Affine

from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.benchmarks.speed.scene import MONTHS
from tests.support.jobs import COLLECTIONS, write_job
from tests.support.servers import file_reply, serve

_LABELS = 1000


@dataclass
class Mosaic:
    folder: Path
    land: Landscape
    across: int

    def write(self):
        """Two passes of Sentinel-2 a month, and one of radar."""
        catalog.write_catalog(self.folder / "one", self.land, MONTHS, optical_passes=2, radar_passes=1)
        catalog.write_labels(self.folder / "points.csv", self.land, catalog.label_pixels(self.land, _LABELS))
        weather = catalog._weather(self.folder, self._square(self.across * self.land.shape[0]), MONTHS)
        weather["assets"]["data"]["href"] = "./weather/daily.zarr"
        self._write_collection("weather", [weather])

    @contextmanager
    def served(self):
        with serve(self._reply) as server:
            for kind in ("s2", "s1", "dem"):
                self._write_items(COLLECTIONS[kind], server.url)
            yield server

    def job(self, folder, side, **settings):
        """On so many pixels east and south of the first copy's corner."""
        folder.mkdir()
        catalog.write_region(folder / "region.geojson", self._square(side))
        sources = {
            kind: {"catalog": str(self.folder / f"{name}.json"), "collection": name}
            for kind, name in COLLECTIONS.items()
        }
        job = {
            "region": {"file": "region.geojson"},
            "period": {"start": str(MONTHS[0]), "months": len(MONTHS)},
            "sources": sources,
            "maps": {"cover": {"task": "classification", "labels": str(self.folder / "points.csv"), "column": "cover"}},
            "output": "out",
        }
        return write_job(folder, job | settings)

    def _square(self, side, row=0, column=0):
        """Where some land lies, without its pixels."""
        height, width = self.land.shape
        transform = self.land.transform * Affine.translation(column * width, row * height)
        return SimpleNamespace(shape=(side, side), transform=transform, epsg=self.land.epsg, seed=self.land.seed)

    def _write_items(self, collection, url):
        originals = [json.loads(path.read_text()) for path in sorted((self.folder / "one" / collection).glob("*.json"))]
        features = []
        for row, column in product(range(self.across), repeat=2):
            outline = catalog.footprint(self._square(self.land.shape[0], row, column))
            for original in (each for each in originals if each["type"] == "Feature"):
                item = copy.deepcopy(original)
                item |= {"id": f"{item['id']}_{row}_{column}", "links": []}
                item |= {"geometry": shapely.geometry.mapping(outline), "bbox": outline.bounds}
                for asset in item["assets"].values():
                    asset["href"] = f"{url}/{row}/{column}/{collection}/{asset['href'].removeprefix('./')}"
                features.append(item)
        self._write_collection(collection, features)

    def _write_collection(self, name, features):
        (self.folder / f"{name}.json").write_text(json.dumps({"type": "FeatureCollection", "features": features}))

    def _reply(self, request):
        row, column, path = request.path.lstrip("/").split("/", 2)
        reply = file_reply(self.folder / "one" / path, request)
        if request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            moved = self._square(0, int(row), int(column))
            reply.body = reply.body.replace(_corner(self.land), _corner(moved), 1)
        return reply


def _corner(land):
    """As a GeoTIFF's tie point holds it."""
    return struct.pack("<2d", land.transform.c, land.transform.f)
