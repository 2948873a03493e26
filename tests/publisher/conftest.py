import socket

import pytest

from underseal_core.urls import is_loopback


@pytest.fixture(autouse=True)
def no_other_hosts(monkeypatch):
    """Commands ask the relay, which the tests' service files give as a name like relay.example."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        if not is_loopback(host.decode() if isinstance(host, bytes) else host):
            raise socket.gaierror(socket.EAI_NONAME, "tests reach no other host")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
