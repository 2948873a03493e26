"""Passes an answer through a function on its way to the app."""

from collections.abc import Callable

from underseal._session.response import NodeAnswer


class RewrittenAnswer:
    """Stands in for a `NodeAnswer`. `rewrite` gets a stream's whole events, or else all of it."""

    def __init__(
        self, answer: NodeAnswer, rewrite: Callable[[bytes], bytes], *, stream: bool
    ) -> None:
        self.node, self.status, self.content_type = answer.node, answer.status, answer.content_type
        self.model, self.retry_after, self.close = answer.model, answer.retry_after, answer.close
        self.dropped, self.cache = answer.dropped, answer.cache
        self._answer, self._rewrite, self._stream = answer, rewrite, stream

    async def read(self) -> bytes:
        pieces = [await self._answer.read()]
        while pieces[-1] and not self._stream:
            pieces.append(await self._answer.read())
        return self._rewrite(b"".join(pieces)) if pieces[0] else b""
