"""Receiving one sealed request: whether it is read at all, and how much of it is kept."""

from contextlib import AsyncExitStack

from underseal_core.errors import Refusal, TooLarge
from underseal_core.ohttp.exchange import ServerRequest
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol import challenge
from underseal_core.protocol.constants import MAX_SEALED_REQUEST
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.inner import InnerRequest
from underseal_gateway.request.memory import FREE, Share
from underseal_net.server import Body

MAX_CHALLENGE = 32 << 10  # Standard clients may pad theirs.


class Intake:
    """Reads and opens one sealed request.

    One that is refused is still opened to its end, but not decoded or kept. So its sender gets the
    refusal in place of a broken connection, and the relay learns nothing from when it comes.
    """

    def __init__(self, node: GatewayNode, share: Share, *, chunked: bool) -> None:
        self._node = node
        self._share = share
        self._keys = node.keys.by_id
        self._admitted = False
        self.unwelcome: Refusal | None = None  # A replay, whatever else is wrong with this copy.
        self._inner = InnerRequest()
        self._token: AsyncExitStack | None = None
        self.opened = ServerRequest(self._keys, chunked=chunked, limit=MAX_SEALED_REQUEST)

    @property
    def key(self) -> GatewayKey:
        return self._keys[self.opened.key_id]

    async def receive(self, body: Body) -> InnerRequest:
        """Reads the request to its end. Nothing is acted on until all of it has opened."""
        while size := await self._read(body):
            if body.size > FREE:
                await self._receive_large(body, size)
                break
            self._share.take(size)
        return self._inner

    async def aclose(self) -> None:
        """Lets its token vouch for another upload. A request holds room until it is answered."""
        if self._token:
            await self._token.aclose()

    async def _receive_large(self, body: Body, size: int) -> None:
        """Reads on past the free allowance. The last `size` bytes are not yet charged."""
        share, inner, redeemer = self._share, self._inner, self._node.redeemer
        share.owes_token = redeemer is not None
        share.declared = body.length or share.declared
        async with share.uploading():
            while True:
                # A whole request shows its head only at its end, and owes its token until then.
                if redeemer and share.owes_token and inner.head:
                    authorization = dict(inner.head.fields).get("authorization")
                    held = redeemer.holding(authorization, self._node.log.manifest.tokens)
                    self._token = AsyncExitStack()
                    try:
                        await self._token.enter_async_context(held)
                    except Refusal as refusal:
                        inner.fail(refusal)
                    share.owes_token = False
                if inner.failed:
                    share.release()
                else:
                    share.take(size)
                if not size:
                    return
                size = await self._read(body)

    async def _read(self, body: Body) -> int:
        """Opens and decodes the next piece. Returns its sealed size, which is 0 at the end."""
        opened, piece = self.opened, await body.read()
        try:
            plaintext = opened.feed(piece) if piece else opened.finish()
        finally:
            # Before any plaintext is read, and even if a later chunk of this piece is damaged.
            if opened.authenticated and not self._admitted:
                self._admit()
        if body.size > MAX_CHALLENGE and self.key is challenge.KEY:
            raise TooLarge("the challenge key serves only challenges")
        if plaintext or not piece:
            self._inner.feed(plaintext, last=not piece)
        return len(piece)

    def _admit(self) -> None:
        self._admitted = True
        if self.key is challenge.KEY:  # Anyone can read what is sealed to it.
            return
        try:
            self._node.keys.admit_once(self.key, self.opened.enc)
        except Refusal as refusal:
            self.unwelcome = refusal
            self._inner.fail(refusal)
