"""Loads what the user expects of the evidence: its compose file, images, app id and policy."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from underseal_core.attestation.types import Policy
from underseal_core.errors import ConfigError
from underseal_core.workload.secretvm import registry
from underseal_core.workload.secretvm.images import Image
from underseal_net.storage import files


@dataclass(frozen=True)
class Expected:
    compose: bytes | None = None
    images: tuple[Image, ...] = ()
    app_id: bytes = b""
    policy: Policy = field(default_factory=Policy)

    def require_registry(self) -> None:
        """On a SecretVM, a compose file's hash is measured together with the image."""
        if self.compose is not None and not self.images:
            raise ConfigError("--compose needs --registry, which lists SecretVM's images")


def load(compose: Path | None, images: Path | None, app_id: str, policy: Path | None) -> Expected:
    if app_id and not compose:
        raise ConfigError("--app-id needs --compose and --registry")
    app_id = app_id.strip().lower().removeprefix("0x")
    if not re.fullmatch("([0-9a-f]{40})?", app_id):
        raise ConfigError("--app-id must be 40 hex digits")
    return Expected(
        files.read(compose) if compose else None,
        registry.parse(files.read(images), str(images)) if images else (),
        bytes.fromhex(app_id),
        files.load_toml(policy, Policy) if policy else Policy(),
    )
