"""TOML files: the service file, a hardware policy, and the gateway's and relay's configuration."""

import msgspec
import tomli_w

from fuzz.harness import Target, printable_errors
from support.compose import LOG_KEY, digest, snp_image, tdx_image
from underseal_core.attestation.types import Policy, SimulatedRoots, SnpTcb
from underseal_core.protocol.gateway_config import (
    GatewayConfig,
    HardwareConfig,
    LogConfig,
    ModelConfig,
    TokenConfig,
)
from underseal_core.protocol.manifest import Backend
from underseal_core.protocol.service import LogTrust, Service
from underseal_core.schema import from_toml
from underseal_publisher.compose.generate import _without_none
from underseal_relay.addresses import Proxies
from underseal_relay.config import RelayConfig, TlsFiles

target = Target()

POLICY = Policy(snp_floor={"Genoa": SnpTcb(1, 2, 3, 4)})
SERVICE = Service(
    version=1,
    relay="https://relay.test:8443/path",
    nodes=("a", "b"),
    log=LogTrust(f"log {LOG_KEY}\nquorum none\n", own_witnesses=("w",)),
    hardware=POLICY,
    issuer="http://[::1]:80",
    simulated=SimulatedRoots(b"intel", digest("amd"), b"nvidia"),
)
BACKEND = Backend(digest("compose"), (tdx_image(), snp_image()))
GATEWAY = GatewayConfig(
    version=1,
    listen="0.0.0.0:443",
    hardware=HardwareConfig("tdx-guest", "https://vm.test", True),
    log=LogConfig("https://log.test", LOG_KEY),
    models=(
        ModelConfig("m", "https://m.test", digest("m"), "vllm", ("tee",), ("e",), BACKEND, 1, 4, 9),
    ),
    tokens=TokenConfig("spent.db"),
)
RELAY = RelayConfig(
    version=1,
    nodes={"a": "https://node.test"},
    rate=0.5,
    trusted_proxies=("10.0.0.0/8", "fe80::/10"),
    metrics_listen="[::1]:9090",
    credential_file="credential",
    gateway_ca_file="ca.pem",
    tls=TlsFiles("certificate.pem", "key.pem"),
)


def seed(record):
    return lambda: [tomli_w.dumps(_without_none(msgspec.to_builtins(record))).encode()]


@target.parser(seed(SERVICE))
@printable_errors()
def service(data):
    from_toml(data, Service, "file")


@target.parser(seed(POLICY))
@printable_errors()
def policy(data):
    from_toml(data, Policy, "file")


@target.parser(seed(GATEWAY))
@printable_errors()
def gateway(data):
    for model in from_toml(data, GatewayConfig, "file").models:
        model.published()


@target.parser(seed(RELAY))
@printable_errors()
def relay(data):
    Proxies(from_toml(data, RelayConfig, "file").trusted_proxies)
