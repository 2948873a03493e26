"""dstack's own SDK accepts the stand-in for its guest agent."""

import asyncio
import json
import subprocess

from support.data import ROOT
from support.mock_vendors import factory
from underseal_core.attestation import quote
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image
from underseal_sandbox.parties.dstack import SimulatedAgent

# Without a path, the SDK would look for this machine's own socket.
ASK = """
import json, sys
from dstack_sdk import DstackClient

answer = DstackClient(sys.argv[1], timeout=60).get_quote(b"short")
print(json.dumps({
    "quote": answer.decode_quote().hex(),
    "report_data": answer.report_data,
    "events": [entry.event for entry in answer.decode_event_log() if entry.imr == 3],
    "rtmr3": answer.replay_rtmrs()[3],
}))
"""


async def test_the_sdk_gets_a_quote_and_replays_its_events():
    vm = DstackVm(factory(), "chip", boot_events(b"{}", gpu=True), dstack_image(gpu=True))
    async with SimulatedAgent(vm).running() as agent:
        command = [ROOT / ".cache/dstack-sdk/bin/python", "-I", "-c", ASK, agent.socket]
        seen = json.loads(await asyncio.to_thread(subprocess.check_output, command, env={}))
    quoted = quote.parse(bytes.fromhex(seen["quote"]))
    assert quoted.report_data == bytes.fromhex(seen["report_data"]) == b"short".ljust(64, b"\0")
    assert seen["events"] == [event.name for event in vm.events]
    assert seen["rtmr3"] == quoted.measurements.rtmr3
