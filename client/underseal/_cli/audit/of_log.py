"""What the whole log shows: its history, its witnesses, and its releases."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from underseal._cli.audit.verdicts import (
    NO_RETENTION,
    OF_CHECK,
    OF_SOFTWARE,
    SEALED,
    VERIFIABLE,
    Finding,
    Verdict,
)
from underseal_core.errors import ConfigError, Error, VerificationError
from underseal_core.protocol.manifest import Release
from underseal_net.monitor.reading import Pass

_LISTED = 20  # Problems in entries that are given one by one.

Rebuild = Callable[[str], str]  # From a commit to the digest of the gateway that it builds.


def of_history(found: Pass, error: Error | None) -> Iterator[Finding]:
    """`error` is what ended the monitor's pass, if anything did."""
    for entry, problem in found.problems[:_LISTED]:
        yield Finding("failed", f"log entry {entry:,}", problem, OF_SOFTWARE)
    if error:
        failed = isinstance(error, VerificationError)
        detail = error.detail if isinstance(error, VerificationError) else str(error)
        # Without the log's files, nothing is known of the software that the nodes run.
        properties = OF_CHECK["consistency"] if failed else OF_SOFTWARE
        yield Finding("failed" if failed else "unknown", "whole log", detail, properties)
        return
    yield Finding("passed", "whole log", found.summary, OF_CHECK["consistency"])
    if found.doubt:
        yield Finding("unknown", "newest entries", found.doubt, OF_SOFTWARE)
    for name, missing in found.witnesses.items():
        verdict: Verdict = "assumed" if missing else "passed"
        detail = f"its view was not compared: {missing}" if missing else "it cosigned this history"
        yield Finding(verdict, f"witness {name}", detail, (VERIFIABLE,))


def of_release(
    release: Release, *, registry: bool, shared_cache: bool, rebuild: Rebuild | None
) -> Iterator[Finding]:
    """Sums up a release whose file the monitor has passed."""
    name = f"release {release.name}"
    detail = f"{release.compose_sha256} has our fixed layout: no log, shell or unpinned container"
    yield Finding("passed", f"{name}: file", detail, OF_SOFTWARE)

    if registry:
        yield Finding("passed", f"{name}: boot images", "each is in your registry", OF_SOFTWARE)
    else:
        detail = "only the publisher says that they are the platform's; to check, pass --registry"
        yield Finding("assumed", f"{name}: boot images", detail, OF_SOFTWARE)

    yield Finding(*_gateway(release, rebuild, f"{name}: gateway image"), OF_SOFTWARE)

    if others := _servers(release):
        detail = f"pinned by digest, but not rebuilt: {', '.join(others)}"
        yield Finding("assumed", f"{name}: model servers", detail, (NO_RETENTION, VERIFIABLE))

    if extra := sorted({field for model in release.models for field in model.extra_fields}):
        detail = f"clients also send these fields, if an app sets them: {', '.join(extra)}"
        yield Finding("assumed", f"{name}: extra fields", detail, (SEALED,))

    if sharing := [model.name for model in release.models if model.shared_cache]:
        detail = f"users of {', '.join(sharing)} share a prompt cache"
        if not shared_cache:
            detail += "; to accept that, pass --allow-shared-cache"
        verdict: Verdict = "assumed" if shared_cache else "failed"
        yield Finding(verdict, f"{name}: prompt cache", detail, (NO_RETENTION,))


def of_withdrawn(
    releases: Sequence[Release], in_force: Iterable[Release], rebuild: Rebuild | None
) -> Iterator[Finding]:
    """Judges these too, or a publisher could list a false image between two audits."""
    if rebuild:
        found = (_gateway(r, rebuild, f"earlier release {r.name}: gateway image") for r in releases)
        for verdict in dict.fromkeys(found):
            yield Finding(*verdict, OF_SOFTWARE)
    named = {each for release in in_force for each in (release.containers[0], *_servers(release))}
    gateways = [] if rebuild else [release.containers[0] for release in releases]
    servers = [server for release in releases for server in _servers(release)]
    if others := [each for each in dict.fromkeys(gateways + servers) if each not in named]:
        detail = f"they could read prompts too, and were not rebuilt: {', '.join(others)}"
        yield Finding("assumed", "images of earlier releases", detail, OF_SOFTWARE)


def _servers(release: Release) -> list[str]:
    backends = sorted({f"compose/{m.backend.compose_sha256}" for m in release.models if m.backend})
    return [*release.containers[1:], *backends]


def _gateway(release: Release, rebuild: Rebuild | None, subject: str) -> tuple[Verdict, str, str]:
    commit, pinned = release.source_commit, release.containers[0].partition("@")[2]
    if rebuild is None:
        claim = f"only the publisher says that commit {commit} builds it"
        return "assumed", subject, f"{claim}; to check, pass --rebuild with a clone of the source"
    try:
        built = rebuild(commit)
    except ConfigError as error:
        return "unknown", subject, str(error)
    if built != pinned:
        return "failed", subject, f"commit {commit} builds {built}, but the release runs {pinned}"
    return "passed", subject, f"commit {commit} builds {built}"
