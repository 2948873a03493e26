"""Finds the one spelling of a route or a model, and writes the names of what was dropped."""

import re
from collections.abc import Collection, Iterable
from urllib.parse import quote

from underseal_core.minimal.table.routes import NAME_EXTRAS, OTHER_PATHS, PREFIX, ROUTES

MAX_NAME = 64  # Characters that are shown of a name that the caller chose.
MAX_NAMED = 1024  # Bytes of the header that names what was dropped.


def route_of(target: str) -> str:
    """Returns the path that a request's target stands for. Its query means nothing."""
    if target in ROUTES:
        return target
    path = "/" + "/".join(filter(None, target.partition("?")[0].split("/")))
    path = re.sub(f"^{PREFIX}", "", path)
    path = path if path.startswith("/api/") else "/v1" + path
    return OTHER_PATHS.get(path, path)


def model_named(name: str, published: Collection[str]) -> str:
    """Returns the published name that `name` is a spelling of, if just one is, or else `name`."""
    if name in published:
        return name
    bare = _bare(name)
    found = {other for other in published if _bare(other) == bare}
    return found.pop() if len(found) == 1 else name


def _bare(name: str) -> str:
    return re.sub(NAME_EXTRAS, "", name.lower()) if name.isascii() and name.isprintable() else name


def shown(name: str) -> str:
    """Cuts short and percent-encodes a name that the caller chose."""
    return quote(name[:MAX_NAME], safe="[]")


def for_header(places: Iterable[list[str]]) -> str:
    """Lists places, each given innermost name first. What does not fit becomes `...`."""
    distinct = {".".join(map(shown, reversed(place))) for place in set(map(tuple, places))}
    named = ", ".join(sorted(distinct))
    if len(named) <= MAX_NAMED:
        return named
    return named[: named.rfind(" ", 0, MAX_NAMED - 3) + 1] + "..."
