"""Manifests and their changes in plain words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from underseal_core.protocol.manifest import Manifest, Model, Node, Release, roster_path
from underseal_core.protocol.service import Service
from underseal_core.schema import digest
from underseal_core.verify.trust import operator_could
from underseal_core.verify.witnesses import publisher_could
from underseal_core.workload import kind_of
from underseal_core.workload.kind import Software

MAX_NODE_LINES = 20
STILL_VERSION_1 = (
    "It is of version 1, which only clients and gateways of protocol 1 read. "
    "The next change, such as the `release` of a new gateway, is written as version 2."
)
NOW_VERSION_2 = (
    "This is the log's first entry of version 2. Clients and gateways of protocol 1 cannot read "
    "it, and stop within max_age."
)

_Items = dict[object, tuple[object, str]]  # By what identifies it: a thing, and words for it.


def when(time: int) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def some(names: Sequence[str]) -> str:
    rest = len(names) - MAX_NODE_LINES
    return ", ".join(names[:MAX_NODE_LINES]) + (f" and {rest:,} more" if rest > 0 else "")


def changes(before: Manifest, after: Manifest) -> Iterator[str]:
    """A line for each thing that `after` adds (+), changes (~) or withdraws (-).

    A large change to the roster is counted, and only its first lines are given.
    """
    yield from _differences(_items(before), _items(after))
    if before.nodes == after.nodes:
        return
    lines = list(_differences(_nodes(before), _nodes(after)))
    yield from lines[:MAX_NODE_LINES]
    if rest := Counter(line[0] for line in lines[MAX_NODE_LINES:]):
        yield (
            f"... and more nodes: {rest['+']:,} added, {rest['~']:,} changed, {rest['-']:,} "
            f"withdrawn; the log's {roster_path(digest(after.encode()[1]))} lists all "
            f"{len(after.nodes):,}"
        )


def contents(manifest: Manifest) -> list[str]:
    return [words for _, words in (_items(manifest) | _nodes(manifest)).values()]


def free_of_charge(release: Release) -> str:
    return f"release {release.name} asks for no tokens, so its nodes serve anyone for free"


def unserved(manifest: Manifest) -> Iterator[str]:
    """Points out models that the roster names and no release has, which may be misspelt."""
    released = {model.name for release in manifest.releases for model in release.models}
    missing = sorted({model for node in manifest.nodes for model in node.models} - released)
    if released and missing:
        yield f"the roster names models that no release has: {', '.join(missing[:MAX_NODE_LINES])}"


def trust_needed(release: Release) -> Iterator[str]:
    """Says whether apps must trust the operator to use this release, and why."""
    backends = (model.backend for model in release.models if model.backend)
    parts: list[Software] = [release, *backends]
    for could in dict.fromkeys(kind_of(part).operator_could for part in parts):
        if could:
            yield f"Apps must pass trust_operator=True (--trust-operator) to use it: {could}."


def trust_for(service: Service) -> Iterator[str]:
    """Says whom apps must trust under this service file, whatever is released."""
    for party, could in (
        ("publisher", publisher_could(service.log)),
        ("operator", operator_could(service.hardware)),
    ):
        if could:
            yield f"Apps must pass trust_{party}=True (--trust-{party}): {could}."


def _differences(old: _Items, new: _Items) -> Iterator[str]:
    for key, (value, words) in new.items():
        if key not in old:
            yield f"+ {words}"
        elif old[key][0] != value:
            yield f"~ {words}"
    yield from (f"- {words}" for key, (_, words) in old.items() if key not in new)


def _nodes(manifest: Manifest) -> _Items:
    return {(node.name, node.hardware_id): (node, _node(node)) for node in manifest.nodes}


def _items(manifest: Manifest) -> _Items:
    items: _Items = {}
    for release in manifest.releases:
        items[release.compose_sha256] = release, _release(release)
    if tokens := manifest.tokens:
        items["challenge"] = tokens.challenge, f"token challenge {digest(tokens.challenge)}"
        for key in tokens.keys:
            items[key.spki] = key, f"token key {digest(key.spki)}, from {when(key.not_before)}"
    return items


def _node(node: Node) -> str:
    backends = f", with backends on {', '.join(node.backends)}" if node.backends else ""
    models = f", serving {', '.join(node.models)}" if node.models else ""
    return f"node {node.name} on hardware {node.hardware_id}{models}{backends}"


def _model(model: Model) -> str:
    # One could name a user, and the client would then send it.
    extra = f", extra fields {' '.join(model.extra_fields)}" if model.extra_fields else ""
    if model.backend is None:
        return f"{model.name} (weights {model.weights_sha256}{extra})"
    return (
        f"{model.name} (claimed weights {model.weights_sha256}{extra}) "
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
