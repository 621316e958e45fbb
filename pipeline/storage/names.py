"""The name of every file and folder in an output. `docs/stores.md` says what each holds."""

from prestomap.pipeline.grid import Tile, Zone

MARKER = "prestomap.json"
GRID = "grid.json"
DIRECTIONS = "directions.json"
LOCK_FILE = ".lock"
LEASES = "locks"
RUNS = "runs"
RAY_LOG = "logs/ray.log"

PLANS = "plan"
PLAN = "plan/plan.json"
SEARCH = "plan/search.json"
SEARCH_UNDER_WAY = "plan/searching.json"
DROPPED = "plan/dropped"
ADOPTED_SCENES = "plan/adopted.json"
# In a saved search, this stands for the folder of a local catalogue.
SOURCE_FOLDER = "<folder>/"

RECORDS = "records"
REDO = "records/redo.json"
WEATHER_RECORDS = "records/monthly-weather"
MASK_RECORDS = "records/mask"
MODEL_RECORDS = "records/models"
SITE_RECORDS = "records/samples"
CHIP_RECORDS = "records/chips"
EXPORT_RECORDS = "records/exported"

VERSIONS = "versions"
RETIRED = "retired"
MASK = "mask"
HEADS = "heads"
LABEL_PERIODS = "labels/periods.json"
LABEL_SERIES = "labels/series"
LABELS_OUTSIDE = "labels/outside"
EXTRACTED_OUTSIDE = "labels/extracted"
FITS = "fits"
SAMPLES = "samples"
PRETRAINED = "pretrain/encoder.safetensors"
METATRAINED = "metatrain/meteor.safetensors"
CHIPS = "metatrain/chips"
ASSESSMENTS = "assessments"
REPORT = "report.html"


def pointer(kind: str) -> str:
    """`kind` is cube or maps."""
    return f"{kind}.json"


def latest_store(kind: str) -> str:
    return f"{kind}.zarr"


def period_store(period: str) -> str:
    return f"maps-{period}.zarr"


def version_store(kind: str, version: str) -> str:
    return f"{VERSIONS}/{kind}-{version}.zarr"


def retired_store(period: str, version: str) -> str:
    return f"{RETIRED}/{period}-{version}.zarr"


def version_records(kind: str, version: str) -> str:
    return f"{RECORDS}/{kind}-{version}"


def version_manifest(kind: str, version: str) -> str:
    return f"{VERSIONS}/{kind}-{version}/manifest.json"


def version_files(kind: str, version: str) -> str:
    """The folder of a version's manifest, and of its copies of the models that made it."""
    return f"{VERSIONS}/{kind}-{version}"


def saved_scenes(sensor: str, block: str | None) -> str:
    return f"plan/{sensor}/{block}.json" if block else f"plan/{sensor}.json"


def weather(zone: Zone, month: object) -> str:
    return f"weather/{zone.name}/{month}.safetensors"


def mask_tile(tile: Tile) -> str:
    return f"{MASK}/tiles/{tile}.bits"


def label_series(tile: Tile) -> str:
    return f"{LABEL_SERIES}/{tile}.safetensors"


def label_places(fingerprint: str) -> str:
    return f"labels/places/{fingerprint}.safetensors"


def gaps(period: object) -> str:
    return f"gaps/{period}.safetensors"


def head(period: object, name: str) -> str:
    return f"{HEADS}/{period}/{name}.safetensors"


def adapted_network(period: object, name: str) -> str:
    return f"{HEADS}/{period}/{name}.meteor.safetensors"


def encoder(fingerprint: str) -> str:
    return f"encoders/{fingerprint}.safetensors"


def version_model(version: str, name: str) -> str:
    return f"{version_files('maps', version)}/{name}.safetensors"


def student(period: object, name: str) -> str:
    return f"students/{period}/{name}.safetensors"


def areas(period: object) -> str:
    return f"areas/{period}.json"


def period_report(period: object) -> str:
    return f"reports/{period}.html"


def version_report(period: object, content: str) -> str:
    return f"reports/{period}/{content}.html"


def export(period: object) -> str:
    return f"export/{period}"


CHANGE = "change"


def latest_change(period: object, name: str) -> str:
    return f"{CHANGE}/{period}/{name}.json"


def change_folder(period: object, name: str, since: object, fingerprint: str) -> str:
    return f"{CHANGE}/{period}/{name}-since-{since}-{fingerprint[:8]}"


def run_log(run: str) -> str:
    return f"logs/{run}.log"
