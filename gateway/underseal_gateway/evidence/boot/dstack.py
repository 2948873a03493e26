"""A dstack VM, whose agent gives the events of its boot, and fresh evidence of its GPUs."""

import secrets

from underseal_core.attestation import quote
from underseal_core.attestation.machine import TdxMeasurements
from underseal_core.errors import VerificationError
from underseal_core.protocol import evidence
from underseal_core.schema import from_json, to_json
from underseal_core.workload.dstack import events
from underseal_gateway.evidence.boot.base import Boot, GpuReading
from underseal_gateway.evidence.providers import DstackAgent
from underseal_gateway.evidence.quoter import Quoter


class Dstack:
    def __init__(self, agent: DstackAgent, quoter: Quoter, gpu: bool) -> None:
        self._agent = agent
        self._quoter = quoter
        self._gpu = gpu

    async def boot(self, own_quote: bytes) -> Boot:
        booted = events.of_rtmr3(events.read_log(await self._agent.event_log()))
        measured = quote.parse(own_quote).measurements
        if not isinstance(measured, TdxMeasurements) or events.replay(booted) != measured.rtmr3:
            raise VerificationError("release", "dstack's events do not replay to this VM's RTMR3")
        claim = to_json(booted)
        # Clients read it within these bounds, and could not say what is wrong past them.
        from_json(claim, events.Events, "dstack's event log")
        from_json(to_json(claim), evidence.Boot, "dstack's event log")
        compose = next((each.payload.hex() for each in booted if each.name == events.COMPOSE), "")
        flaw = events.deviation(booted, compose, self._gpu)
        return Boot(claim, f"dstack, app-compose.json {compose}", flaw)

    async def gpus(self) -> GpuReading:
        nonce = secrets.token_bytes(32)
        return GpuReading(await self._quoter.for_gpus(nonce), await self._agent.gpu_document(nonce))
