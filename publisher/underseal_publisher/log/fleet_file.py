"""Reads a list of nodes from a CSV file, as a spreadsheet saves it."""

import csv
import difflib
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import MAX_NODES, Node
from underseal_publisher.log import edits

_REQUIRED, _OPTIONAL = ("name", "hardware_id"), ("models", "backends")
_Row = tuple[int, list[str]]  # The number of a line, and its cells.


def nodes_in(data: bytes, source: str) -> list[Node]:
    """Returns the file's nodes. Rows above the header, and empty ones, are passed over."""
    try:
        header, rows = _table(data.decode("utf-8-sig"), source)
        nodes: dict[str, Node] = {}
        for line, cells in rows:
            try:
                node = _node(header, cells)
                if nodes.setdefault(node.name, node) is not node:
                    raise ConfigError(f"node {node.name} is named twice")
                if len(nodes) > MAX_NODES:
                    raise ConfigError(f"a roster holds at most {MAX_NODES:,} nodes")
            except ConfigError as error:
                raise ConfigError(f"{source}, line {line:,}: {error}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{source}: not UTF-8 text; save it as CSV in UTF-8") from None
    except csv.Error as error:
        raise ConfigError(f"{source}: not valid CSV: {error}") from None
    if not nodes:
        raise ConfigError(f"{source}: there is no node under the header")
    return list(nodes.values())


def _table(text: str, source: str) -> tuple[list[str], Iterator[_Row]]:
    """Finds the header, which also shows the separator."""
    for separator in ",;\t":
        for line, cells in _rows(text, separator, strict=False):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            if not set(_REQUIRED) <= set(header):
                continue
            _require_clear(header, f"{source}, line {line:,}")
            # Strictly, or a quote that is never closed would swallow the rows below it.
            return header, (row for row in _rows(text, separator, strict=True) if row[0] > line)
    raise ConfigError(f"{source}: no row has the headings {' and '.join(_REQUIRED)}")


def _require_clear(header: list[str], place: str) -> None:
    """Other columns are passed over, unless one could be a misspelling of ours."""
    ours = _REQUIRED + _OPTIONAL
    missing = [title for title in _OPTIONAL if title not in header]
    for title, count in Counter(header).items():
        if title in ours and count > 1:
            raise ConfigError(f"{place}: the column {title} is repeated")
        if title not in ours and (meant := difflib.get_close_matches(title[:40], missing)):
            raise ConfigError(f"{place}: rename the column {title[:40]!a}; is it {meant[0]}?")


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[_Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _node(header: list[str], cells: list[str]) -> Node:
    row = dict(zip(header, cells, strict=False))
    if any(cell and not title for title, cell in zip_longest(header, cells)):
        raise ConfigError("a cell stands under no heading; put spaces between a node's models")
    name, hardware_id = (row.get(title, "") for title in _REQUIRED)
    models, backends = (re.findall(r"[^\s,;]+", row.get(title, "")) for title in _OPTIONAL)
    return edits.node(name, hardware_id, models, backends)
