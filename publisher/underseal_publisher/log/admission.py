"""Decides whether a release fits this log, its service file and its token keys."""

from collections.abc import Iterator, Sequence

from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.common.settings import loopback_warnings, require_policy
from underseal_core.node_file.secretvm.backend import check_backend
from underseal_core.protocol.manifest import Manifest, Release
from underseal_core.release_log import describe, invariants
from underseal_core.schema import digest
from underseal_publisher.log.publisher import Publisher


def admit(
    publisher: Publisher,
    release: Release,
    text: bytes,
    source: str,
    backends: Sequence[tuple[str, bytes]],
) -> list[str]:
    """Raises `ConfigError` unless the release may be published, and returns any warnings.

    `text` is its compose file, and `backends` has the name and bytes of each remote backend's.
    """
    plan = plan_of(text, source)
    invariants.require_log(plan.config.log.key, publisher.vkey, source)
    hardware = publisher.service().hardware
    require_policy(plan.config, hardware, source)
    manifest = publisher.manifest()
    token_keys = manifest.tokens
    if plan.config.tokens and not token_keys:
        raise ConfigError(
            f"{source} asks for tokens, and the manifest has no token key, so its nodes would "
            "refuse every prompt\nhint: `issuer rotate` publishes the first key"
        )
    if plan.config.hardware.provider == "sev-guest" and not hardware.snp_floor:
        raise ConfigError(
            f"{publisher.service_path}: clients refuse SEV-SNP nodes without a hardware.snp_floor"
        )
    needed = invariants.backend_composes(release)
    if sorted({digest(data) for _, data in backends}) != needed:
        raise ConfigError(
            "--backend-compose must give exactly the compose files of the release's remote "
            f"backends, which have these digests: {', '.join(needed) or 'none'}"
        )
    for name, data in backends:
        check_backend(data, name, plan)
    warnings = list(loopback_warnings(plan))
    listed = release.compose_sha256 in manifest.compose_digests()
    if token_keys and not plan.config.tokens and listed:
        warnings.append(describe.free_of_charge(release))
    if needed and not any(node.backends for node in manifest.nodes):
        warnings.append(
            f"release {release.name} has a remote backend, and no node lists a backend's machine, "
            "so it will be refused; use `node add NAME HARDWARE_ID --backend HARDWARE_ID`"
        )
    return warnings


def unpaid(before: Manifest, after: Manifest, composes: Sequence[bytes]) -> Iterator[str]:
    """Objects to a new release without tokens, in a service that has token keys."""
    new = after.compose_digests() - before.compose_digests()
    given = {digest(text): text for text in composes}
    for release in after.releases:
        if after.tokens and release.compose_sha256 in new:
            plan = plan_of(given[release.compose_sha256], f"release {release.name}")
            if not plan.config.tokens:
                yield describe.free_of_charge(release)


def require_one_spent_store(
    publisher: Publisher, before: Manifest, after: Manifest, composes: Sequence[bytes]
) -> None:
    """Refuses a new release or node that would let a token be spent at several nodes.

    Any other change passes, so that a log which already has the fault can be repaired.
    """
    if len(after.nodes) < 2:
        return
    given = {digest(text): text for text in composes}
    for release in after.releases:
        if release not in before.releases or len(after.nodes) > len(before.nodes):
            text = given.get(release.compose_sha256) or publisher.compose(release.compose_sha256)
            config = plan_of(text, f"release {release.name}").config
            if problem := invariants.split_spent_store(release, config, len(after.nodes)):
                raise ConfigError(
                    f"{problem}\nhint: a fleet needs a compose file written with "
                    "`--tokens valkey`, and every release with SQLite revoked"
                )
