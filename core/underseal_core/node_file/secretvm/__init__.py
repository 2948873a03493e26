"""SCRT Labs' SecretVM, which measures a compose file. Remote backends run here alone."""

from underseal_core.node_file.common.platform import Platform, Provider
from underseal_core.node_file.secretvm import file, node, select_images
from underseal_core.protocol.gateway_config import SECRETVM_ATTEST_URL, HardwareConfig
from underseal_core.workload.secretvm import registry


def _hardware(provider: Provider, gpu: bool) -> HardwareConfig:
    # On TDX the attest server also tells the VM's app id, which SEV-SNP does not measure.
    return HardwareConfig(
        provider, SECRETVM_ATTEST_URL if gpu or provider != "sev-guest" else None, gpu
    )


PLATFORM = Platform(
    workload="secretvm",
    hostings=node.HOSTINGS,
    hardware=_hardware,
    write=file.write,
    read=file.read,
    read_new=file.read_new,
    rewrite=file.rewrite,
    read_registry=registry.parse,
    select=select_images.select,
    objection=select_images.objection,
    require_backends=select_images.require_backends,
)
