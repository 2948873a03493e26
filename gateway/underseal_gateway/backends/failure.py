"""Why a backend is refused. The texts are public, so nothing that a peer sent is in them."""

from enum import Enum

from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code


class Failure(Enum):
    UNKNOWN_MODEL = "the gateway has no such model"
    PENDING = "the backend has not been attested yet"
    CLOSED = "the gateway is stopping"
    UNREACHABLE = "the attest server is unreachable or did not deliver its documents"
    INTERCEPTED = "the TLS key is not the one that the quote binds: possible interception"
    CHANGED = "the backend's quote has changed"
    RENEWED = "the backend's certificate has changed"
    EXPIRED = "the backend's collateral or GPU token has expired"
    NO_COLLATERAL = "the CPU vendor's collateral cannot be fetched"
    HARDWARE = "the quote is not genuine, or the hardware does not meet the policy"
    WORKLOAD = "the backend does not run the configured compose file on a production image"
    NO_NRAS = "NVIDIA's attestation service gave no verdict"
    GPU = "the GPU evidence is missing, bound to another quote or refused by NVIDIA"
    NO_LISTING = "the model server did not list its models"
    NOT_LISTED = "the model server does not list this model"
    OTHER_WEIGHTS = "the model server lists this model with another digest"

    @property
    def is_verdict(self) -> bool:
        """Whether the attested machine itself is at fault, rather than the way to it."""
        return self in (Failure.HARDWARE, Failure.WORKLOAD, Failure.GPU)

    def refusal(self) -> Refusal:
        return Refusal(503, Code.BACKEND_UNVERIFIED, self.value)


def model_down() -> Refusal:
    return Refusal(503, Code.MODEL_DOWN, "the node's model server is down or still loading")


class Failed(Exception):
    """Ends an attestation with its `failure`. It never leaves this package."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
