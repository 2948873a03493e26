"""What the device had verified of the node that gave an answer, for an app's own screen."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from underseal_core.protocol.manifest import Model
    from underseal_core.verify.node import VerifiedNode
    from underseal_core.verify.trust import Reliance

EXTENSION = "underseal.receipt"
# Where the SDKs' raw responses, streams and errors keep their HTTP response.
_HOLDERS = ("http_response", "response", "_response")


@dataclass(frozen=True)
class Receipt:
    node: str
    release: str
    compose_sha256: str
    log_entry: int  # The manifest that listed this node and this release.
    model: str
    weights_sha256: str | None  # None where the release names the weights but does not pin them.
    shared_cache: bool
    simulated: bool
    trusted: tuple["Reliance", ...]
    cache: bool = False  # The node was asked to keep this conversation, and can link its turns.

    @classmethod
    def of(cls, node: "VerifiedNode", model: "Model", *, simulated: bool, cache: bool) -> Self:
        pinned = model.backend is None or model.backend.pins_weights
        return cls(
            node=node.name,
            release=node.release.name,
            compose_sha256=node.release.compose_sha256,
            log_entry=node.head.size - 1,
            model=model.name,
            weights_sha256=model.weights_sha256 if pinned else None,
            shared_cache=model.shared_cache,
            simulated=simulated,
            trusted=node.trusted,
            cache=cache,
        )

    def headers(self) -> dict[str, str]:
        return {
            "underseal-node": self.node,
            "underseal-release": self.release,
            "underseal-receipt": _as_json(self),
        }


@lru_cache(maxsize=64)  # A node's answers all have the same one.
def _as_json(receipt: Receipt) -> str:
    return json.dumps(receipt, default=vars, separators=(",", ":"))


def receipt(response: object) -> Receipt | None:
    """Returns the receipt of an HTTP response, or of an SDK's raw response, stream or error.

    It is None unless a verified node answered. Headers are not read, as any server could set them.
    """
    for each in (response, *(getattr(response, name, None) for name in _HOLDERS)):
        if isinstance(extensions := getattr(each, "extensions", None), dict):
            return extensions.get(EXTENSION)
    raise TypeError(
        f"a {type(response).__name__} does not keep its HTTP response; "
        "make the call through the SDK's `with_raw_response`"
    )
