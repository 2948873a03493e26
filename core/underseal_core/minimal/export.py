"""Writes the request table as JSON, so that a client in another language need not copy it."""

from typing import Any

import msgspec

from underseal_core.minimal import json_body, local_answers, multipart, names, request
from underseal_core.minimal.table import content, options, routes, servers
from underseal_core.minimal.table.rules import Rule
from underseal_core.schema import to_json


def request_table() -> dict[str, Any]:
    """Returns the table in JSON's types. Each constant of its source is written once, by name."""
    part_names = {
        to_json(part): name.strip("_").lower()
        for module in (content, options, routes)
        for name, part in vars(module).items()
        if name.isupper() and isinstance(part, Rule | dict) and name != "ROUTES"
    }
    parts: dict[str, Any] = {}

    def written(value: Any) -> Any:
        if isinstance(value, dict):
            inner = {key: written(item) for key, item in value.items()}
            if (name := part_names.get(to_json(value))) is None:
                return inner
            parts[name] = inner
            return {"$ref": f"#/parts/{name}"}
        if isinstance(value, list | tuple):
            return [written(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    return {
        "version": 3,
        "routes": written(msgspec.to_builtins(routes.ROUTES, builtin_types=[bytes])),
        "parts": parts,
        "guarded": sorted(routes.GUARDED),
        "always": sorted(routes.ALWAYS),
        "reads": {
            server: {path: sorted(read) for path, read in paths.items()}
            for server, paths in servers.READS.items()
        },
        "prefix": routes.PREFIX,
        "other_paths": routes.OTHER_PATHS,
        "name_extras": routes.NAME_EXTRAS,
        "local_answers": {
            name.lower(): value
            for name, value in vars(local_answers).items()
            if name.isupper() and name[0] != "_" and name not in ("ONE_MODEL", "UNSET")
        },
        "listings": routes.LISTINGS,
        "one_model": routes.ONE_MODEL,
        "audio_formats": multipart.AUDIO_FORMATS,
        "limits": {
            name.lower(): limit
            for module in (request, json_body, multipart, names)
            for name, limit in vars(module).items()
            if name.startswith("MAX_")
        },
    }
