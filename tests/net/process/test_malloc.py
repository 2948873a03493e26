import platform
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, pathlib
from underseal_net.process import lifetime, malloc

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1])

async def main():
    idle = resident()
    buffers = [b"x" * (64 << 20) for _ in range(2)]
    each = (resident() - idle) // 2
    del buffers[0]  # It lies below the other one, amid the heap.
    print(round((resident() - idle) / each))
    while resident() - idle > 1.5 * each:
        await asyncio.sleep(0.01)

malloc.TRIM_INTERVAL = 0.01
lifetime.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc alone")
def test_a_server_keeps_a_large_buffer_for_reuse_only_until_its_timer_strikes():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=60) == b"2\n"
