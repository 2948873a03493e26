"""Ways to ask the hardware for a quote. The measured configuration chooses one."""

from collections.abc import Callable

from underseal_gateway.evidence.providers.base import MissingGrant, QuoteError, QuoteProvider
from underseal_gateway.evidence.providers.configfs_tsm import ConfigfsTsm
from underseal_gateway.evidence.providers.dstack import DstackAgent
from underseal_gateway.evidence.providers.sev_guest import SevGuest
from underseal_gateway.evidence.providers.tdx_guest import TdxGuest

__all__ = [
    "PROVIDERS",
    "ConfigfsTsm",
    "DstackAgent",
    "MissingGrant",
    "QuoteError",
    "QuoteProvider",
    "SevGuest",
    "TdxGuest",
]

PROVIDERS: dict[str, Callable[[], QuoteProvider]] = {
    "tdx-guest": TdxGuest,
    "configfs-tsm": ConfigfsTsm,
    "sev-guest": SevGuest,
    "dstack": DstackAgent,
}
