"""Gives an app its vectors as floats, though the model server was asked for base64."""

from underseal._session.response import NodeAnswer
from underseal_core import minimal


class FloatAnswer:
    """Stands in for a `NodeAnswer` of embeddings, and gives it out once it is whole."""

    def __init__(self, answer: NodeAnswer) -> None:
        self.node, self.status, self.content_type = answer.node, answer.status, answer.content_type
        self.model, self.retry_after, self.close = answer.model, answer.retry_after, answer.close
        self._answer = answer

    async def read(self) -> bytes:
        packed = bytearray()
        while data := await self._answer.read():
            packed += data
        return minimal.as_floats(bytes(packed)) if packed else b""
