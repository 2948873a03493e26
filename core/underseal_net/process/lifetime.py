"""Running a server's process so that nothing it holds in memory reaches a log or a disk."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Coroutine
from contextlib import suppress
from functools import cache
from typing import Any

import uvloop

from underseal_core.errors import Error
from underseal_net.process import malloc
from underseal_net.process.events import ServerEvent, emit

_PR_SET_DUMPABLE = 4


def run(main: Coroutine[Any, Any, object]) -> None:
    """Runs a server. Our own errors, whose text is safe, are raised; others log a fixed word."""
    prepare()
    try:
        uvloop.run(_with_heap_trimming(main), debug=False)
    except Error:
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (Exception, asyncio.CancelledError, BaseExceptionGroup):
        emit(ServerEvent.CRASHED)
        raise SystemExit(1) from None


async def _with_heap_trimming(main: Coroutine[Any, Any, object]) -> None:
    with malloc.trimmed_on_a_timer():
        await main


async def terminated() -> None:
    """Returns once SIGTERM or SIGINT has come. From the first call on, neither ends the process."""
    await _termination(asyncio.get_running_loop()).wait()


@cache
def _termination(loop: asyncio.AbstractEventLoop) -> asyncio.Event:
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, event.set)
    return event


def prepare() -> None:
    # Libraries log peers' addresses, and an exception's text may quote what it was parsing.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    sys.excepthook = lambda *_: emit(ServerEvent.CRASHED)
    sys.unraisablehook = lambda _: None
    threading.excepthook = lambda _: None

    # Requests free their objects by count, so frequent collections only walk live ones.
    gc.freeze()
    gc.set_threshold(20_000)
    # While a thread computes, the loop waits this long again after each of its system calls.
    sys.setswitchinterval(0.0002)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # The limit above does not bind when the kernel pipes core dumps to a program.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))


def raise_file_limit() -> int:
    """Returns how many files the process may now have open."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # macOS reports no hard limit, yet refuses to grant that.
    wanted = 10240 if hard == resource.RLIM_INFINITY else hard
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
