"""Manifests and their changes in plain words."""

from collections.abc import Iterator
from datetime import UTC, datetime

from underseal_core.protocol.manifest import Manifest, Model, Node, Release
from underseal_core.schema import digest
from underseal_core.workload import kind_of
from underseal_core.workload.kind import Software


def when(time: int) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def changes(before: Manifest, after: Manifest) -> Iterator[str]:
    """A line for each thing that `after` adds (+), changes (~) or withdraws (-)."""
    old, new = _items(before), _items(after)
    for key, (value, words) in new.items():
        if key not in old:
            yield f"+ {words}"
        elif old[key][0] != value:
            yield f"~ {words}"
    yield from (f"- {words}" for key, (_, words) in old.items() if key not in new)


def contents(manifest: Manifest) -> list[str]:
    return [words for _, words in _items(manifest).values()]


def free_of_charge(release: Release) -> str:
    return f"release {release.name} asks for no tokens, so its nodes serve anyone for free"


def trust_needed(release: Release) -> Iterator[str]:
    """Says whether apps must trust the operator to use this release, and why."""
    backends = (model.backend for model in release.models if model.backend)
    parts: list[Software] = [release, *backends]
    for could in dict.fromkeys(kind_of(part).operator_could for part in parts):
        if could:
            yield f"Apps must pass trust_operator=True (--trust-operator) to use it: {could}."


def _items(manifest: Manifest) -> dict[object, tuple[object, str]]:
    items: dict[object, tuple[object, str]] = {}
    for release in manifest.releases:
        items[release.compose_sha256] = release, _release(release)
    for node in manifest.nodes:
        items[node.name, node.hardware_id] = node, _node(node)
    if tokens := manifest.tokens:
        items["challenge"] = tokens.challenge, f"token challenge {digest(tokens.challenge)}"
        for key in tokens.keys:
            items[key.spki] = key, f"token key {digest(key.spki)}, from {when(key.not_before)}"
    return items


def _node(node: Node) -> str:
    backends = f", with backends on {', '.join(node.backends)}" if node.backends else ""
    return f"node {node.name} on hardware {node.hardware_id}{backends}"


def _model(model: Model) -> str:
    if model.backend is None:
        return f"{model.name} (weights {model.weights_sha256})"
    return (
        f"{model.name} (claimed weights {model.weights_sha256}) "
        f"on a backend with compose {model.backend.compose_sha256}"
    )


def _release(release: Release) -> str:
    models = ", ".join(map(_model, release.models))
    kind = kind_of(release)
    images = ", ".join(dict.fromkeys(map(kind.describe, release.images)))
    return (
        f"release {release.name}, compose {release.compose_sha256}, models {models or 'none'}, "
        f"containers {', '.join(release.containers) or 'none'}, "
        f"claimed commit {release.source_commit} (not checked), "
        f"on {kind.title} {images}, until {when(release.expires)}"
    )
