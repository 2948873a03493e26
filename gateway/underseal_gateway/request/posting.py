"""Hands an admitted prompt to its server: in its slot, with its cache, and never to be cut."""

from typing import NamedTuple

from underseal_core.errors import Refusal
from underseal_core.protocol.constants import Code
from underseal_core.schema import to_json
from underseal_gateway.backends.leases import Lease
from underseal_gateway.backends.routing import Upstream
from underseal_gateway.backends.seats import Seat, Seats
from underseal_gateway.request.fitting import Fitted
from underseal_net.upstream.pool import Response

_POOLED = ("/v1/embeddings", "/v1/rerank")
_SLOTLESS = ("/v1/messages/count_tokens",)
_REASON = 1000  # The bytes of a failed trial's answer that the app gets.


class Prompt(NamedTuple):
    """All that is kept of a checked request. Parsed, it can be forty times as large."""

    path: str
    model: str
    stream: bool
    fitted: Fitted
    handle: bytes | None  # Of its lease.


class Posting:
    def __init__(self, prompt: Prompt, lease: Lease | None, seats: Seats | None) -> None:
        self._path = prompt.path
        self._fitted: Fitted | None = prompt.fitted
        self._lease = lease
        self._seats = None if prompt.path in _SLOTLESS else seats
        self._seat: Seat | None = None
        self._status = 0

    async def post(self, server: Upstream) -> Response:
        assert self._fitted is not None
        fitted, self._fitted = self._fitted, None
        fields, body, placeable = fitted.fields, fitted.body, fitted.placeable
        if fitted.trial:
            await _require_fit(await server.post(fitted.trial.path, fields, fitted.trial.body))
        del fitted  # So that a body with more added is not held twice.
        added: dict[str, object] = {}
        if self._seats:
            seat = self._seat = self._seats.take(self._lease, placeable=placeable)
            await self._seats.wait(seat)
            if self._path == "/v1/embeddings":
                await self._seats.clear(seat)
            added |= {"id_slot": seat.slot.number} if seat.slot else {}
            added |= {"cache_prompt": seat.warm} if self._lease else {}
        elif self._lease:
            added["cache_salt"] = self._lease.salt
        if added:
            body = b",".join((memoryview(body)[:-1], to_json(added)[1:]))
        response = await server.post(self._path, fields, body)
        self._status = response.status
        if self._seat:
            self._seat.begun.set()
        return response

    def leave(self) -> None:
        if self._seats and self._seat:
            self._seats.leave(self._seat, self._status, pooled=self._path in _POOLED)


async def _require_fit(trial: Response) -> None:
    """Raises unless Ollama ran the whole prompt. After any other end it might still cut it."""
    with trial:
        if trial.status == 200:
            return
        said = (await trial.read())[:_REASON].decode(errors="replace")
    if "context length" in said or "context size" in said:
        message = "the prompt is too long: it exceeds the model's maximum context length"
        raise Refusal(400, "context_length_exceeded", message)
    status, code = (400, "invalid_field") if trial.status == 400 else (502, Code.BACKEND_FAILED)
    raise Refusal(status, code, f"the model server could not read the prompt: {said}")
