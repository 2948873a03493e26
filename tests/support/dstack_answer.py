"""What a simulated dstack VM answers to `GetQuote`."""

import json

from msgspec.structs import replace

from support.evidence import REPORT_DATA, factory
from underseal_sandbox.hardware.dstack import DstackVm, dstack_image


def dstack_answer(events):
    """Its firmware measures nothing, so that the log has only the events of RTMR3."""
    image = replace(dstack_image(), **dict.fromkeys(("rtmr0", "rtmr1", "rtmr2"), "0" * 96))
    quote = DstackVm(factory(), "chip", events, image).quote(REPORT_DATA)
    log = [{"imr": 3, "event": e.name, "event_payload": e.payload.hex()} for e in events]
    return json.dumps({"quote": quote.hex(), "event_log": json.dumps(log)}).encode()
