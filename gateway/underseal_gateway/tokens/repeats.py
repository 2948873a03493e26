"""Bounds the costly checks that one token can ask for, since a refusal does not spend it."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code

FREE_CHECKS = 3  # Enough to meet `busy` and a change of keys.
MAX_REMEMBERED = 1 << 16


class Repeats:
    """Tokens that are past their free checks share one place in the checking threads' queues."""

    def __init__(self) -> None:
        self._checks: OrderedDict[bytes, int] = OrderedDict()  # The latest token comes last.
        self._taken = False

    @contextmanager
    def checking(self, digest: bytes) -> Iterator[None]:
        checks = self._checks[digest] = self._checks.pop(digest, 0) + 1
        if len(self._checks) > MAX_REMEMBERED:
            self._checks.popitem(last=False)
        if checks <= FREE_CHECKS:
            yield
            return
        if self._taken:
            raise Refusal(503, Code.OVERLOADED, "this token has come too often; try later")
        self._taken = True
        try:
            yield
        finally:
            self._taken = False

    def forget(self, digest: bytes) -> None:
        """Called as a token is spent, so that ordinary prompts push no repeated one out."""
        self._checks.pop(digest, None)
