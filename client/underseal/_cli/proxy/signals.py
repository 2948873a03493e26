"""Takes signals on the event loop, on every system."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handled(handler: Callable[[int], object], *names: str) -> Iterator[None]:
    """Has `handler` take those of the named signals that this system has.

    One that is ignored, as under nohup, stays so, and a child inherits that.
    """
    loop = asyncio.get_running_loop()
    with ExitStack() as restore:
        for name in names:
            number = getattr(signal, name, None)
            if number is None or (before := signal.getsignal(number)) is signal.SIG_IGN:
                continue
            restore.callback(signal.signal, number, before)
            try:
                loop.add_signal_handler(number, handler, number)
                restore.callback(loop.remove_signal_handler, number)
            except NotImplementedError:  # Windows.
                signal.signal(number, lambda got, _: loop.call_soon_threadsafe(handler, got))
        yield
