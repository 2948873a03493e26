import subprocess
import sys

import pytest

NOISY = """
import asyncio, logging, threading, warnings
from underseal_net import server

class Noisy:
    def __del__(self):
        raise ValueError("SECRET")

def fail():
    raise ValueError("SECRET")

async def main():
    logging.getLogger("aiohttp.server").critical("SECRET")
    warnings.warn("SECRET")
    Noisy()
    thread = threading.Thread(target=fail)
    thread.start()
    thread.join()
    asyncio.get_running_loop().call_soon(fail)
    await asyncio.sleep(0)
    fail()

server.run(main())
"""

LIMITS = """
import ctypes, resource
from underseal_net import server

hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))

async def main():
    async with server.serve(None, "127.0.0.1:0"):
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0] == hard)
        print(resource.getrlimit(resource.RLIMIT_CORE), ctypes.CDLL(None).prctl(3))

server.run(main())
"""


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_crash_prints_one_fixed_word():
    result = python(NOISY)
    assert (result.returncode, result.stdout, result.stderr) == (1, "", "crashed\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_raises_the_file_limit_and_cannot_dump_core():
    assert python(LIMITS).stdout == "True\n(0, 0) 0\n"
