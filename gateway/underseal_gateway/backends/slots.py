"""How many prompts a model server runs at once, and the queue for the rest."""

import asyncio
from collections.abc import Sequence

from underseal_core.errors import ConfigError, Refusal
from underseal_core.protocol.constants import Code
from underseal_core.protocol.gateway_config import ModelConfig

# Each server's own default. vLLM's is for GPUs of over 70 GiB, as all confidential ones are.
DEFAULT_PARALLEL = {"llama.cpp": 4, "vllm": 1024, "ollama": 1}
MAX_QUEUE = 512

Turn = asyncio.Future[None]  # Done once the prompt may run.


class Busy(Refusal):
    """Every slot is taken. `queue` is rounded up to 0, 2, 4, 8..., to tell little of others."""

    def __init__(self, waiting: int) -> None:
        super().__init__(503, Code.BUSY, "the model has no free slot")
        self.queue = waiting and max(2, 1 << (waiting - 1).bit_length())


class Slots:
    """The slots of one server, which all its models share. Turns come in order of arrival."""

    def __init__(self, models: Sequence[ModelConfig]) -> None:
        stated = {model.parallel for model in models if model.parallel}
        if len(stated) > 1:
            names = ", ".join(model.name for model in models)
            raise ConfigError(f"models {names} share a server, so they need the same parallel")
        self.parallel = stated.pop() if stated else DEFAULT_PARALLEL[models[0].server]
        self.running: dict[Turn, int] = {}  # Each with its number of answers.
        self.waiting: dict[Turn, int] = {}
        self._taken = 0  # It can exceed `parallel`, and the server then queues the rest itself.
        self.queued = 0  # How many have ever had to wait.

    def join(self, *, queue: bool) -> Turn:
        """Takes a slot or a place in the queue, until `leave`. Raises `Refusal` if it cannot."""
        if self._taken >= self.parallel and not queue:
            raise Busy(len(self.waiting))
        if len(self.waiting) >= MAX_QUEUE:
            raise Refusal(503, Code.OVERLOADED, "the model's queue is full; try later")
        turn: Turn = asyncio.get_running_loop().create_future()
        self.waiting[turn] = 1
        self._advance()
        self.queued += not turn.done()
        return turn

    def widen(self, turn: Turn, answers: int) -> None:
        """Gives a turn one slot for each of its answers."""
        if turn in self.running:
            self._taken += answers - self.running[turn]
        (self.running if turn in self.running else self.waiting)[turn] = answers

    def leave(self, turn: Turn) -> None:
        """Gives up a slot or a place. A second call does nothing."""
        self.waiting.pop(turn, None)
        self._taken -= self.running.pop(turn, 0)
        self._advance()

    def _advance(self) -> None:
        while self.waiting and self._taken < self.parallel:
            turn = next(iter(self.waiting))
            answers = self.waiting.pop(turn)
            if not turn.cancelled():
                self.running[turn] = answers
                self._taken += answers
                turn.set_result(None)
