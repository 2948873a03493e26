"""Gets one prompt answered: seal, send, and try again until an answer begins.

the relay as a whole fails      wait, and send to the same node
the node's key is stale         verify it again, and send to it once more
silence, a cut, a clear error   draw again, or raise if the credit cannot pay
it says that it cannot serve    draw again if credit is to spare, or else tell the app
it says that it is busy         the same, or else queue at the shortest
"""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from underseal._session.kept import Kept
from underseal._session.lag import Lag
from underseal._session.leases import LeaseTurn
from underseal._session.relay import (
    SILENCE_TIMEOUT,
    SLOW_UPLINK,
    KeyRejected,
    NodeDown,
    RelayDown,
    SealedResponse,
    Silent,
)
from underseal._session.response import NodeAnswer
from underseal._session.selection import Selection
from underseal._session.verification import LONG_AGO, Verifier
from underseal._state.twins import moment
from underseal._state.wallet import MustRest
from underseal_core import cover, minimal
from underseal_core.choice import Ending, Need
from underseal_core.errors import (
    Error,
    FormatError,
    NetworkError,
    Refusal,
    RelayError,
    StateError,
    Timeout,
    TokenError,
)
from underseal_core.ohttp.exchange import ClientResponse
from underseal_core.protocol.constants import (
    MAX_STREAMED_ANSWER,
    MAX_WHOLE_ANSWER,
    NO_QUEUE,
    QUEUE_FIELD,
    Code,
)
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.verify.node import VerifiedNode
from underseal_core.verify.twins import Moment

REDRAWS = 2  # After `busy`, and after the model's own 429 or 503.
_RESEALS = 2  # After a relay that failed may have delivered the copy.
# A relay can provoke these, by padding or slowing the request.
_PROVOKED = ("bad_request", "too_large", "request_timeout")
_NOT_HERE = ("model_not_found", Code.WITHDRAWN)
_UNABLE = (Code.MODEL_DOWN, "token_invalid")  # A node's log may lag, or its spent store lie.


class _KeyDropped(NetworkError):
    """The node's sealed word that it replaced its keys, and did not run the request."""


class _MayHaveRun(RelayError):
    pass


class _Copy(NamedTuple):
    node: VerifiedNode
    sealed: bytes
    opener: ClientResponse
    made: Moment  # No run can have opened it before.


