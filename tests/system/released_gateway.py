"""Runs on commit 10234b1's code: a gateway, booted as that commit's own test of its guides did."""

import asyncio
import sys
from pathlib import Path

from underseal_sandbox.hardware import Factory

name, released = sys.argv[1], Path(sys.argv[2])
script = (released / "tests/system/following_guides.py").read_text()
scene = {}
exec(script.rpartition("asyncio.run(")[0], scene)
scene["FACTORY"] = Factory.from_bytes(Path("hardware.json").read_bytes())


async def main():
    machine = scene["Machine"](name, Path.cwd())
    print(await machine.hardware_id("doctor.yaml"), flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    await machine.deploy("node.yaml")
    print("serving", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await machine.running.aclose()


asyncio.run(main())
