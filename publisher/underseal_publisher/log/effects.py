"""What a new manifest would do to the nodes that are running."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from underseal_core.protocol.manifest import Manifest, Node, Release
from underseal_core.release_log.describe import some
from underseal_core.workload import kind_of
from underseal_publisher.log.nodes import Running


class Effect(NamedTuple):
    lines: list[str]
    harms: list[str]


class _Work(NamedTuple):
    """The models that a node answers for, and under which release. If none, `why` says why."""

    models: frozenset[str]
    why: str


def effect(
    before: Manifest,
    after: Manifest,
    asked: Mapping[str, Running | None],
    min_nodes: int,
    now: int,
) -> Effect:
    """Judges each node by both manifests. One that was not heard may run any listed release."""
    withdrawal = all(r in before.releases for r in after.releases) and _fewer(before, after)
    listings = {node.name: node for node in after.nodes}
    groups: dict[str, list[str]] = defaultdict(list)
    machines: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    stopped, unheard, at_risk = [], [], False
    for node in {node.name: node for node in (*after.nodes, *before.nodes)}.values():
        listing = listings.get(node.name)
        if running := asked.get(node.name):
            old = _work(before, node, running, now)
            new = _work(after, listing, running, now)
            groups[_words(old, new)].append(node.name)
            if old.models and not new.models and not withdrawal:
                stopped.append(node.name)
            was, will = old.models, new.models
        else:
            unheard.append(node.name)
            was, will = _guess(before, after, node, listing, now)
            at_risk |= will != was
            if withdrawal:  # It protects users, so only what was seen may hold it up.
                was = will = frozenset() if node.name in asked or listing is None else was
        for side, models in enumerate((was, will)):
            for model in models:
                machines[model][side].add(node.hardware_id)

    lines = [f"{_nodes(names)}: {words}" for words, names in groups.items()]
    if unheard:
        risk = "and may stop serving" if at_risk else "but not affected"
        lines.append(f"{_nodes(unheard)}: not heard from, {risk}")
    harms = [f"{_nodes(stopped)} would stop serving"] if stopped else []
    if withdrawal and not (after.releases and groups):
        return Effect(lines, harms)  # To revoke the last release is to say that the service stops.
    for model, (old_machines, new_machines) in sorted(machines.items()):
        if len(new_machines) < min(len(old_machines), min_nodes):
            harms.append(
                f"model {model} would be sure of {len(new_machines):,} of its "
                f"{len(old_machines):,} machines, and clients need {min_nodes:,}"
            )
    return Effect(lines, harms)


def _fewer(before: Manifest, after: Manifest) -> bool:
    return len(after.releases) < len(before.releases) or len(after.nodes) < len(before.nodes)


def _work(manifest: Manifest, listing: Node | None, running: Running, now: int) -> _Work:
    machine, boot, none = running.machine, running.evidence.boot, frozenset[str]()
    matching = [r for r in manifest.releases if kind_of(r).matches(machine, r, boot)]
    release = max(matching, key=lambda release: release.expires, default=None)
    if listing is None or listing.hardware_id != machine.hardware_id:
        return _Work(none, "its machine is not on the roster under that name")
    if release is None:
        return _Work(none, "no release lists its file on its OS image")
    if release.expires <= now:
        return _Work(none, f"release {release.name} has expired")
    if not running.backends <= set(listing.backends):
        return _Work(none, "its backend's machine is not listed")
    if models := _served([release], listing) & set(running.statement.models):
        return _Work(models, f"release {release.name}")
    return _Work(none, "it offers no model that the roster lists for it")


def _guess(
    before: Manifest, after: Manifest, node: Node, listing: Node | None, now: int
) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the models that a node could be serving, and those that it is then sure to keep."""
    live = [release for release in before.releases if release.expires > now]
    models = _served(live, node)
    if listing is None or not set(node.backends) <= set(listing.backends):
        return models, frozenset()
    return models, _served(live, listing) & models - _served(list(_narrowed(live, after)), node)


def _narrowed(releases: Sequence[Release], after: Manifest) -> Iterator[Release]:
    images = {release.compose_sha256: release.images for release in after.releases}
    for release in releases:
        kept = images.get(release.compose_sha256, ())
        if kept != release.images and not set(release.images) <= set(kept):
            yield release


def _served(releases: Sequence[Release], listing: Node) -> frozenset[str]:
    return frozenset(m.name for r in releases for m in r.models if listing.serves(m.name))


def _words(old: _Work, new: _Work) -> str:
    if not new.models:
        return f"{'will STOP serving' if old.models else 'will not serve'}, as {new.why}"
    if lost := old.models - new.models:
        return f"will STOP serving {some(sorted(lost))}"
    return f"will {'keep' if old.models else 'start'} serving {new.why}"


def _nodes(names: list[str]) -> str:
    return f"node {names[0]}" if len(names) == 1 else f"nodes {some(names)}"
