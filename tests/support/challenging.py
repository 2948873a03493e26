"""The client's own challenge, one at a time, with no choosing of nodes."""

import time
from contextlib import contextmanager

from underseal._io.blocking import complete
from underseal._io.runtime import Blocking
from underseal._io.settings import ConnectionSettings
from underseal._session.challenge import Challenger
from underseal._session.relay import Relay, Route
from underseal._state.history import History
from underseal_core.protocol.service import Service
from underseal_core.verify.trust import Trust
from underseal_net.storage import files


@contextmanager
def challenging(meddler):
    """Yields a function from a node's name to the verified node, as a new process would have."""
    service = files.load_toml(meddler.service, Service)
    runtime = Blocking(**ConnectionSettings.to(meddler.url, {})._asdict())
    relay, history = Relay([Route(meddler.url, runtime)]), History(service.log)
    challenger = Challenger(service, history, Trust(), lambda: None)

    def verify(name):
        verify.passed = {}
        deadline = time.monotonic() + 60
        return complete(challenger.verify(relay, name, verify.passed.__setitem__, deadline))

    verify.history = history
    try:
        yield verify
    finally:
        complete(runtime.close())
