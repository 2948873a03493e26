"""Reads the operator's choices from a node's file, and refuses all else that it holds.

A refusal is a `ConfigError` with a line `file:line: key: reason` for each cause.
"""

from underseal_core.node_file import platforms
from underseal_core.node_file.common.layout import NodePlan


def plan_of(compose: bytes, source: str) -> NodePlan:
    """Reads a file of any layout that a log may hold."""
    return platforms.of_file(compose).read(compose, source)


def releasable(compose: bytes, source: str) -> NodePlan:
    """Reads a new release's file, which needs the present layout and its platform's form."""
    return platforms.of_file(compose).read_new(compose, source)


def rewritten(compose: bytes, source: str) -> bytes:
    """Checks an edited file, and returns it in its platform's form."""
    return platforms.of_file(compose).rewrite(compose, source)
