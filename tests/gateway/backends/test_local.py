"""What counts as a model server in the gateway's own compose file."""

import sys
from ipaddress import IPv4Network

import pytest

from support.backends import WEIGHTS
from support.backends import rig as rig
from underseal_core.errors import ConfigError
from underseal_core.protocol.gateway_config import ModelConfig

# (interface, destination, flags). Flag 2 marks a route through a gateway.
TABLE = [
    ("eth0", "0.0.0.0/0", 3),
    ("eth0", "172.18.0.0/16", 1),
    ("eth1", "172.30.0.0/24", 1),
    ("eth0", "172.30.0.128/25", 1),
    ("eth2", "198.51.100.0/24", 1),
    ("eth2", "169.254.0.0/16", 1),
    ("eth3", "10.1.0.0/16", 1),
    ("eth3", "10.2.0.0/16", 3),
]


@pytest.fixture
def routes(tmp_path):
    def printed(address):
        return f"{int.from_bytes(address.packed, sys.byteorder):08X}"

    lines = ["Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"]
    for interface, destination, flags in TABLE:
        network = IPv4Network(destination)
        start, mask = printed(network.network_address), printed(network.netmask)
        lines.append(f"{interface}\t{start}\t00000000\t{flags:04X}\t0\t0\t0\t{mask}\t0\t0\t0   ")
    path = tmp_path / "route"
    path.write_text("\n".join(lines) + "\n")
    return path


def local(url):
    return ModelConfig("m", url, WEIGHTS, "llama.cpp")


# No gateway is started in the next tests: they only read a configuration, and connect nowhere.
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]", "172.30.0.2"])
async def test_loopback_and_an_internal_network_are_local(rig, routes, host):
    await rig.boot()
    assert rig.gateway(local(f"http://{host}:8000/"), routes=routes).models() == ("m",)


@pytest.mark.parametrize(
    "host",
    [
        "model",
        "localhost.example",
        "172.18.0.2",  # On the default route's network.
        "172.30.0.200",  # A longer prefix leads there.
        "192.168.1.2",  # Not attached.
        "198.51.100.2",  # Attached, but not private.
        "169.254.7.7",
        "10.1.0.2",  # Its interface leads onward.
        "10.2.0.2",
        "[fd00::2]",
        "2887647234",  # 172.30.0.2 to some resolvers, a name to others.
    ],
)
async def test_anything_else_stops_the_gateway(rig, routes, host):
    await rig.boot()
    with pytest.raises(ConfigError, match=r"model m: .* may lie outside"):
        rig.gateway(local(f"http://{host}:8000"), routes=routes)


async def test_other_mistakes_are_named(rig, tmp_path):
    await rig.boot()
    with pytest.raises(ConfigError, match="cannot tell"):
        rig.gateway(local("http://172.30.0.2"), routes=tmp_path / "absent")
    with pytest.raises(ConfigError, match="no path"):
        rig.gateway(local(f"{rig.model.url}/v1"))
    with pytest.raises(ConfigError, match="UNDERSEAL_BACKEND_API_KEY") as caught:
        rig.gateway(api_key="hunter2\r\nx: y")
    assert "hunter2" not in str(caught.value)


async def test_a_local_server_gets_no_api_key_and_outlives_a_failed_remote_one(rig):
    await rig.boot()
    absent = rig.remote("far", attest_port=rig.dead_port())
    backends = await rig.start(absent, local(rig.model.url), api_key="key")
    assert await rig.ask() is None
    assert set(rig.requests) == {
        (path, None) for path in ("/health", "/props", "/v1/chat/completions")
    }
    assert (backends.models(), backends.evidence()) == (("m",), {})
    assert [entry["modelId"] for entry in backends.status()] == ["far"]
