"""Reads the operator's choices from a node's file, and refuses all else that it holds.

A refusal is a `ConfigError` with a line `file:line: key: reason` for each cause.
"""

from underseal_core.errors import ConfigError
from underseal_core.node_file import platforms
from underseal_core.node_file.common.layout import NodePlan, numbered
from underseal_core.node_file.common.servers import context_of, parallel_of


def plan_of(compose: bytes, source: str) -> NodePlan:
    """Reads a file of any layout that a log may hold."""
    return platforms.of_file(compose).read(compose, source)


def releasable(compose: bytes, source: str) -> NodePlan:
    """Reads a new release's file, which needs the present layout and its platform's form."""
    plan = platforms.of_file(compose).read_new(compose, source)
    for _, model, server in numbered(plan):
        slots, context = parallel_of(server.tuning), context_of(server.tuning)
        if model.server == "llama.cpp" and not slots:
            raise ConfigError(
                f"{source}: the server of model {model.name} needs --parallel, or one long prompt "
                "fails everyone's\nhint: write the file again with `underseal-publisher compose`"
            )
        if context and (model.context_length or 0) > context:
            raise ConfigError(
                f"{source}: context_length of model {model.name} is more than the {context:,} "
                "tokens that its server gives one request"
            )
    return plan


def rewritten(compose: bytes, source: str) -> bytes:
    """Checks an edited file, and returns it in its platform's form."""
    return platforms.of_file(compose).rewrite(compose, source)
