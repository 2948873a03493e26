"""dstack on TDX, which measures an `app-compose.json` with the compose text inside."""

from underseal_core.node_file.common.platform import Platform
from underseal_core.node_file.dstack import app_compose, registry
from underseal_core.protocol.gateway_config import HardwareConfig

PLATFORM = Platform(
    workload="dstack",
    hostings={"dstack-tdx": "dstack"},
    hardware=lambda provider, gpu: HardwareConfig(provider, gpu=gpu),
    write=app_compose.write,
    read=app_compose.read,
    read_new=app_compose.read,
    rewrite=app_compose.rewrite,
    read_registry=registry.parse,
    select=registry.select,
    objection=registry.objection,
)
