"""The changes to a manifest that the commands make."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import HardwareId, Manifest, Node, Release
from underseal_core.release_log.describe import some
from underseal_core.schema import Label, NodeName


def add_release(release: Release, manifest: Manifest) -> Manifest:
    """Adds a release, or renews it if its compose file is already listed."""
    others = [r for r in manifest.releases if r.compose_sha256 != release.compose_sha256]
    if any(other.name == release.name for other in others):
        raise ConfigError(f"another compose file is released as {release.name}; choose a new name")
    return replace(manifest, releases=(*others, release))


def revoke(name: str, manifest: Manifest) -> Manifest:
    """Removes the release that has `name` as its name or its compose digest."""
    sha256 = name.lower().removeprefix("sha256:")
    kept = tuple(r for r in manifest.releases if r.name != name and r.compose_sha256 != sha256)
    if kept == manifest.releases:
        raise _not_listed("release", name, [release.name for release in kept])
    return replace(manifest, releases=kept)


def add_nodes(nodes: Iterable[Node], manifest: Manifest) -> Manifest:
    """Adds nodes, or replaces the models and backends of those listed on the same hardware."""
    listed = {node.name: node for node in manifest.nodes}
    for node in nodes:
        if listed.get(node.name, node).hardware_id != node.hardware_id:
            raise ConfigError(
                f"node {node.name} is on the roster with other hardware; remove it first"
            )
        listed[node.name] = node
    return replace(manifest, nodes=tuple(listed.values()))


def remove_node(name: str, manifest: Manifest) -> Manifest:
    kept = tuple(node for node in manifest.nodes if node.name != name)
    if kept == manifest.nodes:
        raise _not_listed("node", name, [node.name for node in kept])
    return replace(manifest, nodes=kept)


def node_name(name: str) -> str:
    rule = "a node's name is 1 to 63 letters, digits, dots, dashes and underscores"
    return _checked(name, NodeName, f"{rule}, and starts with a letter or digit")


def node(
    name: str, hardware_id: str, models: Iterable[str] = (), backends: Iterable[str] = ()
) -> Node:
    rule = "a model's name is up to 200 printable ASCII characters, with no space"
    return Node(
        node_name(name),
        _hardware_id(hardware_id),
        tuple(sorted({_checked(model, Label, rule) for model in models})),
        tuple(sorted(set(map(_hardware_id, backends)))),
    )


def _hardware_id(text: str) -> str:
    rule = "a hardware id is a PPID or a chip id: 16, 32 or 128 hex digits"
    return _checked(text.lower(), HardwareId, rule)


def _checked(value: str, kind: object, rule: str) -> str:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise ConfigError(f"{value!a}: {rule}") from None
    return value


def _not_listed(what: str, name: str, names: list[str]) -> ConfigError:
    return ConfigError(
        f"the newest manifest has no {what} {name!a}; it has {some(names) or 'none'}\n"
        "hint: if it was withdrawn already, `cosign` tells whether that is in force"
    )
