"""Privacy Pass tokens on the device. The command line imports this package, so it loads lazily."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from underseal.tokens.source import TokenSource

__all__ = ["TokenSource"]


def __getattr__(name: str) -> object:
    if name != "TokenSource":
        raise AttributeError(name)
    from underseal.tokens.source import TokenSource

    return TokenSource
