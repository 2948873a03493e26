"""A TCP forwarder that records what passes, so that the demo and tests see the real traffic."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit


@dataclass
class Conversation:
    peer: str
    sent: bytearray = field(default_factory=bytearray)  # By the side that connected.
    answered: bytearray = field(default_factory=bytearray)


class TcpRecorder:
    def __init__(self, target: str | None = None) -> None:
        self.target = target or ""  # An http:// origin. It may be set later.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.conversations: list[Conversation] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, (host, port) = self._listener.accept()
                self.conversations.append(conversation := Conversation(f"{host}:{port}"))
                threading.Thread(target=self._join, args=(near, conversation), daemon=True).start()

    def _join(self, near: socket.socket, conversation: Conversation) -> None:
        to = urlsplit(self.target)
        with near, suppress(OSError), socket.create_connection((to.hostname, to.port or 80)) as far:
            threading.Thread(target=_copy, args=(near, far, conversation.sent), daemon=True).start()
            _copy(far, near, conversation.answered)


def _copy(source: socket.socket, sink: socket.socket, record: bytearray) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            record += data
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
