"""Reads a recorded connection, as an observer without keys would."""

from typing import NamedTuple

import h11

from underseal_core import varint
from underseal_sandbox.cli.tcp_recorder import Conversation, TcpRecorder

_RESPONSE_NONCE = 16  # Bytes, with AES-128-GCM.


class RecordedPost(NamedTuple):
    peer: str
    head: h11.Request
    body: bytes
    answer: bytes


def chunk_sizes(answer: bytes) -> list[int]:
    """Returns the lengths of an answer's chunks, which chunked OHTTP leaves in the clear."""
    sizes = []
    size, offset = varint.decode(answer, _RESPONSE_NONCE)
    while size:
        sizes.append(size)
        size, offset = varint.decode(answer, offset + size)
    return sizes


def last_post(tap: TcpRecorder) -> RecordedPost:
    exchanges = [seen for conversation in tap.conversations for seen in _parse(conversation)]
    posts = [seen for seen in exchanges if seen.head.method == b"POST"]
    return [seen for seen in posts if seen.head.target != b"/completion"][-1]  # That erases a slot.


def _parse(conversation: Conversation) -> list[RecordedPost]:
    """Replays a recorded connection through h11, once as each side."""
    server, client = h11.Connection(h11.SERVER), h11.Connection(h11.CLIENT)
    server.receive_data(bytes(conversation.sent))
    client.receive_data(bytes(conversation.answered))
    exchanges = []
    while isinstance(head := server.next_event(), h11.Request):
        body = _pass_message(server, client, head)
        exchanges.append(
            RecordedPost(conversation.peer, head, body, _pass_message(client, server, None))
        )
        if server.our_state is not h11.DONE:
            break
        server.start_next_cycle()
        client.start_next_cycle()
    return exchanges


def _pass_message(reader: h11.Connection, writer: h11.Connection, event: object) -> bytes:
    body = bytearray()
    while isinstance(event := event or reader.next_event(), h11.Event):
        writer.send(event)
        if isinstance(event, h11.EndOfMessage):
            break
        if isinstance(event, h11.Data):
            body += event.data
        event = None
    return bytes(body)
