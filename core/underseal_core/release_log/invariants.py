"""What may follow a manifest. The publisher keeps to it, and the monitor checks that it did."""

from collections import Counter
from collections.abc import Iterator, Set

from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import GatewayConfig
from underseal_core.protocol.manifest import Manifest, Release
from underseal_core.schema import Record, to_json


def ambiguities(data: bytes, record: Record, what: str) -> Iterator[str]:
    """Objects to bytes that are not canonical JSON, which parsers could read differently."""
    if data != to_json(record):
        yield (
            f"{what} is not in canonical JSON, so another program could read it differently; "
            "it may repeat a key"
        )


def breaches(manifest: Manifest, revoked: Set[str]) -> Iterator[str]:
    for release in manifest.releases:
        if release.compose_sha256 in revoked:
            yield (
                f"release {release.name} has a compose file that was revoked, "
                "and a revoked one never comes back"
            )
    for what, keys in (
        ("compose file", [release.compose_sha256 for release in manifest.releases]),
        ("node", [node.name for node in manifest.nodes]),
    ):
        yield from (f"{what} {key} is listed twice" for key, n in Counter(keys).items() if n > 1)


def revoked_after(before: Manifest, after: Manifest, revoked: frozenset[str]) -> frozenset[str]:
    return revoked | (before.compose_digests() - after.compose_digests())


def require_log(followed: str, vkey: str, source: str) -> None:
    """Requires a gateway to follow this log, as it takes its token keys from the one it follows."""
    if followed != vkey:
        raise ConfigError(f"{source}: the gateway's log.key is not this log's, {vkey}")


def split_spent_store(release: Release, config: GatewayConfig, nodes: int) -> str | None:
    """Objects to a spent store on each node's own disk, where there is more than one node."""
    if nodes > 1 and config.tokens and config.tokens.sqlite:
        return (
            f"release {release.name} keeps spent tokens in SQLite on each node, so with "
            f"{nodes:,} nodes one token buys {nodes:,} answers"
        )
    return None


def backend_composes(release: Release) -> list[str]:
    """Returns the backends' compose digests. They decide who reads prompts, so are logged too."""
    return sorted({model.backend.compose_sha256 for model in release.models if model.backend})
