"""Three hosts in a row, each a network namespace with no route beyond its neighbours."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

# The client's address is IPv6, since four bytes would turn up in ciphertext by chance. With no
# group of zeros, it has one spelling.
CLIENT = "fd5e:a1c4:77b2:1:c11e:47ad:d4e5:5e01"
RELAY_OUTSIDE = "fd5e:a1c4:77b2:1:1:1:1:1"
RELAY_INSIDE = "10.77.2.1"
NODE = "10.77.2.2"

_LINKS = [
    [("client", f"{CLIENT}/64 nodad"), ("relay", f"{RELAY_OUTSIDE}/64 nodad")],
    [("relay", f"{RELAY_INSIDE}/30"), ("node", f"{NODE}/30")],
]
HOSTS = ("client", "relay", "node")


def namespace(host):
    return f"underseal-{os.getpid()}-{host}"


def on(host):
    """The words that run a command on a host."""
    return ["ip", "netns", "exec", namespace(host)]


@contextmanager
def hosts():
    with ExitStack() as stack:
        for host in HOSTS:
            _ip(f"netns add {namespace(host)}")
            stack.callback(_ip, f"netns delete {namespace(host)}")
            _ip(f"-n {namespace(host)} link set dev lo up")
        for number, ends in enumerate(_LINKS):
            link, (left, right) = f"wire{number}", (namespace(host) for host, _ in ends)
            _ip(f"-n {left} link add name {link} type veth peer name {link} netns {right}")
            for host, address in ends:
                _ip(f"-n {namespace(host)} address add {address} dev {link}")
                _ip(f"-n {namespace(host)} link set dev {link} up")
        yield


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)
