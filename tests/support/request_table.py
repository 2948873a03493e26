"""Reads docs/vectors/request-table.json back into rules, as a client in another language would."""

from unittest import mock

import pytest

from support.vectors import vector
from underseal_core.minimal import multipart, request, route_of
from underseal_core.minimal.table.routes import ROUTES, Route
from underseal_core.minimal.table.rules import Rule
from underseal_core.protocol.manifest import Model


def read_routes(exported):
    records = {record.__struct_config__.tag: record for record in Rule.__subclasses__()}

    def read(value):
        match value:
            case {"$ref": str(pointer)}:
                return read(exported["parts"][pointer.removeprefix("#/parts/")])
            case {"rule": str(tag), **fields}:
                assert fields.keys() == set(records[tag].__struct_fields__)  # None is a default.
                return records[tag](**read(fields))
            case dict():
                return {name: read(item) for name, item in value.items()}
            case list():
                return [read(item) for item in value]
        return value

    return {
        path: Route(**route | {"ends": tuple(end.encode() for end in route["ends"])})
        for path, route in read(exported["routes"]).items()
    }


@pytest.fixture(scope="module", params=["source", "exported"])
def either_table(request):
    """Runs a module's cases on the table, and again on what its export holds."""
    yield from _exported() if request.param == "exported" else [None]


def _exported():
    exported = vector("request-table")
    tables = {
        "ROUTES": read_routes(exported),
        "GUARDED": frozenset(exported["guarded"]),
        "ALWAYS": frozenset(exported["always"]),
        "READS": exported["reads"],
        "LISTINGS": exported["listings"],
        "ONE_MODEL": exported["one_model"],
    }
    request._shape.cache_clear()
    with (
        mock.patch.multiple(request, **tables),
        mock.patch.object(multipart, "AUDIO_FORMATS", exported["audio_formats"]),
    ):
        yield
    request._shape.cache_clear()


def reading_all(path, server="ollama"):
    """Returns a model whose release lets every field of a route meet its rule."""
    fields = ROUTES[route_of(path)].shape.rules
    return Model("m", "0" * 64, server, extra_fields=tuple(fields))
