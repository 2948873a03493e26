"""Fits a request to its model server: what that server survives, within the release's caps."""

from underseal_gateway.request.fitting.constraints import may_compile
from underseal_gateway.request.fitting.request import Fitted, for_server

__all__ = ["Fitted", "for_server", "may_compile"]
