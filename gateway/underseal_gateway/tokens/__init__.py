"""Redeeming Privacy Pass tokens."""

from underseal_gateway.tokens.redeemer import Redeemer

__all__ = ["Redeemer"]
