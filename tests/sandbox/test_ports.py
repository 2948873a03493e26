import socket

import pytest

from underseal_net import sockets


def is_free(port):
    """The kernel hands out only such ports, to a listener or to an outgoing connection."""
    with socket.socket() as sock:
        try:
            sock.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def test_a_reserved_port_refuses_connections_until_a_server_takes_it(port):
    for _ in range(2):
        assert not is_free(port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with sockets.bind(f"127.0.0.1:{port}"):
            socket.create_connection(("127.0.0.1", port)).close()


def test_a_sandbox_keeps_the_ports_of_parties_that_are_not_running(sandbox):
    sandbox.stop("log")
    assert not any(map(is_free, sandbox.plan.ports.values()))
    sandbox.start("log")
