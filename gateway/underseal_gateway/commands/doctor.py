"""`underseal-gateway doctor` says whether this VM can attest, and what it lacks if not."""

import asyncio
import os
import secrets
import time
from collections.abc import Mapping

import msgspec

from underseal_core import dates
from underseal_core.attestation import quote, snp, snp_report
from underseal_core.attestation.types import Policy, Quote, SnpQuote
from underseal_core.errors import Error
from underseal_core.protocol.gateway_config import GatewayConfig
from underseal_gateway import settings
from underseal_gateway.evidence.attester import (
    ANY_PATCH_LEVEL,
    Attester,
    Platform,
    real_platform,
    retry_if_throttled,
)
from underseal_gateway.evidence.boot import guest_of
from underseal_gateway.evidence.quoter import Quoter


def doctor(config: GatewayConfig) -> bool:
    return asyncio.run(examine(config, real_platform(config.hardware)))


async def examine(
    config: GatewayConfig, platform: Platform, environment: Mapping[str, str] = os.environ
) -> bool:
    """Prints a line for each step, and stops at the first that fails."""
    step = "quote"
    try:
        began = time.monotonic()
        quoter = Quoter(platform.provider)
        raw = await quoter.quote(b"doctor", secrets.token_bytes(32))
        milliseconds = 1000 * (time.monotonic() - began)
        _say("ok", step, f"{len(raw):,} bytes by {config.hardware.provider}, {milliseconds:.0f} ms")
        _say("", "hardware id", quote.parse(raw).hardware_id)

        step = "collateral"
        stapled = await retry_if_throttled(lambda: platform.vendors.staple(raw))
        _say("ok", step, "fetched from the vendor")

        step = "hardware"
        machine = quote.verify(stapled, _policy(config), platform.roots, int(time.time()))
        _say("ok", step, machine.summary)
        _show_floor(stapled)

        step = "boot"
        boot = await guest_of(config.hardware, platform.provider, quoter).boot(raw)
        if boot.flaw:
            raise Error(f"clients will refuse this VM: {boot.flaw}")
        _say("ok", step, boot.summary)

        if config.hardware.gpu:
            step = "gpu"
            await Attester(config, platform).start()
            _say("ok", step, "passed by NVIDIA, and bound to this VM")

        step = "settings"
        given = settings.read(config, environment, platform.user_config)
        expires = settings.hop(config.listen, given).expires
        now = int(time.time())
        warning = expires and dates.expiry_warning("the TLS certificate", expires, now)
        if expires and expires <= now:
            raise Error(warning)
        _say("ok", step, f"{len(given)} set" + (f"; {warning}" if warning else ""))
    except Error as error:
        _say("FAILED", step, str(error))
        return False
    finally:
        await platform.vendors.aclose()
    return True


def _policy(config: GatewayConfig) -> Policy:
    """Returns the policy with no floor demanded, as an operator may be here to learn one."""
    floor = config.policy.snp_floor or ANY_PATCH_LEVEL.snp_floor
    return msgspec.structs.replace(config.policy, snp_floor=floor)


def _show_floor(stapled: Quote) -> None:
    if isinstance(stapled, SnpQuote):
        report = snp.parse(stapled.raw)
        product = report.product or "Milan"  # Before Turin, every product has the same layout.
        now, launch = (
            snp_report.decode_tcb(tcb, product) for tcb in (report.reported_tcb, report.launch_tcb)
        )
        levels = ", ".join(
            f"{name} = {min(getattr(now, name), getattr(launch, name))}"
            for name in snp_report.TCB_LAYOUT[product]
        )
        if report.mitigations:
            levels += f", mitigations = {report.mitigations[0] & report.mitigations[1]:#x}"
        _say("", "snp_floor", f"at most {{ {levels} }}")


def _say(verdict: str, what: str, detail: str) -> None:
    print(f"{verdict:<7}{what:<14}{detail}", flush=True)
