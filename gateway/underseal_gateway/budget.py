"""One bound on the bytes that all requests together hold in memory."""

import gc

from underseal_core.errors import Refusal

MAX_BUFFERED = 128 << 20  # A request takes about four times its size while it is checked.
# So much of each request is free, so that slow large uploads cannot lock ordinary prompts out.
# The limit on connections bounds the sum.
FREE = 64 << 10


class Budget:
    def __init__(self) -> None:
        self.used = 0
        self._uncollected = 0

    def give_back(self, size: int) -> None:
        """A failed request's buffers can hang in a cycle, and the collector counts only objects."""
        self.used -= size
        self._uncollected += size
        if self._uncollected > MAX_BUFFERED:
            self._uncollected = 0
            gc.collect()


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held = 0

    @property
    def charged(self) -> bool:
        return self._held > FREE

    def take(self, size: int) -> None:
        charge = max(self._held + size, FREE) - max(self._held, FREE)
        if charge and self._budget.used + charge > MAX_BUFFERED:
            raise Refusal(503, "overloaded", "the node holds too many large requests; try later")
        self._budget.used += charge
        self._held += size

    def release(self) -> None:
        if self.charged:
            self._budget.give_back(self._held - FREE)
        self._held = 0
