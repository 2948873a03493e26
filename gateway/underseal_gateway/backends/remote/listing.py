"""Whether an attested model server lists the models that are configured for it."""

from collections.abc import Sequence

from msgspec import Struct

from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.schema import from_json
from underseal_gateway.backends.failure import Failure
from underseal_gateway.backends.remote.attestation import step
from underseal_gateway.backends.remote.pinned import Pinned


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class _Tag(Struct):
    name: str
    digest: str  # The SHA-256 of the model's manifest, which names each layer by its own.


class _Tags(Struct):
    models: list[_Tag]


async def missing(upstream: Pinned, models: Sequence[ModelConfig]) -> dict[str, Failure]:
    """Returns the models that may not be served, each with the reason."""
    names: set[str] = set()
    digests: dict[str, str] = {}
    with step(Failure.NO_LISTING, Failure.NO_LISTING):
        if any(model.server != "ollama" for model in models):
            listed = from_json(await upstream.get("/v1/models"), _Models, "the listing")
            names = {entry.id for entry in listed.data}
        if any(model.server == "ollama" for model in models):
            tags = from_json(await upstream.get("/api/tags"), _Tags, "the listing")
            digests = {tag.name: tag.digest for tag in tags.models}

    faults = {}
    for model in models:
        if model.server != "ollama":
            if model.name not in names:
                faults[model.name] = Failure.NOT_LISTED
        elif (digest := digests.get(_with_tag(model.name))) != model.weights_sha256:
            faults[model.name] = Failure.NOT_LISTED if digest is None else Failure.OTHER_WEIGHTS
    return faults


def _with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