class Delivery:
    def __init__(
        self,
        selection: Selection,
        verifier: Verifier,
        call: minimal.Call,
        mode: cover.Mode,
        token: Callable[[TokenKeys], Awaitable[str]],
        timeout: float,
        deadline: float,
        lease: LeaseTurn | None = None,
    ) -> None:
        self.kept: Kept | None = None  # After a failure: the draw that the same content must get.
        self._lease = lease
        self._selection = selection
        self._relay = verifier.relay
        self._cache = verifier.cache
        self._call = call
        self._mode = mode
        self._take_token = token
        self._timeout = timeout
        self._deadline = deadline
        self._token: str | None = None
        self._copy: _Copy | None = None  # Sent again as it is, until a reply to it begins.
        self._left: Callable[[], None] = lambda: None
        self._sent = False  # To this node.
        self._resent = False  # The last copy's bytes went out more than once.
        self._lag: Lag | None = None
        self._posted = 0.0  # When the last copy left.
        self._doubt: Error | None = None  # A failure after which the prompt may have run.
        self._refused: NodeAnswer | None = None  # For the app, unless another node answers.
        self._queues: dict[str, int] = {}
        self._queueing = False
        self._flowing = False  # Frames came on time until the end, so the relay held nothing back.
        self._tokenless = False  # No token came in time, for which no node is to blame.
        self._reseals = _RESEALS
        self._model_errors = 0
        self._tries_left = float("inf")

    async def answer(self, left: Callable[[], None]) -> NodeAnswer:
        """Returns the answer for the app, and sees to it that the draws are settled.

        `left` is called each time a copy has reached its node.
        """
        self._left = left
        selection, lease, began = self._selection, self._lease, Lag(0, self._mode)
        began.wait()
        start = time.monotonic()
        try:
            first = await selection.first()
            self._queueing = first.name == selection.leased  # Its cache is worth the wait.
            answer = await self._deliver(first)
        except BaseException as error:
            if lease:
                lease.end(whole=False)
            selection.end(self._ending(error, began))
            # If the node took most of the time, and not the relay, a retry may go elsewhere.
            if not (self._flowing and time.monotonic() - self._posted > self._posted - start):
                self.kept = selection.kept
            if self._refused:
                await self._refused.close()
            if isinstance(error, TokenError) and self._doubt:  # It would say that no prompt ran.
                raise self._doubt from error
            raise

        def over(ending: Ending) -> None:
            if ending is Ending.LOST:
                self._cache.forget(answer.node)
            ending = Ending.LOST if answer.code in _PROVOKED else ending
            whole = ending is Ending.ANSWERED and answer.status == 200
            selection.end(ending, answer.node.name if whole else None)
            if lease:
                lease.end(whole=whole)

        if lease:
            lease.answered(answer)
        answer.when_over(over)
        return answer

    def _ending(self, error: BaseException, began: Lag) -> Ending:
        """Decides whether a prompt that got no answer is held against the credit."""
        if self._selection.troubled:
            return Ending.LOST
        blameless = isinstance(error, RelayDown | Refusal)  # A refusal is of the app's request.
        if self._flowing or self._tokenless or blameless or self._relay.down:
            return Ending.EXCUSED
        if isinstance(error, Timeout):  # However short the app's time, unless nothing was asked.
            return Ending.LOST if self._timeout > 0 else Ending.EXCUSED
        # Even a bug counts, or a relay that could set it off would draw for free.
        lost = isinstance(error, Exception) or (self._lag or began).stalled
        return Ending.LOST if lost else Ending.EXCUSED

    async def _deliver(self, node: VerifiedNode) -> NodeAnswer:
        selection = self._selection
        while True:
            self._tries_left -= 1
            try:
                answer = await self._at(node)
            except (RelayDown, _MayHaveRun, Refusal):
                raise
            except Error as error:
                if self._tokenless and self._refused:
                    return self._refused
                if self._flowing or self._tokenless or isinstance(error, StateError):
                    raise
                self._cache.forget(node)  # Even with no time left, so that it is challenged again.
                if time.monotonic() >= self._deadline:
                    raise
                selection.failed(node.name, error)
                self._queues.pop(node.name, None)
                need = Need.DECLINED if self._refused else Need.FAILED
            else:
                if (verdict := await self._judge(answer)) is None:
                    if self._refused:
                        await self._refused.close()
                    return answer
                need = verdict
            following = await self._following(need)
            if following is None:
                assert self._refused is not None
                return self._refused
            node = following

    async def _following(self, need: Need) -> VerifiedNode | None:
        """Returns the next node to try: a new draw, or else the one with the shortest queue."""
        selection, self._lag = self._selection, None
        drawing = self._tries_left > 0 and len(self._queues) <= REDRAWS
        if self._queues:
            need = Need.BUSY if min(self._queues.values()) else Need.NEXT
        if drawing and (node := await selection.another(need)):
            self._queueing = False
            return node
        while self._queues:
            name = min(self._queues, key=self._queues.__getitem__)
            del self._queues[name]
            if isinstance(result := await selection.again(name), VerifiedNode):
                self._queueing, selection.drawn = True, name
                return result
            selection.failed(name, result)
        return None if self._refused else await selection.another(Need.FAILED)

    async def _judge(self, answer: NodeAnswer) -> Need | None:
        """Returns why another node should be tried, or nothing if this answer is the app's."""
        name, code = answer.node.name, answer.code
        if code == Code.BUSY and not self._queueing:
            self._queues[name] = answer.queue
            await answer.preload(self._soon())
            await answer.close()
            return Need.BUSY
        overloaded = code is None and answer.status in (429, 503)
        crashed = code == Code.BACKEND_FAILED
        unable = code is not None and (answer.status == 503 or code in (*_NOT_HERE, *_UNABLE))
        if not (overloaded or crashed or unable):
            return None
        if code in _NOT_HERE:
            self._cache.forget(answer.node)
        self._selection.failed(name, None, absent=code in _NOT_HERE)
        # A challenge brings the manifest that withdrew it, and names the check that now fails.
        if code == Code.WITHDRAWN and isinstance(
            result := await self._selection.again(name), Error
        ):
            self._selection.failed(name, result)
            await answer.close()
            return Need.FAILED
        if answer.accepted:
            self._token = None
        self._model_errors += overloaded
        if crashed or self._model_errors > REDRAWS:  # The prompt itself may be what crashed it.
            self._tries_left = min(self._tries_left, int(crashed))
            if self._tries_left <= 0:
                self._queues.clear()
        await answer.preload(self._soon())
        if self._refused:
            await self._refused.close()
        self._refused = answer
        return Need.DECLINED

    def _soon(self) -> float:
        return min(self._deadline, time.monotonic() + self._relay.patience(chunked=True))

    async def _at(self, node: VerifiedNode) -> NodeAnswer:
        """Sends to one node, and once more if it turns out to have new keys."""
        self._sent, self._copy = False, None
        try:
            return await self._relay.patiently(lambda: self._send(node), self._deadline)
        except (KeyRejected, NodeDown, _KeyDropped) as error:
            if isinstance(error, NodeDown) and not self._selection.alone:
                raise
            refusal = error
        self._cache.forget(node)
        self._lag, self._copy = None, None
        # At first, evidence that another request fetched meanwhile will do.
        for since in (LONG_AGO, time.monotonic()):
            again = await self._selection.again(node.name, since)
            if isinstance(again, Error):
                raise again
            if not again.holds_keys_of(node):
                return await self._relay.patiently(partial(self._send, again), self._deadline)
        raise refusal

    def _seal(self, node: VerifiedNode) -> _Copy:
        model = node.models[self._selection.model]
        fields, pieces = self._call.in_pieces(model)
        fields = [*fields, cover.request_field(self._mode)]
        if not (self._queueing or self._selection.alone):
            fields.append((QUEUE_FIELD, NO_QUEUE))
        if self._lease:
            fields += self._lease.fields(node, model)
        if self._token and node.head.manifest.tokens:
            fields.append(("authorization", self._token))
        return _Copy(node, *node.seal("POST", self._call.path, fields, *pieces), moment())

    async def _send(self, node: VerifiedNode) -> NodeAnswer:
        node = await self._ready(node)
        self._resent = self._copy is not None and self._copy.node is node
        copy = self._copy = self._copy if self._copy and self._resent else self._seal(node)
        self._sent = True
        answer = await self._exchange(copy)
        if answer.status == 200:
            self._cache.challenger.twins.served(node.hardware_id, node.run, copy.made, moment())
        if answer.code not in (Code.DRAINING, Code.STALE_KEY, Code.REPLAYED, Code.TOKEN_SPENT):
            return answer
        await answer.close()
        if answer.code == Code.DRAINING:
            raise NodeDown(f"node {node.name} is stopping", answer.status)
        if answer.code == Code.STALE_KEY:
            raise _KeyDropped(f"node {node.name} replaced its keys while the request travelled")
        if answer.code == Code.REPLAYED and self._resent and self._reseal():
            return await self._send(node)
        raise _MayHaveRun(
            f"node {node.name} had seen this request or its token before ({answer.code}): "
            "the relay may have sent it twice, and the first copy may have run"
        )

    async def _ready(self, node: VerifiedNode) -> VerifiedNode:
        """Takes a token if one is due, and sees that no wait has outlasted the verification."""
        waited = self._sent
        while True:
            if (keys := node.head.manifest.tokens) and not self._token:
                # A request that the table refuses must cost no token.
                self._call.checked(node.models[self._selection.model])
                self._tokenless = True
                self._token = await self._rested_token(keys)
                self._tokenless = time.monotonic() >= self._deadline
            elif not waited:
                return node
            if isinstance(result := await self._selection.again(node.name), Error):
                raise result
            node, waited = result, False

    async def _rested_token(self, keys: TokenKeys) -> str:
        """Takes a token, and waits out the wallet's rests unless the app can have a refusal now."""
        spare = self._timeout / 2  # The model needs time too.
        while True:
            try:
                return await self._take_token(keys)
            except MustRest as rest:
                spare -= rest.seconds
                if self._refused or spare < 0 or time.monotonic() + rest.seconds >= self._deadline:
                    raise
                await self._relay.runtime.sleep(rest.seconds)

    def _reseal(self) -> bool:
        self._reseals -= 1
        return self._reseals >= 0

    async def _exchange(self, copy: _Copy) -> NodeAnswer:
        (node, sealed, opener, _), relay, deadline = copy, self._relay, self._deadline
        if time.monotonic() >= deadline:  # Sending would fail at once, and the node get the blame.
            raise Timeout("the time ran out in verifying the node or fetching a token")
        alone, lag = self._selection.alone, Lag(len(sealed), self._mode)
        patience = SILENCE_TIMEOUT if alone else relay.patience(chunked=True)
        upload = len(sealed) // SLOW_UPLINK
        self._lag, self._posted = lag, time.monotonic()
        lag.wait()
        try:
            reply = await relay.post(node.name, sealed, deadline, chunked=True, only=alone)
        except Error as error:
            self._doubt = error
            raise
        lag.got(0)
        self._resent |= reply.resent
        self._left()
        self._copy = None
        # Twice the answer's limit leaves room for filler.
        limit = 2 * (MAX_STREAMED_ANSWER if self._call.stream else MAX_WHOLE_ANSWER)
        response = SealedResponse(reply, opener, limit)
        model = node.models[self._selection.model]
        answer = NodeAnswer(
            node, model, self._call.path, response, lag, self._timeout, relay.background
        )
        first = time.monotonic() + patience + upload
        try:
            await answer.start(deadline, first, patience, held=self._mode is cover.Mode.HOLD)
        except (NetworkError, FormatError) as error:
            self._doubt = error
            if answer.ending is not Ending.LOST and not isinstance(error, Silent):
                self._flowing = True
                raise
            if answer.accepted and self._token:  # Another copy could only be refused.
                raise _MayHaveRun(f"{error}; the prompt may have run") from None
            blamed = await relay.blame(error, deadline)
            raise blamed if blamed is error or self._reseal() else error from None
        except BaseException as error:
            left = not isinstance(error, Exception)
            self._flowing = left and answer.accepted and not lag.stalled
            raise
        return answer
