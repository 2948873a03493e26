"""Callers that hang up on the local proxy, in the middle of their streams."""

import asyncio
import json
import random
import time
from pathlib import Path

import pytest

from stress.model import UNTIL_RELEASED, Prompt
from stress.watch import PATIENCE, model_state
from support.deployment import BIN
from support.service import CHAT
from underseal_sandbox.ports import reserved

pytestmark = pytest.mark.timeout(3600)

CALLERS = 48


async def test_hang_ups_leave_no_socket_open_and_no_model_running(deploy, size, report):
    async def hang_up(delay):
        body = json.dumps(Prompt(pieces=UNTIL_RELEASED, gap=0.02).document()).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(head.encode() + body)
        await reader.readuntil(b'"delta"')
        await asyncio.sleep(delay)
        writer.close()

    async def caller():
        while delays:
            await hang_up(delays.pop())

    def open_files():
        return len(list(Path(f"/proc/{service.running['proxy'].pid}/fd").iterdir()))

    service, draw, count = deploy(), random.Random(0), size(600, 3000)
    delays = [draw.uniform(0, 0.08) for _ in range(count)]
    with reserved() as port:
        options = ["--service", service.service, "--listen", f"127.0.0.1:{port}"]
        service.commands["proxy"] = [BIN / "underseal", "proxy", *options]
        service.spawn("proxy")
        while b"Status page" not in service.output("proxy"):
            assert service.running["proxy"].poll() is None
            await asyncio.sleep(0.05)
        before = open_files()
        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    deadline = time.monotonic() + size(PATIENCE, 10)
    while True:
        files, running = open_files(), (await model_state(service))["active"]
        if (files <= before and not running) or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.1)
    report(f"{count:,} hang-ups: {before} files open before, {files} after; {running} running")
    assert files <= before
    assert not running
    assert b"Traceback" not in service.output("proxy")
