"""What the report says of a map that METEOR made: the images that it read, and what the network looks at."""

from dataclasses import dataclass

from matplotlib import colormaps
from PIL import Image

from prestomap.models.card import Adaptation
from prestomap.pipeline import wording
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.results.reporting.pictures import Pixels, data_url, true_colour
from prestomap.stac.months import Month
from prestomap.stac.sensor import Sensor

# No smaller change of probability gets the deepest colour, so that a negligible one stays pale.
_LEAST_DEEPEST = 0.25


@dataclass(frozen=True)
class Explanation:
    """An example of a class, and its occlusion sensitivity, as pictures."""

    name: str
    chip: str
    sensitivity: str
    largest_fall: float


@dataclass(frozen=True)
class MeteorSection:
    """`when` is what the map shows, in words, and `months` are all those whose images were read for it."""

    when: str
    months: tuple[Month, ...]
    sensors: list[Sensor]
    bands: tuple[str, ...]
    examples: int
    chip_metres: int
    explanations: list[Explanation]


def meteor_section(name: str, adaptation: Adaptation, maps: PublishedMaps) -> MeteorSection:
    spec = maps.job.maps[name]
    runs = [wording.period(run[0], len(run)) for run in spec.image_months]
    if spec.task == "change":
        before, after = runs
        when = f"{after}, compared with {before}"
        months = maps.job.period.each_month  # Each is scored, to date the change.
    else:
        when = runs[0]
        months = (spec.at_month,)
    sensors = [source.sensor for source in maps.job.sources.active().values()]
    return MeteorSection(
        when=when,
        months=months,
        sensors=[sensor for sensor in sensors if any(band.name in adaptation.bands for band in sensor.variables)],
        bands=adaptation.bands,
        examples=sum(adaptation.examples.values()),
        chip_metres=spec.side * maps.grid.metres,
        explanations=_explanations(name, maps),
    )


def _explanations(name: str, maps: PublishedMaps) -> list[Explanation]:
    pictures = maps.places(name)
    explanations = []
    for index, class_name in enumerate(maps.card(name).classes):
        falls = pictures.get(f"occlusion{index}")
        if falls is not None:
            chip = true_colour(pictures[f"chip{index}"])
            explanations.append(Explanation(class_name, chip, sensitivity_picture(falls), float(falls.max())))
    return explanations


def sensitivity_picture(falls: Pixels) -> str:
    """Red where hiding the image lowers the class's probability, and blue where it raises it."""
    deepest = max(float(abs(falls).max()), _LEAST_DEEPEST)
    colours = colormaps["RdBu_r"](0.5 + falls / (2 * deepest), bytes=True)
    return data_url(Image.fromarray(colours))
