"""The service file as `init` writes it: for people to read, and for the publisher to edit."""

import textwrap
from typing import Any

import msgspec
import tomli_w

from underseal_core.errors import ConfigError
from underseal_core.protocol.service import Service
from underseal_core.tlog.policy import Party
from underseal_net.remote.log import address_of

_COMMENTS = {
    "version": "An Underseal service: all that a client trusts beyond the hardware vendors' roots. "
    "Nothing here is secret. Give it to app developers by a way that they can trust.",
    "relay": "The oblivious relay, or a list of them. None may be run by the nodes' operator.",
    "nodes": "Names to start from. Clients learn the whole roster from the log.",
    "min_nodes": "A client refuses to send unless it can verify this many distinct machines.",
    "issuer": "Where clients get their Privacy Pass tokens.",
    "log": "The release log and its witnesses, as a C2SP tlog-policy. A cosignature counts for "
    "max_age seconds: that is the longest delay of a revocation, and the longest that the "
    "witnesses may be down. own_witnesses are run by the publisher, and reports say so.",
    "hardware": "The patch levels that are good enough. SEV-SNP nodes need a floor for their "
    "product, such as [hardware.snp_floor.Genoa] with boot_loader, tee, snp and microcode.",
    "simulated": "Roots of SIMULATED hardware. With these there is no hardware protection.",
}


def render(service: Service) -> bytes:
    values: dict[str, Any] = msgspec.to_builtins(service)
    parts = []
    for key, comment in _COMMENTS.items():  # TOML wants plain keys before tables.
        if values[key] is not None:
            # An empty table would stand in the way of one that the publisher adds.
            value = values[key]
            if isinstance(value, dict):
                value = {name: item for name, item in value.items() if item != {}}
            lines = textwrap.wrap(comment, 98, initial_indent="# ", subsequent_indent="# ")
            parts.append("\n".join([*lines, tomli_w.dumps({key: value}, multiline_strings=True)]))
    return "\n".join(parts).encode()


def policy_text(log: Party, witnesses: list[Party], threshold: int | None) -> str:
    """Writes the log's policy. A witness goes by its key's name, which reports show."""
    names = [witness.key.name for witness in witnesses]
    if not names:
        raise ConfigError("a log needs a witness: nothing else shows that a checkpoint is recent")
    if threshold is None:
        threshold = len(names) // 2 + 1
    if not len(names) / 2 < threshold <= len(names):
        raise ConfigError(
            f"the threshold must be a majority of the {len(names)} witnesses: two quorums with "
            "no witness in common could cosign two different logs"
        )
    lines = [f"log {_fields(log)}"]
    lines += [f"witness {witness.key.name} {_fields(witness)}" for witness in witnesses]
    lines += [f"group witnesses {threshold} {' '.join(names)}", "quorum witnesses", ""]
    return "\n".join(lines)


def _fields(party: Party) -> str:
    return party.key.vkey if party.url is None else f"{party.key.vkey} {address_of(party)}"
