"""Tells which earlier request a new one continues, without keeping the text of either."""

from hashlib import sha256

import msgspec

from underseal_core import minimal
from underseal_core.minimal.table import rules
from underseal_core.minimal.table.routes import ROUTES

# The field that holds a route's messages, and the others that a template writes into the prompt.
TURNS = {"/v1/chat/completions": "messages", "/v1/responses": "input", "/v1/messages": "messages"}
PREAMBLE = ("system", "instructions", "tools", "functions", "documents")
# Where apps say whose request it is. The table drops these, so they count only on the device.
CALLERS = (("user",), ("safety_identifier",), ("prompt_cache_key",), ("metadata", "user_id"))

_encode = msgspec.json.encode


def marks(call: minimal.Call) -> list[bytes]:
    """Returns a digest of the request up to each of its messages, or none if it holds no turns.

    They are taken as minimised, since apps respell their earlier messages from turn to turn.
    """
    if (turns := TURNS.get(call.path)) is None:
        return []
    asked = call.document
    said = {name: asked.get(name) for name in (turns, *PREAMBLE)}
    try:
        kept = rules.applied(ROUTES[call.path].shape, said, [], [])
    except rules.Unfit:  # The table will say what is wrong.
        return []
    messages, callers = kept.pop(turns, ()), [_at(asked, place) for place in CALLERS]
    digest, found = sha256(_encode([call.path, call.model, callers, kept])), []
    for message in messages:
        digest.update(_encode(message))
        found.append(digest.digest())
    return found


def _at(value: object, place: tuple[str, ...]) -> object:
    for name in place:
        value = value.get(name) if type(value) is dict else None
    return value
