"""What every server is built from. It never prints an address, a request or a traceback."""

from underseal_net.process.lifetime import run, terminated
from underseal_net.server.aiohttp_hooks import Fields, abort, break_off, connection_of, whole
from underseal_net.server.body import Body
from underseal_net.server.listener import Handler, Limits, Listener, serve
from underseal_net.server.refusals import ServerCode, problem
from underseal_net.server.tls import tls_context

__all__ = [
    "Body",
    "Fields",
    "Handler",
    "Limits",
    "Listener",
    "ServerCode",
    "abort",
    "break_off",
    "connection_of",
    "problem",
    "run",
    "serve",
    "terminated",
    "tls_context",
    "whole",
]
