"""What a VM says of its own boot and its GPUs. Each platform has a file here."""

from underseal_core.protocol.gateway_config import HardwareConfig
from underseal_gateway.evidence.boot.base import Boot, GpuReading, Guest
from underseal_gateway.evidence.boot.dstack import Dstack
from underseal_gateway.evidence.boot.secretvm import SecretVm
from underseal_gateway.evidence.providers import DstackAgent, QuoteProvider
from underseal_gateway.evidence.quoter import Quoter

__all__ = ["Boot", "GpuReading", "Guest", "guest_of"]


def guest_of(hardware: HardwareConfig, provider: QuoteProvider, quoter: Quoter) -> Guest:
    if isinstance(provider, DstackAgent):
        return Dstack(provider, quoter, hardware.gpu)
    return SecretVm(hardware.attest_url)
