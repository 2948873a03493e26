"""Ways to ask the hardware for a quote. The measured configuration chooses one."""

from underseal_gateway.evidence.providers.base import MissingGrant, QuoteError, QuoteProvider
from underseal_gateway.evidence.providers.configfs_tsm import ConfigfsTsm
from underseal_gateway.evidence.providers.sev_guest import SevGuest
from underseal_gateway.evidence.providers.tdx_guest import TdxGuest

__all__ = ["ConfigfsTsm", "MissingGrant", "QuoteError", "QuoteProvider", "SevGuest", "TdxGuest"]
