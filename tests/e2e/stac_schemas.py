"""Validating an export against the schemas that pystac packages. Nothing is fetched."""

import json
from functools import cache
from pathlib import Path

import pystac
from jsonschema import Draft7Validator
from pystac.validation.local_validator import get_local_schema_cache
from referencing import Registry
from referencing.jsonschema import DRAFT7


@cache
def _schemas():
    """By address. An address that is not among them is an error, not a download."""
    schemas = get_local_schema_cache()
    for file in Path(pystac.extensions.__path__[0]).glob("json-schema/*/*.json"):
        schema = json.loads(file.read_bytes())
        schemas[schema["$id"].removesuffix("#")] = schema
    return schemas


def validate_export(collection):
    """Check the collection and each item against the core schema and every declared one. Returns the items by id."""
    collection = Path(collection)
    links = json.loads(collection.read_bytes())["links"]
    item_files = [collection.parent / link["href"] for link in links if link["rel"] == "item"]
    assert set(item_files) == set(collection.parent.rglob("item.json"))
    _validate(collection, "collection")
    return {file.parent.name: _validate(file, "item") for file in item_files}


def _validate(file, kind):
    document = json.loads(file.read_bytes(), parse_constant=_refuse_constant)
    core = f"https://schemas.stacspec.org/v{document['stac_version']}/{kind}-spec/json-schema/{kind}.json"
    registry = Registry().with_resources((uri, DRAFT7.create_resource(schema)) for uri, schema in _schemas().items())
    for uri in [core, *document.get("stac_extensions", [])]:
        Draft7Validator(_schemas()[uri], registry=registry).validate(document)
    return document


def _refuse_constant(name):
    raise ValueError(f"{name} is not JSON")
