"""A whole service on one machine, on simulated hardware."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from underseal_sandbox.sandbox import Sandbox

__all__ = ["Sandbox"]


def __getattr__(name: str) -> object:
    # pytest loads this package in every project that installs Underseal, with or without servers.
    if name != "Sandbox":
        raise AttributeError(name)
    from underseal_net.process.command import needing

    with needing("sandbox"):
        from underseal_sandbox.sandbox import Sandbox
    return Sandbox
